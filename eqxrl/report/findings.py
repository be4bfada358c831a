"""The statistics of a comparison, worked out once for the terminal and for every kind of file."""

import functools
import math
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float
from numpy.typing import ArrayLike

from eqxrl import stats
from eqxrl.report.methods import (
    ONE_SOURCE,
    TOO_FEW,
    ByTask,
    Measure,
    Summary,
    actions_of,
    describe_conditions,
    if_independent,
    summary_of,
)
from eqxrl.results import Run, share_a_source

Scales = dict[str, tuple[float, float]]
ByMethod = dict[str, dict[str, list[float]]]

IQM, GAP = "normalised IQM", "optimality gap"
_THRESHOLDS = (0, 0.25, 0.5, 0.75, 1)
"""Where tables give the performance profile."""


class Normalised(NamedTuple):
    """Scores on a common scale, of the methods that have one on every task.

    Attributes:
        scores: By method and task.
        scale: What the scores are, as the end of a sentence.
        left_out: A sentence for each reason that a method or a task is missing.
        is_informative: A scale that comes from the runs themselves says nothing about one alone.
    """

    scores: dict[str, dict[str, Float[np.ndarray, " seed"]]]
    scale: str
    left_out: list[str]
    is_informative: bool


class Improvement(NamedTuple):
    """The probability that `method` beats `baseline`, over the tasks that they share."""

    method: str
    baseline: str
    tasks: list[str]
    probability: stats.Estimate


class Entry(NamedTuple):
    """One statistic of one method, on a task or, with none named, over several.

    Attributes:
        runs: The method's on those tasks, whatever became of them.
        envs: How many tasks they are.
        merit: What ranks it among the other methods, the highest first, if anything does.
    """

    method: str
    task: str
    statistic: str
    estimate: Summary | None
    runs: list[Run]
    envs: int
    merit: float = -math.inf


class Findings:
    """Each method's statistics on each task, and over all tasks.

    Attributes:
        choices: A sentence for each method that was chosen by its score.
    """

    def __init__(
        self,
        tasks: ByTask,
        measure: Measure,
        references: Scales | None = None,
        choices: Sequence[str] = (),
    ) -> None:
        self.tasks, self.measure, self.has_references = tasks, measure, bool(references)
        self.choices = choices
        self.methods = list(dict.fromkeys(x for methods in tasks.values() for x in methods))
        self.normalised = _normalise(tasks, measure, references)

    def runs_of(self, method: str) -> list[Run]:
        return [run for methods in self.tasks.values() for run in methods.get(method, [])]

    def groups_of(self, method: str, tasks: Collection[str]) -> list[list[Run]]:
        return [self.tasks[task][method] for task in tasks]

    @property
    def conditions(self) -> list[str]:
        evaluated = self.measure.is_of_evaluations
        return [*describe_conditions(self.tasks, evaluated=evaluated), *self.choices]

    def why_no_interval(self, estimates: Sequence[stats.Estimate | Summary]) -> list[str]:
        if all(each.low is not None for each in estimates):
            return []
        groups = [runs for methods in self.tasks.values() for runs in methods.values()]
        scored = [sum(not math.isnan(self.measure.score(run)) for run in runs) for runs in groups]
        reasons = {
            TOO_FEW: min(scored) < stats.FEWEST_SEEDS,
            ONE_SOURCE: any(map(share_a_source, groups)),
        }
        return [reason for reason, holds in reasons.items() if holds]

    @functools.cached_property
    def overall(self) -> dict[str, dict[str, Summary]]:
        """By method and statistic."""
        scores = self.normalised.scores if self.normalised.is_informative else {}
        return {method: {x: self._overall(method, x) for x in (IQM, GAP)} for method in scores}

    def _overall(self, method: str, name: str) -> Summary:
        """Its spread is among the values that one seed on every task would give."""
        statistic = stats.iqm_interval if name == IQM else stats.optimality_gap
        scores = self.normalised.scores[method]
        estimate = if_independent(statistic(scores), self.groups_of(method, scores))
        seeds = range(min(map(len, scores.values())))
        alone = [statistic({task: scores[task][[at]] for task in scores}) for at in seeds]
        return Summary.of(estimate, [float(each.value) for each in alone])

    @functools.cached_property
    def profiles(self) -> dict[str, dict[str, Summary]]:
        """By method and threshold. Only references make a threshold worth quoting."""
        scores = self.normalised.scores if self.has_references else {}
        return {
            method: {f"above {x}": Summary.of(self.profile(method, x)) for x in _THRESHOLDS}
            for method in scores
        }

    def profile(self, method: str, thresholds: ArrayLike) -> stats.Estimate:
        scores = self.normalised.scores[method]
        estimate = stats.performance_profile(scores, thresholds)
        return if_independent(estimate, self.groups_of(method, scores))

    @functools.cached_property
    def improvements(self) -> list[Improvement]:
        found = []
        for each in _improvements(_scores_by_method(self.tasks, self.measure)):
            ours, theirs = (self.groups_of(x, each.tasks) for x in (each.method, each.baseline))
            found.append(each._replace(probability=if_independent(each.probability, ours + theirs)))
        return found

    def entries(self, *, profiles: bool) -> Iterator[Entry]:
        for task, methods in self.tasks.items():
            for method, runs in methods.items():
                estimate = summary_of(map(self.measure.score, runs), runs)
                basis = self.measure._replace(actions=actions_of(runs)).basis
                merit = (
                    float(stats.iqm(self.measure.signed_scores(runs))) if estimate else -math.inf
                )
                yield Entry(method, task, f"IQM of {basis}", estimate, runs, 1, merit)
        for method, estimates in self.overall.items():
            for statistic, estimate in estimates.items():
                entry = self._over(self.normalised.scores[method], method, statistic, estimate)
                yield entry._replace(merit=-estimate.value if statistic == GAP else estimate.value)
        for method, baseline, shared, probability in self.improvements:
            yield self._over(shared, method, f"P(better than {baseline})", Summary.of(probability))
        for method, estimates in self.profiles.items() if profiles else ():
            for above, estimate in estimates.items():
                yield self._over(self.tasks, method, f"share of runs {above}", estimate)

    def _over(
        self, tasks: Collection[str], method: str, statistic: str, estimate: Summary
    ) -> Entry:
        runs = [run for group in self.groups_of(method, tasks) for run in group]
        return Entry(method, "", statistic, estimate, runs, len(tasks))


