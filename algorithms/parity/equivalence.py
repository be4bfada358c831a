"""An equivalence test for two samples of learning curves.

Failing to find a difference proves nothing, so the burden is reversed: the whole interval of the
difference must lie inside a margin. The margin is fixed from the reference's curves alone.
"""

import math
from typing import NamedTuple

import numpy as np
import scipy.stats
from jaxtyping import Float

from eqxrl.stats import iqm

Curves = Float[np.ndarray, "seed tenth"]

SHARE_OF_RANGE = 0.05
CONFIDENCE = 0.90  # two one-sided tests, each at 5%
# At this many, two samples of the reference itself pass 9 times in 10, more with more seeds.
STANDARD_ERRORS = 4
_RESAMPLES = 10_000

SCORES = {"area": lambda curves: curves.mean(axis=1), "final": lambda curves: curves[:, -1]}


class Verdict(NamedTuple):
    score: str
    candidate: float
    reference: float
    low: float
    high: float
    margin: float
    margin_share: float
    """The margin as a share of the range of the reference's curve."""
    passed: bool


def compare_curves(candidate: Curves, reference: Curves) -> list[Verdict]:
    """A verdict on the IQM of the area under the curve, and one on that of the final return."""
    curve_range = float(np.ptp(iqm(reference)))
    verdicts = []
    for name, score in SCORES.items():
        ours, theirs = score(candidate), score(reference)
        margin = max(SHARE_OF_RANGE * curve_range, STANDARD_ERRORS * _noise(theirs, len(ours)))
        complete = np.isfinite([*ours, *theirs]).all()
        low, high = map(float, _difference_interval(ours, theirs) if complete else [math.nan] * 2)
        passed = -margin <= low and high <= margin
        figures = (float(iqm(ours)), float(iqm(theirs)), low, high)
        share = margin / curve_range if curve_range else math.nan
        verdicts.append(Verdict(name, *figures, margin, share, passed))
    return verdicts


def _noise(reference: Float[np.ndarray, " seed"], other_seeds: int) -> float:
    """The standard error of the difference in IQM, with the reference on both sides."""
    rng = np.random.default_rng(0)
    first, second = (rng.choice(reference, (n, _RESAMPLES)) for n in (len(reference), other_seeds))
    return float(np.std(iqm(first) - iqm(second)))


def _difference_interval(
    ours: Float[np.ndarray, " seed"], theirs: Float[np.ndarray, " other_seed"]
) -> tuple[float, float]:
    return scipy.stats.bootstrap(
        (ours, theirs),
        lambda ours, theirs, axis: iqm(ours, axis) - iqm(theirs, axis),
        n_resamples=_RESAMPLES,
        confidence_level=CONFIDENCE,
        method="percentile",
        rng=np.random.default_rng(0),
    ).confidence_interval
