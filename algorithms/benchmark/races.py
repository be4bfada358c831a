"""Race processes that `serving.serve` answers for, and tabulate them."""

import contextlib
import subprocess
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from eqxrl.report.numbers import compact

ROOT = Path(__file__).parents[2]
HEADER = ["side", "steps/s", "peak MiB", "eqxrl's speed as a multiple", "its memory"]


def race(commands: Sequence[Sequence[object]], steps: int, runs: int) -> list[list[str]]:
    """A row for each command, eqxrl's being the first. Only one process works at a time."""
    with contextlib.ExitStack() as stack:
        sides = {}
        for command in commands:
            pipe, words = subprocess.PIPE, list(map(str, command))
            side = subprocess.Popen(words, stdin=pipe, stdout=pipe, text=True, cwd=ROOT)
            sides[_ask(stack.enter_context(side), "")] = side
        answers = [[_ask(side, "\n").split() for side in sides.values()] for _ in range(runs)]
    seconds, peaks = np.array(answers, float).T
    rows = []
    for index, label in enumerate(sides):
        ratios, peak = seconds[index] / seconds[0], peaks[index, -1]
        speed = f"**{np.median(ratios):.2f}** ({ratios.min():.2f} to {ratios.max():.2f})"
        against = [speed, f"{peaks[0, -1] / peak:.2f}"] if index else ["", ""]
        rows.append([label, compact(steps / np.median(seconds[index])), f"{peak:.0f}", *against])
    return rows


def _ask(side: subprocess.Popen[str], request: str) -> str:
    assert side.stdin is not None
    assert side.stdout is not None
    print(request, end="", file=side.stdin, flush=True)
    for line in side.stdout:
        if line.startswith("= "):  # a library may print lines of its own
            return line[2:].strip()
    raise SystemExit(f"{side.args} failed; its error is above.")
