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
def test_running_moments_are_those_of_all_samples_and_the_prior(samples, size, offset):
    samples, moments = samples + np.float32(offset), RunningMoments.init((2,))
    for batch in samples.reshape(-1, size, 2):
        moments = jax.jit(RunningMoments.update)(moments, batch)
    points, weights = np.vstack([samples, [[-1, -1], [1, 1]]]), [1] * 12 + [5e-5] * 2
    mean = np.average(points, axis=0, weights=weights)
    np.testing.assert_allclose(moments.mean, mean, rtol=1e-5, atol=1e-4)
    variance = np.average((points - mean) ** 2, axis=0, weights=weights)
    np.testing.assert_allclose(moments.variance, variance, rtol=1e-3, atol=1e-5)


def test_only_numeric_leaves_are_standardised():
    space = {"action_mask": Box(0, 1, (2,), np.int8), "cell": Discrete(9), "x": Box(0, 9, ())}
    batch = {"action_mask": jnp.eye(2, dtype="int8"), "cell": jnp.array([3, 5])}
    batch["x"] = jnp.array([4.0, 8.0])
    scaled = blocks.ObservationNormalizer(space).update(batch)(batch)
    np.testing.assert_allclose(scaled["x"], [-1, 1], atol=1e-3)
    assert scaled["cell"] is batch["cell"]
    assert scaled["action_mask"] is batch["action_mask"]


def test_rewards_are_scaled_by_the_spread_of_discounted_returns():
    rewards, ended = jnp.array([[0.0, 4.0], [2.0, 2.0]]), jnp.array([[0, 0], [1, 0]], bool)
    _, scaled = blocks.RewardNormalizer.init(2).scale(rewards, ended, 0.5)
    np.testing.assert_allclose(scaled, [[0, 2], [2 / np.std([0, 4, 2, 4])] * 2], rtol=1e-3)
