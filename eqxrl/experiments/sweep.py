"""Expand a sweep into configs, and make an agent of each.

A config is a dict of changes to an agent. A grid crosses its axes, and a search samples its
distributions evenly, with a Sobol sequence.
"""

import dataclasses
import functools
import itertools
import math
import random
from collections import defaultdict
from collections.abc import (
    Callable,
    Collection,
    Hashable,
    Iterable,
    Mapping,
    MutableSequence,
    Sequence,
)
from typing import Any, NamedTuple

import jax
import numpy as np
import scipy

from eqxrl.agent import AbstractAgent, describe_agent, schedules_for
from eqxrl.annealing import ANNEAL_SETTING, ends_of, with_ends_gathered
from eqxrl.envs.params import ENV_PARAMS, in_env_params, is_randomizing, is_whole, split_env_params
from eqxrl.envs.registry import make_env
from eqxrl.errors import InputError, match_name
from eqxrl.experiments.axes import axis_of
from eqxrl.recipes import whole_recipe
from eqxrl.results import describe_config
from eqxrl.settings import (
    ANNEAL,
    always_idle,
    choices_of,
    idle_settings,
    is_distribution,
    plain,
    range_of,
    settings_of,
    show,
    values_of,
    without_idle,
    without_repeats,
)
from eqxrl.storage.fingerprints import recorded_params
from eqxrl.storage.records import MOST_RUNS
from eqxrl.trees import for_jit, traced_values

Config = dict[str, Any]
Sweep = Mapping[str, Any] | Sequence[Mapping[str, Any]] | None

_DIGITS = 5  # so that a table shows the very value that was trained
_LARGE_SWEEP = 512
_FEW = 32

_recipe = functools.cache(whole_recipe)  # a sweep asks for it once per config


def expand(
    sweep: Sweep, agent: Any, trials: int | None, seed: int, seeds: int, env: Any = None
) -> list[Config]:
    """The configs of a sweep over an agent, or its class and `env`. The last axis is fastest."""
    if isinstance(sweep, Mapping) or sweep is None:
        axes = {name: _axis(name, x, agent) for name, x in spell(sweep or {}, agent).items()}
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
        key, value = in_env_params(str(key)), _with_plain_lists(value)
        if key.lower() == "env_params" and isinstance(value, Mapping):
            pairs += [(f"{ENV_PARAMS}{name}".lower(), each) for name, each in value.items()]
        elif (
            key.lower() == "anneal"
            and isinstance(value, Mapping)
            and (ends := ANNEAL_SETTING(value))
        ):
            pairs += [(f"{ANNEAL}{name}".lower(), end) for name, end in ends.items()]
        elif key.lower().startswith((ENV_PARAMS, ANNEAL)):
            pairs.append((key.lower(), value))
        elif key.lower() in ("seed", "seeds") and key not in known:
            raise InputError(f"{key} cannot be a key of sweep. List seeds as seeds=[1,42,123].")
        else:
            pairs.append((match_name("setting to sweep", key, known), value))
    return without_repeats(pairs)


def _with_plain_lists(value: Any) -> Any:
    """Hydra hands a program lists and dicts of OmegaConf's own classes."""
    if isinstance(value, Mapping):
        return {name: _with_plain_lists(each) for name, each in value.items()}
    return list(map(_with_plain_lists, value)) if isinstance(value, MutableSequence) else value


def _axis(name: str, values: Any, agent: Any) -> Any:
    """A list of values, or a distribution to search."""
    if isinstance(values, str):
        return axis_of(name, values, settings_of(agent).get(name.removeprefix(ANNEAL))) or [values]
    # Episodes draw from such a distribution, and a search does not.
    return [values] if is_randomizing(name) and is_distribution(values) else values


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
        factors.append(_sample(distributions, trials, seed, whole))
    return factors


def _sample(
    distributions: dict[str, Any], trials: int, seed: int, whole: Collection[str]
) -> list[dict[str, Any]]:
    """Up to `trials` different configs. The settings named in `whole` are rounded to integers."""
    names = sorted(distributions)  # the order of typing changes no sample
    quantiles = {name: _quantile(name, distributions[name]) for name in names}
    sequence = scipy.stats.qmc.Sobol(len(names), rng=np.random.default_rng(seed))
    configs = {}
    for point in sequence.random_base2(math.ceil(math.log2(trials)))[:trials]:
        shares = dict(zip(names, point, strict=True))
        config = {x: tidy(quantiles[x](shares[x]), x in whole) for x in distributions}
        configs[tuple(config.values())] = config
    return list(configs.values())


def tidy(value: Any, whole: bool) -> Any:
    if isinstance(value, str) or not math.isfinite(value):
        return value
    return round(float(value)) if whole else float(f"{value:.{_DIGITS}g}")


def _quantile(name: str, distribution: Any) -> Callable[[float], Any]:
    if not isinstance(distribution, str):
        return distribution.ppf
    if choices := choices_of(distribution):
        return lambda share: choices[int(share * len(choices))]
    kind, low, high = range_of(name, distribution)
    if kind == "loguniform":
        return scipy.stats.loguniform(low, high).ppf
    return scipy.stats.uniform(low, high - low).ppf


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
    agent: AbstractAgent, configs: list[Config], idle_in_base: Config | None = None
) -> list[Variant]:
    """Where a switch is swept, a setting that depends on it goes to the configs that use it.

    Args:
        agent: What the configs are changes to.
        configs: The changes.
        idle_in_base: Settings of all configs that `agent` cannot hold, because they are idle in it.
    """
    switches = [_settings(agent) | config for config in configs]
    unused, variants, seen = always_idle(agent, switches), [], set()
    for changes, values in zip(configs, switches, strict=True):
        idle = idle_settings(agent, values).keys() - unused
        defaults = {name: settings_of(agent)[name].default for name in idle}
        defaults |= {ANNEAL + name: None for name in idle if _has_anneal(agent)}
        variants.append(_vary(agent, changes, (idle_in_base or {}) | defaults))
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


