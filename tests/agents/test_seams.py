"""Where a subclass changes an algorithm: its rollout, its state, its replay and its optimiser."""

import collections
import dataclasses

import distrax
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import eqxrl
from eqxrl import blocks, nn
from tests.helpers import (
    KEY,
    MORE_AGENTS,
    SMALL_AGENTS,
    assert_identical,
    differ,
    slow,
    slow_except,
)
from tests.toy_envs import ContinuousMatch, Match, Plateau

AGENTS = SMALL_AGENTS | MORE_AGENTS
ON_POLICY = ["ppo", "pqn", slow("recurrent_ppo"), slow("recurrent_pqn")]


def subclass(name, env, methods, **settings):
    make = AGENTS[name]
    return type("Changed", (make.func,), methods)(env, **make.keywords | settings)


def one_step(agent):
    return jax.jit(lambda: agent.step(agent.init(KEY), jnp.int32(0), KEY))()


@pytest.mark.parametrize("name", ON_POLICY)
def test_an_agent_learns_from_the_rollout_that_after_rollout_returns(name):
    def after_rollout(self, state, rollout, key):
        return state, rollout._replace(reward=1 - rollout.reward), {"paid": rollout.reward}

    agent = subclass(name, Match(), {"after_rollout": after_rollout})
    result = eqxrl.train(agent, KEY)
    assert eqxrl.evaluate(result.policy, Match(), KEY).mean() == 0
    np.testing.assert_allclose(result.metrics["paid"], result.metrics["episode_return"], atol=1e-6)


@pytest.mark.parametrize("name", ON_POLICY)
def test_a_rollout_that_is_handed_back_as_a_copy_trains_as_if_untouched(name):
    def after_rollout(self, state, rollout, key):
        return state, rollout._replace(reward=rollout.reward + 0), {}

    plain, _ = one_step(subclass(name, Plateau(), {}))
    copied, _ = one_step(subclass(name, Plateau(), {"after_rollout": after_rollout}))
    for one, other in zip(*map(jax.tree.leaves, (plain, copied)), strict=True):
        np.testing.assert_allclose(one, other, atol=1e-5)


@pytest.mark.parametrize("name", ON_POLICY)
def test_a_loss_sees_each_sample_s_reward_final_observation_and_extras(name):
    def after_rollout(self, state, rollout, key):
        return state, rollout._replace(extras=rollout.obs[..., 0]), {}

    def compute_loss(self, network, batch, key):
        # Plateau pays what it shows, and always leads to 1, though a reset shows 0.
        paid = batch.reward == 3 * batch.extras
        return 0.0, {"paid": paid.all(), "reached": batch.next_obs.min()}

    methods = {"after_rollout": after_rollout, "compute_loss": compute_loss}
    _, report = one_step(subclass(name, Plateau(), methods, reward_scale=3))
    assert report.metrics["paid"].all()
    assert report.metrics["reached"].min() == 1


@pytest.mark.parametrize("name", ["ppo", "pqn"])
def test_targets_bootstrap_from_a_changed_next_obs(name):
    class Echo(eqx.Module):
        def __call__(self, obs):
            values = jnp.full(2, obs[0])
            return (distrax.Categorical(logits=values), obs[0]) if name == "ppo" else values

    def after_rollout(self, state, rollout, key):
        return state, rollout._replace(next_obs=rollout.next_obs * 10), {}

    def compute_loss(self, network, batch, key):
        target = batch.value + batch.advantage if name == "ppo" else batch.target
        return 0.0, {"bootstrap": target - batch.reward}

    settings = {"network": lambda *_, key: Echo(), "hidden_sizes": None}
    settings["gae_lambda" if name == "ppo" else "q_lambda"] = 0
    methods = {"after_rollout": after_rollout, "compute_loss": compute_loss}
    _, report = one_step(subclass(name, Plateau(), methods, **settings))
    np.testing.assert_allclose(report.metrics["bootstrap"], 0.5 * 10, rtol=1e-6)


def test_a_memory_follows_changed_observations_and_episode_ends():
    def after_rollout(self, state, rollout, key):
        terminated = jax.random.bernoulli(key, 0.3, rollout.reward.shape)
        return state, rollout._replace(obs=rollout.obs - 3, terminated=terminated), {}

    def compute_loss(self, network, batch, key):
        (log_prob, _, value), _ = self.evaluate_actions(network, batch, key)
        return 0.0, {"gap": jnp.abs(value - batch.value) + jnp.abs(log_prob - batch.log_prob)}

    methods = {"after_rollout": after_rollout, "compute_loss": compute_loss}
    _, report = one_step(subclass("recurrent_ppo", Plateau(), methods))
    assert report.metrics["gap"].max() < 1e-5


@pytest.mark.parametrize("name", ["ppo", "pqn"])
def test_a_rollout_of_another_shape_is_refused(name):
    def after_rollout(self, state, rollout, key):
        return state, jax.tree.map(lambda leaf: jnp.concatenate([leaf, leaf], 1), rollout), {}

    with pytest.raises(eqxrl.InputError, match=r"must keep the rollout's axes .* \(16, 8\)"):
        one_step(subclass(name, Plateau(), {"after_rollout": after_rollout}))


def test_a_warm_start_takes_a_network_that_is_kept_outside_a_learner():
    own = collections.namedtuple("Own", ["learner", "collector", "reward_normalizer", "target"])

    def init(self, key):
        return own(*eqxrl.PPO.init(self, key), nn.MLP([1, 2], "relu", key=key))

    agent = subclass("ppo", Match(), {"init": init}, total_timesteps=128)
    first = eqxrl.train(agent, KEY)
    assert_identical(
        eqxrl.train(agent, jax.random.key(1), start_from=first).state.target, first.state.target
    )


