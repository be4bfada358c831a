"""Compare eqxrl with Flax/Linen on whatever device JAX finds. Exits with 1 if a part fails."""

import argparse
import functools
import json
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

import jax

from algorithms import machine
from algorithms.parity import arithmetic, gpu_counts, levels, lock_step, returns, summary
from algorithms.parity.cases import CASES, QUICK_CASES, Case
from algorithms.parity.levels import LEVELS
from algorithms.parity.linen_curves import check_config, linen_curves
from algorithms.parity.races import CPU_RACES, GPU_RACES, QUICK_RACES
from algorithms.parity.store import Store
from algorithms.parity.summary import Plan
from eqxrl.purejaxrl.make_train import agent_from_config

_NEEDS_EXTRA = "gpu_counts needs an extra: pip install -e '.[gpu-counts]'"


def parse_arguments(argv: Sequence[str] | None) -> argparse.Namespace:
    races = CPU_RACES if jax.default_backend() == "cpu" else GPU_RACES
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--quick", action="store_true", help="small cases, and no verdict on timing")
    add("--levels", nargs="+", choices=LEVELS, help="run only these; the rest keep their results")
    add("--config", type=Path, help="compare the returns of this JSON config, in PureJaxRL's keys")
    add("--cases", nargs="+", choices=CASES, help="compare only these returns; the rest are kept")
    add("--races", nargs="+", choices=races, help="time only these races; the rest are kept")
    add("--parts", nargs="+", metavar="LEVEL/NAME", help="run only these, and write no page")
    add("--resume", action="store_true", help="skip parts whose stored results are up to date")
    add("--report", action="store_true", help="run nothing, and judge the stored parts")
    add("--linen-only", action="store_true", help="only train Linen's curves, for a later run")
    add(
        "--out",
        type=Path,
        help="default: algorithms/results/DEVICE; with --quick or --config, a temporary folder",
    )
    arguments = parser.parse_args(argv)
    if arguments.out and arguments.out.is_file():
        parser.error(f"--out {arguments.out}: is a file, not a folder")
    if arguments.parts:
        others = ("levels", "cases", "races", "report", "linen_only")
        if given := [name.replace("_", "-") for name in others if getattr(arguments, name)]:
            parser.error(f"--parts cannot go with --{given[0]}")
        arguments.levels = [name.partition("/")[0] for name in arguments.parts]
    if "gpu_counts" in (arguments.levels or []) and not gpu_counts.is_available():
        parser.error(f"{'--parts' if arguments.parts else '--levels'} {_NEEDS_EXTRA}")

    usual_cases, usual_races = (QUICK_CASES, QUICK_RACES) if arguments.quick else (CASES, races)
    arguments.known_cases = usual_cases | {name: CASES[name] for name in arguments.cases or []}
    arguments.known_races = usual_races | {name: races[name] for name in arguments.races or []}
    if arguments.config:
        try:
            arguments.known_cases, arguments.cases = _own_case(arguments.config), None
        except (AttributeError, OSError, TypeError, ValueError) as error:
            parser.error(f"--config {arguments.config}: {error}")
    known = [f"{level}/{part}" for level, parts in all_parts(arguments).items() for part in parts]
    if unknown := [name for name in arguments.parts or [] if name not in known]:
        parser.error(f"--parts {unknown[0]}: is none of {', '.join(known)}")
    return arguments


def _own_case(path: Path) -> dict[str, Case]:
    config = json.loads(path.read_bytes())
    config = config.get("config", config)
    case = Case(type(agent_from_config(config)).__name__.lower(), config)
    check_config(case)
    return {f"{case.agent}-{path.stem}": case}


