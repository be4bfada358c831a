"""Over many seeds, both sides learn alike, and as PureJaxRL itself did."""

import sys
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import Int

import eqxrl
from algorithms.parity import equivalence
from algorithms.parity.cases import Case
from algorithms.parity.digests import digest
from algorithms.parity.equivalence import compare_sides
from algorithms.parity.linen_curves import linen_curves, linen_digest
from algorithms.parity.run_digest import run_digest
from algorithms.parity.tenths import mean_by_tenth, tenth_ends


def tenth_steps(case: Case) -> Int[np.ndarray, " tenth"]:
    """The env steps at which both sides' curves are cut, though their iterations differ in DQN."""
    agent = case.eqxrl_agent()
    return tenth_ends(agent.iterations) * agent.steps_per_iteration


def digest_case(case: Case) -> str:
    agent = case.eqxrl_agent()
    sides = [run_digest(agent, **_run_options(case, agent)), linen_digest(case, tenth_steps(case))]
    return digest(sides, case.original, case.sources, equivalence.RULE)


def _run_options(case: Case, agent: eqxrl.AbstractAgent) -> dict[str, Any]:
    return {"seeds": case.seeds, "seed": case.first_seed, "log_points": agent.iterations}


def check_case(case: Case, linen_path: Path) -> dict[str, Any]:
    """Train eqxrl, and Linen unless `linen_path` holds its curves, and judge them."""
    agent, steps = case.eqxrl_agent(), tenth_steps(case)
    ends = steps // agent.steps_per_iteration
    linen = linen_curves(case, steps, linen_path)
    runs = eqxrl.run(agent, **_run_options(case, agent))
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
        "first_seeds": {"eqxrl": case.first_seed, "Linen": case.first_linen_seed},
        "sources": case.sources,
        "verdicts": verdicts,
    }
