"""Over many seeds, both sides learn alike, and as PureJaxRL itself did."""

import sys
from typing import Any

import numpy as np

import eqxrl
from algorithms.parity.cases import Case
from algorithms.parity.equivalence import Curves, compare_sides
from algorithms.parity.linen_curves import linen_curves
from algorithms.parity.tenths import mean_by_tenth, tenth_ends
from eqxrl.purejaxrl.make_train import agent_from_config


def check_case(case: Case, known_linen: Curves | None = None) -> dict[str, Any]:
    """Train both sides, or eqxrl alone where the reference's curves are known, and judge them."""
    agent = agent_from_config(case.config)
    ends = tenth_ends(agent.iterations)
    steps = ends * agent.steps_per_iteration  # for both sides, whose iterations differ in DQN
    linen = linen_curves(case, steps) if known_linen is None else known_linen
    runs = eqxrl.run(agent, seeds=case.seeds, log_points=agent.iterations)
    means, episodes = (
        np.array([run.metrics[name] for run in runs]) for name in ("episode_return", "episodes")
    )
    sums = np.where(episodes > 0, means * episodes, 0)
    # NaN weights can still earn finite returns, which an IQM would trim away.
    sums[[run.status == "diverged" for run in runs]] = np.nan
    curves = {"eqxrl": mean_by_tenth(sums, episodes, ends), "Linen": linen}
    if case.original is not None:
        curves["PureJaxRL"] = case.original
    for side, values in curves.items():
        if np.isnan(values).all(axis=1).any():
            print(f"A seed of {side} diverged or ended no episode, which fails.", file=sys.stderr)
        elif np.isnan(values).any():
            print(
                f"{side} ended no episode in some tenth, which fails: train for longer.",
                file=sys.stderr,
            )
    verdicts = [
        {
            "sides": list(sides),
            **{field: np.asarray(x).item() for field, x in each._asdict().items()},
        }
        for sides, each in compare_sides(curves)
    ]
    return {
        "config": case.config,
        "steps": steps.tolist(),
        "curves": {side: np.round(values, 4).tolist() for side, values in curves.items()},
        "reused_reference": known_linen is not None,
        "verdicts": verdicts,
    }
