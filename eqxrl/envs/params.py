"""Env parameters: their names among other settings, their types, and whether the env reads them.

A sweep over a parameter that is never read would look like robustness, so that is refused.
"""

import contextlib
import dataclasses
import functools
import re
from collections.abc import Iterable, Mapping
from typing import Any

import equinox as eqx
import jax
import numpy as np
from jax.core import Tracer
from jaxtyping import PyTree

from eqxrl.envs.base import AbstractEnv, reset_env, step_env, zero_action
from eqxrl.envs.teams import shares_reward
from eqxrl.errors import InputError
from eqxrl.settings import INT32_MAX, Description, Limits, make_setting, show
from eqxrl.trees import Packed, for_jit, inputs_read

ENV_PARAMS = "env_params."
"""What comes before a parameter's name, where it stands among other settings."""

RANDOMIZE = "randomize."
"""What comes before a parameter's name, for the distribution that each episode draws it from."""


def in_env_params(key: str) -> str:
    """A setting's full name: `randomize.g` is short for `env_params.randomize.g`."""
    return re.sub(r"(?i)^(eval_)?(?=randomize\.)", rf"\g<0>{ENV_PARAMS}", key)


def is_randomizing(key: str) -> bool:
    return key.startswith(ENV_PARAMS + RANDOMIZE)


def displaced_by(keys: Iterable[str]) -> set[str]:
    """A parameter has a value or a distribution, so giving one drops the other. In lower case."""
    displaced = set()
    for key in keys:
        group, separator, name = key.lower().rpartition(ENV_PARAMS)
        other = name.removeprefix(RANDOMIZE) if name.startswith(RANDOMIZE) else RANDOMIZE + name
        displaced.add(group + separator + other)
    return displaced


def split_env_params(
    values: dict[str, Any], prefix: str = ENV_PARAMS
) -> tuple[dict[str, Any], dict[str, Any]]:
    """The env's parameters, without their prefix, and the other entries."""
    params = {key.removeprefix(prefix): values[key] for key in values if key.startswith(prefix)}
    return params, {key: values[key] for key in values if not key.startswith(prefix)}


def params_by_name(params: Any) -> dict[str, Any]:
    """The entries of a dataclass, named tuple or dict of parameters."""
    if dataclasses.is_dataclass(params):
        return {field.name: getattr(params, field.name) for field in dataclasses.fields(params)}
    if isinstance(params, Mapping):
        return dict(params)
    return params._asdict() if hasattr(params, "_asdict") else {}


def replaced(params: Any, changes: dict[str, Any]) -> Any:
    """A dataclass, named tuple or dict of parameters, with `changes`."""
    if not changes:
        return params
    if dataclasses.is_dataclass(params) and not isinstance(params, type):
        return dataclasses.replace(params, **changes)
    return type(params)(**params_by_name(params) | changes)


def with_traced_floats(params: Any) -> Any:
    """Make arrays of the floats, and of any integer that is declared as a float."""
    declared = getattr(type(params), "__annotations__", {})
    floats = {
        name: float(value)
        for name, value in params_by_name(params).items()
        if type(value) is int and declared.get(name) in (float, "float")
    }
    if dataclasses.is_dataclass(params):
        params = replaced(params, floats)
    return jax.tree.map(lambda leaf: np.float32(leaf) if type(leaf) is float else leaf, params)


def is_whole(name: str, current: Any) -> bool:
    """Whether a parameter takes integers only. One of gymnax's step limits is a float."""
    is_integer = eqx.is_array(current) and current.dtype.kind in "iu"
    return is_integer or type(current) is int or name == "max_steps_in_episode"


def convert_like(name: str, value: Any, current: Any, *, is_size: bool = False) -> Any:
    """`value` as the type of `current`. Values of other types than settings have pass through."""
    is_array = eqx.is_array(current)
    annotation: Any = type(current)
    if is_array:
        annotation = {"f": float, "i": int, "u": int, "b": bool}.get(current.dtype.kind)
        if current.ndim:
            annotation = tuple[annotation, ...] if current.ndim == 1 else None
    limits = Limits()
    if name == "max_steps_in_episode":
        limits = Limits(at_least=1, at_most=INT32_MAX)
    elif annotation is int:
        limits = Limits(at_least=min(current, 1) if is_size else -INT32_MAX, at_most=INT32_MAX)
    convert = make_setting(f"env_params.{name}", annotation, current, Description("", limits))
    if convert is None or current is None or (is_array and isinstance(value, Tracer)):
        return value
    converted = convert(value)
    if not is_array:
        return converted
    if np.shape(converted) != current.shape:
        raise InputError(f"env_params.{name}={show(value)}: must have {current.size} entries.")
    return np.asarray(converted, current.dtype)[()]


