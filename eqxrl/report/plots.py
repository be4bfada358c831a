"""The figures: learning curves, performance profiles, a sweep's scores, and populations."""

import collections
import dataclasses
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float, Int
from matplotlib.axes import Axes
from matplotlib.ticker import NullFormatter

from eqxrl import stats
from eqxrl.errors import InputError, printable
from eqxrl.ranking import best_of_each_seed, is_evaluated, is_finished_population, rank, task_of
from eqxrl.report.figures import (
    BACKGROUND,
    COLOURS,
    GREY,
    PAGE,
    UNFINISHED,
    LineStyle,
    line_styles,
    panel_grid,
)
from eqxrl.report.findings import Findings
from eqxrl.report.formatting import compact, counted
from eqxrl.report.methods import (
    RETURN,
    ByTask,
    Measure,
    actions_of,
    describe_conditions,
    ended_an_episode,
    env_of,
    if_independent,
    is_evaluation,
    runs_in,
    steps_taken,
    sum_over_agents,
    task_label,
    usual_curve,
)
from eqxrl.report.tables import describe_failures, summarise
from eqxrl.results import (
    INFO,
    TUNED,
    Run,
    Runs,
    describe_config,
    differences,
    setting_of,
    share_a_source,
    trained_part,
)
from eqxrl.settings import show
from eqxrl.storage.run_folder import CURVES, POPULATION_PLOT, SETTINGS_PLOT

