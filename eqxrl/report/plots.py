"""Learning curves, sized for one column of a paper."""

import io
import itertools
import math
import textwrap
from typing import Any

import matplotlib
import numpy as np
from jaxtyping import Float, Int
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from eqxrl import stats
from eqxrl.ranking import rank, scores
from eqxrl.report.numbers import compact, counted
from eqxrl.report.tables import losses
from eqxrl.results import Run, Runs, describe_config, differences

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


Panels = dict[str, dict[str, list[Run]]]


def panels_of(name: str, runs: Runs) -> Panels:
    """A panel per env, with a curve per config. Where they are many, the best come first."""
    order = range(len(runs.configs))
    if len(order) > len(COLOURS):
        order = [config for place in itertools.zip_longest(*rank(runs)) for config in place]
    configs = differences(runs.configs)
    labels = [describe_config({x: c[x] for x in c if x != "env"}) for c in configs]
    panels: Panels = {}
    for config in (each for each in order if each is not None):
        panel = panels.setdefault(f"{name} on {runs[config, 0].settings['env']}", {})
        label = labels[config]
        panel[f"{label} #{config}" if label in panel else label] = runs[config, :]
    return panels


def best_in_colour(groups: dict[str, list[Run]]) -> dict[str, list[Run]]:
    """Where there are more groups than colours, keep the first in place and rank the others."""
    first, *others = groups
    if len(groups) > len(COLOURS):
        others.sort(key=lambda x: -float(stats.iqm(scores(groups[x], greedy=False))))
    return {label: groups[label] for label in (first, *others)}


def draw_curves(panels: Panels, file_format: str = "png") -> bytes:
    """Titled panels, each with a curve per labelled group of seeds."""
    columns = min(len(panels), 3)
    rows = math.ceil(len(panels) / columns)
    named = {title: list(groups)[: len(COLOURS)] for title, groups in panels.items()}
    labels = list(dict.fromkeys(label for labels in named.values() for label in labels))
    legend_lines = max(min(len(groups), len(COLOURS) + 1) for groups in panels.values())
    with matplotlib.rc_context(STYLE):
        figure = Figure(
            figsize=(4.8 * columns, (3 + 0.16 * legend_lines) * rows), layout="constrained"
        )
        for place, (title, groups) in enumerate(panels.items(), start=1):
            axes = figure.add_subplot(rows, columns, place)
            for label in named[title]:  # a label has one look in every panel
                lap, index = divmod(labels.index(label), len(COLOURS))
                _draw_group(axes, label, groups[label], COLOURS[index], _DASHES[lap % len(_DASHES)])
            _draw_rest(axes, list(groups.values())[len(COLOURS) :])
            axes.set_title(title, loc="left", fontweight="bold")
            axes.set(xlabel="Environment steps", ylabel="Episode return")
            axes.set_xlim(0, 1.01 * max(runs[0].steps[-1] for runs in groups.values()))
            axes.xaxis.set_major_formatter(lambda steps, _: compact(steps))
            axes.legend(loc="upper left", bbox_to_anchor=(0, -0.21), borderaxespad=0, borderpad=0)
        content = io.BytesIO()
        figure.savefig(content, format=file_format, dpi=250 if len(panels) < 10 else 100)
    return content.getvalue()


def _draw_rest(axes: Axes, groups: list[list[Run]]) -> None:
    """More curves than colours cannot be told apart, so these are only a backdrop."""
    lost = losses([run for runs in groups for run in runs])
    label = f" {len(groups)} more" + (f" (of their seeds, {lost})" if lost else "")
    for index, runs in enumerate(groups):
        steps, curves = _curves(runs)
        value = stats.iqm(curves) if len(steps) else steps
        axes.plot(steps, value, color="#BBBBBB", lw=0.6, zorder=1, label=None if index else label)


def _curves(runs: list[Run]) -> tuple[Int[np.ndarray, " point"], Float[np.ndarray, "seed point"]]:
    """The curves of the seeds that finished, at the points where each has a finite return."""
    finished = [run for run in runs if run.status == "finished"]
    steps = runs[0].pooled(_MOST_POINTS)[0]
    curves = [_held_returns(run) for run in finished]
    curves = np.reshape(curves, (len(finished), len(steps)))
    known = np.isfinite(curves).all(axis=0) & bool(finished)
    return steps[known], curves[:, known]


def _draw_group(axes: Axes, label: str, runs: list[Run], colour: str, dashes: str) -> None:
    steps, curves = _curves(runs)
    notes = [f"IQM of {counted(len(curves), 'seed')}" if len(curves) > 1 else "1 seed"]
    value, low, high = stats.iqm_interval(curves) if len(steps) else (steps, None, None)
    if not len(steps):
        notes = ["no episode to show"]
    elif low is not None and high is not None:
        axes.fill_between(steps, low, high, color=colour, alpha=0.2, linewidth=0)
        notes.append("95% interval")
    elif len(curves) > 1:
        axes.plot(steps, curves.T, color=colour, alpha=0.3, linewidth=0.6)
        notes.append("too few for an interval")
    if lost := losses(runs):
        notes.append(lost)
    if broken := sum(run.status == "finished" and _has_broken_returns(run) for run in runs):
        notes.append(f"{broken} with returns that are not finite")
    text = f"{label} ({', '.join(notes)})" if label else ", ".join(notes)
    text = textwrap.fill(f" {text}", 72)  # the space, or a leading underscore would hide it
    marker = "o" if len(steps) == 1 else None
    axes.plot(steps, value, dashes, color=colour, linewidth=1.6, marker=marker, label=text)


def _has_broken_returns(run: Run) -> bool:
    return not np.isfinite(run.metrics["episode_return"][run.metrics["episodes"] > 0]).all()


def _held_returns(run: Run) -> Float[np.ndarray, " point"]:
    """Where no episode ended, keep the last return that was seen. A NaN return is no such gap."""
    curve = run.pooled(_MOST_POINTS)[1]
    ended = run.pooled(_MOST_POINTS, "episodes")[1] > 0
    return curve[np.maximum.accumulate(np.where(ended, np.arange(len(curve)), 0))]