def refuse_traced(env: AbstractEnv, name: str, value: Any) -> None:
    """For a parameter that goes to a constructor."""
    if any(isinstance(leaf, Tracer) for leaf in jax.tree.leaves(value)):
        raise InputError(
            f"env_params.{name}: {env.name} is built from it, so it cannot be traced or vmapped. "
            "Loop over its values instead."
        )


def refuse_unread(before: AbstractEnv, after: AbstractEnv, names: Iterable[str]) -> None:
    """Of these parameters, only those that changed count: a run's record gives them all."""
    old, new, given = before.params, after.params, {name.lower() for name in names}
    for name, value in new.items():
        if name.lower() not in given or name not in old or _same(old[name], value):
            continue
        has_effect = True
        with contextlib.suppress(Exception):  # training meets the fault too, and reports it
            has_effect = _has_effect(after, name, old[name])
        if not has_effect:
            raise InputError(
                f"env_params.{name}={show(value)}: would have no effect, as {after.name} never "
                f"reads {name}."
            )


def is_read(env: AbstractEnv, name: str, *, by_spaces: bool = False) -> bool:
    """Whether an episode depends on a traced parameter, or with `by_spaces` a space does."""
    return _is_read(name, by_spaces, *_shapes_of(env))


def _has_effect(env: AbstractEnv, name: str, former_value: Any) -> bool:
    if all(map(eqx.is_array, jax.tree.leaves(env.params[name]) or [None])):
        return is_read(env, name, by_spaces=True)
    former = env.with_params(**{name: former_value})
    if not _same(*(jax.tree.leaves(for_jit(each)) for each in (env, former))):
        return True
    program = _program(*_shapes_of(env))
    # The text does not show what a callback reads.
    return "callback" in program or program != _program(*_shapes_of(former))


# These two are cached, because the many configs of a sweep share a few programs.
@functools.lru_cache(maxsize=256)
def _is_read(name: str, by_spaces: bool, structure: Any, *shapes: Any) -> bool:
    def play(value: PyTree, packed: Packed) -> Any:
        return _episode(packed.unpack().with_params(**{name: value}), by_spaces)

    packed = structure.unflatten(shapes)
    value = jax.eval_shape(lambda packed: packed.unpack().params[name], packed)
    return any(inputs_read(play, value, packed)[: len(jax.tree.leaves(value))])


@functools.lru_cache(maxsize=32)
def _program(structure: Any, *shapes: Any) -> str:
    play = jax.jit(lambda packed: _episode(packed.unpack(), with_spaces=True))
    lowered = play.lower(structure.unflatten(shapes))
    return f"{lowered.out_tree}{lowered.as_text()}"


def _episode(env: AbstractEnv, with_spaces: bool) -> Any:
    key = jax.random.key(0)
    start = reset_env(env, key)
    step = step_env(env, start[1], zero_action(env), key)
    played = start, step, env.restart(step.state, start), env._shaped(step.reward, step.state)
    if not with_spaces:
        return played
    traits = env.costly_reset, env.stacked_frames, shares_reward(env)
    return played, env.action_space, env.observation_space, traits


def _shapes_of(env: AbstractEnv) -> tuple[Any, ...]:
    leaves, structure = jax.tree.flatten(for_jit(env))
    return structure, *(jax.ShapeDtypeStruct(x.shape, x.dtype) for x in map(jax.typeof, leaves))


def _same(one: PyTree, other: PyTree) -> bool:
    ours, theirs = jax.tree.leaves(one), jax.tree.leaves(other)
    if len(ours) != len(theirs) or any(isinstance(leaf, Tracer) for leaf in (*ours, *theirs)):
        return False
    return all(x is y or np.array_equal(x, y) for x, y in zip(ours, theirs, strict=True))
