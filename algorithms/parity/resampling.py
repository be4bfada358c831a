"""How often the verdict on returns is wrong, found by holding the reference against itself."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool

from algorithms.parity.equivalence import compare_sides, curve_range

REPEATS = 2000
SHIFTS = (0.0, 0.1, 0.2)
"""How far eqxrl's curves are lowered, as shares of the range of the reference's curve."""


class FailureRates(NamedTuple):
    sound_suite: float
    """How often any case fails although no side differs."""
    by_case: dict[str, list[float]]
    """How often each case fails at each of `SHIFTS`."""


def failure_rates(cases: Mapping[str, Mapping[str, Any]]) -> FailureRates:
    """From each case's curves by side. Of eqxrl's, only their number is used."""
    rng = np.random.default_rng(0)
    any_failed, by_case = np.zeros(REPEATS, bool), {}
    for name, curves in cases.items():
        reference = np.concatenate([x for side, x in curves.items() if side != "eqxrl"])
        drawn = {side: rng.choice(reference, (len(x), REPEATS)) for side, x in curves.items()}
        failed = [
            _fails(drawn | {"eqxrl": drawn["eqxrl"] - shift * curve_range(reference)})
            for shift in SHIFTS
        ]
        any_failed |= failed[0]
        by_case[name] = [float(each.mean()) for each in failed]
    return FailureRates(float(any_failed.mean()), by_case)


def _fails(curves: Mapping[str, Any]) -> Bool[np.ndarray, " repeat"]:
    return np.any([each.verdict == "fail" for _, each in compare_sides(curves)], axis=0)
