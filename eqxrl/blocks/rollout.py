"""Step a batch of envs: resets, fixed dtypes and episode statistics."""

import math
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PRNGKeyArray, PyTree, Shaped

from eqxrl.blocks.randomness import draw
from eqxrl.blocks.starts import StartPool, finite_starts
from eqxrl.blocks.transitions import Episodes, Transition
from eqxrl.envs.guard import guarded_step
from eqxrl.envs.interface import AbstractEnv
from eqxrl.envs.stepping import reset_env
from eqxrl.trees import cast_like, select

# Starts of up to this many numbers are drawn for a whole rollout at once. Larger ones would cost
# too much memory traffic or time, and come from a pool.
_LARGEST_START_DRAWN_AHEAD = 64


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
        obs, state = finite_starts(lambda key: reset_env(env, key), jax.random.split(key, num_envs))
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
        starts = finite_starts(env.reset, reset_keys.ravel())
        starts = jax.tree.map(lambda x: x.reshape(num_steps, num_envs, *x.shape[1:]), starts)
        return _Chance(step_keys, cast_like(starts, (self.obs, self.state)))

    def step(
        self, env: AbstractEnv, action: Shaped[Array, "env ..."], chance: PyTree
    ) -> tuple["EnvBatch", Transition, Episodes]:
        """Step every env with one step's `chance`, and restart those whose episode ended."""
        stepped = jax.vmap(guarded_step, (None, 0, 0, 0))(env, self.state, action, chance.step_keys)
        reached = cast_like((stepped.obs, stepped.state), (self.obs, self.state))
        outcome = (stepped.reward, reached[0], stepped.terminated, stepped.truncated)
        transition = Transition(self.obs, action, *outcome, invalid=stepped.invalid)
        ended = transition.ended

        def go_on(ended: Array, invalid: Array, reached: Any, start: Any) -> Any:
            restarted = cast_like(env.restart(reached[1], start), reached)
            return select(ended, select(invalid, cast_like(start, reached), restarted), reached)

        pool, starts = self.pool, chance.starts_or_key
        if pool is not None:
            pool, starts = pool.hand_out(env, ended, chance.starts_or_key)
        obs, state = jax.vmap(go_on)(ended, stepped.invalid, reached, starts)

        totals = (self.returns + stepped.reward, self.lengths + 1)
        episodes = Episodes(ended, *totals, stepped.info, invalid=stepped.invalid)
        returns, lengths = (jnp.where(ended, 0, total) for total in totals)
        return EnvBatch(obs, state, returns, lengths, pool), transition, episodes
