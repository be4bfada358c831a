"""Hold eqxrl against Flax/Linen on whatever device JAX finds. Exits with 1 if a level fails."""

import argparse
import json
import os
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from algorithms import machine
from algorithms.parity import arithmetic, report, returns, throughput
from algorithms.parity.cases import CASES, QUICK_CASES, Case
from algorithms.parity.linen_curves import check_config
from eqxrl.purejaxrl.make_train import agent_from_config

_RACED = ["eqxrl", "Linen"]
_SECTIONS = {
    "arithmetic": ("Same arithmetic", report.arithmetic_section, None),
    "returns": ("Same returns", report.returns_section, report.plot_returns),
    "throughput": ("Throughput", report.throughput_section, report.plot_throughput),
    "command": ("The whole command", report.command_section, None),
}


def _parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--quick", action="store_true", help="small cases, and no verdict on timing")
    add(
        "--levels", nargs="+", choices=_SECTIONS, help="run only these; the rest keep their results"
    )
    add("--config", type=Path, help="compare the returns of this JSON config, in PureJaxRL's keys")
    add("--cases", nargs="+", choices=CASES, help="compare only these returns; the rest are kept")
    add("--reuse-reference", action="store_true", help="take Linen's curves from the last results")
    add(
        "--out",
        type=Path,
        help="default: algorithms/results/DEVICE; with --quick or --config, a temporary folder",
    )
    arguments = parser.parse_args(argv)
    arguments.partial = bool(arguments.cases)
    usual = QUICK_CASES if arguments.quick else CASES
    arguments.cases = {name: CASES[name] for name in arguments.cases or usual}
    if arguments.config:
        try:
            config = json.loads(arguments.config.read_bytes())
            config = config.get("config", config)
            agent = type(agent_from_config(config)).__name__.lower()
            check_config(Case(agent, config))
        except (AttributeError, OSError, TypeError, ValueError) as error:
            parser.error(f"--config {arguments.config}: {error}")
        arguments.cases = {f"{agent}-{arguments.config.stem}": Case(agent, config)}
    if arguments.out and arguments.out.is_file():
        parser.error(f"--out {arguments.out}: is a file, not a folder")
    if arguments.levels is None:
        skipped = ["throughput", "command"] if arguments.config else ["command"] * arguments.quick
        arguments.levels = [level for level in _SECTIONS if level not in skipped]
    return arguments


def main(argv: Sequence[str] | None = None) -> int:
    # A process that took most of a GPU's memory at its start would starve the timed ones.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    arguments = _parse(argv)
    folder = arguments.out or machine.results_folder()
    if not arguments.out and (arguments.quick or arguments.config):
        folder = Path(tempfile.mkdtemp(prefix="parity-"))
    folder.mkdir(parents=True, exist_ok=True)

    failed = []
    for level in (level for level in _SECTIONS if level in arguments.levels):
        differing = [x for x in ("arithmetic", "returns") if not _passed(folder, x, _RACED)]
        if differing and level in ("throughput", "command"):
            failed = differing
            print("Nothing is timed while the results differ.", file=sys.stderr)
            break
        results = _measure(level, arguments, folder)
        record = {"machine": machine.describe_machine(), "results": results}
        (folder / f"{level}.json").write_text(json.dumps(record) + "\n")
        print(_write_report(folder)[level], end="\n\n", flush=True)
        if not _passed(folder, level):
            failed.append(level)
    print(f"Failed: {', '.join(failed)}." if failed else "Passed.", f"Results are in {folder}")
    return int(bool(failed))


def _measure(level: str, arguments: argparse.Namespace, folder: Path) -> Any:
    def announced(name: str) -> str:
        print(f"{level}: {name}", file=sys.stderr, flush=True)
        return name

    if level == "arithmetic":
        return [
            x._asdict() for name in arithmetic.CASES for x in arithmetic.check_case(announced(name))
        ]
    if level == "returns":
        stored = _load(folder, level).get("results", {})
        earlier = stored if arguments.reuse_reference else {}
        results = dict(stored) if arguments.partial else {}
        for name, case in arguments.cases.items():
            then = earlier.get(announced(name), {})
            known = then["curves"]["Linen"] if then.get("config") == case.config else []
            fits = len(known) == case.seeds
            results[name] = returns.check_case(case, np.array(known) if fits else None)
        return results
    if level == "throughput":
        rows = []
        for race in throughput.races(arguments.quick):
            announced(f"{race.name}, {race.case.seeds} seeds")
            rows += throughput.run_race(race)
        return rows
    return throughput.time_whole_command()


def _passed(folder: Path, level: str, sides: list[str] | None = None) -> bool:
    """Whether the stored results of a level, if there are any, hold no failure between `sides`."""
    rows = _load(folder, level).get("results", [])
    if isinstance(rows, dict):
        rows = [verdict for case in rows.values() for verdict in case["verdicts"]]
        rows = [verdict for verdict in rows if sides in (None, verdict["sides"])]
    return all(row["passed"] for row in rows)


def _load(folder: Path, level: str) -> dict[str, Any]:
    path = folder / f"{level}.json"
    return json.loads(path.read_bytes()) if path.exists() else {}


def _write_report(folder: Path) -> dict[str, str]:
    """Rewrite the page and the plots from every level that has results."""
    sections = {}
    for level, (title, tabulate, plot) in _SECTIONS.items():
        if record := _load(folder, level):
            sections[level] = f"## {title}\n\n{record['machine']}.\n\n{tabulate(record['results'])}"
            if plot:
                plot(record["results"], folder / f"{level}.png")
    heading = "# Parity with Flax/Linen\n\nWritten by `python scripts/parity.py`."
    (folder / "parity.md").write_text("\n\n".join([heading, *sections.values()]) + "\n", "utf-8")
    return sections
