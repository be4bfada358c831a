"""What was asked for, checked once at the edge and then handed down whole."""

import dataclasses
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from eqxrl.agent import AbstractAgent, agent_name, is_built_in
from eqxrl.chunks import Chunk
from eqxrl.envs.interface import AbstractEnv
from eqxrl.errors import InputError
from eqxrl.experiments.options import OutputOptions, RunOptions
from eqxrl.experiments.sources import StartLike
from eqxrl.experiments.sweeps.variants import Variant, describe_sweep
from eqxrl.report.loggers import check_loggers
from eqxrl.results import Run, Runs
from eqxrl.settings import show, values_of
from eqxrl.storage.claim import Identity
from eqxrl.storage.differences import LENGTH
from eqxrl.storage.env_params import recorded_params, unrecorded_params
from eqxrl.storage.files import FORMAT
from eqxrl.storage.fingerprints import digest_of, fingerprint
from eqxrl.storage.records import EXTENDED_FROM
from eqxrl.storage.run_folder import POPULATION_PLOT
from eqxrl.storage.snapshots import SNAPSHOTS
from eqxrl.storage.states import START, STATES, KeptStates


class Earlier(NamedTuple):
    """A finished run that is being extended."""

    folder: Path
    summary: dict[str, Any]
    runs: Runs

    @property
    def states(self) -> KeptStates:
        return KeptStates(self.folder, self.summary.get("id", ""))

    @property
    def lengths(self) -> list[int | list[int]]:
        """Each `total_timesteps` that it has finished at. One that is swept is a list by config."""
        by_config = [self.runs[at, 0].settings[LENGTH] for at in range(len(self.runs.configs))]
        latest = self.summary["settings"].get(LENGTH, by_config)
        return [*self.summary.get(EXTENDED_FROM, []), latest]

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
            settings |= {"eval_env": env.name, "eval_env_params": recorded_params(env)}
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
