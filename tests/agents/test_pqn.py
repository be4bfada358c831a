import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import eqxrl
from eqxrl import blocks
from eqxrl.agents.pqn import Batch
from eqxrl.trees import select
from tests.helpers import KEY, SMALL_AGENTS, assert_identical, slow
from tests.toy_envs import Match, Plateau, Recall


def targets(rewards, next_values, terminated=(), truncated=(), **settings):
    def flags(steps):
        return jnp.isin(jnp.arange(len(rewards)), jnp.array(steps, int))[:, None]

    next_obs = jnp.array([[[value, -9.0]] for value in next_values])
    reward = jnp.array(rewards, float)[:, None]
    rollout = blocks.Transition(
        next_obs + 50,
        reward,
        reward,
        next_obs,
        flags(terminated),
        flags(truncated),
        invalid=flags([]),
    )
    agent = eqxrl.PQN(Match(), **{"gamma": 1, "q_lambda": 0.5} | settings)
    valued = jax.vmap(lambda step: agent.with_next_values(lambda obs: obs, step))(rollout)
    return list(agent.compute_returns(*valued)[:, 0])


def test_q_lambda_worked_values():
    assert targets([0, 0, 0], [1, 2, 4]) == [2, 3, 4]
    assert targets([4, 4, 4], [0, 0, 0]) == [7, 6, 4]


def test_no_trace_or_value_leaks_across_episodes():
    assert targets([1, 100], [10, 0], truncated=[0]) == [11, 100]
    assert targets([1, 100], [10, 0], truncated=[0], bootstrap_truncation=False) == [1, 100]
    assert targets([1, 100], [np.nan, np.nan], terminated=[0, 1]) == [1, 100]


def test_loss_worked_values():
    batch = Batch(jnp.array([[1.0, 2.0], [3.0, 4.0]]), jnp.array([1, 0]), jnp.array([0.0, 7.0]))
    loss, metrics = eqxrl.PQN(Match()).compute_loss(lambda obs: obs, batch, KEY)
    assert (loss, metrics["mean_q"]) == ((4 + 16) / 4, 2.5)


def test_the_layer_norm_is_equinox_s():
    x = 3 + 2 * jax.random.normal(KEY, (16,))
    expected = eqx.nn.LayerNorm(16, eps=1e-6)(x)
    np.testing.assert_allclose(eqxrl.nn.layers.LayerNorm(16)(x), expected, atol=1e-5)


def test_the_convolutional_network_trains_and_is_saved(tmp_path):
    agent = SMALL_AGENTS["pqn"]("Breakout-MinAtar", network="conv", total_timesteps=1280)
    result = eqxrl.train(agent, KEY)
    assert np.isfinite(result.metrics["loss"]).all()
    assert list(result.metrics["epsilon"][:4]) == pytest.approx([1, 0.525, 0.05, 0.05])
    eqxrl.save_policy(tmp_path / "conv", result.policy)
    assert eqx.tree_equal(eqxrl.load_policy(tmp_path / "conv").network, result.policy.network)


@pytest.mark.parametrize("memory", ["lstm", slow("mingru")])
def test_a_memory_with_every_option_is_learned_and_saved(memory, tmp_path):
    options = {
        "memory_window": 2,
        "add_last_action": True,
        "norm": "batch",
        "normalize_input": True,
    }
    agent = SMALL_AGENTS["pqn"](Recall(), memory=memory, gamma=0.9, num_minibatches=1, **options)
    policy = eqxrl.train(agent, KEY).policy
    eqxrl.save_policy(tmp_path / "policy", policy)
    loaded = eqxrl.load_policy(tmp_path / "policy")
    assert_identical(loaded, policy)
    assert eqxrl.evaluate(loaded, Recall(), KEY).mean() == 1
    action, (_, last_action) = loaded([1.0, 0.0])
    assert list(last_action) == [action == 0, action == 1]


def test_recurrent_targets_worked_values():
    class Counter(eqx.Module):
        """Its Q-values are the number of observations that it has seen before this one."""

        def initial_memory(self):
            return jnp.zeros(())

        def __call__(self, obs, memory):
            return jnp.full(2, memory), memory + 1

    class Watched(eqxrl.PQN):
        def compute_loss(self, network, batch, key):
            q_value, best = blocks.apply(network, batch, through=self.sequence_values)
            target = jax.vmap(self.sequence_targets)(batch, best)
            return 0.0, {"q_value": q_value, "target": target}

    sizes = {"num_envs": 1, "num_steps": 5, "num_minibatches": 1, "update_epochs": 1}
    settings = {
        "gamma": 0.5,
        "q_lambda": 0,
        "reward_scale": 1,
        "network": lambda *_, key: Counter(),
    }
    agent = Watched(Plateau(), **sizes, **settings)
    metrics = jax.jit(lambda: agent.step(agent.init(KEY), jnp.int32(0), KEY)[1].metrics)()
    # Step 3 is cut off by the time limit, and step 5 by the rollout's end.
    assert metrics["q_value"].ravel().tolist() == [0, 1, 2, 0, 1]
    assert metrics["target"].ravel().tolist() == [0.5, 2, 2.5, 0.5, 2]


def test_a_replay_gives_what_acting_did_and_its_renorm_spans_the_steps():
    network = eqxrl.nn.RecurrentQNetwork(
        eqxrl.Box(0, 9, (1,)),
        eqxrl.Discrete(3),
        key=KEY,
        hidden_sizes=[4],
        normalize_input=True,
        add_last_action=True,
    )
    obs, actions = jnp.arange(4.0)[:, None], jnp.array([2, 1, 0, 1])
    ended, first = (
        jnp.arange(4) == 1,
        blocks.after_action(network, network.initial_memory(), actions[1]),
    )

    def replay(network, obs):
        return blocks.unroll(
            network, lambda q_values, _: q_values, obs, first, ended, actions=actions
        )

    def act(memory, step):
        q_values, memory = blocks.forward(network, obs[step], memory)
        memory = blocks.after_action(network, memory, actions[step])
        return select(ended[step], network.initial_memory(), memory), q_values

    _, acted = jax.lax.scan(act, first, jnp.arange(4))
    np.testing.assert_allclose(jax.jit(lambda: replay(network, obs))(), acted, atol=1e-6)
    # Both envs show the same at each step, as they do where an observation tells the time.
    both = jnp.stack([obs, obs])
    _, statistics = jax.jit(
        lambda: blocks.apply_in_training(network, both, key=KEY, through=replay)
    )()
    [(mean, variance, updates)] = statistics.values()
    np.testing.assert_allclose([mean[0], variance[0], updates], [0.0015, 1.00025, 1], 1e-5)


def test_a_norm_with_nothing_to_normalise_is_refused():
    for network, norm in [("mlp", "none"), ("mlp", "batch"), ("conv", "batch")]:
        with pytest.raises(eqxrl.InputError, match=f"norm={norm}: would have no effect"):
            eqxrl.PQN("Breakout-MinAtar", hidden_sizes=[], network=network, norm=norm)
    eqxrl.PQN("Breakout-MinAtar", hidden_sizes=[], network="conv", norm="none")
