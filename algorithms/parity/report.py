"""The suite's results as tables and plots."""

import math
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure

from algorithms.machine import markdown_table
from algorithms.parity.arithmetic import TOLERANCE
from eqxrl import stats
from eqxrl.report.numbers import compact, score
from eqxrl.report.plots import COLOURS, STYLE


def _verdict(passed: bool) -> str:
    return "pass" if passed else "**FAIL**"


def _ratio(ratio: dict[str, float]) -> str:
    return f"**{ratio['median']:.2f}** ({ratio['min']:.2f} to {ratio['max']:.2f})"


def _both(values: dict[str, float], style: Any) -> str:
    return f"{style(values['eqxrl'])} / {style(values['Linen'])}"


def arithmetic_section(checks: list[dict[str, Any]]) -> str:
    rows = [[x["case"], x["quantity"], f"{x['error']:.1e}", _verdict(x["passed"])] for x in checks]
    return markdown_table(["case", "quantity", "relative error", f"within {TOLERANCE:.0e}"], rows)


def returns_section(cases: dict[str, Any]) -> str:
    rows = [
        [
            name,
            " − ".join(f"{side} ({len(case['curves'][side])})" for side in x["sides"]),
            x["score"],
            f"{score(x['candidate'])}, {score(x['reference'])}",
            f"{x['low']:+.3g} to {x['high']:+.3g}",
            f"±{x['margin']:.3g} ({x['margin_share']:.0%})",
            _verdict(x["passed"]),
        ]
        for name, case in cases.items()
        for x in case["verdicts"]
    ]
    header = [
        "case",
        "sides (seeds)",
        "score",
        "IQMs",
        "difference, 90%",
        "margin (of range)",
        "verdict",
    ]
    return f"![Learning curves](returns.png)\n\n{markdown_table(header, rows)}"


def throughput_section(races: list[dict[str, Any]]) -> str:
    rows = [
        [
            x["case"],
            f"`{x['mode']}` {x['seeds']}",
            _ratio(x["ratio"]),
            str(x["floor"] or "none"),
            _both(x["steps_per_second"], compact),
            _both(x["compile_seconds"], "{:.1f}".format),
            _both(x["peak_mebibytes"], "{:.0f}".format),
            _verdict(x["passed"]) if x["floor"] else "",
        ]
        for x in races
    ]
    header = [
        "case",
        "mode, seeds",
        "speed ratio",
        "floor",
        "steps/s",
        "compile s",
        "peak MiB",
        "verdict",
    ]
    note = "Pairs of figures are eqxrl / Linen. `run` is held against Linen's `vmap`."
    return f"![Speed ratios](throughput.png)\n\n{note}\n\n{markdown_table(header, rows)}"


def command_section(runs: list[dict[str, Any]]) -> str:
    rows = [
        [
            x["case"],
            _ratio(x["ratio"]),
            str(x["ceiling"]),
            _both(x["seconds"], "{:.1f}".format),
            _verdict(x["passed"]),
        ]
        for x in runs
    ]
    return markdown_table(["`scripts/ppo.py`", "time ratio", "ceiling", "seconds", "verdict"], rows)


def plot_returns(cases: dict[str, Any], path: Path) -> None:
    columns = min(4, len(cases))
    rows = math.ceil(len(cases) / columns)
    with matplotlib.rc_context(STYLE):
        figure = Figure(figsize=(2.9 * columns, 2.4 * rows), layout="constrained")
        for index, (name, case) in enumerate(cases.items(), start=1):
            axes = figure.add_subplot(rows, columns, index)
            for (side, curves), colour in zip(case["curves"].items(), COLOURS, strict=False):
                value, low, high = stats.iqm_interval(curves)
                axes.plot(case["steps"], value, color=colour, label=side)
                if low is not None and high is not None:
                    axes.fill_between(
                        case["steps"], low, high, color=colour, alpha=0.2, linewidth=0
                    )
            axes.set_title(name, loc="left", fontweight="bold")
            axes.xaxis.set_major_formatter(lambda steps, _: compact(steps))
            axes.legend()
        figure.supxlabel("Environment steps")
        figure.supylabel("Episode return: IQM, 95% interval")
        figure.savefig(path, dpi=130)


def plot_throughput(races: list[dict[str, Any]], path: Path) -> None:
    median, low, high = np.array([list(race["ratio"].values()) for race in races]).T
    with matplotlib.rc_context(STYLE):
        figure = Figure(figsize=(6.4, 0.8 + 0.28 * len(races)), layout="constrained")
        axes = figure.subplots()
        labels = [f"{race['case']}, {race['mode']} {race['seeds']}" for race in races]
        colours = [COLOURS[2 if race["mode"] == "run" else 0] for race in races]
        axes.barh(labels, median, xerr=[median - low, high - median], color=colours)
        axes.axvline(1, color="black", linewidth=0.8)
        axes.invert_yaxis()
        axes.set_xlabel("Steps/s as a multiple of Linen's: median and range")
        figure.savefig(path, dpi=130)
