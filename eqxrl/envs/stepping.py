"""An env's `reset` and `step`, in dtypes that stay fixed from one step to the next."""

from collections.abc import Mapping
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray, PyTree, Shaped

from eqxrl.envs.interface import AbstractEnv, EnvStep
from eqxrl.envs.spaces import zeros_of
from eqxrl.errors import InputError
from eqxrl.trees import cast_like, is_key, leaves_by_path, shape_mismatch


def reset_env(env: AbstractEnv, key: PRNGKeyArray) -> tuple[PyTree[Array], PyTree[Array]]:
    """`env.reset`, widened: it often gives a Python 0 where `step` gives a float."""
    start = env.reset(key)
    if not isinstance(start, tuple) or len(start) != 2:
        raise InputError(f"env={env.name}: reset must return (observation, state).")
    start = jax.tree.map(jnp.asarray, tuple(start))
    while True:  # a widened velocity widens the position a step later
        widened = _widen(env, start, key)
        before, after = ([leaf.dtype for leaf in jax.tree.leaves(x)] for x in (start, widened))
        if before == after:
            return widened
        start = widened


def _widen(env: AbstractEnv, start: tuple[PyTree, PyTree], key: PRNGKeyArray) -> Any:
    step = jax.eval_shape(lambda: step_env(env, start[1], zeros_of(env.action_space), key))
    first, later = {"obs": start[0], "state": start[1]}, {"obs": step.obs, "state": step.state}
    mismatch = shape_mismatch(leaves_by_path(later), leaves_by_path(first))
    if not mismatch and jax.tree.structure(later) != jax.tree.structure(first):
        mismatch = f"it gives {jax.tree.structure(later)}, not {jax.tree.structure(first)}"
    if mismatch:
        raise InputError(f"env={env.name}: step must match reset, but {mismatch}.")
    return cast_like(start, jax.tree.map(jnp.result_type, start, step[:2]))


def step_env(
    env: AbstractEnv, state: PyTree, action: Shaped[Array, "..."], key: PRNGKeyArray
) -> Any:
    """`env.step` with a float32 reward and boolean flags, and of its `info` the scalars."""
    step = env.step(state, action, key)
    # gymnax's five values would otherwise pass, with their `info` read as a truncation.
    if (
        not isinstance(step, tuple)
        or len(step) not in (5, 6)
        or isinstance(step[4], Mapping | None)
    ):
        raise InputError(
            f"env={env.name}: step must return EnvStep(obs, state, reward, terminated, truncated)."
        )
    step = EnvStep(*step, invalid=getattr(step, "invalid", None))

    def scalar(name: str, dtype: Any) -> Shaped[Array, ""]:
        value = jnp.asarray(getattr(step, name), dtype)
        if value.size != 1:
            raise InputError(f"env={env.name}: its {name} has shape {value.shape}, not ().")
        return value.reshape(())

    return step._replace(
        reward=scalar("reward", jnp.float32),
        terminated=scalar("terminated", bool),
        truncated=scalar("truncated", bool),
        invalid=None if step.invalid is None else scalar("invalid", bool),
        info={
            name: jnp.asarray(value, jnp.float32)
            for name, value in leaves_by_path(step.info).items()
            if eqx.is_array_like(value) and not is_key(value) and not jnp.shape(value)
        },
    )
