"""Statistics of each method over all tasks."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from eqxrl import stats
from eqxrl.report.measures import Measure
from eqxrl.report.methods import ByTask

Scales = dict[str, tuple[float, float]]
ByMethod = dict[str, dict[str, list[float]]]

IQM, GAP = "normalised IQM", "optimality gap"
THRESHOLDS = (0, 0.25, 0.5, 0.75, 1)
"""Where tables give the performance profile."""


class Normalised(NamedTuple):
    """Scores on a common scale, of the methods that have one on every task.

    Attributes:
        scores: By method and task.
        scale: What the scores are, as the end of a sentence.
        left_out: A sentence for each reason that a method or a task is missing.
        is_telling: A scale that comes from the runs themselves says nothing about one alone.
    """

    scores: dict[str, dict[str, Float[np.ndarray, " seed"]]]
    scale: str
    left_out: list[str]
    is_telling: bool


class Improvement(NamedTuple):
    method: str
    baseline: str
    tasks: list[str]
    chance: stats.Estimate


def merits_by_method(tasks: ByTask, measure: Measure) -> ByMethod:
    """A task on which all of a method's seeds are unfinished is missing from it."""
    by_method: ByMethod = {method: {} for methods in tasks.values() for method in methods}
    for task, methods in tasks.items():
        for method, runs in methods.items():
            if merits := measure.merits(runs):
                by_method[method][task] = merits
    return {method: found for method, found in by_method.items() if found}


def normalise(tasks: ByTask, measure: Measure, references: Scales | None) -> Normalised:
    by_method = merits_by_method(tasks, measure)
    complete = {method: found for method, found in by_method.items() if len(found) == len(tasks)}
    left_out = _methods_left_out(tasks, list(complete))
    is_telling = bool(references) or (len(tasks) > 1 and len(complete) > 1)
    everyone = {task: [x for found in complete.values() for x in found[task]] for task in tasks}
    scales = references or {x: scale for x in tasks if (scale := _own_scale(everyone[x]))}
    if is_telling and (alike := [task for task in tasks if task not in scales]):
        left_out.append(
            "Not in the normalised IQM, because every seed did alike there or has no score, which "
            f"gives no scale: {', '.join(alike)}."
        )
    # A lost seed must beat no other, even where those are below the poor reference.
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
    return Normalised(scores, scale, left_out, is_telling and bool(scores))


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


def _own_scale(merits: list[float]) -> tuple[float, float] | None:
    """The scores that count as 0 and 1. Where all are equal, nothing says if they are any good."""
    finite = {each for each in merits if np.isfinite(each)}
    return (min(finite), max(finite)) if len(finite) > 1 else None


def improvements(by_method: ByMethod) -> list[Improvement]:
    """Against the first method. Those that share no task with it have a baseline of their own."""
    if not by_method:
        return []
    (first, baseline), *others = by_method.items()
    found, apart = [], {}
    for method, merits in others:
        if shared := [task for task in merits if task in baseline]:
            ours, theirs = ({task: side[task] for task in shared} for side in (merits, baseline))
            chance = stats.probability_of_improvement(ours, theirs)
            found.append(Improvement(method, first, shared, chance))
        else:
            apart[method] = merits
    return found + improvements(apart)
