import distrax
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

import eqxrl
from eqxrl import Box, blocks
from eqxrl.blocks.actions import to_env_action
from eqxrl.blocks.rollout import ResetPool
from tests.helpers import KEY, assert_identical, pick
from tests.toy_envs import Match, Plateau

INT32 = st.integers(1, 2**31 - 1)


def test_sixteen_envs_sync_eight_times_in_4000_steps():
    clocks = [blocks.Clock(jnp.int32(iteration), 50, 16) for iteration in range(5)]
    assert sum(clock.events(500).sum() for clock in clocks) == 8


@settings(max_examples=15)
@given(
    st.integers(0, 2**31 - 2),
    st.integers(1, 5000),
    INT32 | st.integers(1, 99),
    st.integers(0, 2**40),
)
@example(2**31 - 2, 4096, 2**31 - 1, 0)
@example(2, 3, 7, 31)
def test_the_clock_agrees_with_unbounded_integers(iteration, num_envs, every, after):
    clock, first = blocks.Clock(jnp.int32(iteration), 4, num_envs), 4 * iteration
    events = jax.jit(lambda clock: clock.events(every, after))(clock)
    edges = [max((first + step) * num_envs, after) // every for step in range(5)]
    assert list(events) == list(np.diff(edges))


@settings(max_examples=6)
@given(st.integers(4, 14), st.integers(1, 4), st.integers(1, 9))
@example(10, 3, 4)
def test_replay_samples_exactly_the_latest_whole_transitions(capacity, num_envs, inserts):
    @jax.jit
    def fill_and_sample():
        numbers = jnp.arange(1, inserts * num_envs + 1).reshape(inserts, num_envs)
        replay = blocks.Replay.init({"obs": numbers[0], "next_obs": numbers[0]}, capacity)

        def step(replay, inputs):
            batch, indices = inputs
            replay = replay.add({"obs": batch, "next_obs": -batch})
            return replay, replay.take(indices[0])

        return jax.lax.scan(step, replay, (numbers, replay.draw_ahead(KEY, inserts, (1, 400))))[1]

    samples = jax.device_get(fill_and_sample())
    np.testing.assert_array_equal(samples["obs"], -samples["next_obs"])
    for step, sampled in enumerate(samples["obs"]):
        written = list(range(1, (step + 1) * num_envs + 1))
        assert set(sampled) == set(written[-(capacity // num_envs * num_envs) :])


@pytest.mark.parametrize("size", [1, 12, 2**14, 2**14 + 4])
def test_each_epoch_is_a_fresh_permutation(size):
    epochs = np.asarray(blocks.minibatch_indices(KEY, size, min(size, 4), 3)).reshape(3, size)
    np.testing.assert_array_equal(np.sort(epochs), [np.arange(size)] * 3)
    assert size == 1 or len({tuple(epoch) for epoch in epochs}) == 3


def test_permutations_are_uniform():
    orders = np.asarray(blocks.minibatch_indices(KEY, 3, 1, 6000))
    _, counts = np.unique(orders, axis=0, return_counts=True)
    np.testing.assert_allclose(counts, [1000] * 6, rtol=0.1)


@pytest.mark.parametrize(
    ("distribution", "mean", "variance"),
    [
        (lambda: distrax.Categorical(probs=jnp.array([0.2, 0.0, 0.8])), 1.6, 0.64),
        (lambda: distrax.Independent(distrax.Normal(jnp.full(2, 3.0), 2.0), 1), 3, 4),
        (lambda: distrax.Laplace(1.0, 1.0), 1, 2),
    ],
)
def test_noise_drawn_ahead_gives_the_distribution(distribution, mean, variance):
    noise = blocks.draw_action_noise(distribution(), KEY, (20_000,))
    samples = jax.vmap(lambda noise: blocks.sample_with_noise(distribution(), noise))(noise)
    assert (samples.mean(), samples.var()) == pytest.approx((mean, variance), rel=0.05)


@pytest.mark.parametrize(
    ("obs", "shares"),
    [
        (0.0, [0.1, 0.1, 0.1, 0.7]),
        ({"action_mask": np.array([1, 0, 1, 0], bool)}, [0.2, 0, 0.8, 0]),
    ],
)
def test_epsilon_greedy_shares(obs, shares):
    def choose(noise):
        return blocks.epsilon_greedy(jnp.arange(4.0), obs, 0.4, noise)

    actions = jax.vmap(choose)(blocks.draw_exploration(KEY, (20_000,)))
    np.testing.assert_allclose(np.bincount(actions, minlength=4) / 20_000, shares, rtol=0.06)


def test_a_mask_of_the_wrong_shape_is_refused():
    with pytest.raises(eqxrl.InputError, match=r"shape \(3,\).*need \(4,\)"):
        blocks.greedy(jnp.zeros(4), {"action_mask": jnp.ones(3, bool)})


def test_continuous_actions_are_offsets_from_the_midpoint():
    space = Box([1, 1, 1, -np.inf, 2], [9, 9, 9, np.inf, np.inf])
    action = to_env_action(space, jnp.array([0.0, 1.0, -70.0, 3.0, 1.0]))
    assert list(action) == [5, 6, 1, 3, 3]


def roll_out(env, num_steps):
    def step(envs, chance):
        envs, *outputs = envs.step(env, jnp.zeros(3, int), chance)
        return envs, outputs

    def roll_out():
        envs = blocks.EnvBatch.reset(env, KEY, 3)
        return jax.lax.scan(step, envs, envs.draw_randomness(env, jax.random.key(1), num_steps))[1]

    return jax.device_get(jax.jit(roll_out)())


def test_a_rollout_keeps_final_observations_and_counts_episodes():
    rollout, episodes = roll_out(Plateau(), 6)
    assert list(rollout.obs[:, 0, 0]) == [0, 1, 1, 0, 1, 1]
    assert (rollout.next_obs == 1).all()
    assert list(episodes.ended[:, 0]) == [False, False, True] * 2
    assert set(episodes.returns[episodes.ended]) == {2}
    assert set(episodes.lengths[episodes.ended]) == {3}


def test_a_reward_of_shape_one_does_not_broadcast():
    rollout, _ = roll_out(Match(), 2)
    assert (rollout.reward.shape, rollout.reward.dtype) == ((2, 3), np.float32)


def test_starts_differ_whether_drawn_ahead_or_not(monkeypatch):
    env = eqxrl.make_env("CartPole-v1", max_steps_in_episode=1)
    ahead = roll_out(env, 5)
    assert len(np.unique(ahead[0].obs[..., 0])) == 15
    monkeypatch.setattr("eqxrl.blocks.rollout._LARGEST_RESET_DRAWN_AHEAD", 0)
    assert len(np.unique(roll_out(env, 5)[0].obs[..., 0])) == 15


def test_a_pool_gives_each_start_once_and_resets_only_when_it_runs_out():
    resets = []

    class Numbered(Match):
        def reset(self, key):
            start = jax.random.uniform(key)
            jax.debug.callback(resets.append, start)
            return start, ()

    def hand_out(key):
        def step(pool, key):
            needed = jax.random.bernoulli(key, 0.1, (8,))
            pool, (starts, _) = pool.hand_out(Numbered(), needed, key)
            return pool, jnp.where(needed, starts, jnp.nan)

        return jax.lax.scan(step, ResetPool.empty((jnp.zeros(8), ())), jax.random.split(key, 100))[
            1
        ]

    starts = np.asarray(jax.jit(jax.vmap(hand_out))(jax.random.split(KEY)))
    jax.effects_barrier()
    given = starts[~np.isnan(starts)]
    assert len(set(given)) == len(given) > 100
    assert set(given) <= {np.float32(start) for start in resets}
    assert len(resets) < 3 * len(given)  # at every step it would be ten times


def descend(learner, lr, max_grad_norm=jnp.inf):
    def loss(network):
        return 3 * network.weight.sum() + 4 * network.bias.sum(), {}

    return learner.update(loss, lr, max_grad_norm)


@pytest.mark.parametrize("backend", ["cpu", "gpu"])  # each has its own form of the norm
@pytest.mark.parametrize("elementwise", [False, True])
@pytest.mark.parametrize("optimizer", [optax.sgd, optax.inject_hyperparams(optax.sgd)])
def test_a_learner_clips_by_the_global_norm_and_follows_the_rate(
    monkeypatch, optimizer, elementwise, backend
):
    monkeypatch.setattr(jax, "default_backend", lambda: backend)
    layer = eqxrl.nn.Dense(1, 1, key=KEY, init=jax.nn.initializers.zeros)
    learner, metrics = descend(
        blocks.Learner.init(layer, optimizer, elementwise=elementwise), 0.1, 1.0
    )
    assert metrics["grad_norm"] == pytest.approx(5)
    network = descend(learner, 0.01)[0].network.unpack()
    assert (network.weight[0, 0], network.bias[0]) == pytest.approx((-0.09, -0.12))


@pytest.mark.parametrize(("capacity", "bits"), [(128, 8), (130, 16), (2**15, 16), (2**15 + 2, 32)])
def test_narrow_indices_reach_every_slot(capacity, bits):
    replay = blocks.Replay.init(jnp.zeros(2, int), capacity).add(jnp.arange(capacity))
    [[indices]] = replay.draw_ahead(KEY, 1, (1, 20 * capacity))
    assert indices.dtype == f"int{bits}"
    assert set(np.asarray(replay.take(indices))) == set(range(capacity))


def test_a_buffer_samples_what_was_added_and_takes_only_whole_vector_steps():
    number, no = jnp.arange(14.0), jnp.zeros(14, bool)
    steps = blocks.Transition(number, number, number, number + 1, no, no)
    replay = blocks.Replay.init(pick(steps, slice(2)), 10)
    few = replay.add(pick(steps, slice(4))).sample(KEY, 200, gamma=0.5)
    assert (set(few.obs.tolist()), few.discount) == ({0, 1, 2, 3}, 0.5)
    assert set(replay.add(steps).sample(KEY, 200).obs.tolist()) == set(range(4, 14))
    with pytest.raises(eqxrl.InputError, match="a multiple of num_envs=2 transitions, not 3"):
        replay.add(pick(steps, slice(3)))


def test_a_target_moves_by_tau_in_its_float_arrays_alone():
    moved = blocks.move_towards(
        (jnp.array(0.0), jnp.array(3)), (jnp.array(8.0), jnp.array(3)), 0.25
    )
    assert eqx.tree_equal(moved, (jnp.array(2.0), jnp.array(3)))
    assert_identical(blocks.move_towards(jnp.array(0.1), jnp.array(0.7), 1.0), jnp.array(0.7))


@pytest.mark.parametrize("added", [3, 7, 2**31 + 5, 2**32 - 1])
def test_a_buffer_begins_an_iteration_with_its_position_and_its_count_small(added):
    replay = blocks.Replay.init(jnp.zeros(2), 14)
    replay = eqx.tree_at(lambda replay: replay.added, replay, jnp.uint32(added).astype(jnp.int32))
    for each in (replay, replay.for_iteration(jnp.int32(0))):
        assert (each.position, each.filled) == (added % 7 * 2, min(added, 7) * 2)
    assert 0 <= replay.for_iteration(jnp.int32(0)).added < 14


def test_runs_at_other_iterations_keep_their_own_positions():
    def position(added, iteration):
        replay = eqx.tree_at(lambda x: x.added, blocks.Replay.init(jnp.zeros(2), 14), added)
        return replay.for_iteration(iteration).position

    counts = jnp.array([1, 3], jnp.int32)
    assert jax.vmap(position)(counts, counts).tolist() == [2, 6]
    # With `out_axes=None`, `vmap` refuses a result that has an axis of runs.
    assert jax.vmap(position, (0, None), None)(jnp.full(2, 3, jnp.int32), counts[0]) == 6


def test_a_buffer_refuses_values_that_its_dtype_would_truncate():
    with pytest.raises(eqxrl.InputError, match="built for int32, and cannot hold float32"):
        blocks.Replay.init(jnp.zeros(2, jnp.int32), 4).add(jnp.full(2, 0.5))
