"""An env's `reset` and `step`, in dtypes that stay fixed from one step to the next."""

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
    obs, state = jax.tree.map(jnp.asarray, env.reset(key))
    step = jax.eval_shape(lambda: step_env(env, state, zeros_of(env.action_space), key))
    first, later = {"obs": obs, "state": state}, {"obs": step.obs, "state": step.state}
    if mismatch := shape_mismatch(leaves_by_path(later), leaves_by_path(first)):
        raise InputError(f"env={env.name}: step must match reset, but {mismatch}.")
    return cast_like((obs, state), jax.tree.map(jnp.result_type, (obs, state), step[:2]))


def step_env(
    env: AbstractEnv, state: PyTree, action: Shaped[Array, "..."], key: PRNGKeyArray
) -> Any:
    """`env.step` with a float32 reward and boolean flags, and of its `info` the scalars."""
    step = EnvStep(*env.step(state, action, key))

    def scalar(name: str, dtype: Any) -> Shaped[Array, ""]:
        value = jnp.asarray(getattr(step, name), dtype)
        if value.size != 1:
            raise InputError(f"env={env.name}: its {name} has shape {value.shape}, not ().")
        return value.reshape(())

    return step._replace(
        reward=scalar("reward", jnp.float32),
        terminated=scalar("terminated", bool),
        truncated=scalar("truncated", bool),
        info={
            name: jnp.asarray(value, jnp.float32)
            for name, value in leaves_by_path(step.info).items()
            if eqx.is_array_like(value) and not is_key(value) and not jnp.shape(value)
        },
    )
