"""Race processes that `serving.serve` answers for, and tabulate them."""

import contextlib
import functools
import subprocess
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from algorithms.machine import ROOT
from algorithms.rounds import alternate, median_interval, show_ratio
from eqxrl.report.formatting import compact

HEADER = ["side", "steps/s", "peak MiB", "eqxrl's speed as a multiple", "its memory"]


class Entrant(NamedTuple):
    command: Sequence[object]
    steps: int
    """How many env steps it takes in a round."""


def race(entrants: Sequence[Entrant], rounds: int) -> list[list[str]]:
    """A row for each entrant, eqxrl being the first. Only one process works at a time."""
    peaks: dict[str, float] = {}

    def rate(label: str, process: subprocess.Popen[str], steps: int) -> float:
        seconds, peaks[label] = map(float, _ask(process, "\n").split())
        return steps / seconds

    with contextlib.ExitStack() as stack:
        sides = {}
        for command, steps in entrants:
            pipe, words = subprocess.PIPE, list(map(str, command))
            process = subprocess.Popen(words, stdin=pipe, stdout=pipe, text=True, cwd=ROOT)
            label = _ask(stack.enter_context(process), "")
            sides[label] = functools.partial(rate, label, process, steps)
        rates = alternate(sides, rounds)

    ours, rows = next(iter(rates)), []
    for label, theirs in rates.items():
        speed = show_ratio(median_interval(rates[ours] / theirs))
        against = ["", ""] if label == ours else [speed, f"{peaks[ours] / peaks[label]:.2f}"]
        rows.append([label, compact(np.median(theirs)), f"{peaks[label]:.0f}", *against])
    return rows


def _ask(side: subprocess.Popen[str], request: str) -> str:
    assert side.stdin is not None
    assert side.stdout is not None
    print(request, end="", file=side.stdin, flush=True)
    for line in side.stdout:
        if line.startswith("= "):  # a library may print lines of its own
            return line[2:].strip()
    raise SystemExit(f"{side.args} failed; its error is above.")
