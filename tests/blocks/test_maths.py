"""The blocks' arithmetic, under strict dtype and rank promotion."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

from eqxrl import Box, Discrete, blocks
from eqxrl.blocks.normalizers import RunningMoments


@pytest.fixture(autouse=True, scope="module")
def strict():
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        yield


def floats(shape, bound=10):
    return hnp.arrays(np.float32, shape, elements=st.floats(-bound, bound, width=32))


def test_td_target():
    reward, value = jnp.array([2.0, 2.0]), jnp.array([10.0, jnp.inf])
    np.testing.assert_allclose(
        blocks.td_target(reward, value, jnp.array([False, True]), 0.9), [11, 2]
    )


def gae(reward, value, next_value, terminal, ended, gamma, decay):
    ends = {"terminal": terminal, "ended": ended}
    return blocks.gae(reward, value, next_value, **ends, gamma=gamma, trace_lambda=decay)


def test_gae_worked_values():
    never = jnp.zeros(2, bool)
    reward, value, next_value = jnp.array([[1.0, 2.0], [0.5, 1.0], [1.0, 4.0]])
    advantage = gae(reward, value, next_value, never, never, 0.5, 0.5)
    np.testing.assert_allclose(advantage, [1 + 0.25 * 3, 3])


def test_no_trace_leaks_across_a_truncation():
    zeros, ended = jnp.zeros(2), jnp.array([True, False])
    advantage = gae(jnp.array([1.0, 100.0]), zeros, zeros, jnp.zeros(2, bool), ended, 0.9, 0.9)
    np.testing.assert_allclose(advantage, [1, 100])


@given(floats((3, 8)), hnp.arrays(bool, (2, 8)), st.floats(0, 1), st.floats(0, 1))
def test_gae_is_the_discounted_sum_of_errors_within_an_episode(numbers, flags, gamma, decay):
    (reward, value, next_value), terminal, ended = numbers, flags[0], flags.any(axis=0)
    errors = reward + gamma * next_value * ~terminal - value
    expected = []
    for start in range(8):
        last = next((step for step in range(start, 8) if ended[step]), 7)
        expected.append(
            sum((gamma * decay) ** k * errors[start + k] for k in range(last + 1 - start))
        )
    advantage = jax.jit(gae)(reward, value, next_value, terminal, ended, gamma, decay)
    np.testing.assert_allclose(advantage, expected, atol=1e-3)


def test_explained_variance():
    target = jnp.array([0.0, 2.0])
    assert blocks.explained_variance(target + 5, target) == 1
    assert blocks.explained_variance(target / 2, target) == 0.75
    assert np.isnan(blocks.explained_variance(target, jnp.ones(2)))


def test_running_variance_does_not_drift():
    moments = RunningMoments.init()
    for _ in range(100):
        moments = moments.update(jnp.array([0.0, 2.0]))
    assert (moments.mean, moments.variance) == pytest.approx((1, 1), abs=1e-4)


@given(floats((12, 2)), st.sampled_from([1, 3, 12]), st.sampled_from([0, 1000]))
def test_running_moments_are_those_of_all_samples(samples, size, offset):
    samples, moments = samples + np.float32(offset), RunningMoments.init((2,))
    for batch in samples.reshape(-1, size, 2):
        moments = jax.jit(RunningMoments.update)(moments, batch)
    np.testing.assert_allclose(moments.mean, samples.mean(0, float), rtol=1e-5, atol=1e-4)
    np.testing.assert_allclose(moments.variance, samples.var(0, float), rtol=1e-3, atol=1e-5)


def moments_of(batches):
    def update(moments, batch):
        return moments.update(batch), None

    return jax.lax.scan(update, RunningMoments.init(batches.shape[2:]), batches)[0]


def test_the_mean_follows_data_far_from_zero():
    """Late in the drift, a batch moves the mean by a hundredth of float32's spacing there."""
    samples = (1e6 + np.linspace(0, 20, 60_000)).astype(np.float32)
    moments = moments_of(samples.reshape(-1, 3))
    assert moments.mean == pytest.approx(1e6 + 10, abs=0.07)
    assert moments.variance == pytest.approx(20**2 / 12, rel=1e-3)


@pytest.mark.parametrize("constant", [0, 0.1, -7e5])
def test_an_entry_that_never_varied_is_not_scaled_and_others_are_clipped(constant):
    varying = np.tile(np.float32([-1, 0, 1]), (500, 1))
    moments = moments_of(np.stack([np.full_like(varying, constant), varying], axis=-1))
    seen = jax.vmap(moments.standardize)(np.float32([[constant + 0.5, 1], [constant - 99, 99]]))
    np.testing.assert_allclose(seen, [[0.5, 1.5**0.5], [-10, 10]], rtol=1e-4)


def test_only_numeric_leaves_are_standardised():
    space = {"action_mask": Box(0, 1, (2,), np.int8), "cell": Discrete(9), "x": Box(0, 9, ())}
    batch = {"action_mask": jnp.eye(2, dtype="int8"), "cell": jnp.array([3, 5])}
    batch["x"] = jnp.array([4.0, 8.0])
    scaled = blocks.ObservationNormalizer(space).update(batch)(batch)
    np.testing.assert_allclose(scaled["x"], [-1, 1], atol=1e-3)
    assert scaled["cell"] is batch["cell"]
    assert scaled["action_mask"] is batch["action_mask"]


def test_rewards_are_scaled_by_the_spread_of_discounted_returns():
    """The first env's last reward counts for its own episode, and not for the next."""
    rewards, ended = np.float32([[2, 4], [2, 2], [1, 2]]), np.bool_([[0, 0], [1, 0], [0, 0]])
    _, scaled = blocks.RewardNormalizer.init(2).scale(jnp.array(rewards), jnp.array(ended), 0.5)
    returns = np.array([[2, 4], [3, 4], [1, 4]])
    spreads = [[returns[: step + 1].std()] for step in range(3)]
    np.testing.assert_allclose(scaled, rewards / spreads, rtol=1e-5)
