"""Tasks whose rewards are too sparse to find by chance."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

import eqxrl

Obs = dict[str, Array]


class BitFlip(eqxrl.AbstractEnv):
    """Flip one bit a step until all match a random goal, in at most as many steps as bits."""

    bits: int = 15

    @property
    def action_space(self) -> eqxrl.Discrete:
        return eqxrl.Discrete(self.bits)

    def reset(self, key: PRNGKeyArray) -> tuple[Obs, Any]:
        start, goal = jax.random.rademacher(key, (2, self.bits), jnp.float32)
        obs = {"achieved_goal": start, "desired_goal": goal}
        return obs, (obs, 0)

    def step(self, state: Any, action: Int[Array, ""], key: PRNGKeyArray) -> eqxrl.EnvStep:
        obs, time = state
        bits = jnp.where(jnp.arange(self.bits) == action, -1, 1) * obs["achieved_goal"]
        obs, goals = obs | {"achieved_goal": bits}, (bits, obs["desired_goal"], {})
        reward, success = self.compute_reward(*goals), self.compute_terminated(*goals)
        is_late = time + 1 >= self.bits
        return eqxrl.EnvStep(obs, (obs, time + 1), reward, success, is_late, {"success": success})

    def compute_terminated(self, achieved: Array, desired: Array, info: Any) -> Bool[Array, ""]:
        return jnp.all(achieved == desired)

    def compute_reward(self, achieved: Array, desired: Array, info: Any) -> Float[Array, ""]:
        return self.compute_terminated(achieved, desired, info) - 1.0


class Reach(eqxrl.AbstractEnv):
    """Move a point in a cube of side 1 to within 0.05 of a random goal, and stay there.

    As in FetchReach, a step moves it by up to 0.05 along each axis and pays −1 until then, and an
    episode has 50 steps. Success is being there at the last one.
    """

    @property
    def action_space(self) -> eqxrl.Box:
        return eqxrl.Box(-1, 1, (3,))

    def reset(self, key: PRNGKeyArray) -> tuple[Obs, Any]:
        start, goal = jax.random.uniform(key, (2, 3), jnp.float32, -0.5, 0.5)
        obs = {"achieved_goal": start, "desired_goal": goal}
        return obs, (obs, 0)

    def step(self, state: Any, action: Float[Array, " 3"], key: PRNGKeyArray) -> eqxrl.EnvStep:
        obs, time = state
        position = jnp.clip(obs["achieved_goal"] + 0.05 * action, -0.5, 0.5)
        obs = obs | {"achieved_goal": position}
        reward = self.compute_reward(position, obs["desired_goal"], {})
        is_late = time + 1 >= 50
        return eqxrl.EnvStep(obs, (obs, time + 1), reward, False, is_late, {"success": reward == 0})

    def compute_reward(self, achieved: Array, desired: Array, info: Any) -> Float[Array, ""]:
        return (jnp.linalg.norm(achieved - desired) < 0.05) - 1.0
