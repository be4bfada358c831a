"""Statistics over seeds, after Agarwal et al. (2021).

```python
value, low, high = eqxrl.stats.iqm_interval([480, 500, 310, 495, 500])
```

Pass one score per seed or, for several envs, a dict from each env to its seeds' scores. The IQM
functions also take curves of shape (seed, point), and give a result for each point.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import scipy  # loads scipy.stats, which is slow to import, on first use
from jaxtyping import Float
from numpy.typing import ArrayLike

from eqxrl.errors import InputError

__all__ = [
    "FEWEST_SEEDS",
    "Estimate",
    "iqm",
    "iqm_interval",
    "normalize",
    "optimality_gap",
    "performance_profile",
    "probability_of_improvement",
]

FEWEST_SEEDS = 5
"""The number of seeds that a confidence interval needs."""
_RESAMPLES = 2000

Scores = ArrayLike | Mapping[Any, ArrayLike]
Strata = Sequence[Float[np.ndarray, "seed ..."]]


class Estimate(NamedTuple):
    """A value and its confidence interval. The bounds are `None` with too few seeds."""

    value: Float[np.ndarray, "..."]
    low: Float[np.ndarray, "..."] | None
    high: Float[np.ndarray, "..."] | None


def iqm(scores: Scores, axis: int = 0) -> Float[np.ndarray, "..."]:
    """The interquartile mean: the mean of the middle half."""
    if isinstance(scores, Mapping):
        scores = np.concatenate(list(scores.values()), axis)
    scores = np.asarray(scores, float)
    trimmed = scipy.stats.trim_mean(scores, 0.25, axis=axis)  # which may trim a NaN as the largest
    return np.where(np.isnan(scores).any(axis), np.nan, trimmed)


def iqm_interval(scores: Scores, *, confidence: float = 0.95) -> Estimate:
    """The IQM over seeds, the first axis, with a bootstrap interval.

    For several envs, `normalize` the scores first. The IQM then pools all envs, and seeds are
    resampled within each env. The percentile interval is widened by Student's t, because the plain
    bootstrap is too narrow with few seeds.

    A point of a curve is NaN if it is NaN for any seed, for example because no episode ended.
    """
    strata = list(_by_env(scores, confidence, curves_allowed=True).values())
    return _bootstrap(strata, lambda each, axis: iqm(np.concatenate(each, axis), axis), confidence)


def optimality_gap(scores: Scores, *, goal: float = 1.0, confidence: float = 0.95) -> Estimate:
    """How far a normalised score falls short of `goal` on average: mean(max(goal − score, 0)).

    Lower is better, and a score above the goal does not offset one below it. Envs are weighted
    equally, however many seeds each has. The interval is a bootstrap, as in `iqm_interval`.
    """
    shortfalls = [np.maximum(goal - each, 0) for each in _by_env(scores, confidence).values()]
    if not all(np.isfinite(each).all() for each in shortfalls):
        raise InputError("The optimality gap needs a finite goal, and no score of minus infinity.")
    return _bootstrap(shortfalls, _mean_over_envs, confidence)


def performance_profile(
    scores: Scores, thresholds: ArrayLike, *, confidence: float = 0.95
) -> Estimate:
    """For each threshold, the share of runs whose normalised score is strictly above it.

    Envs are weighted equally, however many seeds each has. Each threshold has its own bootstrap
    interval, which has zero width if each env's seeds all lie on one side of the threshold.
    """
    thresholds = np.asarray(thresholds, float)
    if not thresholds.size or np.isnan(thresholds).any():
        raise InputError("A performance profile needs one threshold or more, and none may be NaN.")
    above = [np.greater.outer(each, thresholds) for each in _by_env(scores, confidence).values()]
    return _bootstrap([each.astype(float) for each in above], _mean_over_envs, confidence)


def probability_of_improvement(
    scores: Scores, baseline: Scores, *, confidence: float = 0.95
) -> Estimate:
    """P(a seed beats a seed of the baseline), averaged over envs. A tie is half a win.

    The interval is Wilson's for a proportion, counting one trial per seed of the method with fewer
    seeds. This bounds the variance for any distribution of scores, so it errs on the wide side. A
    bootstrap would claim certainty whenever a few seeds all win.
    """
    ours, theirs = _by_env(scores, confidence), _by_env(baseline, confidence)
    if ours.keys() != theirs.keys():
        raise InputError(f"The scores are for {list(ours)}, and the baseline's for {list(theirs)}.")
    pairs = [(ours[env], theirs[env]) for env in ours]
    wins = [scipy.stats.mannwhitneyu(x, y, method="asymptotic").statistic for x, y in pairs]
    m, n = np.array([(len(x), len(y)) for x, y in pairs]).T
    value = np.mean(wins / (m * n))
    if min(*m, *n) < FEWEST_SEEDS:
        return Estimate(np.asarray(value), None, None)
    trials = len(pairs) ** 2 / np.sum(1 / np.minimum(m, n))

    def distance_from_bound(p: float) -> float:
        deviation = math.sqrt(p * (1 - p) / trials)
        return abs(value - p) - scipy.stats.norm.ppf((1 + confidence) / 2) * deviation

    inside = float(np.clip(value, 1e-9, 1 - 1e-9))
    low, high = (scipy.optimize.brentq(distance_from_bound, inside, edge) for edge in (0.0, 1.0))
    return Estimate(*map(np.asarray, (value, low, high)))


def normalize(
    scores: Mapping[Any, ArrayLike], references: Mapping[Any, Sequence[float]]
) -> dict[Any, Float[np.ndarray, " seed"]]:
    """Scale each env's scores so that its two `references`, a poor and a good one, are 0 and 1."""
    normalized = {}
    for env, values in scores.items():
        poor, good = references.get(env, (0, 0))
        if not -math.inf < poor < good < math.inf:
            raise InputError(f"{env} needs two reference scores, the poor one first.")
        normalized[env] = (np.asarray(values, float) - poor) / (good - poor)
    return normalized


