"""Time Equinox against Linen on small pieces of training, and eqxrl against other libraries."""

import argparse
import os
import shutil
import sys
from collections.abc import Sequence
from pathlib import Path

from algorithms import machine
from algorithms.benchmark import adapter, scaling
from algorithms.benchmark.overhead import MODES, WORKLOADS, time_workload
from algorithms.benchmark.races import HEADER, race
from algorithms.benchmark.stacks import STACKS

PEER_STEPS = {  # by agent and seeds
    ("ppo", 1): 102_400,
    ("ppo", 16): 12_800,
    ("pqn", 1): 102_400,
    ("pqn", 16): 10_240,
    ("sac", 1): 1000,
    ("sac", 16): 100,
    ("td3", 1): 3000,
    ("td3", 16): 300,
}


def main(argv: Sequence[str] | None = None) -> None:
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--runs", type=int, default=5, help="timed runs of each side (default: 5)")
    add("--workloads", nargs="*", choices=WORKLOADS, default=list(WORKLOADS), help="default: all")
    add("--rejax", metavar="PYTHON", help="an interpreter with rejax and gymnax==0.0.9")
    add("--jaxnasium", metavar="PYTHON", help="an interpreter with jaxnasium[algs]")
    add("--adapters", nargs="*", choices=adapter.STEPS, help="race these envs; with none, all")
    add("--scaling", action="store_true", help="time commands of up to 1,024 seeds")
    add("--out", type=Path, help="default: algorithms/results/DEVICE")
    arguments = parser.parse_args(argv)
    peers = {name: path for name in ("rejax", "jaxnasium") if (path := getattr(arguments, name))}
    if arguments.runs < 1:
        parser.error(f"--runs {arguments.runs}: must be at least 1")
    for name, path in peers.items():
        if not shutil.which(path):
            parser.error(f"--{name} {path}: there is no such interpreter")

    folder = arguments.out or machine.results_folder()
    if folder.is_file():
        parser.error(f"--out {folder}: is a file, not a folder")
    folder.mkdir(parents=True, exist_ok=True)
    if arguments.workloads:
        _publish(folder / "overhead.md", _overhead_page(arguments.workloads, arguments.runs))
    if peers:
        _publish(
            folder / "peers.md", _peers_page({"eqxrl": sys.executable, **peers}, arguments.runs)
        )
    if arguments.adapters is not None:
        envs = arguments.adapters or list(adapter.STEPS)
        _publish(folder / "adapters.md", _adapters_page(envs, arguments.runs))
    if arguments.scaling:
        _publish(folder / "scaling.md", _scaling_page())


def _publish(path: Path, page: str) -> None:
    text = f"{page}\n\nWritten by `python scripts/benchmark.py` on {machine.describe_machine()}.\n"
    path.write_text(text, "utf-8")
    print(text)


def _overhead_page(workloads: list[str], runs: int) -> str:
    rows = []
    for name in workloads:
        for mode in MODES:
            times = time_workload(WORKLOADS[name], mode, runs)
            ratios = [f"{times['Linen'] / times[stack]:.2f}" for stack in list(STACKS)[1:]]
            rows.append([name, mode, *(f"{time:,.1f}" for time in times.values()), *ratios])
    header = [
        "workload",
        "mode",
        *(f"{x} µs" for x in STACKS),
        *(f"{x} speed" for x in list(STACKS)[1:]),
    ]
    note = f"Time per call, as the mean of {runs} alternating runs. Speed is a multiple of Linen's."
    return f"# Equinox against Linen\n\n{note}\n\n{machine.markdown_table(header, rows)}"


def _peers_page(interpreters: dict[str, str], runs: int) -> str:
    rows = []
    for (agent, seeds), steps in PEER_STEPS.items():
        commands = [
            [python, "-m", "algorithms.benchmark.peer", library, agent, seeds, steps]
            for library, python in interpreters.items()
            if agent == "ppo" or library != "jaxnasium"
        ]
        if len(commands) > 1:
            rows += [[agent.upper(), str(seeds), *x] for x in race(commands, seeds * steps, runs)]
    note = (
        "Whole runs under `jit` and `vmap` with [the same settings](../../benchmark/peer.py): the "
        f"median and range of {runs} alternating runs. Memory is each process's peak."
    )
    table = machine.markdown_table(["agent", "seeds", *HEADER], rows)
    return f"# Other libraries\n\n{note}\n\n{table}"


def _adapters_page(envs: list[str], runs: int) -> str:
    rows = []
    for env in envs:
        sides = ("eqxrl", env.partition("/")[0])
        commands = [[sys.executable, "-m", "algorithms.benchmark.adapter", x, env] for x in sides]
        rows += [[env, *x] for x in race(commands, adapter.NUM_ENVS * adapter.STEPS[env], runs)]
    note = (
        f"Random actions in {adapter.NUM_ENVS} envs, through eqxrl and through [each suite's own "
        f"wrapper](../../benchmark/adapter.py): the median and range of {runs} alternating runs. "
        "Memory is each process's peak."
    )
    return f"# Adapters\n\n{note}\n\n{machine.markdown_table(['env', *HEADER], rows)}"


def _scaling_page() -> str:
    table = machine.markdown_table(scaling.HEADER, list(map(scaling.measure, scaling.COMMANDS)))
    note = "One run of each, on CartPole. Training includes evaluating and saving each policy."
    return f"# Many seeds\n\n{note}\n\n{table}"
