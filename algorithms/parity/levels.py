"""The suite's levels in order: how each measures a part, and how its rows are judged and shown."""

import argparse
import os
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from algorithms.parity import (
    arithmetic,
    command,
    gpu_counts,
    lock_step,
    plots,
    report,
    returns,
    throughput,
)
from algorithms.parity.store import Row, Store


class Level(NamedTuple):
    title: str
    section: Callable[[list[Row]], str]
    verdicts: Callable[[Row], list[str | None]]
    plot: Callable[[list[Row], Path], None] | None = None


def _passed(row: Row) -> list[str | None]:
    return ["pass" if row["passed"] else "fail"]


LEVELS = {
    "arithmetic": Level("Same arithmetic", report.arithmetic_section, _passed),
    "lock_step": Level("Lock step", report.lock_step_section, _passed),
    "returns": Level(
        "Same returns",
        report.returns_section,
        lambda row: [each["verdict"] for each in row["verdicts"]],
        plots.plot_returns,
    ),
    "gpu_counts": Level("GPU counts", gpu_counts.section, _passed),
    "throughput": Level(
        "Throughput", report.throughput_section, lambda row: [row["verdict"]], plots.plot_throughput
    ),
    "command": Level("The whole command", report.command_section, lambda row: []),
}
TIMED = ("throughput", "command")


def measure(
    level: str, parts: list[str], arguments: argparse.Namespace, store: Store
) -> Iterator[tuple[str, list[Row], float]]:
    """Each part as it ends, with its rows and its seconds."""

    def timed(part: str) -> tuple[str, list[Row], float]:
        print(f"{level}: {part}", file=sys.stderr, flush=True)
        began = time.perf_counter()
        return part, _rows(level, part, arguments, store), time.perf_counter() - began

    if level != "gpu_counts":
        yield from map(timed, parts)
        return
    # These only compile, each in its own process, so a large host can take several at once.
    with ThreadPoolExecutor(max(1, (os.cpu_count() or 1) // 4)) as pool:
        yield from pool.map(timed, parts)


def _rows(level: str, part: str, arguments: argparse.Namespace, store: Store) -> list[Row]:
    match level:
        case "arithmetic":
            return [check._asdict() for check in arithmetic.check_case(part)]
        case "lock_step":
            return [check._asdict() for check in lock_step.check_case(part)]
        case "returns":
            return [returns.check_case(arguments.known_cases[part], store.linen_path(part))]
        case "gpu_counts":
            return [gpu_counts.check_case(part)]
        case "throughput":
            return throughput.run_race(arguments.known_races[part])
        case _:
            return command.time_whole_command()


def digest_part(arguments: argparse.Namespace, level: str, part: str) -> str:
    """A hash of the part's lowered programs, its settings, and the limits that judge it."""
    match level:
        case "arithmetic":
            return arithmetic.digest_case(part)
        case "lock_step":
            return lock_step.digest_case(part)
        case "returns":
            return returns.digest_case(arguments.known_cases[part])
        case "gpu_counts":
            return gpu_counts.digest_case(part)
        case "throughput":
            return throughput.digest_race(arguments.known_races[part])
        case _:
            return command.digest_command()


def differs_from_linen(level: str, row: Row) -> bool:
    """Whether this row shows that a race would time two different computations."""
    if level == "returns":
        raced = [each for each in row["verdicts"] if each["sides"] == ["eqxrl", "Linen"]]
        return any(each["verdict"] == "fail" for each in raced)
    return level in ("arithmetic", "lock_step") and not row["passed"]
