"""The settings of the driver, as opposed to those of an agent."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Literal

from eqxrl.errors import InputError
from eqxrl.settings import INT32_MAX, AbstractOptions, setting, show
from eqxrl.stats import FEWEST_SEEDS
from eqxrl.storage.records import MOST_RUNS
from eqxrl.training.curves import log_points_setting

MOST_TRIALS = 2048


class RunOptions(AbstractOptions):
    """What decides a run's results, beside its agent and sweep."""

    seeds: int | tuple[int, ...] = setting(
        1, "How many seeds to train, or a list of them.", at_least=0, at_most=INT32_MAX
    )
    seed: int = setting(0, "The first seed.", at_least=0, at_most=INT32_MAX)
    log_points: int = log_points_setting()
    eval_episodes: int = setting(
        128, "Greedy episodes that score a policy; 0 for none.", at_least=0, at_most=10**6
    )
    eval_points: int = setting(
        0, "How many times to score the policy during training.", at_least=0, at_most=10**6
    )
    snapshots: int = setting(
        0, "How many policies to keep on the way, evenly spaced.", at_least=0, at_most=10**6
    )
    start_from: str | None = setting(
        None, "A policy file or run folder whose networks and statistics the runs begin with."
    )
    pbt_rounds: int = setting(
        0,
        "Rounds of population-based training, in which the configs of a seed copy the best.",
        at_least=0,
        at_most=10**6,
    )
    winner_seeds: int | None = setting(
        None,
        "Fresh seeds that train the best config again; null is 0, or for a search at least 5.",
        at_least=0,
        at_most=MOST_RUNS,
    )
    block_width: int | None = setting(
        None,
        "Runs in a block, which train side by side; null suits the device.",
        at_least=1,
        at_most=MOST_RUNS,
    )

    def __check_init__(self) -> None:
        seeds = self.seed_list
        if not 1 <= len(seeds) <= MOST_RUNS:
            raise InputError(
                f"seeds={show(self.seeds)}: must be at least 1 and at most {MOST_RUNS:,} seeds."
            )
        if len(set(seeds)) < len(seeds):
            raise InputError(f"seeds={show(self.seeds)}: names a seed twice.")
        if isinstance(self.seeds, tuple) and self.seed:
            raise InputError(f"seed={self.seed}: would have no effect beside a list of seeds.")
        if max(seeds) + (self.winner_seeds or 0) > INT32_MAX:
            raise InputError(f"seed={max(seeds)}: the last seed must be at most {INT32_MAX}.")
        if self.eval_points and not self.eval_episodes:
            raise InputError(f"eval_points={self.eval_points}: needs eval_episodes above 0.")

    @property
    def seed_list(self) -> Sequence[int]:
        if isinstance(self.seeds, tuple):
            return self.seeds
        return range(self.seed, self.seed + self.seeds)

    def for_search(self) -> "RunOptions":
        """By default a search's winner gets enough fresh seeds to give its score an interval."""
        if self.winner_seeds is not None or self.pbt_rounds:
            return self
        return dataclasses.replace(self, winner_seeds=max(len(self.seed_list), FEWEST_SEEDS))

    def for_winner(self) -> "RunOptions":
        fresh = max(self.seed_list) + 1
        return dataclasses.replace(self, seeds=self.winner_seeds, seed=fresh, winner_seeds=0)


class SearchOptions(AbstractOptions):
    trials: int | None = setting(
        None,
        "Configs to sample from settings such as lr=loguniform(1e-4,1e-2).",
        at_least=1,
        at_most=MOST_TRIALS,
    )


class ResumeOptions(AbstractOptions):
    resume: bool = setting(False, "Go on from the checkpoint in out, if it has one.")


class OutputOptions(AbstractOptions):
    """What changes no result, and so may change when a run is resumed."""

    checkpoint_seconds: float = setting(
        60, "Time between checkpoints; inf for one only on a signal.", at_least=0, at_most=math.inf
    )
    tensorboard: bool = setting(False, "Write TensorBoard events into the run folder.")
    wandb_mode: Literal["disabled", "offline", "online"] = setting(
        "disabled", "Log to Weights & Biases."
    )
    wandb_project: str | None = setting(None, "The project there; null is wandb's own default.")
    wandb_entity: str | None = setting(None, "The team there; null is wandb's own default.")
    keep_state: bool = setting(
        False, "Keep each run's last state, replay included, to extend it. Once on, it stays on."
    )
