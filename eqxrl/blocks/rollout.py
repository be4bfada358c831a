"""Step a batch of envs: resets, fixed dtypes and episode statistics."""

import functools
import math
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray, PyTree, Shaped, UInt

from eqxrl.blocks.minibatches import take, with_stand_ins
from eqxrl.blocks.randomness import draw
from eqxrl.blocks.starts import StartPool, is_marked, marked_starts
from eqxrl.blocks.transitions import Episodes, Transition
from eqxrl.envs.guard import guarded_step_in_rollout, is_sound, or_stray
from eqxrl.envs.hosted.calls import draw_entropy, open_envs, step_envs
from eqxrl.envs.hosted.interface import AbstractHostedEnv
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

    An env whose start is not finite has a length of -1, and an earlier observation stands in for
    its own. Its next step is invalid, and starts it anew.

    The `state` of Python envs stays on the host. A batch of them can be stepped only once, and
    `close_envs` closes them.

    `_env_marks` tell `train` which env a state of its own was left in. They are 0 until it returns
    that state. No step reads them, and no file holds them.
    """

    obs: PyTree[Array]
    state: PyTree[Array]
    returns: Float[Array, "*batch"]
    lengths: Int[Array, "*batch"]
    pool: StartPool | None
    _env_marks: UInt[Array, "*batch"] | None = None

    @staticmethod
    def reset(env: AbstractEnv, key: PRNGKeyArray, num_envs: int) -> "EnvBatch":
        if isinstance(env, AbstractHostedEnv):
            (state, obs, bad), pool, marks = open_envs(env, key, num_envs), None, None
        else:
            keys = jax.random.split(key, num_envs)
            obs, state = marked_starts(lambda key: reset_env(env, key), keys)
            start_size = sum(math.prod(x.shape[1:]) for x in jax.tree.leaves((obs, state)))
            costly = env.costly_reset or start_size > _LARGEST_START_DRAWN_AHEAD
            pool = StartPool.empty((obs, state)) if costly else None
            bad, marks = jax.vmap(is_marked)(obs), jnp.zeros(num_envs, jnp.uint32)
            bad = jax.vmap(functools.partial(or_stray, env))(obs, bad)
        obs = jax.vmap(select)(bad, jax.tree.map(jnp.zeros_like, obs), obs)
        obs = take(obs, with_stand_ins(jnp.arange(num_envs), bad))
        returns, lengths = jnp.zeros(num_envs, jnp.float32), -bad.astype(jnp.int32)
        return EnvBatch(obs, state, returns, lengths, pool, marks)

    @property
    def bad_start(self) -> Bool[Array, "*batch"]:
        """Where `obs` only stands in for a start that was not finite."""
        return self.lengths < 0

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
        if isinstance(env, AbstractHostedEnv):
            return draw_entropy(key, num_steps)
        num_envs = len(self.returns)
        step_keys, reset_keys = draw(jax.random.split, key, (2, num_steps, num_envs))
        if self.pool is not None:
            return _Chance(step_keys, reset_keys[:, 0])
        starts = marked_starts(env.reset, reset_keys.ravel())
        starts = jax.tree.map(lambda x: x.reshape(num_steps, num_envs, *x.shape[1:]), starts)
        return _Chance(step_keys, cast_like(starts, (self.obs, self.state)))

    def step(
        self, env: AbstractEnv, action: Shaped[Array, "env ..."], chance: PyTree
    ) -> tuple["EnvBatch", Transition, Episodes]:
        """Step every env with one step's `chance`, and restart those whose episode ended."""
        if isinstance(env, AbstractHostedEnv):
            return self._step_on_host(env, action, chance)
        step_env = functools.partial(guarded_step_in_rollout, env)
        stepped, sound = jax.vmap(step_env)(self.state, action, chance.step_keys, self.bad_start)
        reached = cast_like((stepped.obs, stepped.state), (self.obs, self.state))
        outcome = (stepped.reward, reached[0], stepped.terminated, stepped.truncated)
        transition = Transition(self.obs, action, *outcome, invalid=stepped.invalid)
        ended = transition.ended

        pool, starts = self.pool, chance.starts_or_key
        if pool is not None:
            pool, starts = pool.hand_out(env, ended, chance.starts_or_key)
        next_start = jax.vmap(functools.partial(_next_start, env))
        (obs, state), bad = next_start(reached, starts, stepped.invalid, sound)
        obs = jax.vmap(select)(bad, self.obs, obs)
        obs, state = jax.vmap(select)(ended, (obs, state), reached)

        totals = (self.returns + stepped.reward, self.lengths + 1)
        # A bad start is no episode, or its 0 would pose as a return.
        counted = ended & ~self.bad_start
        if jax.default_backend() != "cpu":  # or the old totals are copied, for a later kernel
            totals, counted = jax.lax.optimization_barrier((totals, counted))
        episodes = Episodes(counted, *totals, stepped.info, invalid=stepped.invalid)
        returns = jnp.where(ended, 0, totals[0])
        lengths = jnp.where(ended, -bad.astype(jnp.int32), totals[1])
        return EnvBatch(obs, state, returns, lengths, pool, self._env_marks), transition, episodes

    def _step_on_host(
        self, env: AbstractHostedEnv, action: Shaped[Array, "env ..."], entropy: Array
    ) -> tuple["EnvBatch", Transition, Episodes]:
        """Nothing is learned from a skipped step either, but it is no fault and ends no episode."""
        ticket, step = step_envs(env, self.state, action, entropy)
        outcome = (step.reward, step.reached, step.terminated, step.truncated)
        transition = Transition(self.obs, action, *outcome, invalid=step.invalid | step.skipped)
        totals = (self.returns + step.score, self.lengths + 1)
        ended = step.over & ~step.skipped & ~self.bad_start
        episodes = Episodes(ended, *totals, step.info, invalid=step.invalid)
        obs = jax.vmap(select)(step.bad_start, self.obs, step.obs)
        returns = jnp.where(step.over, 0, totals[0])
        lengths = jnp.where(step.over, -step.bad_start.astype(jnp.int32), totals[1])
        return EnvBatch(obs, ticket, returns, lengths, None), transition, episodes


def _next_start(
    env: AbstractEnv,
    reached: PyTree[Array],
    fresh: PyTree[Array],
    invalid: Bool[Array, ""],
    held_is_sound: Bool[Array, ""] | None,
) -> tuple[PyTree[Array], Bool[Array, ""]]:
    """What would follow one env's episode, and whether that is a bad start."""
    restarted = env.restart(reached[1], fresh)
    start = select(invalid, cast_like(fresh, reached), cast_like(restarted, reached))
    if restarted[0] is fresh[0]:
        return start, or_stray(env, start[0], is_marked(fresh[0]))
    sound = is_sound(restarted[0]) if held_is_sound is None else held_is_sound
    return start, or_stray(env, start[0], jnp.where(invalid, is_marked(fresh[0]), ~sound))