def test_extras_that_replay_has_no_room_for_are_refused():
    def store_transition(self, state, transition):
        return eqxrl.DQN.store_transition(
            self, state, transition._replace(extras=transition.reward)
        )

    with pytest.raises(eqxrl.InputError, match=r"'extras'.*override example_transition"):
        one_step(subclass("dqn", Match(), {"store_transition": store_transition}))


@pytest.mark.parametrize("name", slow_except(AGENTS, "ppo", "pqn", "dqn", "c51", "sac", "td3"))
def test_a_subclass_s_own_fields_are_kept(name):
    base = AGENTS[name].func

    def init(self, key):
        state = base.init(self, key)
        return collections.namedtuple("Own", [*state._fields, "own"])(*state, jnp.arange(3))

    env = ContinuousMatch() if base.acts_in[0] is eqxrl.Box else Match()
    support = {"v_min": None} if name == "c51" else {}
    agent = subclass(name, env, {"init": init}, **support)
    assert jax.eval_shape(eqxrl.train, agent, KEY).state.own.shape == (3,)


@pytest.mark.parametrize("prioritized", [False, slow(True)])
def test_what_init_puts_into_replay_is_drawn(prioritized):
    def init(self, key):
        state = eqxrl.DQN.init(self, key)
        blank = state.collector.blank_transition(self.env)
        known = jax.tree.map(lambda leaf: jnp.concatenate([leaf] * 50), blank)
        return state._replace(replay=state.replay.add(known._replace(reward=known.reward + 7)))

    def compute_loss(self, network, target_network, batch, key):
        return 0.0, {"share": batch.reward == 7, **batch.priorities(jnp.ones(len(batch.reward)))}

    methods = {"init": init, "compute_loss": compute_loss}
    settings = {"total_timesteps": 1600, "learning_starts": 0, "prioritized": prioritized}
    runs = eqxrl.run(subclass("dqn", Match(), methods, **settings), seeds=2, eval_episodes=0)
    for run in runs:
        # 400 of at first 400 and then 800 transitions, until the ring of 1,000 overwrites them.
        assert run.metrics["share"][0] == pytest.approx(np.log(2), abs=0.05)
        assert run.metrics["share"][-1] == 0


def test_a_subclass_changes_what_is_stored_and_how_it_is_drawn():
    class Recent(eqxrl.DQN):
        def example_transition(self, collector):
            return super().example_transition(collector)._replace(extras=jnp.zeros(self.num_envs))

        def store_transition(self, state, transition):
            slots = state.replay.position + jnp.arange(self.num_envs)
            return super().store_transition(state, transition._replace(extras=slots))

        def sample_batch(self, state, indices, now):
            latest = state.replay.latest + indices % self.num_envs
            return super().sample_batch(state, latest, now)

        def compute_loss(self, network, target_network, batch, key):
            return 0.0, {"row": batch.extras // self.num_envs}

    agent = Recent(Match(), **SMALL_AGENTS["dqn"].keywords | {"learning_starts": 0})
    rows = one_step(dataclasses.replace(agent, training_interval=8))[1].metrics["row"]
    assert rows.tolist() == list(range(50))


def test_a_subclass_of_dqn_can_do_something_every_few_updates():
    class Counting(eqxrl.DQN):
        def update(self, state, batch, now):
            count, _ = now.every(3, lambda count: (count + 1, {}), 0)
            return state, {"due": count}

    settings = {"learning_starts": 0, "training_interval": 8}
    _, report = one_step(Counting(Match(), **SMALL_AGENTS["dqn"].keywords | settings))
    assert report.metrics["due"][:7].tolist() == [0, 0, 1, 0, 0, 1, 0]


def only_weights(lr):
    return optax.masked(optax.adam(lr), lambda tree: jax.tree.map(lambda x: x.ndim == 2, tree))


@pytest.mark.parametrize(
    ("optimizer", "elementwise"), [(optax.adam, True), (optax.adam, False), (only_weights, False)]
)
def test_an_optimiser_s_state_is_read_and_reset_by_layer(optimizer, elementwise):
    class Pair(eqx.Module):
        first: nn.Dense
        last: nn.Dense

    def loss(network):
        return network.first.weight.sum() + 2 * network.last.weight.sum(), {}

    network = Pair(nn.Dense(2, 3, key=KEY), nn.Dense(3, 1, key=KEY))
    learner, _ = blocks.Learner.init(network, optimizer, elementwise=elementwise).update(loss, 0.1)
    state = learner.optimizer_state_by_layer()
    mean = optax.tree.get(state, "mu")
    np.testing.assert_allclose(mean.first.weight, np.full((2, 3), 0.1), rtol=1e-5)
    np.testing.assert_allclose(mean.last.weight, np.full((3, 1), 0.2), rtol=1e-5)
    assert_identical(learner.with_optimizer_state(state), learner)

    reset = learner.reset_optimizer(lambda network: network.last)
    assert jax.tree.structure(reset) == jax.tree.structure(learner)
    for name in ("mu", "nu"):
        before, after = (
            optax.tree.get(x.optimizer_state_by_layer(), name) for x in (learner, reset)
        )
        assert_identical(after.first, before.first)
        assert differ(after.last, before.last)
        assert not after.last.weight.any()


def test_a_batch_of_flat_optimisers_is_read_only_under_vmap():
    def init(key):
        return blocks.Learner.init(nn.Dense(2, 3, key=key), optax.rmsprop, elementwise=True)

    learners = jax.vmap(init)(jax.random.split(KEY))
    with pytest.raises(eqxrl.InputError, match="batch of learners"):
        learners.optimizer_state_by_layer()
    state = jax.vmap(blocks.Learner.optimizer_state_by_layer)(learners)
    assert optax.tree.get(state, "nu").weight.shape == (2, 2, 3)
