"""Write docs/results.md from the committed summaries, after training any that are named."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from algorithms import machine
from algorithms.scores.experiments import EXPERIMENTS
from algorithms.scores.page import results_page
from algorithms.scores.training import train

PAGE = Path(__file__).parents[2] / "docs/results.md"


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add(
        "--train",
        nargs="*",
        choices=EXPERIMENTS,
        help="experiments to train (all, if none is named)",
    )
    add("--runs", type=Path, default="runs/scores", help="where to write or resume run folders")
    arguments = parser.parse_args(argv)
    for name in [] if arguments.train is None else arguments.train or EXPERIMENTS:
        summary = machine.results_folder() / f"scores/{name}.json"
        train(EXPERIMENTS[name], arguments.runs / name, summary)
    PAGE.write_text(results_page(machine.RESULTS), "utf-8")
