"""Level 2: over many seeds, both sides learn alike, and as PureJaxRL itself did."""

import sys
from typing import Any

import numpy as np

import eqxrl
from algorithms.parity.cases import Case
from algorithms.parity.equivalence import Curves, compare_curves
from algorithms.parity.linen_curves import linen_curves
from algorithms.parity.tenths import mean_by_tenth, tenth_ends
from eqxrl.purejaxrl.make_train import agent_from_config

_PAIRS = [("eqxrl", "Linen"), ("eqxrl", "PureJaxRL"), ("Linen", "PureJaxRL")]
_LOG_POINTS = 10_000  # one for each iteration, or so many that their rounding does not show


def check_case(case: Case, known_linen: Curves | None = None) -> dict[str, Any]:
    """Train both sides, or eqxrl alone where the reference's curves are known, and judge them."""
    linen = linen_curves(case) if known_linen is None else known_linen
    runs = eqxrl.run(agent_from_config(case.config), seeds=case.seeds, log_points=_LOG_POINTS)
    means, episodes = (
        np.array([run.metrics[name] for run in runs]) for name in ("episode_return", "episodes")
    )
    sums = np.where(episodes > 0, means * episodes, 0)
    curves = {"eqxrl": mean_by_tenth(sums, episodes), "Linen": linen}
    if case.original is not None:
        curves["PureJaxRL"] = case.original
    for side, values in curves.items():
        if np.isnan(values).any():
            print(
                f"{side} ended no episode in some tenth, which fails: train for longer.",
                file=sys.stderr,
            )
    verdicts = [
        {"sides": [ours, theirs], **verdict._asdict()}
        for ours, theirs in _PAIRS
        if theirs in curves
        for verdict in compare_curves(curves[ours], curves[theirs])
    ]
    return {
        "config": case.config,
        "steps": runs[0, 0].steps[tenth_ends(sums.shape[1]) - 1].tolist(),
        "curves": {side: np.round(values, 4).tolist() for side, values in curves.items()},
        "verdicts": verdicts,
    }
