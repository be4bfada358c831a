"""What runs are compared by."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from eqxrl.errors import InputError, match_name
from eqxrl.report.methods import ByTask
from eqxrl.results import EVAL_RETURN, Run

RETURN = "episode_return"
_TITLES = {RETURN: "Episode return", EVAL_RETURN: "Greedy return"}


class Measure(NamedTuple):
    """A metric to draw, and how a run is scored.

    Attributes:
        greedy: The score is the final policy's return, and not the metric's last tenth.
        sign: 1 where higher is better, and -1 where lower is.
    """

    metric: str = RETURN
    greedy: bool = False
    sign: int = 1

    @property
    def title(self) -> str:
        return _TITLES.get(self.metric, self.metric)

    @property
    def basis(self) -> str:
        if self.greedy:
            return "greedy return"
        return f"{'return' if self.metric == RETURN else self.metric} in the last tenth"

    @property
    def is_of_evaluations(self) -> bool:
        """Whether the scores are on the `eval_env`, where there is one."""
        return self.greedy or self.metric == EVAL_RETURN

    def score(self, run: Run) -> float:
        """NaN for a run that did not finish, or has no finite score."""
        if run.status != "finished":
            return math.nan
        score = run.eval_return if self.greedy else run.last_tenth(self.metric)
        return score if score is not None and math.isfinite(score) else math.nan

    def merits(self, runs: Sequence[Run]) -> list[float]:
        """Scores turned so that higher is better. A lost run has the worst, an unfinished none."""
        scores = [self.score(run) for run in runs if run.status != "unfinished"]
        return [-math.inf if math.isnan(score) else self.sign * score for score in scores]


def match_metric(name: str, tasks: ByTask) -> str:
    """The metric that `name` spells. Every method that has finished must have logged it."""
    runs = [run for methods in tasks.values() for seeds in methods.values() for run in seeds]
    known = dict.fromkeys([RETURN, *(metric for run in runs for metric in run.metrics)])
    if name.lower() == EVAL_RETURN and EVAL_RETURN not in known:
        raise InputError(
            f"metric={name}: these runs were trained without eval_points. By default, compare "
            "scores them by their final policies' greedy returns."
        )
    metric = match_name("metric", name, known)
    for task, methods in tasks.items():
        for method, seeds in methods.items():
            if metric != RETURN and _lacks(seeds, metric):
                raise InputError(f"metric={metric}: {method} did not log it on {task}.")
    return metric


def _lacks(runs: list[Run], metric: str) -> bool:
    """In a folder, a config that lacks a metric of another has an empty column."""
    curves = [run.metrics.get(metric) for run in runs if run.status == "finished"]
    if any(curve is None for curve in curves):
        return True
    return bool(curves) and all(np.isnan(np.asarray(curve)).all() for curve in curves)
