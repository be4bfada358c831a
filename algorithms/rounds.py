"""Timing in alternating rounds, and medians with their intervals."""

import math
from collections.abc import Callable, Mapping
from typing import TypedDict, TypeVar

import numpy as np
import scipy.stats
from jaxtyping import Float

Name = TypeVar("Name")


class Median(TypedDict):
    """The bounds are `None` where the rounds are too few for an interval."""

    median: float
    low: float | None
    high: float | None
    rounds: int


def alternate(
    sides: Mapping[Name, Callable[[], float]], rounds: int
) -> dict[Name, Float[np.ndarray, " round"]]:
    """What each side gave in each round. Every other round runs backwards, so drift cancels."""
    answers: dict[Name, list[float]] = {name: [] for name in sides}
    for number in range(rounds):
        for name in reversed(answers) if number % 2 else answers:
            answers[name].append(sides[name]())
    return {name: np.array(values) for name, values in answers.items()}


def median_interval(values: Float[np.ndarray, " round"], confidence: float = 0.95) -> Median:
    """The interval comes from ranks alone, because timings have long tails."""
    bounds = scipy.stats.quantile_test(values).confidence_interval(confidence)
    low, high = (None if math.isnan(bound) else float(bound) for bound in bounds)
    return Median(median=float(np.median(values)), low=low, high=high, rounds=len(values))


def show_ratio(ratio: Median) -> str:
    if ratio["low"] is None:
        return f"**{ratio['median']:.2f}** (too few rounds for an interval)"
    return f"**{ratio['median']:.2f}** ({ratio['low']:.2f} to {ratio['high']:.2f})"
