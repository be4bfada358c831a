"""Time Equinox against Linen on small pieces of training, and eqxrl against other libraries."""

import argparse
import contextlib
import os
import shutil
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from algorithms import machine
from algorithms.benchmark.overhead import MODES, WORKLOADS, time_workload
from algorithms.benchmark.stacks import STACKS
from eqxrl.report.numbers import compact

PEER_STEPS = {1: 102_400, 16: 12_800}  # by seeds


def main(argv: Sequence[str] | None = None) -> None:
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--runs", type=int, default=5, help="timed runs of each side (default: 5)")
    add("--workloads", nargs="*", choices=WORKLOADS, default=list(WORKLOADS), help="default: all")
    add("--rejax", metavar="PYTHON", help="an interpreter with rejax and gymnax==0.0.9")
    add("--jaxnasium", metavar="PYTHON", help="an interpreter with jaxnasium[algs]")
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
    for seeds, steps in PEER_STEPS.items():
        with contextlib.ExitStack() as stack:
            peers = {}
            for library, python in interpreters.items():
                command = [
                    python,
                    Path(__file__).with_name("peer.py"),
                    library,
                    str(seeds),
                    str(steps),
                ]
                pipe = subprocess.PIPE
                peer = stack.enter_context(
                    subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True)
                )
                peers[_ask(peer, "")] = peer
            seconds = np.array(
                [[float(_ask(peer, "\n")) for peer in peers.values()] for _ in range(runs)]
            )
        for versions, times in zip(peers, seconds.T, strict=True):
            ratios = times / seconds[:, 0]
            ratio = f"{np.median(ratios):.2f} ({ratios.min():.2f} to {ratios.max():.2f})"
            rows.append([str(seeds), versions, compact(seeds * steps / np.median(times)), ratio])
    header = ["seeds", "library", "steps/s", "eqxrl's speed as a multiple"]
    note = (
        f"PPO on CartPole under `jit` and `vmap`: the median and range of {runs} alternating runs."
    )
    return f"# Other libraries\n\n{note}\n\n{machine.markdown_table(header, rows)}"


def _ask(peer: subprocess.Popen[str], request: str) -> str:
    assert peer.stdin is not None
    assert peer.stdout is not None
    print(request, end="", file=peer.stdin, flush=True)
    for line in peer.stdout:
        if line.startswith("= "):  # the library may print lines of its own
            return line[2:].strip()
    raise SystemExit(f"{peer.args} failed; its error is above.")
