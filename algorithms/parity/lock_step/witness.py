"""An env that tells which keys it was given."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray, PyTree, UInt32

from eqxrl import AbstractEnv, EnvStep


class Witness(AbstractEnv):
    """`env`, with the key of each step and of its episode's start in `info`.

    The start's key travels in the state, so it is the one that the episode really began from,
    however starts are drawn ahead or pooled.
    """

    env: AbstractEnv
    seed: Int[Array, ""]
    recorder: Any = eqx.field(static=True)
    """Compared by identity, so that `jit` never reuses a trace from before a patch."""

    @property
    def action_space(self) -> Any:
        return self.env.action_space

    @property
    def observation_space(self) -> Any:
        return self.env.observation_space

    def reset(self, key: PRNGKeyArray) -> tuple[PyTree, PyTree]:
        obs, state = self.env.reset(key)
        return obs, {"inner": state, "start_key": jax.random.key_data(key)}

    def step(self, state: PyTree, action: Array, key: PRNGKeyArray) -> EnvStep:
        step = self.env.step(state["inner"], action, key)
        info = {
            "terminated": step.terminated,
            **_as_info("step_key", jax.random.key_data(key)),
            **_as_info("start_key", state["start_key"]),
        }
        return step._replace(state={**state, "inner": step.state}, info=info)


def _as_info(name: str, key: UInt32[Array, "2"]) -> dict[str, Array]:
    """`info` holds float32 scalars, which keep 16 bits exactly."""
    halves = jnp.concatenate([key >> 16, key & 0xFFFF])
    return {f"{name}_{index}": half for index, half in enumerate(halves)}


def keys_in(
    info: dict[str, Float[np.ndarray, "*batch"]], name: str
) -> UInt32[np.ndarray, "*batch 2"]:
    halves = np.stack([info[f"{name}_{index}"] for index in range(4)], axis=-1).astype(np.uint32)
    return halves[..., :2] << 16 | halves[..., 2:]