def settings_idle_in_base(agent: AbstractAgent, variants: list[Variant]) -> Config:
    """What `make_variants` was given as `idle_in_base`."""
    idle_in_base, idle = {}, idle_settings(agent, _settings(agent)).keys()
    for variant in variants:
        values = _settings(variant.agent)
        in_use, ends = idle - idle_settings(agent, values).keys(), ends_of(variant.agent)
        used = {x: values[x] for x in in_use} | {ANNEAL + x: ends[x] for x in in_use & {*ends}}
        idle_in_base |= {name: used[name] for name in used if name not in variant.changes}
    return idle_in_base


def _settings(agent: AbstractAgent) -> Config:
    return {name: getattr(agent, name) for name in settings_of(agent)}


def _vary(agent: AbstractAgent, changes: Config, implied: Config) -> Variant:
    if "anneal" in changes and _has_anneal(agent):
        changes = _with_an_entry_for_each_end(changes, agent)
    if changes or implied:
        params, settings = split_env_params(with_ends_gathered(implied | changes, ends_of(agent)))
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
        elif key.startswith(ANNEAL):
            ends = {ANNEAL + name: end for name, end in plain(ends_of(agent)).items()}
            name = next((name for name in ends if name.lower() == key.lower()), key)
            config[name] = ends.get(name)
        else:
            config[key] = settings[key]
    variant = Variant(changes, agent, config, settings)
    is_named = isinstance(changes.get("env", ""), str)
    return variant if is_named else variant._replace(config=_with_env(variant))


def _has_anneal(agent: AbstractAgent) -> bool:
    """A user's agent may have another setting of that name."""
    return settings_of(agent).get("anneal") is ANNEAL_SETTING


def _with_an_entry_for_each_end(changes: Config, agent: AbstractAgent) -> Config:
    """A whole `anneal` takes the place of the agent's own. Labels and records name each entry."""
    ends = dict.fromkeys(ends_of(agent)) | (ANNEAL_SETTING(changes["anneal"]) or {})
    others = {name: value for name, value in changes.items() if name != "anneal"}
    return {f"{ANNEAL}{name}".lower(): end for name, end in ends.items()} | others


def describe_sweep(agent: AbstractAgent, variants: list[Variant]) -> dict[str, Any]:
    """Settings that give these variants back: those they start from, and under `sweep` the rest."""
    base = describe_agent(agent, implied=False) | plain(settings_idle_in_base(agent, variants))
    base["env_params"] = recorded_params(agent.env)
    for name, value in variants[0].settings.items():
        is_implied = base[name] is None and name != "anneal"
        if is_implied and all(each.settings[name] == value for each in variants):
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
    if ends := plain(ends_of(agent)):
        base["anneal"] = {
            x: ends[x] for x in ends if (ANNEAL + x).lower() not in map(str.lower, swept)
        } or None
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


def spot_checks(configs: list[Config], agent: Any) -> list[Config]:
    """A few configs that stand for a large sweep, whose agents would take minutes to make.

    A small sweep has none. If two configs are the same, they are the ones.
    A setting that is out of its range in any config is refused here.
    """
    if len(configs) <= _LARGE_SWEEP:
        return []
    settings = settings_of(agent)
    chosen = [0, len(configs) - 1, *random.Random(0).sample(range(len(configs)), _FEW)]
    converted: dict[tuple[str, Hashable], Hashable] = {}
    first_with: dict[str, list[int]] = defaultdict(list)
    first_like: dict[frozenset[Any], int] = {}
    for at, config in enumerate(configs):
        values = {}
        for name, value in config.items():
            if (given := (name, _hashable(value))) not in converted:
                converted[given] = _hashable(settings[name](value) if name in settings else value)
                first_with[name].append(at)
            values[name] = converted[given]
        if (twin := first_like.setdefault(frozenset(values.items()), at)) != at:
            return [configs[twin], config]
    # Such an axis may be a switch, on which other settings depend.
    chosen += [at for places in first_with.values() if len(places) <= _FEW for at in places]
    return [configs[at] for at in dict.fromkeys(chosen)]


def _hashable(value: Any) -> Hashable:
    if isinstance(value, int | float | str):
        return value
    text = show(value)
    return id(value) if "<" in text else text  # objects of one name may differ


def usual_schedules(
    agent_class: type[AbstractAgent],
    given: Mapping[str, Any],
    recipe: str | None = None,
    for_env: Mapping[str, Any] = {},
) -> Config:
    """Those that are not `given`, from the recipe of that name or else from the defaults.

    `for_env` is what the recipe comes to on one env, since a general one depends on its kind.
    """
    whole = _recipe(agent_class, recipe) if recipe else {}
    own = {name: for_env[name] for name in agent_class.shortened_with_run if name in for_env}
    return schedules_for(agent_class, given, whole | own)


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
