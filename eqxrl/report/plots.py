"""Learning curves, sized for one column of a paper."""

import io
from typing import Any

import matplotlib
import numpy as np
from jaxtyping import Float
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from eqxrl import stats
from eqxrl.report.numbers import compact, counted
from eqxrl.results import Run

_MOST_POINTS = 50
# Okabe and Ito's colours, which colour-blind readers can tell apart.
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
_DASHES = ("-", "--", ":", "-.")
STYLE: Any = {
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.linewidth": 0.7,
    "axes.grid": True,
    "axes.axisbelow": True,
    "axes.formatter.useoffset": False,
    "grid.color": "#E8E8E8",
    "grid.linewidth": 0.6,
    "legend.frameon": False,
    "legend.fontsize": 8,
    "text.parse_math": False,
}


def curves_png(title: str, groups: dict[str, list[Run]]) -> bytes:
    """A curve for each labelled group of seeds."""
    with matplotlib.rc_context(STYLE):
        figure = Figure(figsize=(4.8, 3.2), layout="constrained")
        axes = figure.subplots()
        for index, (label, runs) in enumerate(groups.items()):
            dashes = _DASHES[index // len(COLOURS) % len(_DASHES)]
            _draw_group(axes, label, runs, COLOURS[index % len(COLOURS)], dashes)
        axes.set_title(title, loc="left", fontweight="bold")
        axes.set(xlabel="Environment steps", ylabel="Episode return")
        axes.set_xlim(0, 1.01 * max(runs[0].steps[-1] for runs in groups.values()))
        axes.xaxis.set_major_formatter(lambda steps, _: compact(steps))
        axes.legend()
        content = io.BytesIO()
        figure.savefig(content, format="png", dpi=250)
    return content.getvalue()


def _draw_group(axes: Axes, label: str, runs: list[Run], colour: str, dashes: str) -> None:
    finished = [run for run in runs if run.status == "finished"]
    steps = runs[0].pooled_returns(_MOST_POINTS)[0]
    curves = [_hold_gaps(run.pooled_returns(_MOST_POINTS)[1]) for run in finished]
    curves = np.reshape(curves, (len(finished), len(steps)))
    known = np.isfinite(curves).all(axis=0) & bool(finished)
    steps, curves = steps[known], curves[:, known]

    notes = [f"IQM of {counted(len(finished), 'seed')}" if len(finished) > 1 else "1 seed"]
    value, low, high = stats.iqm_interval(curves) if known.any() else (steps, None, None)
    if not known.any():
        notes = ["no episode to show"]
    elif low is not None and high is not None:
        axes.fill_between(steps, low, high, color=colour, alpha=0.2, linewidth=0)
        notes.append("95% interval")
    elif len(finished) > 1:
        axes.plot(steps, curves.T, color=colour, alpha=0.3, linewidth=0.6)
        notes.append("too few for an interval")
    if len(finished) < len(runs):
        notes.append(f"{len(runs) - len(finished)} diverged")
    text = f"{label} ({', '.join(notes)})" if label else ", ".join(notes)
    marker = "o" if len(steps) == 1 else None
    axes.plot(steps, value, dashes, color=colour, linewidth=1.6, marker=marker, label=text)


def _hold_gaps(curve: Float[np.ndarray, " point"]) -> Float[np.ndarray, " point"]:
    """Where no episode ended, keep the last return that was seen."""
    latest = np.maximum.accumulate(np.where(np.isnan(curve), 0, np.arange(len(curve))))
    return curve[latest]
