"""The suite's results as plots."""

import math
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

from algorithms.parity.store import Row
from eqxrl import stats
from eqxrl.report.figures import COLOURS, STYLE
from eqxrl.report.formatting import compact


def plot_returns(cases: list[Row], path: Path) -> None:
    columns = min(4, len(cases))
    rows = math.ceil(len(cases) / columns)
    with matplotlib.rc_context(STYLE):
        figure = Figure(figsize=(2.9 * columns, 2.4 * rows), layout="constrained")
        for index, case in enumerate(cases, start=1):
            axes = figure.add_subplot(rows, columns, index)
            for (side, curves), colour in zip(case["curves"].items(), COLOURS, strict=False):
                value, low, high = stats.iqm_interval(curves)
                axes.plot(case["steps"], value, color=colour, label=side)
                if low is not None and high is not None:
                    axes.fill_between(
                        case["steps"], low, high, color=colour, alpha=0.2, linewidth=0
                    )
            axes.set_title(case["part"], loc="left", fontweight="bold")
            axes.xaxis.set_major_formatter(lambda steps, _: compact(steps))
            axes.legend()
        figure.supxlabel("Environment steps")
        figure.supylabel("Episode return: IQM, 95% interval")
        figure.savefig(path, dpi=130)


def plot_throughput(races: list[Row], path: Path) -> None:
    with matplotlib.rc_context(STYLE):
        figure = Figure(figsize=(6.4, 0.8 + 0.28 * len(races)), layout="constrained")
        axes = figure.subplots()
        for race in races:
            label, ratio = f"{race['case']}, {race['mode']} {race['seeds']}", race["ratio"]
            if "gain_from_cores" in race:
                label += ", 1 core"
            axes.barh(label, ratio["median"], color=COLOURS[2 if race["mode"] == "run" else 0])
            if ratio["low"] is not None:
                axes.hlines(label, ratio["low"], ratio["high"], color="black")
        axes.axvline(1, color="black", linewidth=0.8)
        axes.invert_yaxis()
        axes.set_xlabel("Steps/s as a multiple of Linen's: median, 95% interval")
        figure.savefig(path, dpi=130)
