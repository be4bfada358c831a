import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import eqxrl
from eqxrl import blocks
from tests.helpers import KEY, SMALL_AGENTS, assert_identical, differ, pick
from tests.toy_envs import Match, Plateau

small_dqn = SMALL_AGENTS["dqn"]


def test_loss_worked_values():
    def network(obs):
        return obs["q"]

    def observations(q_values, mask):
        return {"q": jnp.array(q_values), "action_mask": jnp.array(mask, bool)}

    batch = blocks.ReplayBatch(
        discount=0.9,
        obs=observations([[0.0, 1.0]] * 3, [[1, 1]] * 3),
        action=jnp.array([1, 1, 0]),
        reward=jnp.full(3, 2.0),
        next_obs=observations([[10.0, 0.0], [10.0, 0.0], [50.0, 20.0]], [[1, 1], [0, 0], [0, 1]]),
        terminated=jnp.array([False, True, False]),
        truncated=jnp.array([True, True, False]),
    )
    loss, metrics = eqxrl.DQN(Match()).compute_loss(network, network, batch, KEY)
    assert loss == pytest.approx(((11 - 1) ** 2 + (2 - 1) ** 2 + 20**2) / 3)
    assert metrics["mean_q"] == pytest.approx(2 / 3)

    def target_network(obs):  # it prefers the other action, and would value that at 30
        return 3 * obs["q"][::-1] + 1

    loss, _ = eqxrl.DQN(Match(), double=True).compute_loss(network, target_network, batch, KEY)
    assert loss == pytest.approx(((2.9 - 1) ** 2 + (2 - 1) ** 2 + (2 + 0.9 * 151) ** 2) / 3)


def test_dueling_advantages_are_centred_on_the_value():
    network = eqxrl.nn.QNetwork(eqxrl.Box(0, 1, (1,)), eqxrl.Discrete(2), key=KEY, dueling=True)
    network = eqx.tree_at(lambda x: x.head.layers[-1].bias, network, jnp.array([10.0, 1.0, 5.0]))
    assert list(network(jnp.zeros(1))) == [8, 12]


def test_n_step_spans_stop_at_an_episode_s_end_and_at_the_write_head():
    # Oldest first, the ring's rows are 2, 3, 4, 0, 1. Env 0 is cut off in row 3.
    rewards = jnp.repeat(jnp.array([1000.0, 10_000, 1, 10, 100]), 2)
    slot, never = jnp.arange(10), jnp.zeros(10, bool)
    steps = blocks.Transition(slot, slot, rewards, slot, never, slot == 6)
    replay = blocks.Replay.init(pick(steps, slice(2)), 10).add(steps).add(pick(steps, slice(4)))
    batch = replay.read(jnp.array([4, 5, 9, 0, 2]), 3, 0.5)
    assert list(batch.reward) == [1 + 5, 1 + 5 + 25, 100 + 500 + 2500, 1000 + 5000, 10_000]
    assert list(batch.discount) == [0.25, 0.125, 0.125, 0.25, 0.5]
    assert list(batch.obs) == list(batch.action) == [4, 5, 9, 0, 2]
    assert list(batch.next_obs) == [6, 9, 3, 2, 2]
    assert list(batch.truncated) == [True, False, False, False, False]


def test_all_three_additions_learn_the_true_values():
    policy = eqxrl.train(small_dqn(Plateau(), double=True, dueling=True, n_step=2), KEY).policy
    values = jax.vmap(policy.network)(jnp.array([[0.0], [1.0]]))
    np.testing.assert_allclose(values, [[1, 1], [2, 2]], atol=0.05)


@pytest.mark.parametrize("num_envs", [3, 16])
def test_one_update_per_interval_for_any_number_of_envs(num_envs):
    agent = small_dqn(Match(), num_envs=num_envs, total_timesteps=2400, learning_starts=805)
    result = eqxrl.train(agent, KEY)
    assert result.state.learner.optimizer_state[0].count == 240 - 80
    assert np.isnan(result.metrics["loss"][0])  # missing during warm-up, not 0
    assert np.isfinite(result.metrics["loss"][-1])


def plan_at(agent, iteration):
    return jax.jit(lambda at: agent.plan_iteration(agent.init(KEY), at, KEY))(iteration)


def test_schedules_past_two_to_the_31_steps():
    agent = small_dqn(Match(), total_timesteps=1.6e10, num_envs=16, epsilon_anneal_time=1.6e10)
    due = plan_at(agent, 10_000_000)  # halfway
    assert due.plan.epsilon[0] == pytest.approx(0.525)
    assert due.learning_rates[0, 0] == pytest.approx(0.005, rel=1e-4)
    assert (due.updates.sum(), due.plan.syncs.sum()) == (80, 8)


def test_the_target_network_lags_until_a_sync():
    agent = small_dqn(Match(), learning_starts=0, target_update_interval=800)
    step, start = jax.jit(agent.step), jax.jit(agent.init)(KEY)
    first, _ = step(start, jnp.int32(0), KEY)
    assert differ(first.learner.network, start.learner.network)
    assert_identical(first.target_network, start.learner.network)
    second, _ = step(first, jnp.int32(1), KEY)
    assert_identical(second.target_network, second.learner.network)


def test_warm_up_runs_no_update_under_vmap_in_chunks():
    calls = []

    def network(observation_space, action_space, *, key):
        return eqxrl.nn.MLP([1, 2], "relu", key=key)

    class Watched(eqxrl.DQN):
        def compute_loss(self, *arguments):
            jax.debug.callback(lambda: calls.append(1))
            return super().compute_loss(*arguments)

    agent = Watched(Match(), total_timesteps=1500, learning_starts=1400, network=network)
    runs = eqxrl.run(agent, seeds=8)
    jax.effects_barrier()
    assert len(runs) == 8
    assert 10 <= len(calls) <= 10 * 8  # 10 updates a block; running both branches would make 150


@pytest.mark.slow
def test_learns_cartpole():
    agent = eqxrl.DQN(
        "CartPole-v1", total_timesteps=60_000, learning_starts=1000, epsilon_anneal_time=20_000
    )
    assert np.nanmax(eqxrl.train(agent, KEY, log_points=10).metrics["episode_return"]) > 100