_MOST_POINTS = 50
_MOST_GROUPS_WITH_SEEDS = 4  # among more, the lines of single seeds only clutter
_LONGEST_LABEL_IN_A_COLUMN = 45
_MOST_MEMBER_POINTS = 40
_LOG_SCALE_FROM = 20  # times the lowest value
_COPY_MARKER: LineStyle = {"marker": "o", "markersize": 3, "linestyle": "", "zorder": 3}
_MOST_THRESHOLDS = 200
_MARKERS: dict[str, LineStyle] = {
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


def folder_figures(name: str, runs: Runs) -> dict[str, bytes]:
    """The figures of a run folder, by the names of their files."""
    measure = Measure(
        usual_curve(list(runs)), actions=actions_of(runs), summed=sum_over_agents(runs)
    )
    figures = {CURVES: draw_curves(_panels_by_env(name, runs), "png", measure)}
    if runs.winner and _has_varied_settings(runs):
        measure = measure._replace(final=is_evaluated(list(runs)))
        figures[SETTINGS_PLOT] = draw_settings([(name, runs)], "png", measure)
    if is_finished_population(runs):
        figures[POPULATION_PLOT] = _draw_populations(name, runs)
    return figures


# Learning curves


def draw_curves(
    panels: ByTask,
    file_format: str,
    measure: Measure,
    width: float | None = None,
    notes: Sequence[str] = (),
) -> bytes:
    """Titled panels, each with a curve per labelled group of seeds. `notes` end the caption."""
    styles = line_styles([list(groups) for groups in panels.values()])
    by_label: dict[str, list[Run]] = collections.defaultdict(list)
    drawn_on: dict[str, list[str]] = collections.defaultdict(list)
    with_seeds = max(map(len, panels.values())) <= _MOST_GROUPS_WITH_SEEDS
    if width is None and max(map(len, styles)) > _LONGEST_LABEL_IN_A_COLUMN:
        width = PAGE
    with panel_grid(len(panels), width) as grid:
        for axes, (title, groups) in zip(grid.panels, panels.items(), strict=True):
            for label, runs in groups.items():
                by_label[label] += runs
                style, lines = styles.get(label, BACKGROUND), len(axes.lines)
                _draw_finished(axes, runs, measure.metric, style, with_seeds=with_seeds)
                _draw_unfinished(axes, runs, measure.metric, style)
                drawn_on[label] += [title] if len(axes.lines) > lines else []
            _set_steps_axis(axes, max(steps_taken(run) for x in groups.values() for run in x))
            if not axes.lines:
                axes.text(0.5, 0.5, "nothing to show", ha="center", transform=axes.transAxes)
                axes.set_yticks([])
            axes.set_title(grid.fit(title))
        # An agent that takes no env steps counts its updates. It is one that ends no episode.
        trained = [run for run in runs_in(panels) if run.status != "failed" and steps_taken(run)]
        steps = "Environment steps" if all(map(ended_an_episode, trained)) else "Steps"
        grid.label_axes(steps, measure.title)
        for label, style in styles.items():
            # Among a search's many configs, each is on one env by design.
            expected = [x for x in panels if label in panels[x] or len(styles) == len(by_label)]
            missing = [title for title in expected if title not in drawn_on[label]]
            absence = _describe_absence(label, missing, panels, measure.metric)
            if text := _legend_label(label, by_label[label], measure.metric, absence):
                grid.legend.append((text, style))
        if rest := [label for label in by_label if label not in styles]:
            runs = [run for label in rest for run in by_label[label]]
            grid.legend.append((_legend_label(f"{len(rest)} more", runs), {"color": GREY}))
        if any(run.status == "unfinished" for runs in by_label.values() for run in runs):
            grid.legend.append(("unfinished, so far", {"color": "black", **UNFINISHED}))
        shown = {title: {x: y[x] for x in y if x in styles} for title, y in panels.items()}
        seeds = _seeds_note([x for y in shown.values() for x in y.values()], with_seeds=with_seeds)
        conditions = describe_conditions(shown, evaluated=is_evaluation(measure.metric))
        if undrawn := [label for label in rest if not drawn_on[label]]:
            notes = [f"No curve for {', '.join(undrawn)}.", *notes]
        return grid.finish([f"{seeds}.", *conditions, *notes], file_format)


def _describe_absence(label: str, missing: list[str], panels: ByTask, metric: str) -> str:
    """Say that a label has no curve in the `missing` panels, and why if its seeds finished."""
    if not missing:
        return ""
    text = "no curve" if len(missing) == len(panels) else f"no curve on {', '.join(missing)}"
    runs = [run for title in missing for run in panels[title].get(label, [])]
    finished = [run for run in runs if run.status == "finished"]
    if not finished:
        return text
    if is_evaluation(metric) and not any(metric in run.metrics for run in finished):
        return f"{text}: trained without eval_points"
    idle = sum(not ended_an_episode(run) for run in finished)
    if idle and _is_of_episodes(metric):
        whose = "" if idle == len(finished) else f" in {counted(idle, 'seed')}"
        return f"{text}: no training episode ended{whose}"
    return text


def _panels_by_env(name: str, runs: Runs) -> ByTask:
    """A panel per env, with a curve per config. Where they are many, the best come first."""
    order = range(len(runs.configs))
    if len(order) > len(COLOURS):
        order = [config for place in itertools.zip_longest(*rank(runs)) for config in place]
    configs = differences(runs.configs)
    labels = [describe_config({x: c[x] for x in c if x != "env"}) for c in configs]
    panels: ByTask = {}
    for config in (each for each in order if each is not None):
        panel = panels.setdefault(f"{name} on {env_of(runs[config, 0])}", {})
        label = labels[config]
        panel[f"{label} #{config}" if label in panel else label] = runs[config, :]
    return panels


def best_first(tasks: ByTask, measure: Measure) -> ByTask:
    """Where there are more methods than colours, keep the first in place and rank the others."""

    def sort_key(runs: list[Run]) -> tuple[float, ...]:
        ended = all(run.status != "unfinished" for run in runs)
        return (float(stats.iqm(measure.signed_scores(runs))),) if ended else ()

    ordered = {}
    for task, methods in tasks.items():
        first, *others = methods.items()
        if len(methods) > len(COLOURS):
            others.sort(key=lambda method: sort_key(method[1]), reverse=True)
        ordered[task] = dict([first, *others])
    return ordered


def _legend_label(label: str, runs: list[Run], metric: str = RETURN, absence: str = "") -> str:
    """A label, and what became of the seeds that its curve lacks."""
    marks = [describe_failures(runs)]
    if non_finite := sum(run.status == "finished" and _has_non_finite(run, metric) for run in runs):
        marks.append(f"{non_finite} with values that are not finite")
    text = ", ".join(filter(None, [*marks, absence]))
    return f"{label} ({text})" if label and text else label or text


def _seeds_note(groups: list[list[Run]], *, with_seeds: bool) -> str:
    finished = [[run for run in runs if run.status == "finished"] for runs in groups]
    if not (sizes := set(map(len, finished)) - {0}):
        return "No seed has finished"
    fewest, most = min(sizes), max(sizes)
    if most == 1:
        return "1 seed"
    parts = [f"IQM of {f'{fewest} to ' if fewest < most else ''}{counted(most, 'seed')}"]
    if any(len(runs) >= stats.FEWEST_SEEDS and not share_a_source(runs) for runs in finished):
        parts.append("bands are 95% intervals")
    few = any(1 < size < stats.FEWEST_SEEDS for size in sizes)
    if shared := any(map(share_a_source, finished)):
        parts.append("seeds from one source get no interval")
    if with_seeds and (few or shared):
        parts.append("faint lines are single seeds")
    elif few:
        parts.append("too few for an interval")
    return "; ".join(parts)


def _set_steps_axis(axes: Axes, last_step: int) -> None:
    axes.set_xlim(0, 1.03 * max(1, last_step))
    axes.xaxis.set_major_formatter(lambda steps, _: compact(steps))
    axes.locator_params("x", nbins=4)


def _draw_finished(
    axes: Axes, runs: list[Run], metric: str, style: LineStyle, *, with_seeds: bool
) -> None:
    finished = [run for run in runs if run.status == "finished"]
    steps, curves = curves_of(finished, metric)
    if not len(steps):
        return
    axes.plot(steps, stats.iqm(curves), marker="o" if len(steps) == 1 else None, **style)
    if style is BACKGROUND:
        return
    _, low, high = if_independent(stats.iqm_interval(curves), [finished])
    if low is not None and high is not None:
        axes.fill_between(steps, low, high, color=style["color"], alpha=0.2, linewidth=0)
    elif with_seeds and len(curves) > 1:
        axes.plot(steps, curves.T, color=style["color"], alpha=0.3, linewidth=0.5, zorder=1)


def _draw_unfinished(axes: Axes, runs: list[Run], metric: str, style: LineStyle) -> None:
    """Unfinished runs never join the finished. Those that have come equally far share a line."""
    by_reach = collections.defaultdict(list)
    for run in (trained_part(run) for run in runs if run.status == "unfinished"):
        by_reach[tuple(run.steps)].append(run)
    for alike in by_reach.values():
        steps, curves = curves_of(alike, metric)
        if len(steps):
            value = stats.iqm(curves)
            thin: LineStyle = {"linewidth": 0.8} | style
            axes.plot(steps, value, **thin)
            axes.plot(steps[-1], value[-1], color=style["color"], **UNFINISHED)


def curves_of(
    runs: list[Run], metric: str = RETURN
) -> tuple[Int[np.ndarray, " point"], Float[np.ndarray, "seed point"]]:
    """The runs' curves, at the points where each has a finite value."""
    if not runs or not all(len(run.steps) and metric in run.metrics for run in runs):
        return np.empty(0, int), np.empty((len(runs), 0))
    # Evaluations are few, and pooling would move each to a later step.
    parts = len(runs[0].steps) if is_evaluation(metric) else _MOST_POINTS
    steps = runs[0].pooled(parts, metric)[0]
    curves = np.array([_forward_filled(run, parts, metric) for run in runs])
    known = np.isfinite(curves).all(axis=0)
    return steps[known], curves[:, known]


def _has_non_finite(run: Run, metric: str) -> bool:
    if metric == RETURN:
        return not np.isfinite(run.metrics[metric][run.metrics["episodes"] > 0]).all()
    return bool(np.isinf(run.metrics.get(metric, 0)).any())


def _is_of_episodes(metric: str) -> bool:
    return metric in (RETURN, "episode_length") or metric.startswith(INFO)


def _forward_filled(run: Run, parts: int, metric: str) -> Float[np.ndarray, " point"]:
    """Where no episode ended, keep the last value that was seen. A NaN return is no such gap."""
    curve = run.pooled(parts, metric)[1]
    if not _is_of_episodes(metric):
        return curve
    ended = run.pooled(parts, "episodes")[1] > 0
    return curve[np.maximum.accumulate(np.where(ended, np.arange(len(curve)), 0))]


# Performance profiles: the share of runs above each normalised score


def draw_profiles(findings: Findings, file_format: str, width: float | None) -> bytes:
    """Each method has the style of its learning curves."""
    by_method = findings.normalised.scores
    if not by_method:
        reasons = findings.normalised.left_out or [
            "Every seed scored the same, so give a reference."
        ]
        raise InputError(f"plot=profiles: no method has normalised scores. {' '.join(reasons)}")
    styles = line_styles([list(x) for x in best_first(findings.tasks, findings.measure).values()])
    everyone = np.concatenate([x for scores in by_method.values() for x in scores.values()])
    # A few runs far beyond a reference would squeeze all the others into a corner.
    lowest = min(0, np.quantile(everyone, 0.05, method="lower"))
    highest = max(1, np.quantile(everyone, 0.95, method="higher"))
    margin = 0.03 * (highest - lowest)
    steps = np.quantile(everyone, np.linspace(0, 1, _MOST_THRESHOLDS), method="nearest")
    ends = lowest - margin, highest + margin
    thresholds = np.union1d(np.clip(steps, *ends), ends)

    with panel_grid(1, width) as grid:
        [axes], banded = grid.panels, False
        profiles = {method: findings.profile(method, thresholds) for method in by_method}
        for method, (value, low, high) in profiles.items():
            style = styles.get(method, BACKGROUND)
            axes.step(thresholds, value, where="post", **style)
            if method in styles:
                grid.legend.append((_legend_label(method, findings.runs_of(method)), style))
            if method in styles and low is not None and high is not None:
                band = {"color": style["color"], "alpha": 0.2, "linewidth": 0}
                axes.fill_between(thresholds, low, high, step="post", **band)
                banded = True
        if rest := len(by_method.keys() - styles.keys()):
            grid.legend.append((f"{rest} more", {"color": GREY}))
        axes.set(xlim=ends, ylim=(-0.02, 1.02))
        grid.label_axes(f"Normalised {findings.measure.basis}", "Share of runs above it")

        notes = [f"Over {counted(len(next(iter(by_method.values()))), 'env')}"]
        if not findings.has_references:
            notes.append("0 and 1 are each env's worst and best seed")
        if banded:
            notes.append("bands are 95% intervals")
        reasons = findings.why_no_interval(list(profiles.values()))
        if missing := [method for method in findings.methods if method not in by_method]:
            reasons.append(
                f"No curve, because a score is missing on some env: {', '.join(missing)}."
            )
        return grid.finish([f"{'; '.join(notes)}.", *reasons, *findings.conditions], file_format)


# A sweep's scores against each setting that it varied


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
    panels = _points_by_panel(sweeps, measure)
    if not panels:
        raise InputError("plot=settings needs a search or a grid that varied a setting.")
    names = list(dict.fromkeys(point.name for points in panels.values() for point in points))
    colours = {name: style["color"] for name, style in line_styles([names]).items()}
    tasks = list(dict.fromkeys(task for task, _ in panels))
    with panel_grid(len(panels), width) as grid:
        firsts: dict[str, Axes] = {}
        for axes, ((task, setting), points) in zip(grid.panels, panels.items(), strict=True):
            if firsts.setdefault(task, axes) is not axes:
                axes.sharey(firsts[task])
            _draw_points(axes, points, colours)
            axes.set_xlabel(grid.fit(setting))
            if len(tasks) > 1:
                axes.set_title(grid.fit(task))
        grid.label_axes(None, measure.basis[0].upper() + measure.basis[1:])

        kinds = {point.kind for points in panels.values() for point in points}
        neutral = "black" if len(names) > 1 else colours[names[0]]
        for name, colour in colours.items() if len(names) > 1 else ():
            grid.legend.append((name, _marker_style("config", colour)))
        grid.legend.extend((x, _marker_style(x, neutral)) for x in list(_MARKERS)[1:] if x in kinds)
        sizes = sorted({len(runs.seeds) for _, runs in sweeps})
        seeds = "its seeds" if len(sizes) > 1 else counted(sizes[0], "seed")
        note = f"A point is a config's {'score on' if sizes == [1] else 'IQM over'} {seeds}."
        drawn = [(name, runs) for name, runs in sweeps if _has_varied_settings(runs)]
        conditions = describe_conditions(_runs_by_task(drawn), evaluated=measure.is_of_evaluations)
        return grid.finish([note, *conditions, *_fresh_scores(drawn, measure)], file_format)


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


def _has_varied_settings(runs: Runs) -> bool:
    return any(_varied(runs, configs) for configs in _configs_by_task(runs).values())


def _points_by_panel(
    sweeps: list[tuple[str, Runs]], measure: Measure
) -> dict[tuple[str, str], list[_Point]]:
    panels: dict[tuple[str, str], list[_Point]] = {}
    for name, runs in sweeps:
        for task, configs in _configs_by_task(runs).items():
            scored = [_score_and_kind(runs, config, measure) for config in configs]
            for setting, values in _varied(runs, configs).items():
                points = panels.setdefault((task, setting), [])
                points += [_Point(name, x, *y) for x, y in zip(values, scored, strict=True)]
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


def _score_and_kind(runs: Runs, config: int, measure: Measure) -> tuple[float, str]:
    """The IQM by which a config ranks, and its kind of mark."""
    if any(run.status == "unfinished" for run in runs[config, :]):
        return math.nan, "unfinished"
    score = measure.sign * float(stats.iqm(measure.signed_scores(runs[config, :])))
    if not math.isfinite(score):
        return math.nan, "diverged or failed"
    won = runs.winner is not None and runs.configs[config] in runs.winner.configs
    return score, "winner" if won else "config"


def _draw_points(axes: Axes, points: list[_Point], colours: dict[str, str]) -> None:
    places = _set_value_axis(axes, [point.value for point in points])
    for kind in _MARKERS:
        for name in dict.fromkeys(point.name for point in points if point.kind == kind):
            at = [i for i, point in enumerate(points) if (point.name, point.kind) == (name, kind)]
            style = _marker_style(kind, colours.get(name, GREY))
            if kind in _SCORED:
                axes.plot(places[at], [points[i].score for i in at], **style)
            else:  # on the axis itself, where none can be read as a score
                on_axis = {"transform": axes.get_xaxis_transform(), "clip_on": False, "zorder": 3}
                axes.plot(places[at], np.zeros(len(at)), **style | on_axis)
    axes.margins(0.07, 0.1)


def _marker_style(kind: str, colour: str) -> LineStyle:
    return {"color": colour, "linestyle": ""} | _MARKERS[kind]


def _set_value_axis(axes: Axes, values: list[Any]) -> np.ndarray:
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


# Population-based training


def _draw_populations(name: str, runs: Runs) -> bytes:
    """The return and each tuned setting, for every member and along each best one's lineage."""
    best = best_of_each_seed(runs)[: len(COLOURS)]
    shown = [run for run in runs if run.seed in {each.seed for each in best}]
    names = list(runs.schedule(best[0]))
    with panel_grid(1 + len(names), None) as grid:
        returns, *settings = grid.panels
        for run in shown:
            returns.plot(*_lineage_returns([run], np.zeros(len(run.steps), int)), **BACKGROUND)
            for axes, setting in zip(settings, names, strict=True):
                _draw_setting(axes, run.steps, run.metrics[TUNED + setting], BACKGROUND)
        for run, colour in zip(best, COLOURS, strict=False):
            lineage, style = runs.lineage(run), LineStyle(color=colour)
            population = [each for each in shown if each.seed == run.seed]
            returns.plot(*_lineage_returns(population, lineage), **style)
            copies = np.flatnonzero(np.diff(lineage))
            for axes, values in zip(settings, runs.schedule(run).values(), strict=True):
                _draw_setting(axes, run.steps, values, style)
                axes.plot(run.steps[copies], values[copies + 1], **style, **_COPY_MARKER)
            grid.legend.append((f"seed {run.seed}: config {run.config}", style))
        for axes, label in zip(grid.panels, ["Episode return", *names], strict=True):
            axes.set(xlabel="Environment steps", ylabel=grid.fit(label))
            _set_steps_axis(axes, best[0].steps[-1])
        for axes in settings:
            low, high = axes.dataLim.intervaly
            if 0 < _LOG_SCALE_FROM * low < high:
                axes.set_yscale("log")
                axes.yaxis.set_major_formatter("{x:.0e}")
                axes.yaxis.set_minor_formatter("")
        returns.set_title(grid.fit(f"{name} on {env_of(best[0])}"))
        grid.legend.append(("copied by another member", {"color": "black", **_COPY_MARKER}))
        grid.legend.append(("all members", {"color": GREY}))
        seeds = counted(len(runs.seeds), "seed")
        among = f"{len(best)} of {seeds}" if len(best) < len(runs.seeds) else seeds
        note = f"The lineage of the best of {len(runs.configs)} members; {among}."
        conditions = describe_conditions({"": {name: shown}}, evaluated=False)
        return grid.finish([note, *conditions], "png")


def _lineage_returns(
    population: list[Run], lineage: Int[np.ndarray, " point"]
) -> tuple[Int[np.ndarray, " known"], Float[np.ndarray, " known"]]:
    """At each point, those of the member that `lineage` names."""
    points, metrics = np.arange(len(lineage)), {}
    for name in ("episodes", "episode_return"):
        metrics[name] = np.stack([run.metrics[name] for run in population])[lineage, points]
    steps, returns = dataclasses.replace(population[0], metrics=metrics).pooled(_MOST_MEMBER_POINTS)
    return steps[np.isfinite(returns)], returns[np.isfinite(returns)]


def _draw_setting(
    axes: Axes,
    steps: Int[np.ndarray, " point"],
    values: Float[np.ndarray, " point"],
    style: LineStyle,
) -> None:
    """A point's value holds for the steps before it."""
    axes.plot([0, *steps], [values[0], *values], drawstyle="steps-pre", **style)
