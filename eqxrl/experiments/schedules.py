"""Fit the warm-up and the ε schedule to each config's length."""

import functools
from collections.abc import Mapping
from typing import Any

from eqxrl.agent import AbstractAgent, schedules_for
from eqxrl.experiments.sweeps.grid import Config
from eqxrl.recipes import whole_recipe
from eqxrl.settings import values_of
from eqxrl.settings.idle import without_idle

_recipe = functools.cache(whole_recipe)  # a sweep asks for it once per config


def usual_schedules(
    agent_class: type[AbstractAgent], given: Mapping[str, Any], recipe: str | None = None
) -> Config:
    """Those that are not `given`, from the recipe of that name or else from the defaults."""
    return schedules_for(agent_class, given, _recipe(agent_class, recipe) if recipe else {})


def with_schedules(agent: AbstractAgent, configs: list[Config]) -> list[Config]:
    """A schedule that the agent was not given follows a sweep over its length or its switches."""
    if not agent._left_out:
        return configs
    own = values_of(agent)
    given = {name: value for name, value in own.items() if name not in agent._left_out}
    fitted = []
    for config in configs:
        schedules = usual_schedules(type(agent), given | config)
        fitted.append(without_idle(agent, schedules, given | config))
    if all(value == own[name] for each in fitted for name, value in each.items()):
        return configs
    return [config | each for config, each in zip(configs, fitted, strict=True)]
