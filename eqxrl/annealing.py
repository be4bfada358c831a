"""`anneal`: float settings and env parameters that move in a straight line over the run.

An agent holds the end values. The driver hands each iteration a copy of the agent that has the
values of that moment, so no agent needs code of its own.
"""

import copy
import dataclasses
import math
from collections.abc import Mapping
from typing import Any, TypeVar

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax.core import Tracer
from jaxtyping import ArrayLike, Float, Int

from eqxrl.envs.base import AbstractEnv
from eqxrl.envs.params import ENV_PARAMS, RANDOMIZE, is_whole, split_env_params
from eqxrl.envs.registry import make_env
from eqxrl.errors import InputError, match_name
from eqxrl.settings import (
    ANNEAL,
    Description,
    Kind,
    Setting,
    idle_settings,
    parse_value,
    settings_of,
    show,
)

Agent = TypeVar("Agent")
Ends = dict[str, Float[ArrayLike, ""]]
"""End values by name, such as `ent_coef` or `env_params.g`."""


def annealed(agent: Agent, iteration: Int[ArrayLike, ""] | None = None) -> Agent:
    """The agent as it is after so many iterations, or by default at the end of its run."""
    if not (ends := ends_of(agent)):
        return agent
    values = ends if iteration is None else _on_the_way(agent, ends, iteration)
    params, fields = split_env_params(values)
    moved: Any = copy.copy(agent)
    fields |= {"anneal": None, "env": moved.env.with_params(**params) if params else moved.env}
    if "lr" in ends and hasattr(moved, "anneal_lr") and not getattr(moved, "lr_schedule", None):
        fields["anneal_lr"] = False  # both at once would make a parabola
    for name, value in fields.items():  # unchecked, since a rate may end at 0
        object.__setattr__(moved, name, value)
    return moved


def _on_the_way(agent: Any, ends: Ends, iteration: Int[ArrayLike, ""]) -> Ends:
    progress, values = jnp.asarray(iteration, jnp.float32) / agent.iterations, {}
    for name, end in ends.items():
        start = _start_of(agent, name)
        # The line's own last value may be off by a rounding.
        values[name] = jnp.where(
            iteration < agent.iterations, start + progress * (end - start), end
        )
    return values


def _start_of(agent: Any, name: str) -> Any:
    if name.startswith(ENV_PARAMS):
        return agent.env.params[name.removeprefix(ENV_PARAMS)]
    return getattr(agent, name)


def ends_of(agent: Any) -> Ends:
    """Empty where nothing is annealed, or where an agent has another field of that name."""
    return agent.anneal if isinstance(agent.anneal, dict) else {}


# From end values as they are given to those that an agent holds


def _by_name(given: Any) -> dict[str, Any] | None:
    if not isinstance(given, Mapping):
        if _is_null(given):
            return None
        raise ValueError(given)
    ends = {}
    for name, end in given.items():
        if isinstance(end, Mapping):  # as in {"env_params": {"g": 12}}
            ends |= {f"{name}.{inner}": value for inner, value in end.items()}
        else:
            ends[str(name)] = end
    return ends or None


def _is_null(value: Any) -> bool:
    return show(value).lower() in ("null", "none", "~")


ANNEAL_SETTING = Setting(
    "anneal",
    None,
    Description("Final values, by name, of float settings that change linearly over the run."),
    (
        Kind(
            'null, or end values as in anneal.ent_coef=0 or {"ent_coef": 0}', _by_name, traced=True
        ),
    ),
)


def with_ends_gathered(settings: dict[str, Any], ends: Ends | None = None) -> dict[str, Any]:
    """The settings, with each `anneal.NAME` put into their `anneal`, or else into these `ends`."""
    changes, settings = split_env_params(settings, ANNEAL)
    if not changes:
        return settings
    earlier = ANNEAL_SETTING(settings.get("anneal", ends)) or {}
    kept = {x: earlier[x] for x in earlier if x.lower() not in map(str.lower, changes)}
    return settings | {"anneal": kept | changes}


def checked_ends(agent: Any) -> Ends | None:
    """The agent's end values, converted and under their proper names. `null` drops one.

    Whether anything reads them shows only once the agent's `step` is traced.
    """
    ends = {}
    for given, value in ends_of(agent).items():
        if _is_null(value):
            continue
        end = parse_value(ANNEAL + given, value, float)
        try:
            name = _checked_name(agent, given)
        except InputError as error:
            raise InputError(f"{ANNEAL}{given}: {error}") from None
        if name in ends:
            raise InputError(f"{ANNEAL}{name} is set twice.")
        ends[name] = end
    if ends:
        _check_at_the_end(agent, ends)
    return dict(sorted(ends.items())) or None


def _checked_name(agent: Any, given: str) -> str:
    if given.lower().startswith(ENV_PARAMS):
        name = ENV_PARAMS + _checked_param(agent.env, given[len(ENV_PARAMS) :])
    else:
        name = _checked_setting(agent, given)
    start = _start_of(agent, name)
    if start is None or not (isinstance(start, Tracer) or math.isfinite(start)):
        raise InputError(f"{name}={show(start)} is no finite number to start from. Give it one.")
    return name


def _checked_setting(agent: Any, given: str) -> str:
    settings = settings_of(agent)
    name = match_name("setting", given, [x for x in settings if x != "anneal"])
    value = getattr(agent, name)
    if not settings[name].traced or not (value is None or _is_float(value)):
        able = ", ".join(x for x in settings if _is_float(getattr(agent, x)))
        raise InputError(f"{name} is no single float, so it cannot move. These can: {able}.")
    static = {x: getattr(agent, x) for x in settings if not settings[x].traced}
    if switch := idle_settings(agent, static).get(name):
        raise InputError(f"would have no effect with {switch}={show(static[switch])}.")
    return name


def _checked_param(env: AbstractEnv, given: str) -> str:
    params = env.params
    if (RANDOMIZE + given).lower() in map(str.lower, params):
        raise InputError(f"each episode draws {given} anew, by {RANDOMIZE}{given}. Give only one.")
    name = match_name("env parameter", given, params)
    able = [x for x, value in params.items() if _is_float(value) and not is_whole(x, value)]
    if name not in able:
        advice = f"These can: {', '.join(able)}." if able else "None of its parameters can."
        raise InputError(
            f"{name} is no float, or is fixed when {env.name} is built, so it cannot move. {advice}"
        )
    return name


def _is_float(value: Any) -> bool:
    """A single one that is traced. A Python float goes to an env's constructor, and is not."""
    return eqx.is_inexact_array(value) and np.ndim(value) == 0


def _check_at_the_end(agent: Any, ends: Ends) -> None:
    """The end values must pass all that the agent and its env ask of any others."""
    params, settings = split_env_params(ends)
    for name, end in settings.items():
        # The last iteration stops short of the end, so a rate that must be above 0 may go to 0.
        bound = settings_of(agent)[name].description.limits.above
        if not isinstance(end, Tracer) and bound is not None and end == np.float32(bound):
            settings[name] = np.nextafter(end, np.float32(np.inf))
    try:
        env = make_env(agent.env, **params) if params else agent.env
        dataclasses.replace(agent, env=env, anneal=None, **settings)
    except InputError as error:
        given = " ".join(f"{ANNEAL}{name}={show(end)}" for name, end in ends.items())
        raise InputError(f"{given}: at the end of the run, {error}") from None
