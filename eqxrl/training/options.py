"""The settings of the driver, as opposed to those of an agent."""

from typing import Any

import equinox as eqx

from eqxrl.errors import InputError
from eqxrl.settings import INT32_MAX, declare_settings, setting

MOST_RUNS = 100_000


class AbstractOptions(eqx.Module):
    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        declare_settings(cls)


class RunOptions(AbstractOptions):
    seeds: int = setting(1, "How many seeds to train.", at_least=1, at_most=MOST_RUNS)
    seed: int = setting(0, "The first seed.", at_least=0, at_most=INT32_MAX)
    log_points: int = setting(200, "Most points on each curve.", at_least=1, at_most=1_000_000)
    eval_episodes: int = setting(
        128, "Greedy episodes that score each final policy; 0 for none.", at_least=0, at_most=10**6
    )

    def __check_init__(self) -> None:
        if self.seed + self.seeds - 1 > INT32_MAX:
            raise InputError(f"seed={self.seed}: the last seed must be at most {INT32_MAX}.")


class EvaluationOptions(AbstractOptions):
    episodes: int = setting(128, "Episodes to play.", at_least=1, at_most=10**6)
    max_steps: int = setting(
        100_000, "Cut off an episode that has not ended by then.", at_least=1, at_most=INT32_MAX
    )
    seed: int = setting(0, "Seed of the episodes.", at_least=0, at_most=INT32_MAX)
