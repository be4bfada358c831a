"""The settings of the driver, and a request: all that was asked for, checked once at the edge."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np

from eqxrl.agent import AbstractAgent, agent_name, is_built_in
from eqxrl.envs.base import AbstractEnv
from eqxrl.errors import InputError
from eqxrl.experiments.sweep import Variant, describe_sweep
from eqxrl.report.loggers import check_loggers
from eqxrl.results import Chunk, Run, Runs
from eqxrl.settings import INT32_MAX, AbstractOptions, setting, show, values_of
from eqxrl.stats import FEWEST_SEEDS
from eqxrl.storage.checkpoints import SNAPSHOTS, START, STATES, KeptStates
from eqxrl.storage.files import FORMAT
from eqxrl.storage.fingerprints import digest_of, fingerprint, recorded_params, unrecorded_params
from eqxrl.storage.locks import Identity
from eqxrl.storage.records import EXTENDED_FROM, LENGTH, MOST_RUNS
from eqxrl.storage.run_folder import POPULATION_PLOT
from eqxrl.training.metrics import log_points_setting
from eqxrl.training.warm_start import StartLike

MOST_TRIALS = 2048


class RunOptions(AbstractOptions):
    """What decides a run's results, beside its agent and sweep."""

    seeds: int | tuple[int, ...] = setting(
        1, "Number of seeds to train, or a list such as [1,42].", at_least=0, at_most=INT32_MAX
    )
    seed: int = setting(0, "The first seed.", at_least=0, at_most=INT32_MAX)
    log_points: int = log_points_setting()
    eval_episodes: int = setting(
        128, "Episodes in each evaluation; 0 turns evaluation off.", at_least=0, at_most=10**6
    )
    eval_greedy: bool = setting(
        True, "Evaluate with deterministic actions; false samples them, as in training."
    )
    eval_points: int = setting(
        0, "Number of evaluations during training.", at_least=0, at_most=10**6
    )
    snapshots: int = setting(
        0, "Number of evenly spaced policies to save during training.", at_least=0, at_most=10**6
    )
    start_from: str | None = setting(None, "Policy file or run folder to fine-tune from.")
    pbt_rounds: int = setting(
        0,
        "Rounds of population-based training; 0 turns it off.",
        at_least=0,
        at_most=10**6,
    )
    winner_seeds: int | None = setting(
        None,
        "New seeds to retrain the best config on; null is 0, or with trials at least 5.",
        at_least=0,
        at_most=MOST_RUNS,
    )
    block_width: int | None = setting(
        None,
        "Runs trained together in one jax.vmap; null chooses for the device.",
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
            raise InputError(f"seed={self.seed}: would have no effect, since seeds is a list.")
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
        "Number of configs to sample from ranges such as lr=loguniform(1e-4,1e-2).",
        at_least=1,
        at_most=MOST_TRIALS,
    )


class ResumeOptions(AbstractOptions):
    resume: bool = setting(
        False, "Continue from the checkpoint in the out folder, if there is one."
    )


class OutputOptions(AbstractOptions):
    """What may change when a run is resumed."""

    checkpoint_seconds: float = setting(
        60,
        "Seconds between checkpoints; inf saves only on Ctrl-C or SIGTERM.",
        at_least=0,
        at_most=math.inf,
    )
    tensorboard: bool = setting(False, "Write TensorBoard events into the run folder.")
    wandb_mode: Literal["disabled", "offline", "online"] = setting(
        "disabled", "Log to Weights & Biases."
    )
    wandb_project: str | None = setting(None, "Weights & Biases project; null is wandb's default.")
    wandb_entity: str | None = setting(
        None, "Weights & Biases team or user; null is wandb's default."
    )
    keep_state: bool = setting(
        False,
        "Save the final training state, replay buffer included, so that the run can be extended.",
    )
    devices_per_run: int = setting(
        1,
        "Devices to split each run over. num_envs, batch_size and buffer_size are totals.",
        at_least=1,
    )