def all_parts(arguments: argparse.Namespace) -> Plan:
    """Every part that the verdict needs, whether or not this command runs it."""
    plan = {
        "arithmetic": list(arithmetic.CASES),
        "lock_step": list(lock_step.CASES),
        "returns": list(arguments.known_cases),
        "gpu_counts": list(gpu_counts.CASES),
        "throughput": list(arguments.known_races),
        "command": ["ppo"],
    }
    left_out = {"gpu_counts", "command"} if arguments.quick else set()
    if arguments.config:
        left_out = {"gpu_counts", *levels.TIMED}
    left_out -= set(arguments.levels or [])
    return {level: parts for level, parts in plan.items() if level not in left_out}


def _to_run(arguments: argparse.Namespace, plan: Plan, store: Store) -> Plan:
    if arguments.report:
        return {}
    narrowed = {"returns": arguments.cases, "throughput": arguments.races}
    return {
        level: [
            part
            for part in narrowed.get(level) or parts
            if not (arguments.resume and store.is_current(level, part))
        ]
        for level, parts in plan.items()
        if level in (arguments.levels or LEVELS)
    }


def _train_linen(arguments: argparse.Namespace, store: Store) -> None:
    for name in arguments.cases or arguments.known_cases:
        case, path = arguments.known_cases[name], store.linen_path(name)
        linen_curves(case, returns.tenth_steps(case), path)
        print(f"Linen's curves are in {path}", flush=True)


def _may_run(level: str, plan: Plan, store: Store) -> bool:
    if level in levels.TIMED and summary.results_differ(store, plan):
        print("Nothing is timed while the results differ.", file=sys.stderr)
        return False
    return True


def _run_parts(arguments: argparse.Namespace, store: Store) -> int:
    """Judge these alone. The page would first lower the programs of every other stored part."""
    plan, chosen = all_parts(arguments), {}
    for level, parts in plan.items():
        if named := [part for part in parts if f"{level}/{part}" in arguments.parts]:
            chosen[level] = named
    for level, parts in _to_run(arguments, chosen, store).items():
        if not _may_run(level, plan, store):
            return 1
        for part, rows, seconds in levels.measure(level, parts, arguments, store):
            store.save(level, part, rows, seconds)
            print(LEVELS[level].section(store.rows(level, part)), end="\n\n", flush=True)
    verdict = summary.overall_verdict(store, chosen, skipped=[])
    print(f"These parts alone: {verdict.text} Results are in {store.folder}")
    return int(verdict.failed)


def main(argv: Sequence[str] | None = None) -> int:
    arguments = parse_arguments(argv)
    folder = arguments.out or machine.results_folder()
    if not arguments.out and (arguments.quick or arguments.config):
        folder = Path(tempfile.mkdtemp(prefix="parity-"))
    folder.mkdir(parents=True, exist_ok=True)
    store = Store(folder, functools.partial(levels.digest_part, arguments))
    if arguments.linen_only:
        _train_linen(arguments, store)
        return 0
    if arguments.parts:
        return _run_parts(arguments, store)
    plan, skipped = all_parts(arguments), []
    to_run = _to_run(arguments, plan, store)
    if "gpu_counts" in plan and not gpu_counts.is_available():
        to_run.pop("gpu_counts", None)
        plan["gpu_counts"] = [x for x in plan["gpu_counts"] if store.is_current("gpu_counts", x)]
        if len(plan["gpu_counts"]) < len(gpu_counts.CASES):
            skipped.append("gpu_counts")
            print(f"Skipped, because {_NEEDS_EXTRA}", file=sys.stderr)

    sections = {level: summary.write_section(store, level, parts) for level, parts in plan.items()}

    def publish() -> summary.Verdict:
        verdict = summary.overall_verdict(store, plan, skipped)
        summary.write_page(store, verdict, list(sections.values()))
        return verdict

    for level, parts in to_run.items():
        if not _may_run(level, plan, store):
            break
        for part, rows, seconds in levels.measure(level, parts, arguments, store):
            store.save(level, part, rows, seconds)
            publish()
        sections[level] = summary.write_section(store, level, plan[level])
        print(sections[level], end="\n\n", flush=True)

    verdict = publish()
    print(f"{verdict.text} Results are in {folder}")
    return int(verdict.failed or (arguments.report and not verdict.complete))
