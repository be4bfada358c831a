"""Hindsight replay (Andrychowicz et al. 2017): learn from the goals that were reached by chance."""

import copy
import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float, Int, Integer, PRNGKeyArray, PyTree

from eqxrl.blocks.loops import draw
from eqxrl.blocks.replay import AbstractReplay, Replay, ReplayBatch, n_step_batch
from eqxrl.envs.base import AbstractEnv
from eqxrl.envs.goals import ACHIEVED, DESIRED, outcomes
from eqxrl.envs.spaces import Space

_RELABELLED_SHARE = 0.8  # the paper's four new goals for each real one


class HindsightReplay(AbstractReplay):
    """Replay that knows where each episode ends, and so can `relabel` a batch.

    Attributes:
        steps: The buffer that holds the transitions and draws them.
        episode: For each slot, the number of its episode among its env's. The ring holds at most
            an episode for each row, so the numbers wrap there.
        last_row: By that number, the row of the episode's latest valid step.
        current: The number of each env's present episode.
    """

    steps: Any
    episode: Int[Array, "*seed row env"]
    last_row: Int[Array, "*seed row env"]
    current: Int[Array, "*seed env"]

    @staticmethod
    def init(steps: AbstractReplay) -> "HindsightReplay":
        """Hindsight for a buffer that is still empty."""
        shape = (steps.ring.rows, steps.ring.num_envs)
        episode, last_row = jnp.zeros((2, *shape), jnp.int32)
        return HindsightReplay(steps, episode, last_row, jnp.zeros(shape[1], jnp.int32))

    @property
    def ring(self) -> Replay:
        return self.steps.ring

    def _add_vector_step(self, step: Any) -> "HindsightReplay":
        ring = self.ring
        row, env = ring.position // ring.num_envs, jnp.arange(ring.num_envs, dtype=jnp.int32)
        # An invalid step reached no goal, so its episode ends before it.
        written = jnp.where(step.invalid, ring.rows, self.current)
        last_row = self.last_row.at[written, env].set(row, mode="drop")
        episode = self.episode.at[row].set(self.current)
        # As in `Replay`, without the barrier XLA may copy the tables.
        episode, last_row = jax.lax.optimization_barrier((episode, last_row))
        current = (self.current + (step.ended | step.invalid)) % ring.rows
        return HindsightReplay(self.steps.add(step), episode, last_row, current)

    def end_episodes(self, when: Bool[Array, ""]) -> "HindsightReplay":
        """For envs that start anew, though their latest steps ended no episode."""
        ring = self.ring
        has_begun = self.episode[ring.latest // ring.num_envs] == self.current
        return dataclasses.replace(self, current=(self.current + (when & has_begun)) % ring.rows)

    def relabel(
        self,
        batch: ReplayBatch,
        env: AbstractEnv,
        key: PRNGKeyArray,
        *,
        gamma: Float[ArrayLike, ""] = 1.0,
        n_step: int = 1,
    ) -> ReplayBatch:
        """A batch from `sample`, with a new goal in about four samples of five.

        That goal is what the sample's step, or a later one of its episode, went on to achieve.
        The env recomputes each step's reward, and whether it is terminal.
        """
        rows, num_envs = self.ring.rows, self.ring.num_envs
        row, column = jnp.divmod(batch.slots, num_envs)
        later_steps = (self.last_row[self.episode[row, column], column] - row) % rows

        def stored(ahead: Int[ArrayLike, "..."]) -> ReplayBatch:
            return self.read((row + ahead) % rows * num_envs + column, 1, gamma)

        def latest(goals: PyTree[Array]) -> PyTree[Array]:
            return _latest_frame(goals, env.observation_space[ACHIEVED])

        coin, share = draw(jax.random.uniform, key, (2, len(row)), jnp.float32)
        ahead = jnp.minimum((share * (later_steps + 1)).astype(jnp.int32), later_steps)
        goal = latest(stored(ahead).next_obs[ACHIEVED])

        def with_goal(ahead: Int[ArrayLike, "..."]) -> ReplayBatch:
            step = stored(ahead)
            obs, next_obs = (_with_goal(each, goal) for each in (step.obs, step.next_obs))
            achieved, desired = latest(next_obs[ACHIEVED]), latest(next_obs[DESIRED])
            reward, terminated = outcomes(env, achieved, desired)
            terminated = step.terminated if terminated is None else terminated
            return step._replace(obs=obs, next_obs=next_obs, reward=reward, terminated=terminated)

        relabelled = n_step_batch(with_goal, later_steps, n_step, gamma)
        return batch.where(coin < _RELABELLED_SHARE, relabelled._replace(weight=batch.weight))

    def usable(self, indices: Integer[Array, " sample"]) -> Int[Array, " sample"]:
        return self.steps.usable(indices)

    def read(
        self, slots: Int[Array, " sample"], n_step: int, gamma: Float[ArrayLike, ""]
    ) -> ReplayBatch:
        return self.steps.read(slots, n_step, gamma)

    def _choose(
        self, uniform: Integer[Array, " sample"], key: PRNGKeyArray, exponent: Float[ArrayLike, ""]
    ) -> tuple[Int[Array, " sample"], Float[Array, " sample"] | None]:
        return self.steps._choose(uniform, key, exponent)

    def update_priorities(
        self,
        slots: Int[Array, " sample"],
        errors: Float[Array, " sample"],
        exponent: Float[ArrayLike, ""],
    ) -> "HindsightReplay":
        return dataclasses.replace(
            self, steps=self.steps.update_priorities(slots, errors, exponent)
        )


def _latest_frame(goals: PyTree[Array], spaces: PyTree[Space]) -> PyTree[Array]:
    """A batch of goals as the env gave them, whether or not they are stacked."""
    leaves, structure = jax.tree.flatten(goals)
    spaces = jax.tree.leaves(spaces, lambda node: isinstance(node, Space))
    pairs = zip(leaves, spaces, strict=True)
    return structure.unflatten([x.reshape(len(x), -1, *space.shape)[:, -1] for x, space in pairs])


def _with_goal(obs: Any, goal: PyTree[Array]) -> Any:
    """A batch of observations that have this goal, in every frame if they are stacked."""

    def fill(frames: Array, goal: Array) -> Array:
        repeats = frames[0].size // goal[0].size
        return jnp.stack([goal] * repeats, axis=1).reshape(frames.shape).astype(frames.dtype)

    obs = copy.copy(obs)
    obs[DESIRED] = jax.tree.map(fill, obs[DESIRED], goal)
    return obs
