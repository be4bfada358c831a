"""Gather experience: step a batch of envs, reset those that end, and keep their transitions.

`Collector` is what agents use. It adds normalisation, frame stacks and memory to an `EnvBatch`.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float, Int, PRNGKeyArray, PyTree, Shaped, UInt

from eqxrl.blocks.actions import squash_action, to_env_action
from eqxrl.blocks.apply import Network, after_action, forward, initial_memory, keys_for
from eqxrl.blocks.collectives import draw_for_own_envs
from eqxrl.blocks.frames import pushed, restarted, stacked_space
from eqxrl.blocks.loops import draw, scan, when
from eqxrl.blocks.minibatches import flatten, take, with_stand_ins
from eqxrl.blocks.normalizers import ObservationNormalizer, RewardNormalizer
from eqxrl.blocks.one_kernel import scan_envs
from eqxrl.blocks.teams import by_team, num_rows
from eqxrl.envs.base import AbstractEnv, reset_env
from eqxrl.envs.guard import (
    call_tracking_floats,
    guarded_step_in_rollout,
    is_finite,
    or_outside_space,
)
from eqxrl.envs.host.base import AbstractHostedEnv
from eqxrl.envs.host.callbacks import draw_seed, open_envs, step_envs
from eqxrl.envs.spaces import map_spaces, zeros_of
from eqxrl.envs.teams import Team, agent_axis, observed_space, team_reward
from eqxrl.errors import InputError
from eqxrl.trees import cast_like, leaves_by_path, select

# Reset states of up to this many numbers are drawn for a whole rollout at once. Larger ones would
# cost too much memory traffic or time, and come from a pool.
_LARGEST_RESET_DRAWN_AHEAD = 64


class Transition(NamedTuple):
    """One step of each env, or with a leading axis a rollout of them.

    Attributes:
        next_obs: What the action led to. At an episode's end, its final observation.
        memory: What a recurrent network remembered before it saw `obs`.
        invalid: The env gave NaN or infinity, so nothing should be learned from this step. It is
            `truncated`, with zeros for its reward and for the floats of `next_obs`.
        extras: Room for arrays of your own, which the agents hand on to the loss.
    """

    obs: PyTree[Array]
    action: PyTree[Array]
    reward: Float[Array, "..."]
    next_obs: PyTree[Array]
    terminated: Bool[Array, "..."]
    truncated: Bool[Array, "..."]
    memory: PyTree[Array] = None
    invalid: Any = None
    extras: PyTree[Array] = None

    @property
    def ended(self) -> Bool[Array, "..."]:
        return self.terminated | self.truncated


class Episodes(NamedTuple):
    """Where episodes `ended`. Their raw `returns`, `lengths` and `info` count only there.

    Attributes:
        invalid: Where a step was invalid. It ended an episode, unless the reset was at fault.
    """

    ended: Bool[Array, "..."]
    returns: Float[Array, "..."]
    lengths: Int[Array, "..."]
    info: PyTree[Array] = None
    invalid: Any = None


class Collector(eqx.Module):
    """Steps a batch of envs, and keeps their normalisers, frame stacks and recurrent memory.

    For a team, its observations, actions and transitions have a row for each agent of each env.
    `Episodes` are still those of the envs.
    """

    envs: "EnvBatch"
    normalizer: ObservationNormalizer
    memory: PyTree[Array]
    frames: PyTree[Array] = None
    reward_normalizer: RewardNormalizer | None = None
    scale_images: bool = eqx.field(static=True, default=False)
    team: Team | None = eqx.field(static=True, default=None)

    @staticmethod
    def init(
        env: AbstractEnv,
        key: PRNGKeyArray,
        num_envs: int,
        *,
        normalize_obs: bool = False,
        scale_images: bool = False,
        normalize_reward: bool = False,
        network: Network | None = None,
        frame_stack: int = 1,
    ) -> "Collector":
        """Reset `num_envs` envs. `network` is needed only if it is recurrent.

        With a `frame_stack`, every observation that the collector gives is a stack of the latest.
        """
        envs, team, space = EnvBatch.reset(env, key, num_envs), Team.of(env), observed_space(env)
        obs, rows = _obs_by_row(team, envs.obs), num_rows(env, num_envs)
        normalizer = ObservationNormalizer(space, enabled=normalize_obs)
        memory = jax.tree.map(lambda x: jnp.repeat(x[None], rows, 0), initial_memory(network))
        updated = normalizer.update(obs, scale_images=scale_images)
        normalizer = select(envs.bad_start.all(), normalizer, updated)
        rewards = RewardNormalizer.init(rows) if normalize_reward else None
        if frame_stack == 1:
            return Collector(envs, normalizer, memory, None, rewards, scale_images, team)
        blank = jax.tree.leaves(zeros_of(stacked_space(space, frame_stack)))
        blank = jax.tree.unflatten(jax.tree.structure(obs), blank)
        frames = jax.vmap(restarted, (None, 0))(blank, obs)
        return Collector(envs, normalizer, memory, frames, rewards, scale_images, team)

    def blank_transition(self, env: AbstractEnv) -> Transition:
        """A transition with the shapes and dtypes of those that `step` gives, for a buffer."""
        blank = _steps_by_row(self.team, self.envs.blank_transition(env))
        return (
            blank if self.frames is None else blank._replace(obs=self.frames, next_obs=self.frames)
        )

    @property
    def obs(self) -> PyTree[Array]:
        """What each env shows now, normalised."""
        latest = _obs_by_row(self.team, self.envs.obs) if self.frames is None else self.frames
        return self.normalizer(latest)

    def step(
        self,
        env: AbstractEnv,
        action: PyTree[Shaped[Array, "env ..."]],
        randomness: PyTree,
        *,
        squashed: bool = False,
    ) -> tuple["Collector", Transition, Episodes]:
        """One vector step. The transition has raw observations, which suit a replay buffer.

        It keeps `action` as it was given, before `to_env_action` clipped or scaled it, and leaves
        the memory to `roll_out`.
        """
        env_action = to_env_action(env.action_space, action, squashed=squashed)
        envs, transition, episodes = self.envs.step(env, by_team(env, env_action), randomness)
        obs, transition = _obs_by_row(self.team, envs.obs), _steps_by_row(self.team, transition)
        if (frames := self.frames) is not None:
            reached = jax.vmap(pushed)(frames, transition.next_obs)
            transition = transition._replace(obs=frames, next_obs=reached)
            frames = jax.vmap(select)(transition.ended, jax.vmap(restarted)(frames, obs), reached)
        normalizer = self.normalizer.update(obs, scale_images=self.scale_images)
        collector = dataclasses.replace(self, envs=envs, normalizer=normalizer, frames=frames)
        action = jax.tree.map(lambda x, taken: x.astype(taken.dtype), action, env_action)
        return collector, transition._replace(action=action), episodes

    def normalize(self, batch: Any) -> Any:
        """Normalise the observations of transitions or a replay batch, by current statistics."""
        obs, next_obs = self.normalizer(batch.obs), self.normalizer(batch.next_obs)
        return batch._replace(obs=obs, next_obs=next_obs)

    def track_rewards(self, steps: Transition, gamma: Float[ArrayLike, ""]) -> "Collector":
        """With `normalize_reward`, merge a vector step, or a rollout, into the rewards' moments."""
        if (normalizer := self.reward_normalizer) is None:
            return self
        invalid = jnp.zeros_like(steps.ended) if steps.invalid is None else steps.invalid
        if steps.reward.ndim == 1:
            normalizer = normalizer.update(steps.reward, steps.ended, gamma, invalid)
        else:
            normalizer, _ = normalizer.scale(steps.reward, steps.ended, gamma, invalid)
        return dataclasses.replace(self, reward_normalizer=normalizer)

    def normalize_rewards(self, rewards: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
        """With `normalize_reward`, divide by the standard deviation of the discounted return."""
        normalizer = self.reward_normalizer
        return rewards if normalizer is None else rewards / normalizer.moments.std

    def roll_out(
        self,
        env: AbstractEnv,
        network: Network,
        choose: Callable[[Any, PyTree[Array], Any], PyTree[Array]],
        noise: PyTree[Shaped[Array, "step env ..."]],
        key: PRNGKeyArray,
        *,
        postprocess: Callable[[Transition], PyTree[Array]] | None = None,
        chunks: int = 1,
        squash: bool = False,
    ) -> tuple["Collector", Any, Episodes]:
        """Take a step for each row of `noise`, with the action `choose(output, obs, noise)`.

        `output` is the network's for one observation. The rollout has the observations as the
        network saw them, and the memory that it had before each.

        If `postprocess` is given, its results are returned instead of the transitions, also shaped
        `[step, env]`. It gets the transitions in at most `chunks` flat batches, each as soon as it
        is collected. So a field that nothing reads later, such as `next_obs`, is never held whole.

        With `squash`, the `tanh` of an action spans the env's bounds. The rollout has it as chosen.
        """

        def act(obs: PyTree[Array], memory: PyTree[Array], noise: Any, key: Any) -> Any:
            output, memory = forward(network, obs, memory, key)
            action = choose(output, obs, noise)
            return action, after_action(network, memory, action)

        def step(over_envs: Any, before: Collector, randomness: Any) -> Any:
            noise, network_keys, env_randomness = randomness
            action, memory = over_envs(act)(before.obs, before.memory, noise, network_keys)
            taken = squash_action(action) if squash else action
            after, transition, episodes = before.step(env, taken, env_randomness, squashed=squash)
            if squash:
                transition = transition._replace(action=action)
            blank = initial_memory(network)
            memory = jax.vmap(select, (0, None, 0))(transition.ended, blank, memory)
            transition = after.normalize(transition)._replace(obs=before.obs, memory=before.memory)
            return dataclasses.replace(after, memory=memory), (transition, episodes)

        def collect_chunk(before: Collector, randomness: Any) -> Any:
            after, (rollout, episodes) = scan_envs(step, before, randomness, num_envs, network)
            if postprocess is not None:
                rollout = _unflatten(postprocess(flatten(rollout)), len(rollout.reward))
            return after, (rollout, episodes)

        num_steps, num_envs = jax.tree.leaves(noise)[0].shape[:2]
        network_keys = keys_for(network, key, (num_steps, num_envs))
        randomness = (noise, network_keys, self.envs.draw_randomness(env, key, num_steps))
        chunks = _largest_divisor(num_steps, at_most=chunks)
        if chunks == 1:
            collector, outputs = collect_chunk(self, randomness)
            return collector, *outputs
        collector, outputs = scan(collect_chunk, self, _unflatten(randomness, chunks))
        return collector, *flatten(outputs)


def _obs_by_row(team: Team | None, obs: PyTree[Array]) -> PyTree[Array]:
    return obs if team is None else flatten(jax.vmap(team.observe)(obs))


def _steps_by_row(team: Team | None, steps: Transition) -> Transition:
    """A dead agent's steps go on until the episode ends, so it gets the team's later reward."""
    if team is None:
        return steps
    return Transition(
        obs=_obs_by_row(team, steps.obs),
        action=flatten(steps.action),
        reward=flatten(steps.reward),
        next_obs=_obs_by_row(team, steps.next_obs),
        terminated=jnp.repeat(steps.terminated, team.size),
        truncated=jnp.repeat(steps.truncated, team.size),
        invalid=jnp.repeat(steps.invalid, team.size),
    )


def with_memories(network: Network, collected: Transition, changed: Transition) -> Transition:
    """A changed rollout, with the memory that the network would have had before each step.

    It must have the steps and envs of the one that was `collected`.
    """
    shape = collected.reward.shape
    for path, leaf in leaves_by_path(changed).items():
        if jnp.shape(leaf)[:2] != shape:
            raise InputError(
                f"after_rollout must keep the rollout's axes [step, env] = {shape}, but its "
                f"{path} has shape {jnp.shape(leaf)}."
            )
    if changed.memory is None:
        return changed

    def remember(memory: PyTree[Array], step: Transition) -> PyTree[Array]:
        _, memory = forward(network, step.obs, memory)
        memory = after_action(network, memory, step.action)
        return select(step.ended, initial_memory(network), memory)

    first = jax.tree.map(lambda leaf: leaf[0], changed.memory)
    _, memories = scan(lambda old, step: (jax.vmap(remember)(old, step), old), first, changed)
    return changed._replace(memory=memories)


def map_in_chunks(function: Callable[[Any], Any], rollout: PyTree[Array], chunks: int) -> Any:
    """`function` of a rollout's samples, as `roll_out` calls its `postprocess`."""
    num_steps = len(jax.tree.leaves(rollout)[0])
    chunks = _largest_divisor(num_steps, at_most=chunks)

    def on_chunk(_: None, chunk: PyTree[Array]) -> Any:
        return None, _unflatten(function(flatten(chunk)), num_steps // chunks)

    return flatten(scan(on_chunk, None, _unflatten(rollout, chunks))[1])


def _largest_divisor(number: int, at_most: int) -> int:
    return max(count for count in range(1, at_most + 1) if number % count == 0)


def _unflatten(tree: PyTree[Array], parts: int) -> PyTree[Array]:
    return jax.tree.map(lambda x: x.reshape(parts, len(x) // parts, *x.shape[1:]), tree)


class _Randomness(NamedTuple):
    step_keys: Array
    resets_or_key: PyTree


class EnvBatch(eqx.Module):
    """`num_envs` copies of an env, each somewhere in an episode.

    ```python
    def act(envs, randomness):
        envs, transition, episodes = envs.step(env, choose(envs.obs), randomness)
        return envs, (transition, episodes)

    envs, (rollout, episodes) = blocks.scan(act, envs, envs.draw_randomness(env, key, num_steps))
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
    pool: "ResetPool | None"
    _env_marks: UInt[Array, "*batch"] | None = None

    @staticmethod
    def reset(env: AbstractEnv, key: PRNGKeyArray, num_envs: int) -> "EnvBatch":
        if isinstance(env, AbstractHostedEnv):
            (state, obs, bad), pool, marks = open_envs(env, key, num_envs), None, None
        else:
            keys = jax.random.split(key, num_envs)
            obs, state = marked_resets(lambda key: reset_env(env, key), keys)
            start_size = sum(math.prod(x.shape[1:]) for x in jax.tree.leaves((obs, state)))
            costly = env.costly_reset or start_size > _LARGEST_RESET_DRAWN_AHEAD
            pool = ResetPool.empty((obs, state)) if costly else None
            bad, marks = jax.vmap(is_marked)(obs), jnp.zeros(num_envs, jnp.uint32)
            bad = jax.vmap(functools.partial(or_outside_space, env))(obs, bad)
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
        batch = (len(self.returns), *agent_axis(env))
        action = map_spaces(lambda x: jnp.zeros((*batch, *x.shape), x.dtype), env.action_space)
        flag = jnp.zeros_like(self.returns, bool)
        reward = jnp.zeros_like(self.returns, shape=batch)
        return Transition(self.obs, action, reward, self.obs, flag, flag, invalid=flag)

    def draw_randomness(self, env: AbstractEnv, key: PRNGKeyArray, num_steps: int) -> PyTree:
        """The envs' randomness for `num_steps` steps, to scan over.

        On a CPU each draw is a loop of tiny operations, so the sequential loop is spared them.
        """
        if isinstance(env, AbstractHostedEnv):
            return draw_seed(key, num_steps)
        num_envs = len(self.returns)
        split = functools.partial(draw, jax.random.split)
        step_keys, reset_keys = draw_for_own_envs(split, key, (2, num_steps, num_envs))
        if self.pool is not None:
            return _Randomness(step_keys, reset_keys[:, 0])
        starts = marked_resets(env.reset, reset_keys.ravel())
        starts = jax.tree.map(lambda x: x.reshape(num_steps, num_envs, *x.shape[1:]), starts)
        return _Randomness(step_keys, cast_like(starts, (self.obs, self.state)))

    def step(
        self, env: AbstractEnv, action: PyTree[Shaped[Array, "env ..."]], randomness: PyTree
    ) -> tuple["EnvBatch", Transition, Episodes]:
        """Step every env with one step's `randomness`, and restart those whose episode ended."""
        if isinstance(env, AbstractHostedEnv):
            return self._step_on_host(env, action, randomness)
        step_env = functools.partial(guarded_step_in_rollout, env)
        stepped, reset_is_finite = jax.vmap(step_env)(
            self.state, action, randomness.step_keys, self.bad_start
        )
        reached = cast_like((stepped.obs, stepped.state), (self.obs, self.state))
        reward = jax.vmap(env._shaped)(stepped.reward, stepped.state)
        outcome = (reward, reached[0], stepped.terminated, stepped.truncated)
        transition = Transition(self.obs, action, *outcome, invalid=stepped.invalid)
        ended = transition.ended

        pool, starts = self.pool, randomness.resets_or_key
        if pool is not None:
            pool, starts = pool.hand_out(env, ended, randomness.resets_or_key)
        after_reset = jax.vmap(functools.partial(_after_reset, env))
        (obs, state), bad = after_reset(reached, starts, stepped.invalid, reset_is_finite)
        obs = jax.vmap(select)(bad, self.obs, obs)
        obs, state = jax.vmap(select)(ended, (obs, state), reached)

        totals = (self.returns + team_reward(env, stepped.reward), self.lengths + 1)
        # A bad start is no episode, or its 0 would pose as a return.
        counted = ended & ~self.bad_start
        if jax.default_backend() != "cpu":  # or the old totals are copied, for a later kernel
            totals, counted = jax.lax.optimization_barrier((totals, counted))
        episodes = Episodes(counted, totals[0], totals[1], stepped.info, stepped.invalid)
        returns = jnp.where(ended, 0, totals[0])
        lengths = jnp.where(ended, -bad.astype(jnp.int32), totals[1])
        return EnvBatch(obs, state, returns, lengths, pool, self._env_marks), transition, episodes

    def _step_on_host(
        self, env: AbstractHostedEnv, action: PyTree[Shaped[Array, "env ..."]], seed: Array
    ) -> tuple["EnvBatch", Transition, Episodes]:
        """Nothing is learned from a skipped step either, but it is no fault and ends no episode."""
        handle, step = step_envs(env, self.state, action, seed)
        outcome = (step.reward, step.next_obs, step.terminated, step.truncated)
        transition = Transition(self.obs, action, *outcome, invalid=step.invalid | step.skipped)
        totals = (self.returns + step.score, self.lengths + 1)
        ended = step.over & ~step.skipped & ~self.bad_start
        episodes = Episodes(ended, *totals, step.info, invalid=step.invalid)
        obs = jax.vmap(select)(step.bad_start, self.obs, step.obs)
        returns = jnp.where(step.over, 0, totals[0])
        lengths = jnp.where(step.over, -step.bad_start.astype(jnp.int32), totals[1])
        return EnvBatch(obs, handle, returns, lengths, None), transition, episodes


def _after_reset(
    env: AbstractEnv,
    reached: PyTree[Array],
    fresh: PyTree[Array],
    invalid: Bool[Array, ""],
    reset_is_finite: Bool[Array, ""] | None,
) -> tuple[PyTree[Array], Bool[Array, ""]]:
    """What would follow one env's episode, and whether that is a bad start."""
    restarted = env.restart(reached[1], fresh)
    start = select(invalid, cast_like(fresh, reached), cast_like(restarted, reached))
    if restarted[0] is fresh[0]:
        return start, or_outside_space(env, start[0], is_marked(fresh[0]))
    finite = is_finite(restarted[0]) if reset_is_finite is None else reset_is_finite
    return start, or_outside_space(env, start[0], jnp.where(invalid, is_marked(fresh[0]), ~finite))


def marked_resets(reset: Callable[[PRNGKeyArray], Any], keys: Array) -> PyTree[Array]:
    """A reset for each key. Where its observation is not finite, all of its floats are NaN.

    A step then tells a bad start by a single number, where reading them all would cost a kernel.
    """
    (obs, state), float_leaves = call_tracking_floats(lambda keys: jax.vmap(reset)(keys), keys)
    if not float_leaves(obs):
        return obs, state

    def mark(obs: PyTree[Array]) -> PyTree[Array]:
        nans = jax.tree.map(lambda x: jnp.full_like(x, jnp.nan) if _has_floats(x) else x, obs)
        return select(is_finite(float_leaves(obs)), obs, nans)

    return jax.vmap(mark)(obs), state


def is_marked(obs: PyTree[Array]) -> Bool[Array, ""]:
    """Whether one observation from `marked_resets` is that of a bad start."""
    floats = list(filter(_has_floats, jax.tree.leaves(obs)))
    return jnp.isnan(floats[0].ravel()[0]) if floats else jnp.bool(False)


def _has_floats(leaf: Array) -> bool:
    return jnp.issubdtype(leaf.dtype, jnp.inexact) and leaf.size > 0


class ResetPool(NamedTuple):
    """A reset state for each env, handed out in turn and made anew when too few are left.

    Each is used once, so episodes begin independently. Fewer than half go to waste.
    """

    starts: PyTree[Array]
    used: Int[Array, "*batch"]

    @staticmethod
    def empty(like: PyTree[Array]) -> "ResetPool":
        size = len(jax.tree.leaves(like)[0])
        return ResetPool(jax.tree.map(jnp.zeros_like, like), jnp.int32(size))

    def hand_out(
        self, env: AbstractEnv, needed: Bool[Array, " env"], key: PRNGKeyArray
    ) -> tuple["ResetPool", PyTree[Array]]:
        """A reset state for each env. Those of the envs that have not `needed` one mean nothing."""
        size, rank = len(needed), jnp.cumsum(needed, dtype=jnp.int32)

        def refill(pool: ResetPool) -> Any:
            # Tied to the pool's own state, or XLA could hoist the resets out and always run them.
            keys = jax.random.split(jax.random.fold_in(key, pool.used), size)
            return ResetPool(marked_resets(env.reset, keys), jnp.int32(0))

        pool = when(self.used + rank[-1] > size, refill, self)
        starts = take(pool.starts, jnp.maximum(pool.used + rank - 1, 0))
        return ResetPool(pool.starts, pool.used + rank[-1]), starts
