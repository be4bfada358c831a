"""The figure of population-based training."""

import dataclasses

import numpy as np
from jaxtyping import Float, Int
from matplotlib.axes import Axes

from eqxrl.ranking import best_of_each_seed
from eqxrl.report.conditions import describe_conditions
from eqxrl.report.figures import BACKDROP, COLOURS, GREY, Look, sheet_of
from eqxrl.report.numbers import compact, counted
from eqxrl.results import TUNED, Run, Runs

_MOST_POINTS = 40
_LOG_SCALE_FROM = 20  # times the lowest value
_HANDOVER: Look = {"marker": "o", "markersize": 3, "linestyle": "", "zorder": 3}


def draw_populations(
    name: str, runs: Runs, file_format: str = "png", width: float | None = None
) -> bytes:
    """The return and each tuned setting, for every member and along each best one's lineage."""
    best = best_of_each_seed(runs)[: len(COLOURS)]
    shown = [run for run in runs if run.seed in {each.seed for each in best}]
    names = list(runs.schedule(best[0]))
    with sheet_of(1 + len(names), width) as sheet:
        returns, *settings = sheet.panels
        for run in shown:
            returns.plot(*_returns([run], np.zeros(len(run.steps), int)), **BACKDROP)
            for axes, setting in zip(settings, names, strict=True):
                _draw_setting(axes, run.steps, run.metrics[TUNED + setting], BACKDROP)
        for run, colour in zip(best, COLOURS, strict=False):
            lineage, look = runs.lineage(run), Look(color=colour)
            population = [each for each in shown if each.seed == run.seed]
            returns.plot(*_returns(population, lineage), **look)
            handovers = np.flatnonzero(np.diff(lineage))
            for axes, values in zip(settings, runs.schedule(run).values(), strict=True):
                _draw_setting(axes, run.steps, values, look)
                axes.plot(run.steps[handovers], values[handovers + 1], **look, **_HANDOVER)
            sheet.legend.append((f"seed {run.seed}: config {run.config}", look))
        for axes, label in zip(sheet.panels, ["Episode return", *names], strict=True):
            axes.set(xlim=(0, 1.03 * best[0].steps[-1]), xlabel="Environment steps")
            axes.set_ylabel(sheet.fit(label))
            axes.xaxis.set_major_formatter(lambda steps, _: compact(steps))
            axes.locator_params("x", nbins=4)
        for axes in settings:
            low, high = axes.dataLim.intervaly
            if 0 < _LOG_SCALE_FROM * low < high:
                axes.set_yscale("log")
                axes.yaxis.set_major_formatter("{x:.0e}")
                axes.yaxis.set_minor_formatter("")
        returns.set_title(sheet.fit(f"{name} on {best[0].settings['env']}"))
        sheet.legend.append(("copied by another member", {"color": "black", **_HANDOVER}))
        sheet.legend.append(("all members", {"color": GREY}))
        seeds = counted(len(runs.seeds), "seed")
        among = f"{len(best)} of {seeds}" if len(best) < len(runs.seeds) else seeds
        note = f"The lineage of the best of {len(runs.configs)} members; {among}."
        conditions = describe_conditions({"": {name: shown}}, evaluated=False)
        return sheet.finish([note, *conditions], file_format)


def _returns(
    population: list[Run], lineage: Int[np.ndarray, " point"]
) -> tuple[Int[np.ndarray, " known"], Float[np.ndarray, " known"]]:
    """At each point, those of the member that `lineage` names."""
    points, metrics = np.arange(len(lineage)), {}
    for name in ("episodes", "episode_return"):
        metrics[name] = np.stack([run.metrics[name] for run in population])[lineage, points]
    steps, returns = dataclasses.replace(population[0], metrics=metrics).pooled(_MOST_POINTS)
    return steps[np.isfinite(returns)], returns[np.isfinite(returns)]


def _draw_setting(
    axes: Axes, steps: Int[np.ndarray, " point"], values: Float[np.ndarray, " point"], look: Look
) -> None:
    """A point's value holds for the steps before it."""
    axes.plot([0, *steps], [values[0], *values], drawstyle="steps-pre", **look)
