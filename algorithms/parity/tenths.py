"""Reduce a run's episodes to the ten points at which curves are compared."""

import numpy as np
from jaxtyping import Float, Int, Real

from algorithms.parity.equivalence import Curves


def tenth_ends(iterations: int) -> Int[np.ndarray, " tenth"]:
    """How many iterations it takes to complete each tenth of training.

    Rounding down would lose the episodes that end on a tenth's last step. With a fixed length, as
    on Pendulum, that is one in every env, and the whole curve would lag.
    """
    return -(-np.arange(1, 11) * iterations // 10)


def mean_by_tenth(
    return_sums: Float[np.ndarray, "seed iteration"],
    episodes: Real[np.ndarray, "seed iteration"],
    ends: Int[np.ndarray, " tenth"],
) -> Curves:
    """The mean return of the episodes that ended in each tenth, or NaN where none did."""
    sums, counts = (
        np.diff(part.cumsum(axis=1, dtype=float)[:, ends - 1], axis=1, prepend=0)
        for part in (return_sums, episodes)
    )
    return sums / np.where(counts > 0, counts, np.nan)
