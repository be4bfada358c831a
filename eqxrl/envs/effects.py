"""Whether an env in JAX reads a parameter. A sweep over an unread one looks like robustness."""

import contextlib
import functools
from collections.abc import Iterable
from typing import Any

import equinox as eqx
import jax
import numpy as np
from jax.core import Tracer
from jaxtyping import PyTree

from eqxrl.envs.interface import AbstractEnv
from eqxrl.envs.spaces import zeros_of
from eqxrl.envs.stepping import reset_env, step_env
from eqxrl.errors import InputError
from eqxrl.settings import show
from eqxrl.trees import Packed, for_jit, inputs_read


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
    step = step_env(env, start[1], zeros_of(env.action_space), key)
    played = start, tuple(step), step.invalid, env.restart(step.state, start)
    if not with_spaces:
        return played
    return played, env.action_space, env.observation_space, env.costly_reset, env.stacked_frames


def _shapes_of(env: AbstractEnv) -> tuple[Any, ...]:
    leaves, structure = jax.tree.flatten(for_jit(env))
    return structure, *(jax.ShapeDtypeStruct(x.shape, x.dtype) for x in map(jax.typeof, leaves))


def _same(one: PyTree, other: PyTree) -> bool:
    ours, theirs = jax.tree.leaves(one), jax.tree.leaves(other)
    if len(ours) != len(theirs) or any(isinstance(leaf, Tracer) for leaf in (*ours, *theirs)):
        return False
    return all(x is y or np.array_equal(x, y) for x, y in zip(ours, theirs, strict=True))
