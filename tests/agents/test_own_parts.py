"""What users put into an agent or env is trained as they wrote it, or refused."""

import functools

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import eqxrl
from eqxrl import blocks
from tests.helpers import KEY, SMALL_AGENTS, assert_identical
from tests.own_networks import OWN_NETWORKS, OwnRecurrent
from tests.toy_envs import ContinuousMatch, Match

SHORT = {"total_timesteps": 800}


def test_a_state_that_starts_as_integers_takes_the_dtypes_that_steps_give():
    class Summing(eqxrl.PPO):
        def init(self, key):
            return super().init(key), {"sum": 0, "last": 0, "count": 0, "any": False, "deep": 0}

        def step(self, state, iteration, key):
            inner, report = super().step(state[0], iteration, key)
            own = state[1]
            deep, _ = blocks.repeat(
                jnp.int32(2), lambda _, x: (x + 0.25, {}), own["deep"], at_most=2
            )
            own = {
                "sum": own["sum"] + 0.5,
                "last": own["sum"],
                "count": own["count"] + 1,
                "any": own["any"] + 1,
                "deep": blocks.when(iteration == 0, lambda x: x + 0.125, deep),
            }
            return (inner, own), report

        def policy(self, state):
            return super().policy(state[0])

    own = eqxrl.train(Summing(Match(), **SMALL_AGENTS["ppo"].keywords | SHORT), KEY).state[1]
    assert own == {"sum": 3, "last": 2.5, "count": 6, "any": 6, "deep": 3.125}
    assert own["count"].dtype.kind == "i"


def test_loops_widen_a_state_of_their_own():
    start, true = jnp.int32(1), jnp.bool(True)
    assert blocks.when(true, lambda x: x / 2, start) == 0.5
    assert blocks.repeat(start, lambda _, x: (x / 2, {}), start, at_most=2)[0] == 0.5
    assert blocks.scan(lambda x, y: (x / y, None), start, jnp.arange(1, 3))[0] == 0.5


def test_a_memory_that_would_be_truncated_is_refused():
    class Whole(OwnRecurrent):
        def initial_memory(self):
            return jnp.zeros(8, jnp.int32), jnp.ones(8)

    with pytest.raises(eqxrl.InputError, match="memory starts as int32"):
        eqxrl.train(eqxrl.PPO(Match(), network=Whole), KEY)


class Prize(eqx.Module):
    """It has each kind of leaf that `jax.jit` cannot take, or must not trace."""

    mlp: eqx.nn.MLP
    dropout: eqx.nn.Dropout
    key: jax.Array
    name: str = "prize"

    def __call__(self):
        return 2 + 0 * self.dropout(self.mlp(jax.random.normal(self.key, (1,))))[0]


def test_agents_and_envs_may_hold_modules(tmp_path):
    class Paying(Match):
        payer: Prize = None

        def step(self, state, action, key):
            step = super().step(state, action, key)
            return step._replace(reward=step.reward * self.payer())

    class Learned(eqxrl.PPO):
        bonus: Prize = None

        def compute_loss(self, network, batch, key):
            loss, metrics = super().compute_loss(network, batch, key)
            return loss, metrics | {"bonus": self.bonus()}

    prize = Prize(eqx.nn.MLP(1, 1, 2, 1, key=KEY), eqx.nn.Dropout(inference=True), KEY)
    agent = Learned(Paying(payer=prize), **SMALL_AGENTS["ppo"].keywords, bonus=prize)
    runs = eqxrl.run(agent, sweep={"lr": [0.01, 0.02]}, block_width=2, out=tmp_path)
    assert [(run.eval_return, run.metrics["bonus"][-1]) for run in runs] == [(2, 2)] * 2
    assert jax.eval_shape(lambda: eqxrl.train(agent, KEY)).metrics["bonus"].shape == (100,)


@pytest.mark.parametrize(
    ("name", "method"), [("dqn", "compute_loss"), ("sac", "compute_actor_loss")]
)
def test_the_extra_metrics_of_a_changed_loss_are_kept(name, method):
    make = SMALL_AGENTS[name]

    def changed(self, *arguments):
        loss, metrics = getattr(make.func, method)(self, *arguments)
        return loss, metrics | {"one": 7.0, "several": jnp.arange(4.0)}

    agent_class = type("Changed", (make.func,), {method: changed})
    env = Match() if name == "dqn" else ContinuousMatch()
    metrics = eqxrl.train(agent_class(env, **make.keywords | SHORT), KEY).metrics
    np.testing.assert_equal(
        np.array([metrics["one"], metrics["several"]]).T, [[np.nan] * 2, [7, 1.5]]
    )


def test_a_default_without_an_annotation_is_refused():
    with pytest.raises(eqxrl.InputError, match=r"Mine\.lr would be ignored"):

        class Mine(eqxrl.PQN):
            lr = 0.5


def test_a_setting_that_needs_an_unknown_one_is_refused():
    with pytest.raises(eqxrl.InputError, match="normalize_obs"):

        class Mine(eqxrl.PQN):
            bonus: float = eqxrl.setting(1.0, "A bonus.", needs="normalise_obs")


def test_a_report_with_other_episodes_than_a_collector_s_is_refused():
    with pytest.raises(eqxrl.InputError, match="Report's episodes must be"):
        eqxrl.Report([1.0], {})


def test_anneal_lr_may_repeat_lr_schedule_but_not_contradict_it():
    agent = eqxrl.PPO(Match(), anneal_lr=False, lr_schedule="constant")
    assert blocks.learning_rate(agent, 0.5) == agent.lr
    with pytest.raises(eqxrl.InputError, match="anneal_lr=false: would have no effect"):
        eqxrl.PPO(Match(), anneal_lr=False, lr_schedule="cosine")


@pytest.mark.parametrize("name", ["ppo", "dqn", "sac", "recurrent_ppo"])
def test_like_must_be_the_same_code(name, tmp_path):
    env = ContinuousMatch() if name == "sac" else Match()
    agent = SMALL_AGENTS[name].func(env, network=OWN_NETWORKS[name])
    policy = agent.policy(agent.init(KEY))
    eqxrl.save_policy(tmp_path / "policy", policy)

    def twin(call):
        """The same fields and shapes, under the same name."""
        kind = type(policy.network)
        network = object.__new__(type(kind.__name__, (kind,), {"__call__": call}))
        vars(network).update(vars(policy.network))
        return network

    call = type(policy.network).__call__
    assert_identical(eqxrl.load_policy(tmp_path / "policy", like=twin(call)), policy)
    other = twin(lambda self, obs, *memory: call(self, jnp.tanh(obs), *memory))
    with pytest.raises(eqxrl.InputError, match=r"gives other outputs than the Own\w+ that was"):
        eqxrl.load_policy(tmp_path / "policy", like=other)


def test_like_with_another_activation_is_refused_in_a_run_folder(tmp_path):
    def network(activation, observation_space, action_space, *, key):
        return eqx.nn.MLP(1, 2, 4, 1, activation, key=key)

    relu, gelu = (
        eqxrl.PQN(Match(), total_timesteps=2048, network=functools.partial(network, each))
        for each in (jax.nn.relu, jax.nn.gelu)
    )
    runs = eqxrl.run(relu, seeds=2, block_width=2, out=tmp_path, eval_episodes=0)
    assert_identical(eqxrl.load_runs(tmp_path, like=relu)[0, 1].policy, runs[0, 1].policy)
    with pytest.raises(eqxrl.InputError, match="gives other outputs"):
        _ = eqxrl.load_runs(tmp_path, like=gelu)[0, 1].policy
