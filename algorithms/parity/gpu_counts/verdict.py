"""Judge the counts, and tabulate them."""

import functools
import importlib.util
import json
import os
import subprocess
import sys
from pathlib import Path
from typing import Any

from algorithms.machine import markdown_table
from algorithms.parity.digests import digest
from algorithms.parity.gpu_counts.cases import CASES

MOST_WAITS_PER_ITERATION = 4
CEILINGS = {"kernels": 1.0, "launches": 1.0, "mebibytes": 1.05}  # as multiples of Linen's


def is_available() -> bool:
    return importlib.util.find_spec("jax_cuda13_plugin") is not None


def check_case(name: str) -> dict[str, Any]:
    return judge(name, _as_if_on_a_gpu(name))


def digest_case(name: str) -> str:
    return digest(_program_digests()[name], MOST_WAITS_PER_ITERATION, CEILINGS)


@functools.cache
def _program_digests() -> dict[str, str]:
    return _as_if_on_a_gpu("--digests")


def _as_if_on_a_gpu(argument: str) -> dict[str, Any]:
    """The answer of a process of its own, whose JAX is told that it compiles for a GPU."""
    done = subprocess.run(
        [sys.executable, "-m", "algorithms.parity.gpu_counts", argument],
        cwd=Path(__file__).parents[3],
        env=os.environ | {"JAX_PLATFORMS": "cpu"},
        capture_output=True,
        text=True,
    )
    if done.returncode:
        raise RuntimeError(f"Compiling for an H100 failed ({argument}):\n{done.stderr}")
    return json.loads(done.stdout.splitlines()[-1])


def judge(name: str, totals: dict[str, dict[str, float]]) -> dict[str, Any]:
    """From each side's counts for a whole run, to those for a vector step and a verdict."""
    agent: Any = CASES[name][0].agent()
    vector_steps = agent.iterations * agent.steps_per_iteration / agent.num_envs
    sides = {}
    for side, counts in totals.items():
        sides[side] = {x: counts[x] / vector_steps for x in ("waits", "kernels", "launches")}
        sides[side]["mebibytes"] = counts["mebibytes"]
    waits = totals["eqxrl"]["waits"] / agent.iterations
    ratios = {x: sides["eqxrl"][x] / sides["Linen"][x] for x in CEILINGS if "Linen" in sides}
    passed = waits <= MOST_WAITS_PER_ITERATION and all(ratios[x] <= CEILINGS[x] for x in ratios)
    return {
        "case": name,
        "sides": sides,
        "waits_per_iteration": waits,
        "ratios": ratios,
        "passed": passed,
    }


def section(cases: list[dict[str, Any]]) -> str:
    rows = []
    for case in cases:
        cells = [case["case"], f"{case['waits_per_iteration']:.2g}"]
        for name in CEILINGS:
            counts = " / ".join(f"{side[name]:,.2f}" for side in case["sides"].values())
            cells.append(f"**{case['ratios'][name]:.2f}** ({counts})" if case["ratios"] else counts)
        rows.append([*cells, "pass" if case["passed"] else "**FAIL**"])
    header = ["case, seeds", "waits per iteration", "kernels", "launches", "MiB", "verdict"]
    note = (
        "These are counts from the compiler for an H100, and not timings. Kernels and launches "
        "are per vector step, updates included. A ratio is followed by eqxrl's count and Linen's."
    )
    return f"{note}\n\n{markdown_table(header, rows)}"