class Earlier(NamedTuple):
    """A finished run that is being extended."""

    folder: Path
    summary: dict[str, Any]
    runs: Runs

    @property
    def states(self) -> KeptStates:
        return KeptStates(self.folder, self.summary["id"])

    @property
    def lengths(self) -> list[int | list[int]]:
        """Each `total_timesteps` that it has finished at. One that is swept is a list by config."""
        by_config = [self.runs[at, 0].settings[LENGTH] for at in range(len(self.runs.configs))]
        latest = self.summary["settings"].get(LENGTH, by_config)
        return [*self.summary[EXTENDED_FROM], latest]

    def runs_of(self, names: list[tuple[int, int]]) -> list[Run]:
        return [self.runs[config, self.runs.seeds.index(seed)] for config, seed in names]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Request:
    """`run` and the commands each build one. Nothing after it parses a setting or expands a sweep.

    Attributes:
        agent: What the variants are changes to.
        variants: An agent for each config of the sweep. These are what is trained.
        out: The run folder, if there is one.
        start_from: As it was given. `options` has its name.
        start: Once that has been read, the leaves taken from it, with a row for each source.
        begun_in: The format that the run was first stored in, whose behaviour it keeps.
    """

    agent: AbstractAgent
    variants: list[Variant]
    options: RunOptions
    eval_env: AbstractEnv | None
    output: OutputOptions
    out: Path | None
    resume: bool
    callback: Callable[[Chunk], object] | None = None
    progress: bool = False
    start_from: StartLike | None = None
    start: dict[str, np.ndarray] | None = None
    extends: Earlier | None = None
    begun_in: int = FORMAT

    def __post_init__(self) -> None:
        if self.eval_env is not None and not self.options.eval_episodes:
            raise InputError("eval_env would have no effect, because nothing is evaluated.")
        if self.callback is not None and not callable(self.callback):
            raise InputError(
                f"callback={show(self.callback)}: must be callable as callback(chunk)."
            )
        check_loggers(self.output.tensorboard, self.output.wandb_mode, self.output.wandb_project)

    @property
    def agent_name(self) -> str:
        return agent_name(type(self.agent))

    def settings(self) -> dict[str, Any]:
        """Every setting that decides the results, as a run folder records them."""
        settings = {"agent": self.agent_name, **describe_sweep(self.agent, self.variants)}
        if env := self.eval_env:
            settings |= {"eval_env": env._recorded_name, "eval_env_params": recorded_params(env)}
        return settings | values_of(self.options)

    def unrecorded(self) -> dict[str, Any]:
        """The env parameters that `settings` leaves out."""
        envs = {"env_params": self.agent.env, "eval_env_params": self.eval_env}
        groups = {group: unrecorded_params(env) for group, env in envs.items()}
        return {f"{x}.{name}": value for x in groups for name, value in groups[x].items()}

    def identity(self) -> Identity:
        fields = fingerprint([variant.agent for variant in self.variants], self.eval_env)
        if self.start is not None:
            fields["start_from"] = digest_of(self.start)
        written = {
            f"{SNAPSHOTS}/config*-seed*.safetensors": self.options.snapshots
            or self.options.eval_points,
            f"{STATES}/config*-seed*.safetensors": self.output.keep_state,
            POPULATION_PLOT: self.options.pbt_rounds,
            START: self.start is not None,
        }
        return Identity(
            settings=self.settings(),
            built_in=is_built_in(type(self.agent)),
            fields=fields,
            extends=self.extends and self.extends.states.run_id,
            extended_from=self.extends.lengths if self.extends else [],
            begun_in=self.begun_in,
            writes=[name for name in written if written[name]],
            unrecorded=self.unrecorded(),
        )

    def with_recipes(self, recipes: list[str | None]) -> "Request":
        """`recipes` names, for each config, the recipe that it took settings from."""
        pairs = zip(self.variants, recipes, strict=True)
        variants = [variant._replace(recipe=recipe) for variant, recipe in pairs]
        return dataclasses.replace(self, variants=variants)
