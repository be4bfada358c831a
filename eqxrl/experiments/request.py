"""What was asked for, checked once at the edge and then handed down whole."""

import dataclasses
from collections.abc import Callable
from pathlib import Path
from typing import Any

from eqxrl.agent import AbstractAgent, agent_name, is_built_in
from eqxrl.envs.interface import AbstractEnv
from eqxrl.errors import InputError
from eqxrl.experiments.options import OutputOptions, RunOptions
from eqxrl.experiments.sweeps.variants import Variant, describe_sweep
from eqxrl.report.loggers import check_loggers
from eqxrl.results import Chunk
from eqxrl.settings import plain, show, values_of
from eqxrl.storage.claim import Identity
from eqxrl.storage.fingerprints import fingerprint


@dataclasses.dataclass(frozen=True, kw_only=True)
class Request:
    """`run` and the commands each build one. Nothing after it parses a setting or expands a sweep.

    Attributes:
        agent: What the variants are changes to.
        variants: An agent for each config of the sweep. These are what is trained.
        out: The run folder, if there is one.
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

    def __post_init__(self) -> None:
        if self.eval_env is not None and not self.options.eval_episodes:
            raise InputError("eval_env would have no effect, because nothing is evaluated.")
        if self.callback is not None and not callable(self.callback):
            raise InputError(
                f"callback={show(self.callback)}: must be callable as callback(chunk)."
            )
        check_loggers(self.output.tensorboard, self.output.wandb_mode)

    @property
    def agent_name(self) -> str:
        return agent_name(type(self.agent))

    def settings(self) -> dict[str, Any]:
        """Every setting that decides the results, as a run folder records them."""
        settings = {"agent": self.agent_name, **describe_sweep(self.agent, self.variants)}
        if env := self.eval_env:
            settings |= {"eval_env": env.name, "eval_env_params": plain(env.params)}
        return settings | values_of(self.options)

    def identity(self) -> Identity:
        fields = fingerprint([variant.agent for variant in self.variants], self.eval_env)
        return Identity(self.settings(), is_built_in(type(self.agent)), fields)

    def with_recipes(self, recipes: list[str | None]) -> "Request":
        """`recipes` names, for each config, the recipe that it took settings from."""
        pairs = zip(self.variants, recipes, strict=True)
        variants = [variant._replace(recipe=recipe) for variant, recipe in pairs]
        return dataclasses.replace(self, variants=variants)
