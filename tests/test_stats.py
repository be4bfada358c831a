import numpy as np
import pytest
import scipy.stats

from eqxrl import InputError, stats

# Returns are often skewed, or split between seeds that learned and seeds that did not.
SHAPES = {
    "normal": lambda rng, size: rng.normal(size=size),
    "skewed": lambda rng, size: rng.lognormal(size=size),
    "split": lambda rng, size: rng.normal(size=size) + 6 * (rng.random(size) < 0.35),
}


def coverage(estimate, truth):
    return np.mean((estimate.low <= truth) & (truth <= estimate.high))


def test_worked_values():
    assert stats.iqm([1, 2, 4, 1000]) == stats.iqm({"a": [1, 1000], "b": [2, 4]}) == 3
    assert stats.iqm_interval({"a": [0, 1], "b": [2, 9]}) == (1.5, None, None)
    assert list(stats.normalize({"a": [-200, -100]}, {"a": (-200, 0)})["a"]) == [0, 0.5]
    better = stats.probability_of_improvement(
        {"a": [1, 3], "b": [5]}, {"a": [1, 2], "b": [-np.inf]}
    )
    assert better == ((2.5 / 4 + 1) / 2, None, None)


def test_the_gap_and_the_profile_on_worked_values():
    assert stats.optimality_gap([0.5, 3, -0.5, 1]) == ((0.5 + 0 + 1.5 + 0) / 4, None, None)
    assert stats.optimality_gap([0.5, 3], goal=2).value == 0.75
    profile = stats.performance_profile([0, 0.5, 0.5, 2], [-1, 0, 0.5, 1, 2])
    assert list(profile.value) == [1, 0.75, 0.25, 0.25, 0]  # strictly above
    uneven = {"a": [0, 0, 0], "b": [1]}  # each env counts alike
    assert stats.optimality_gap(uneven).value == 0.5
    assert stats.performance_profile(uneven, 0.5).value == 0.5


def test_the_gap_s_and_the_profile_s_intervals_cover_the_truth():
    rng = np.random.default_rng(0)
    samples = [dict(enumerate(rng.uniform(0, 2, (3, 6)))) for _ in range(200)]
    gaps = stats.Estimate(*np.transpose([stats.optimality_gap(each) for each in samples]))
    shares = stats.Estimate(*np.transpose([stats.performance_profile(x, 0.8) for x in samples]))
    assert 0.9 <= coverage(gaps, 0.25) <= 0.99
    assert 0.9 <= coverage(shares, 0.6) <= 0.99


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("seeds", [5, 8, 16])
def test_the_iqm_s_interval_covers_the_truth(shape, seeds):
    rng = np.random.default_rng(0)
    truth = stats.iqm(SHAPES[shape](rng, 10**6))
    assert 0.9 <= coverage(stats.iqm_interval(SHAPES[shape](rng, (seeds, 500))), truth) <= 0.99


def test_seeds_are_resampled_within_each_env():
    rng = np.random.default_rng(0)
    estimate = stats.iqm_interval({env: rng.normal(10 * env, 1, (5, 500)) for env in (-1, 0, 1)})
    assert 0.9 <= coverage(estimate, 0) <= 0.99
    assert np.mean(estimate.high - estimate.low) < 2  # pooled, it would be about 15


@pytest.mark.parametrize(
    ("shift", "spread", "envs", "seeds"),
    [(0, 1, 1, 5), (1, 1, 1, 5), (2.5, 1, 1, 5), (1, 1, 3, 5), (0, 10, 1, 5), (0, 10, 1, 50)],
)
def test_the_probability_s_interval_covers_the_truth(shift, spread, envs, seeds):
    rng, truth = np.random.default_rng(0), scipy.stats.norm.cdf(shift / np.hypot(1, spread))

    def draw(mean, spread, seeds):
        return dict(enumerate(rng.normal(mean, spread, (envs, seeds))))

    pairs = [(draw(shift, spread, 5), draw(0, 1, seeds)) for _ in range(300)]
    estimates = [stats.probability_of_improvement(*pair) for pair in pairs]
    assert coverage(stats.Estimate(*np.transpose(estimates)), truth) >= 0.92


def test_five_wins_are_no_certainty():
    value, low, high = stats.probability_of_improvement(range(5, 10), range(5))
    assert (value, high) == (1, 1)
    assert low == pytest.approx(5 / (5 + 1.96**2), abs=1e-4)


@pytest.mark.parametrize(
    "call",
    [
        lambda: stats.iqm_interval([]),
        lambda: stats.iqm_interval([1, np.nan]),
        lambda: stats.iqm_interval([1], confidence=95),
        lambda: stats.normalize({"a": [1]}, {}),
        lambda: stats.optimality_gap([1, -np.inf]),
        lambda: stats.optimality_gap([[1, 0]]),
        lambda: stats.performance_profile([1, np.nan], [0]),
        lambda: stats.performance_profile([1], []),
        lambda: stats.probability_of_improvement([1, np.nan], [1, 2]),
        lambda: stats.probability_of_improvement([[1, 0]], [[0, 1]]),
        lambda: stats.probability_of_improvement({"a": [1]}, {"b": [1]}),
    ],
)
def test_bad_scores_are_refused(call):
    with pytest.raises(InputError):
        call()


def test_a_gap_in_one_seed_s_curve_is_a_gap_in_the_band():
    curves = np.random.default_rng(0).normal(size=(8, 3))
    expected = np.array(stats.iqm_interval(curves))
    curves[2, 0] = expected[:, 0] = np.nan
    np.testing.assert_array_equal(stats.iqm_interval(curves), expected)
