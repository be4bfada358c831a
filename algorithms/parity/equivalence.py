"""Compare samples of learning curves: are they shown to be alike, shown to differ, or neither?

Failing to find a difference proves nothing, so a pass needs the whole interval of the difference
inside a margin. Failing to prove likeness proves nothing either, so a failure needs a difference
that is significant among all of the suite's comparisons.
"""

import itertools
import warnings
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import scipy.stats
from jaxtyping import Bool, Float, Shaped

from algorithms.parity.cases import CASES
from eqxrl.stats import iqm

Curves = Float[np.ndarray, "seed tenth"]
Samples = Float[np.ndarray, "seed *repeat tenth"]

SHARE_OF_RANGE = 0.05
CONFIDENCE = 0.90  # two one-sided tests, each at 5%
# Half of the 5% in which a sound suite may fail. The rest is left for timing, and for a test
# whose tails are only approximate.
FALSE_ALARMS = 0.025

SCORES = {"area": lambda curves: curves.mean(axis=-1), "final": lambda curves: curves[..., -1]}
# Always the whole suite's, so that a case gets the same verdict alone as among the others.
COMPARISONS = len(SCORES) * sum(1 if case.original is None else 3 for case in CASES.values())
RULE = (SHARE_OF_RANGE, CONFIDENCE, FALSE_ALARMS, list(SCORES), COMPARISONS)
"""All that a stored verdict was judged by."""


class Comparison(NamedTuple):
    score: str
    candidate: Float[np.ndarray, "*repeat"]
    reference: Float[np.ndarray, "*repeat"]
    low: Float[np.ndarray, "*repeat"]
    high: Float[np.ndarray, "*repeat"]
    margin: Float[np.ndarray, "*repeat"]
    adjusted_p: Float[np.ndarray, "*repeat"]
    """The p-value of no difference, times the number of comparisons (Bonferroni)."""
    significant: Bool[np.ndarray, "*repeat"]
    verdict: Shaped[np.ndarray, "*repeat"]
    """`pass`, `fail` or `inconclusive`."""


def curve_range(curves: Samples) -> Float[np.ndarray, "*repeat"]:
    return np.ptp(iqm(curves), axis=-1)


def compare_sides(curves: Mapping[str, Samples]) -> Iterator[tuple[tuple[str, str], Comparison]]:
    """Each side against each later one."""
    for ours, theirs in itertools.combinations(curves, 2):
        for comparison in compare_curves(curves[ours], curves[theirs]):
            yield (ours, theirs), comparison


def compare_curves(candidate: Samples, reference: Samples) -> list[Comparison]:
    """Compare the IQM of the area under the curve, and that of the final return."""
    margin = SHARE_OF_RANGE * curve_range(reference)
    comparisons = []
    for name, score in SCORES.items():
        ours, theirs = score(candidate), score(reference)
        low, high, p_value = _yuen(ours, theirs)
        adjusted_p = np.minimum(p_value * COMPARISONS, 1)
        significant = adjusted_p < FALSE_ALARMS
        diverged = ~np.isfinite(np.concatenate([ours, theirs])).all(axis=0)
        alike = (-margin <= low) & (high <= margin)
        verdict = np.select(
            [diverged, alike, significant], ["fail", "pass", "fail"], "inconclusive"
        )
        figures = (iqm(ours), iqm(theirs), low, high, margin, adjusted_p)
        comparisons.append(Comparison(name, *figures, significant, verdict))
    return comparisons


def _yuen(
    ours: Float[np.ndarray, "seed *repeat"], theirs: Float[np.ndarray, "other_seed *repeat"]
) -> tuple[Float[np.ndarray, "*repeat"], ...]:
    """The interval and p-value of a difference in IQM, by Yuen's test for trimmed means."""
    with warnings.catch_warnings():
        # Scores have no variance where most seeds reach an env's best return.
        warnings.simplefilter("ignore", RuntimeWarning)
        test: Any = scipy.stats.ttest_ind(ours, theirs, equal_var=False, trim=0.25)  # pyright: ignore[reportArgumentType]
        low, high = test.confidence_interval(CONFIDENCE)
    difference = iqm(ours) - iqm(theirs)
    low, high = (np.where(np.isnan(bound), difference, bound) for bound in (low, high))
    return low, high, np.where(difference == 0, 1.0, test.pvalue)
