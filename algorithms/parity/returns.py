"""Level 2: over many seeds, both sides learn alike, and as PureJaxRL itself did."""

import sys
from typing import Any

import numpy as np

import eqxrl
from algorithms.parity.cases import Case
from algorithms.parity.equivalence import Curves, compare_curves
from algorithms.parity.linen_curves import linen_curves
from eqxrl.purejaxrl.make_train import agent_from_config

_PAIRS = [("eqxrl", "Linen"), ("eqxrl", "PureJaxRL"), ("Linen", "PureJaxRL")]


def check_case(case: Case, known_linen: Curves | None = None) -> dict[str, Any]:
    """Train both sides, or eqxrl alone where the reference's curves are known, and judge them."""
    linen = linen_curves(case) if known_linen is None else known_linen
    runs = eqxrl.run(agent_from_config(case.config), seeds=case.seeds, log_points=10)
    curves = {
        "eqxrl": np.array([run.metrics["episode_return"] for run in runs], float),
        "Linen": linen,
    }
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
        "steps": runs[0, 0].steps.tolist(),
        "curves": {side: np.round(values, 4).tolist() for side, values in curves.items()},
        "verdicts": verdicts,
    }