def _scores_by_method(tasks: ByTask, measure: Measure) -> ByMethod:
    """A task on which all of a method's seeds are unfinished is missing from it."""
    by_method: ByMethod = {method: {} for methods in tasks.values() for method in methods}
    for task, methods in tasks.items():
        for method, runs in methods.items():
            if scores := measure.signed_scores(runs):
                by_method[method][task] = scores
    return {method: found for method, found in by_method.items() if found}


def _normalise(tasks: ByTask, measure: Measure, references: Scales | None) -> Normalised:
    by_method = _scores_by_method(tasks, measure)
    complete = {method: found for method, found in by_method.items() if len(found) == len(tasks)}
    left_out = _methods_left_out(tasks, list(complete))
    is_informative = bool(references) or (len(tasks) > 1 and len(complete) > 1)
    everyone = {task: [x for found in complete.values() for x in found[task]] for task in tasks}
    scales = references or {x: scale for x in tasks if (scale := _own_scale(everyone[x]))}
    if is_informative and (alike := [task for task in tasks if task not in scales]):
        left_out.append(
            "Not in the normalised IQM, because all seeds there scored the same or have no score, "
            f"which gives no scale: {', '.join(alike)}."
        )
    # A failed seed must beat no other, even where those are below the poor reference.
    floors = {x: min([scales[x][0], *filter(np.isfinite, everyone[x])]) for x in scales}
    scores = {
        method: stats.normalize({x: np.maximum(found[x], floors[x]) for x in scales}, scales)
        for method, found in complete.items()
        if scales
    }
    if references:
        scale = (
            "each env's poor reference is 0 and its good one is 1. A seed that diverged or failed "
            "is 0, or the env's worst score if that is less"
        )
    else:
        scale = (
            "each env's worst seed here is 0 and its best is 1. A seed that diverged or failed is 0"
        )
    scale = f"the {measure.basis}, scaled so that {scale}."
    return Normalised(scores, scale, left_out, is_informative and bool(scores))


def _methods_left_out(tasks: ByTask, complete: list[str]) -> list[str]:
    others = dict.fromkeys(x for methods in tasks.values() for x in methods if x not in complete)
    waiting = [x for x in others if all(x in methods for methods in tasks.values())]
    notes = []
    if partial := [method for method in others if method not in waiting]:
        notes.append(
            f"Not in the normalised IQM, which needs every env: {', '.join(partial)}. To make one "
            "method of several folders, write NAME=FOLDER,FOLDER."
        )
    if waiting:
        notes.append(
            f"Not in the statistics over envs until a seed has ended on each: {', '.join(waiting)}."
        )
    return notes


def _own_scale(scores: list[float]) -> tuple[float, float] | None:
    """The scores that count as 0 and 1. Where all are equal, nothing says if they are any good."""
    finite = {each for each in scores if np.isfinite(each)}
    return (min(finite), max(finite)) if len(finite) > 1 else None


def _improvements(by_method: ByMethod) -> list[Improvement]:
    """Against the first method. Those that share no task with it have a baseline of their own."""
    if not by_method:
        return []
    (first, baseline), *others = by_method.items()
    found, apart = [], {}
    for method, scores in others:
        if shared := [task for task in scores if task in baseline]:
            ours, theirs = ({task: side[task] for task in shared} for side in (scores, baseline))
            probability = stats.probability_of_improvement(ours, theirs)
            found.append(Improvement(method, first, shared, probability))
        else:
            apart[method] = scores
    return found + _improvements(apart)
