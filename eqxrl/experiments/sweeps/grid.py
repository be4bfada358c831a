"""Expand a sweep into configs. A config is a dict of changes to an agent."""

import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from eqxrl.envs.params import ENV_PARAMS, in_env_params, is_randomizing, is_whole
from eqxrl.envs.registry import make_env
from eqxrl.errors import InputError, match_name
from eqxrl.experiments.sweeps.search import sample, tidy
from eqxrl.settings import settings_of, show, without_repeats
from eqxrl.settings.distributions import choices_of, is_distribution
from eqxrl.storage.records import MOST_RUNS

Config = dict[str, Any]
Sweep = Mapping[str, Any] | Sequence[Mapping[str, Any]] | None


def expand(
    sweep: Sweep, agent: Any, trials: int | None, seed: int, seeds: int, env: Any = None
) -> list[Config]:
    """The configs of a sweep over an agent, or its class and `env`. The last axis is fastest."""
    if isinstance(sweep, Mapping) or sweep is None:
        axes = spell(sweep or {}, agent)
        # Episodes draw from such a distribution, and a search does not.
        axes |= {x: [axes[x]] for x in axes if is_randomizing(x) and is_distribution(axes[x])}
        configs = cross(_factors(axes, agent, trials, seed), seeds)
        drawn = [
            x for x in axes if trials and x.startswith(ENV_PARAMS) and is_distribution(axes[x])
        ]
        env = env if isinstance(agent, type) else agent.env
        return _with_whole_env_params(configs, drawn, env) if drawn else configs
    if not isinstance(sweep, Sequence) or not all(isinstance(x, Mapping) for x in sweep or [0]):
        raise InputError(
            "sweep must be a dict of lists, as in {'lr': [1e-4, 1e-3]}, or a list of such "
            "configs as {'lr': 1e-4}."
        )
    if trials:
        raise InputError(f"trials={trials}: a list of configs leaves nothing to sample.")
    return cross([[spell(config, agent) for config in sweep]], seeds)


def cross(factors: list[list[Config]], seeds: int) -> list[Config]:
    """Every way to join one config from each factor."""
    count = math.prod(map(len, factors))
    if count * seeds > MOST_RUNS:
        raise InputError(
            f"{count:,} configs of {seeds:,} seeds make {count * seeds:,} runs, and one sweep may "
            f"have at most {MOST_RUNS:,}."
        )
    return [
        {name: value for part in parts for name, value in part.items()}
        for parts in itertools.product(*factors)
    ]


def spell(changes: Mapping[str, Any], agent: Any) -> Config:
    """Each key as its setting spells it. Env parameters are matched once the env is known."""
    known, pairs = ["env", *settings_of(agent)], []
    for key, value in changes.items():
        key = in_env_params(str(key))
        if key.lower() == "env_params" and isinstance(value, Mapping):
            pairs += [(f"{ENV_PARAMS}{name}".lower(), each) for name, each in value.items()]
        elif key.lower().startswith(ENV_PARAMS):
            pairs.append((key.lower(), value))
        elif key.lower() in ("seed", "seeds") and key not in known:
            raise InputError(f"{key} is no axis of a sweep. List seeds as seeds=[1,42,123].")
        else:
            pairs.append((match_name("setting to sweep", key, known), value))
    return without_repeats(pairs)


def _factors(axes: Config, agent: Any, trials: int | None, seed: int) -> list[list[Config]]:
    if not trials:  # as in Hydra, a choice is then an axis
        axes = {name: choices_of(values) or values for name, values in axes.items()}
    distributions = {name: value for name, value in axes.items() if is_distribution(value)}
    if distributions and not trials:
        name, value = next(iter(distributions.items()))
        raise InputError(
            f"{name}={show(value)}: for a grid, list the values. To sample from uniform or "
            "loguniform, add trials=N, the number of configs."
        )
    if trials and not distributions:
        raise InputError(
            f"trials={trials}: no setting has a distribution, such as lr=loguniform(1e-4,1e-2)."
        )
    factors = [
        [{name: value} for value in _values(name, values)]
        for name, values in axes.items()
        if name not in distributions
    ]
    if trials:
        whole = [name for name, setting in settings_of(agent).items() if not setting.traced]
        factors.append(sample(distributions, trials, seed, whole))
    return factors


def _with_whole_env_params(configs: list[Config], drawn: list[str], env: Any) -> list[Config]:
    """Round what was drawn for an integer parameter. Each config's own env says which those are."""
    whole, distinct = {}, {}
    for config in configs:
        own = config.get("env", env)
        if id(own) not in whole:
            params = {} if own is None else make_env(own).params
            whole[id(own)] = [f"{ENV_PARAMS}{x}".lower() for x in params if is_whole(x, params[x])]
        config = config | {x: tidy(config[x], x in whole[id(own)]) for x in drawn}
        # A value from a list is one object in all its configs, and may be unhashable.
        identity = (x if isinstance(x, int | float | str) else id(x) for x in config.values())
        distinct[tuple(identity)] = config
    return list(distinct.values())


def _values(name: str, values: Any) -> Iterable[Any]:
    is_list = isinstance(values, list | tuple | range) or getattr(values, "ndim", 0) > 0
    if not is_list or not len(values):
        raise InputError(f"sweep: {name}={show(values)} must be a list of one value or more.")
    return np.asarray(values) if hasattr(values, "ndim") else values
