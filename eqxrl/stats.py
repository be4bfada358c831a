"""Statistics over seeds, after Agarwal et al. (2021)."""

from typing import NamedTuple

import numpy as np
import scipy  # loads scipy.stats, which is slow to import, on first use
from jaxtyping import Float
from numpy.typing import ArrayLike

FEWEST_SEEDS = 5


class Estimate(NamedTuple):
    """A value and its confidence interval. The bounds are `None` with too few seeds."""

    value: Float[np.ndarray, "..."]
    low: Float[np.ndarray, "..."] | None
    high: Float[np.ndarray, "..."] | None


def iqm(scores: ArrayLike, axis: int = 0) -> Float[np.ndarray, "..."]:
    """The interquartile mean: the mean of the middle half."""
    return np.asarray(scipy.stats.trim_mean(np.asarray(scores, float), 0.25, axis=axis))


def iqm_interval(scores: ArrayLike, *, confidence: float = 0.95) -> Estimate:
    """The IQM over the first axis, with a bootstrap interval."""
    scores = np.asarray(scores, float)
    if len(scores) < FEWEST_SEEDS:
        return Estimate(iqm(scores), None, None)
    result = scipy.stats.bootstrap(
        (scores,),
        iqm,
        n_resamples=2000,
        batch=100,
        confidence_level=confidence,
        method="percentile",
        rng=np.random.default_rng(0),
    )
    return Estimate(iqm(scores), *map(np.asarray, result.confidence_interval))
