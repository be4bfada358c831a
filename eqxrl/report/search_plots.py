"""A sweep's scores against each setting that it varied."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import NullFormatter

from eqxrl import stats
from eqxrl.errors import InputError, printable
from eqxrl.ranking import task_of
from eqxrl.report.figures import GREY, UNFINISHED, Look, looks_of, sheet_of
from eqxrl.report.formatting import counted
from eqxrl.report.methods import ByTask, Measure, describe_conditions, task_label
from eqxrl.report.tables import summarise
from eqxrl.results import Runs, setting_of
from eqxrl.settings import show

_MARKS: dict[str, Look] = {
    "config": {"marker": "o", "markersize": 3.5, "markeredgewidth": 0, "alpha": 0.75},
    "winner": {
        "marker": "*",
        "markersize": 9,
        "markerfacecolor": "#F0E442",
        "markeredgewidth": 0.7,
    },
    "diverged or failed": {"marker": "x"},
    "unfinished": UNFINISHED,
}
_SCORED = ("config", "winner")
_MOST_TASKS = 12
_LONGEST_TICK = 16
_MOST_NAMED_VALUES = 5  # so few numbers, as in a grid, each get a tick


class _Point(NamedTuple):
    """A config, in the panel of one setting."""

    name: str
    value: Any
    score: float
    kind: str


def draw_settings(
    sweeps: list[tuple[str, Runs]], file_format: str, measure: Measure, width: float | None = None
) -> bytes:
    """A panel for each task and setting, with a point for each config."""
    panels = _panels(sweeps, measure)
    if not panels:
        raise InputError("plot=settings needs a search or a grid that varied a setting.")
    names = list(dict.fromkeys(point.name for points in panels.values() for point in points))
    colours = {name: look["color"] for name, look in looks_of([names]).items()}
    tasks = list(dict.fromkeys(task for task, _ in panels))
    with sheet_of(len(panels), width) as sheet:
        firsts: dict[str, Axes] = {}
        for axes, ((task, setting), points) in zip(sheet.panels, panels.items(), strict=True):
            if firsts.setdefault(task, axes) is not axes:
                axes.sharey(firsts[task])
            _draw_points(axes, points, colours)
            axes.set_xlabel(sheet.fit(setting))
            if len(tasks) > 1:
                axes.set_title(sheet.fit(task))
        sheet.label_axes(None, measure.basis[0].upper() + measure.basis[1:])

        kinds = {point.kind for points in panels.values() for point in points}
        neutral = "black" if len(names) > 1 else colours[names[0]]
        for name, colour in colours.items() if len(names) > 1 else ():
            sheet.legend.append((name, _look("config", colour)))
        sheet.legend.extend((x, _look(x, neutral)) for x in list(_MARKS)[1:] if x in kinds)
        sizes = sorted({len(runs.seeds) for _, runs in sweeps})
        seeds = "its seeds" if len(sizes) > 1 else counted(sizes[0], "seed")
        note = f"A point is a config's {'score on' if sizes == [1] else 'IQM over'} {seeds}."
        drawn = [(name, runs) for name, runs in sweeps if has_settings_to_draw(runs)]
        conditions = describe_conditions(_runs_by_task(drawn), evaluated=measure.is_of_evaluations)
        return sheet.finish([note, *conditions, *_fresh_scores(drawn, measure)], file_format)


def _runs_by_task(sweeps: list[tuple[str, Runs]]) -> ByTask:
    tasks: ByTask = {}
    for name, runs in sweeps:
        for task, configs in _configs_by_task(runs).items():
            tasks.setdefault(task, {})[name] = [run for x in configs for run in runs[x, :]]
    return tasks


def _fresh_scores(sweeps: list[tuple[str, Runs]], measure: Measure) -> Iterator[str]:
    """A star marks the score that a winner was chosen by, which is partly luck."""
    for name, runs in sweeps:
        if winner := runs.winner:
            groups = [winner[config, :] for config in range(len(winner.configs))]
            scores = [summarise(list(map(measure.score, seeds)), seeds) for seeds in groups]
            if len(groups) > 1:
                tasks = [task_label(seeds[0], [each[0] for each in groups]) for seeds in groups]
                scores = [f"{x} on {task}" for x, task in zip(scores, tasks, strict=True)]
            yield f"On fresh seeds, the winner of {name} scores {', '.join(scores)}."


def has_settings_to_draw(runs: Runs) -> bool:
    return any(_varied(runs, configs) for configs in _configs_by_task(runs).values())


def _panels(
    sweeps: list[tuple[str, Runs]], measure: Measure
) -> dict[tuple[str, str], list[_Point]]:
    panels: dict[tuple[str, str], list[_Point]] = {}
    for name, runs in sweeps:
        for task, configs in _configs_by_task(runs).items():
            judged = [_judge(runs, config, measure) for config in configs]
            for setting, values in _varied(runs, configs).items():
                points = panels.setdefault((task, setting), [])
                points += [_Point(name, x, *y) for x, y in zip(values, judged, strict=True)]
    return panels


def _configs_by_task(runs: Runs) -> dict[str, list[int]]:
    """Env parameters that were searched, and so take many values, are settings like any other."""
    firsts = [runs[config, 0] for config in range(len(runs.configs))]
    tasks = [task_of(run) for run in firsts]
    examples = dict(zip(tasks, firsts, strict=True))
    searched = len(examples) == len(firsts) or len(examples) > _MOST_TASKS
    by_task: dict[str, list[int]] = {}
    for config, run in enumerate(firsts):
        rivals = [run] if searched else list(examples.values())
        by_task.setdefault(task_label(run, rivals), []).append(config)
    return by_task


def _varied(runs: Runs, configs: list[int]) -> dict[str, list[Any]]:
    swept = dict.fromkeys(name for config in configs for name in runs.configs[config])
    values = {name: [setting_of(runs[config, 0], name) for config in configs] for name in swept}
    return {name: each for name, each in values.items() if len(set(map(show, each))) > 1}


def _judge(runs: Runs, config: int, measure: Measure) -> tuple[float, str]:
    """The IQM by which a config ranks, and its kind of mark."""
    if any(run.status == "unfinished" for run in runs[config, :]):
        return math.nan, "unfinished"
    score = measure.sign * float(stats.iqm(measure.merits(runs[config, :])))
    if not math.isfinite(score):
        return math.nan, "diverged or failed"
    won = runs.winner is not None and runs.configs[config] in runs.winner.configs
    return score, "winner" if won else "config"


def _draw_points(axes: Axes, points: list[_Point], colours: dict[str, str]) -> None:
    places = _lay_out(axes, [point.value for point in points])
    for name, kind, at in _groups(points):
        look = _look(kind, colours.get(name, GREY))
        if kind in _SCORED:
            axes.plot(places[at], [points[index].score for index in at], **look)
        else:  # on the axis itself, where none can be read as a score
            on_axis = {"transform": axes.get_xaxis_transform(), "clip_on": False, "zorder": 3}
            axes.plot(places[at], np.zeros(len(at)), **look | on_axis)
    axes.margins(0.07, 0.1)


def _groups(points: list[_Point]) -> Iterator[tuple[str, str, list[int]]]:
    for kind in _MARKS:
        for name in dict.fromkeys(point.name for point in points if point.kind == kind):
            yield (
                name,
                kind,
                [at for at, x in enumerate(points) if (x.name, x.kind) == (name, kind)],
            )


def _look(kind: str, colour: str) -> Look:
    return {"color": colour, "linestyle": ""} | _MARKS[kind]


def _lay_out(axes: Axes, values: list[Any]) -> np.ndarray:
    """Give the axis a scale that suits these values, and each value its place on it."""
    are_numbers = all(type(value) in (int, float) and math.isfinite(value) for value in values)
    if are_numbers and len(set(values)) > _MOST_NAMED_VALUES:
        if is_logarithmic(values):
            axes.set_xscale("log")
            axes.xaxis.set_minor_formatter(NullFormatter())
            axes.xaxis.set_major_formatter(lambda value, _: _power_of_ten(value))
        return np.array(values)
    numbers = sorted(value for value in values if type(value) in (int, float))
    labels = list(dict.fromkeys(map(show, [*numbers, *values])))
    ticks = [printable(x if len(x) <= _LONGEST_TICK else f"{x[:7]}…{x[-8:]}") for x in labels]
    slanted = {"rotation": 40, "ha": "right", "rotation_mode": "anchor"}
    axes.set_xticks(range(len(ticks)), ticks, **slanted if len("  ".join(ticks)) > 22 else {})
    axes.set_xlim(-0.5, len(labels) - 0.5)
    return np.array([labels.index(show(value)) for value in values])


def is_logarithmic(values: list[float]) -> bool:
    """Whether values that span two powers of ten are more evenly spread on that scale."""
    lowest, middle, highest = np.quantile(np.unique(values), [0, 0.5, 1])
    if lowest <= 0 or math.floor(math.log10(highest)) <= math.ceil(math.log10(lowest)):
        return False
    plain_place = (middle - lowest) / (highest - lowest)
    log_place = math.log(middle / lowest) / math.log(highest / lowest)
    return bool(abs(log_place - 0.5) < abs(plain_place - 0.5))


def _power_of_ten(value: float) -> str:
    """As it is typed, since the style draws no maths."""
    power = round(math.log10(value))
    return f"{value:g}" if 0 <= power <= 3 else f"1e{power}"
