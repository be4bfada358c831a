"""The figures of a comparison, worked out once for the terminal and for every kind of file."""

import functools
import math
from collections.abc import Collection, Iterator
from typing import NamedTuple

from eqxrl import stats
from eqxrl.report import aggregates
from eqxrl.report.aggregates import GAP, IQM, THRESHOLDS, Scales
from eqxrl.report.measures import RETURN, Measure
from eqxrl.report.methods import ByTask
from eqxrl.report.numbers import counted, share
from eqxrl.report.tables import TOO_FEW, print_groups, print_table, show_estimate
from eqxrl.results import Run

_OVERALL_NOTE = (
    "The gap is the mean shortfall from 1. The 95% intervals resample seeds within each env."
)


class Entry(NamedTuple):
    """One statistic of one method, on a task or, with none named, over several.

    Attributes:
        runs: The method's on those tasks, whatever became of them.
        envs: How many tasks they are.
    """

    method: str
    task: str
    statistic: str
    estimate: stats.Estimate | None
    runs: list[Run]
    envs: int


class Findings:
    def __init__(self, tasks: ByTask, measure: Measure, references: Scales | None = None) -> None:
        self.tasks, self.measure, self.has_references = tasks, measure, bool(references)
        self.methods = list(dict.fromkeys(x for methods in tasks.values() for x in methods))
        self.normalised = aggregates.normalise(tasks, measure, references)

    def runs_of(self, method: str) -> list[Run]:
        return [run for methods in self.tasks.values() for run in methods.get(method, [])]

    @functools.cached_property
    def overall(self) -> dict[str, dict[str, stats.Estimate]]:
        """By method and statistic."""
        scores = self.normalised.scores if self.normalised.is_telling else {}
        return {
            method: {IQM: stats.iqm_interval(found), GAP: stats.optimality_gap(found)}
            for method, found in scores.items()
        }

    @functools.cached_property
    def profiles(self) -> dict[str, dict[str, stats.Estimate]]:
        """By method and threshold. Only references make a threshold worth quoting."""
        scores = self.normalised.scores if self.has_references else {}
        return {
            method: {f"above {x}": stats.performance_profile(found, x) for x in THRESHOLDS}
            for method, found in scores.items()
        }

    @functools.cached_property
    def improvements(self) -> list[aggregates.Improvement]:
        return aggregates.improvements(aggregates.merits_by_method(self.tasks, self.measure))

    def entries(self, *, profiles: bool) -> Iterator[Entry]:
        for task, methods in self.tasks.items():
            for method, runs in methods.items():
                known = [x for x in map(self.measure.score, runs) if not math.isnan(x)]
                estimate = stats.iqm_interval(known) if known else None
                yield Entry(method, task, f"IQM of {self.measure.basis}", estimate, runs, 1)
        for method, estimates in self.overall.items():
            for statistic, estimate in estimates.items():
                yield self._over(self.normalised.scores[method], method, statistic, estimate)
        for method, baseline, shared, chance in self.improvements:
            yield self._over(shared, method, f"P(better than {baseline})", chance)
        for method, estimates in self.profiles.items() if profiles else ():
            for above, estimate in estimates.items():
                yield self._over(self.tasks, method, f"share of runs {above}", estimate)

    def _over(
        self, tasks: Collection[str], method: str, statistic: str, estimate: stats.Estimate
    ) -> Entry:
        runs = [run for task in tasks for run in self.tasks[task][method]]
        return Entry(method, "", statistic, estimate, runs, len(tasks))

    def print(self) -> None:
        metric = RETURN if self.measure.greedy else self.measure.metric
        for task, methods in self.tasks.items():
            print_groups(task, list(methods.items()), metric=metric)
            print()
        for note in self.normalised.left_out:
            print(f"{note}\n")
        if self.overall:
            tasks = next(iter(self.normalised.scores.values()))
            note = f"Scores are {self.normalised.scale} {_OVERALL_NOTE}"
            _print_estimates(f"over {counted(len(tasks), 'env')}", self.overall, note)
        if self.profiles:
            note = "The share of runs whose normalised score is above each threshold."
            _print_estimates("performance profile", self.profiles, note)
        for baseline in dict.fromkeys(each.baseline for each in self.improvements):
            self._print_improvements(baseline)

    def _print_improvements(self, baseline: str) -> None:
        found = [each for each in self.improvements if each.baseline == baseline]
        rows = [[x.method, str(len(x.tasks)), show_estimate(x.chance, share)] for x in found]
        note = (
            f"The chance that a seed has a {'higher' if self.measure.sign > 0 else 'lower'} "
            f"{self.measure.basis} than a seed of {baseline}, with its 95% interval. One that "
            "holds 0.5 does not establish a difference."
        )
        header = [f"against {baseline}", "envs", "probability of improvement"]
        print_table(header, rows, _noted(note, [each.chance for each in found]))
        print()


def _print_estimates(
    heading: str, by_method: dict[str, dict[str, stats.Estimate]], note: str
) -> None:
    rows, shown = [], []
    for method, estimates in by_method.items():
        rows.append([method, *(show_estimate(each, share) for each in estimates.values())])
        shown += estimates.values()
    print_table([heading, *next(iter(by_method.values()))], rows, _noted(note, shown))
    print()


def _noted(note: str, estimates: list[stats.Estimate]) -> str:
    return f"{note} {TOO_FEW}" if any(each.low is None for each in estimates) else note
