"""Tests of randomness. A `p` is the chance that a sound stream looks at least this odd.

Where many things are tested at once, it is the smallest chance times their number (Bonferroni).
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from jaxtyping import ArrayLike, Float, Shaped
from numpy.lib.stride_tricks import sliding_window_view
from scipy import stats


def p_of_many(chances: Sequence[float]) -> float:
    return float(np.minimum(1, np.min(chances) * len(chances)))


def p_of_extremes(values: Shaped[ArrayLike, "..."], distribution: Any) -> float:
    """Whether any of `values` lies too far out in either tail of `distribution`."""
    distinct = np.unique(values) if np.ndim(distribution.mean()) == 0 else values
    at_least = distribution.sf(distinct)
    if hasattr(distribution, "pmf"):
        at_least += distribution.pmf(distinct)
    least = np.min([distribution.cdf(distinct), at_least])
    return float(np.minimum(1, least * 2 * np.size(values)))


def p_uniform(uniform: Float[np.ndarray, "..."]) -> float:
    """The shape by Kolmogorov and Smirnov, and the centre and scale by sharper tests."""
    normal = _normal_scores(uniform).ravel()
    return p_of_many(
        [
            stats.kstest(normal, stats.norm.cdf).pvalue,  # pyright: ignore[reportAttributeAccessIssue]
            p_of_extremes(normal.sum(), stats.norm(scale=np.sqrt(normal.size))),
            p_of_extremes(np.square(normal).sum(), stats.chi2(normal.size)),
        ]
    )


def p_independent(uniform: Float[np.ndarray, "..."]) -> float:
    """Whether any two slices along any axis, such as two envs or two seeds, are correlated."""
    normal, chances = _normal_scores(uniform), []
    for axis in np.flatnonzero(np.array(normal.shape) > 1):
        slices = np.moveaxis(normal, axis, 0).reshape(normal.shape[axis], -1)
        products = slices @ slices.T / np.linalg.norm(slices, axis=1)
        # Projected on any independent direction, a standard normal vector is standard normal.
        chances.append(p_of_extremes(products[np.triu_indices(len(slices), 1)], stats.norm()))
    return p_of_many(chances)


def repeats(values: Shaped[np.ndarray, "..."], length: int) -> int:
    """How many runs of `length` values have occurred before. It finds reuse at any offset."""
    return duplicates(sliding_window_view(values.ravel(), length))


def duplicates(rows: Shaped[np.ndarray, "row column"]) -> int:
    return len(rows) - len({row.tobytes() for row in rows})


def _normal_scores(uniform: Float[np.ndarray, "*shape"]) -> Float[np.ndarray, "*shape"]:
    # A float32 draw can be exactly 0.
    return stats.norm.ppf(np.clip(uniform.astype(float), 2**-24, 1 - 2**-24))
