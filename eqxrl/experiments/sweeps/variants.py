"""The agents that a sweep's configs make of one agent."""

import dataclasses
import itertools
from collections.abc import Hashable
from typing import Any, NamedTuple

import jax

from eqxrl.agent import AbstractAgent, describe_agent
from eqxrl.envs.params import ENV_PARAMS, is_randomizing, split_env_params
from eqxrl.envs.registry import make_env
from eqxrl.errors import InputError, match_name
from eqxrl.experiments.sweeps.grid import Config
from eqxrl.results import describe_config
from eqxrl.settings import plain, settings_of, show
from eqxrl.settings.idle import always_idle, idle_settings
from eqxrl.storage.env_params import recorded_params
from eqxrl.trees import for_jit, traced_values


class Variant(NamedTuple):
    """One config: as it was given, as an agent, and as plain data.

    Attributes:
        recipe: The name of the recipe that a command took its settings from, if any.
    """

    changes: Config
    agent: AbstractAgent
    config: Config
    settings: dict[str, Any]
    recipe: str | None = None


def make_variants(
    agent: AbstractAgent, configs: list[Config], dormant: Config | None = None
) -> list[Variant]:
    """Where a switch is swept, a setting that depends on it goes to the configs that use it.

    Args:
        agent: What the configs are changes to.
        configs: The changes.
        dormant: Settings of all configs that `agent` cannot hold, because they are idle in it.
    """
    switches = [_settings(agent) | config for config in configs]
    unused, variants, seen = always_idle(agent, switches), [], set()
    for changes, values in zip(configs, switches, strict=True):
        idle = idle_settings(agent, values).keys() - unused
        defaults = {name: settings_of(agent)[name].default for name in idle}
        variants.append(_vary(agent, changes, (dormant or {}) | defaults))
    for variant in variants:
        values = tuple(value.tobytes() for value in traced_values(variant.agent).values())
        if (identity := (program_of(variant.agent), values)) in seen:
            raise InputError(f"The sweep would train {describe_config(variant.config)} twice.")
        seen.add(identity)
    return variants


def program_of(agent: AbstractAgent) -> Hashable:
    """Equal for agents that differ only in traced values, and so share a compiled program."""
    shapes = tuple((value.shape, value.dtype) for value in traced_values(agent).values())
    return jax.tree.structure(for_jit(agent)), shapes


def dormant_settings(agent: AbstractAgent, variants: list[Variant]) -> Config:
    """What `make_variants` was given as `dormant`."""
    dormant, asleep = {}, idle_settings(agent, _settings(agent)).keys()
    for variant in variants:
        values = _settings(variant.agent)
        for name in asleep - idle_settings(agent, values).keys() - variant.changes.keys():
            dormant[name] = values[name]
    return dormant


def _settings(agent: AbstractAgent) -> Config:
    return {name: getattr(agent, name) for name in settings_of(agent)}


def _vary(agent: AbstractAgent, changes: Config, implied: Config) -> Variant:
    if changes or implied:
        params, settings = split_env_params(implied | changes)
        env = make_env(settings.pop("env", agent.env), **params)
        agent = dataclasses.replace(agent, env=env, **settings)
    settings, config = describe_agent(agent), {}
    settings["env_params"] = recorded_params(agent.env, given=split_env_params(changes)[0])
    for key in changes:
        if is_randomizing(key):  # it is no parameter where it is off
            recorded = {ENV_PARAMS + x.lower(): v for x, v in settings["env_params"].items()}
            config[key] = recorded.get(key)
        elif key.startswith(ENV_PARAMS):
            name = match_name("env parameter", key[len(ENV_PARAMS) :], settings["env_params"])
            config[ENV_PARAMS + name] = settings["env_params"][name]
        else:
            config[key] = settings[key]
    variant = Variant(changes, agent, config, settings)
    is_named = isinstance(changes.get("env", ""), str)
    return variant if is_named else variant._replace(config=_with_env(variant))


def describe_sweep(agent: AbstractAgent, variants: list[Variant]) -> dict[str, Any]:
    """Settings that give these variants back: those they start from, and under `sweep` the rest."""
    base = describe_agent(agent, implied=False) | plain(dormant_settings(agent, variants))
    base["env_params"] = recorded_params(agent.env)
    for name, value in variants[0].settings.items():
        if base[name] is None and all(each.settings[name] == value for each in variants):
            base[name] = value
    configs = [each.config for each in variants]
    if configs == [{}]:
        return base
    if any("env" in config for config in configs):  # each env has parameters of its own
        base["env_params"] = {}
        configs = [_with_env(each) for each in variants]
    swept = set.intersection(*map(set, configs))
    base["env_params"] = {
        x: v for x, v in base["env_params"].items() if ENV_PARAMS + x not in swept
    }
    base = {name: value for name, value in base.items() if name not in swept}
    return {**base, "sweep": _as_axes(configs) or configs}


def _as_axes(configs: list[Config]) -> dict[str, list[Any]] | None:
    """The axes of a full grid, which are far shorter to write than its configs."""
    axes = {x: list({show(c.get(x)): c.get(x) for c in configs}.values()) for x in configs[0]}
    grid = (dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values()))
    return axes if list(itertools.islice(grid, len(configs) + 1)) == configs else None


def _with_env(variant: Variant) -> Config:
    """A config that names its env, and any parameter that the name alone does not give."""
    name, params = variant.settings["env"], variant.settings["env_params"]
    usual = params if name.startswith("<") else plain(make_env(name).params)
    changed = {ENV_PARAMS + x: value for x, value in params.items() if value != usual.get(x, ...)}
    return {**variant.config, "env": name, **changed}