def _mean_over_envs(strata: Strata, axis: int) -> Float[np.ndarray, "..."]:
    return np.asarray(np.mean([each.mean(axis) for each in strata], axis=0))


def _bootstrap(
    strata: Strata, statistic: Callable[[Strata, int], Float[np.ndarray, "..."]], confidence: float
) -> Estimate:
    """`statistic` takes each env's scores, and the axis of their seeds."""
    value, sizes = statistic(strata, 0), list(map(len, strata))
    if min(sizes) < FEWEST_SEEDS:
        return Estimate(value, None, None)
    student = scipy.stats.t.ppf((1 + confidence) / 2, sum(sizes) - len(sizes))
    tail = scipy.stats.norm.sf(student * math.sqrt(min(sizes) / (min(sizes) - 1)))
    result = scipy.stats.bootstrap(
        [np.where(np.isnan(each), 0, each) for each in strata],  # scipy warns of NaN
        lambda *strata, axis: statistic(strata, axis),
        n_resamples=_RESAMPLES,
        batch=max(1, 2**21 // sum(each.size for each in strata)),
        confidence_level=1 - 2 * tail,
        method="percentile",
        rng=np.random.default_rng(0),
    )
    low, high = (np.where(np.isnan(value), np.nan, x) for x in result.confidence_interval)
    return Estimate(value, low, high)


def _by_env(
    scores: Scores, confidence: float, *, curves_allowed: bool = False
) -> dict[Any, Float[np.ndarray, "seed ..."]]:
    if not 0 < confidence < 1:
        raise InputError(f"confidence={confidence}: must be between 0 and 1.")
    by_env = scores if isinstance(scores, Mapping) else {"one env": scores}
    arrays = {env: np.asarray(values, float) for env, values in by_env.items()}
    if not arrays or not all(each.ndim and len(each) for each in arrays.values()):
        raise InputError("Scores must hold a value per seed, for one seed or more.")
    if not curves_allowed and any(each.ndim > 1 for each in arrays.values()):
        raise InputError("Scores must be one number per seed. For several envs, give a dict.")
    if any(np.isnan(each).any() for each in arrays.values() if each.ndim == 1):
        raise InputError("A score is NaN. Leave that seed out, or give it the worst score.")
    return arrays
