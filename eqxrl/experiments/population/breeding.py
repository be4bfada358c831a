"""Which members of a population copy which, and how their settings then change."""

import math
from collections.abc import Iterator

import numpy as np
from jaxtyping import Float

from eqxrl.experiments.sweeps.search import tidy
from eqxrl.settings.converting import Limits

_SHARE = 0.25  # of a population, at each end
_REDRAW_CHANCE = 0.25
_FACTORS = (0.8, 1.2)


def copies(
    scores: Float[np.ndarray, " member"], rng: np.random.Generator
) -> Iterator[tuple[int, int]]:
    """Pairs of a member and the one that it copies. None is on both sides.

    A score of NaN is unknown, and that member is left alone. One of −∞ is always replaced.
    """
    known = np.flatnonzero(~np.isnan(scores))
    order = known[np.argsort(-scores[known], kind="stable")]
    count = min(math.ceil(_SHARE * len(order)), len(order) // 2)
    best = [member for member in order[:count] if scores[member] > -np.inf]
    for place, member in enumerate(order):
        if best and (place >= len(order) - count or scores[member] == -np.inf):
            model = best[rng.integers(len(best))]
            if scores[model] > scores[member]:
                yield int(member), int(model)


def varied(value: float, drawn: list[float], limits: Limits, rng: np.random.Generator) -> float:
    """One of the values that the population began with, or else this one a fifth up or down."""
    if rng.random() < _REDRAW_CHANCE:
        return drawn[rng.integers(len(drawn))]
    moved = value * _FACTORS[rng.integers(2)]
    ahead = (limits.at_most,) if moved > value else (limits.above, limits.at_least)
    for bound in (limit for limit in ahead if limit is not None):
        if min(value, moved) <= bound <= max(value, moved):  # a discount of 0.99 becomes 0.995
            moved = (value + bound) / 2
    return tidy(moved, whole=False)
