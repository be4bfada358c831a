"""Step a batch of envs: resets, fixed dtypes and episode statistics."""

import math
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray, PyTree, Shaped

from eqxrl.blocks.randomness import draw
from eqxrl.blocks.starts import StartPool
from eqxrl.envs.interface import AbstractEnv
from eqxrl.envs.stepping import reset_env, step_env
from eqxrl.trees import cast_like, select

# Starts of up to this many numbers are drawn for a whole rollout at once. Larger ones would cost
# too much memory traffic or time, and come from a pool. Checkpoints hold the pool, if there is one.
_LARGEST_START_DRAWN_AHEAD = 64


class Transition(NamedTuple):
    """One step of each env, or with a leading axis a rollout of them."""

    obs: PyTree[Array]
    action: Shaped[Array, "..."]
    reward: Float[Array, "..."]
    next_obs: PyTree[Array]
    """What the action led to. At an episode's end, its final observation."""
    terminated: Bool[Array, "..."]
    truncated: Bool[Array, "..."]
    memory: PyTree[Array] = None
    """What a recurrent network remembered before it saw `obs`."""

    @property
    def ended(self) -> Bool[Array, "..."]:
        return self.terminated | self.truncated


class Episodes(NamedTuple):
    """Where episodes ended, with their raw returns, lengths and `info`, which count only there."""

    ended: Bool[Array, "..."]
    returns: Float[Array, "..."]
    lengths: Int[Array, "..."]
    info: PyTree[Array] = None


class _Chance(NamedTuple):
    step_keys: Array
    starts_or_key: PyTree


class EnvBatch(eqx.Module):
    """`num_envs` copies of an env, each somewhere in an episode.

    ```python
    def act(envs, chance):
        envs, transition, episodes = envs.step(env, choose(envs.obs), chance)
        return envs, (transition, episodes)

    envs, (rollout, episodes) = blocks.scan(act, envs, envs.draw_chance(env, key, num_steps))
    ```
    """

    obs: PyTree[Array]
    state: PyTree[Array]
    returns: Float[Array, "*batch"]
    lengths: Int[Array, "*batch"]
    pool: StartPool | None

    @staticmethod
    def reset(env: AbstractEnv, key: PRNGKeyArray, num_envs: int) -> "EnvBatch":
        obs, state = jax.vmap(lambda key: reset_env(env, key))(jax.random.split(key, num_envs))
        start_size = sum(math.prod(x.shape[1:]) for x in jax.tree.leaves((obs, state)))
        costly = env.costly_reset or start_size > _LARGEST_START_DRAWN_AHEAD
        pool = StartPool.empty((obs, state)) if costly else None
        returns, lengths = (jnp.zeros(num_envs, dtype) for dtype in (jnp.float32, jnp.int32))
        return EnvBatch(obs, state, returns, lengths, pool)

    def blank_transition(self, env: AbstractEnv) -> Transition:
        """A transition with the shapes and dtypes of those that `step` gives, for a buffer."""
        space = env.action_space
        action = jnp.zeros((len(self.returns), *space.shape), space.dtype)
        flag = jnp.zeros_like(self.returns, bool)
        return Transition(self.obs, action, jnp.zeros_like(self.returns), self.obs, flag, flag)

    def draw_chance(self, env: AbstractEnv, key: PRNGKeyArray, num_steps: int) -> PyTree:
        """The envs' randomness for `num_steps` steps, to scan over.

        On a CPU each draw is a loop of tiny operations, so the sequential loop is spared them.
        """
        num_envs = len(self.returns)
        step_keys, reset_keys = draw(jax.random.split, key, (2, num_steps, num_envs))
        if self.pool is not None:
            return _Chance(step_keys, reset_keys[:, 0])
        starts = jax.vmap(env.reset)(reset_keys.ravel())
        starts = jax.tree.map(lambda x: x.reshape(num_steps, num_envs, *x.shape[1:]), starts)
        return _Chance(step_keys, cast_like(starts, (self.obs, self.state)))

    def step(
        self, env: AbstractEnv, action: Shaped[Array, "env ..."], chance: PyTree
    ) -> tuple["EnvBatch", Transition, Episodes]:
        """Step every env with one step's `chance`, and restart those whose episode ended."""
        stepped = jax.vmap(step_env, (None, 0, 0, 0))(env, self.state, action, chance.step_keys)
        # Without the barrier, XLA repeats the step in each of the kernels that read from it.
        stepped = jax.lax.optimization_barrier(stepped)
        reached = cast_like((stepped.obs, stepped.state), (self.obs, self.state))
        flags = (stepped.terminated, stepped.truncated)
        transition = Transition(self.obs, action, stepped.reward, reached[0], *flags)
        ended = transition.ended

        def go_on(ended: Bool[Array, ""], reached: Any, start: Any) -> Any:
            return select(ended, cast_like(env.restart(reached[1], start), reached), reached)

        pool, starts = self.pool, chance.starts_or_key
        if pool is not None:
            pool, starts = pool.hand_out(env, ended, chance.starts_or_key)
        obs, state = jax.vmap(go_on)(ended, reached, starts)

        episodes = Episodes(ended, self.returns + stepped.reward, self.lengths + 1, stepped.info)
        returns, lengths = (jnp.where(ended, 0, total) for total in episodes[1:3])
        return EnvBatch(obs, state, returns, lengths, pool), transition, episodes
