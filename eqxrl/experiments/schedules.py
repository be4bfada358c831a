"""Fit the warm-up and the ε schedule to each config's length."""

import functools
from collections.abc import Mapping
from typing import Any

from eqxrl.agent import AbstractAgent, schedules_for
from eqxrl.experiments.sweeps.grid import Config
from eqxrl.recipes import whole_recipe
from eqxrl.settings import values_of
from eqxrl.settings.idle import idle_settings, without_idle
from eqxrl.storage.differences import LENGTH

_recipe = functools.cache(whole_recipe)  # a sweep asks for it once per config


def usual_schedules(
    agent_class: type[AbstractAgent], given: Mapping[str, Any], recipe: str | None = None
) -> Config:
    """Those that are not `given`, from the recipe of that name or else from the defaults."""
    return schedules_for(agent_class, given, _recipe(agent_class, recipe) if recipe else {})


def with_schedules(agent: AbstractAgent, configs: list[Config]) -> list[Config]:
    """A schedule that the agent has by default follows a sweep over its length or its switches."""
    if not agent.shortened_with_run:
        return configs
    own = values_of(agent)
    usual, idle = usual_schedules(type(agent), {LENGTH: own[LENGTH]}), idle_settings(agent, own)
    given = {x: value for x, value in own.items() if x not in idle and value != usual.get(x, ...)}
    fitted = []
    for config in configs:
        schedules = usual_schedules(type(agent), given | config)
        fitted.append(without_idle(agent, schedules, given | config))
    if all(value == own[name] for each in fitted for name, value in each.items()):
        return configs
    return [config | each for config, each in zip(configs, fitted, strict=True)]
