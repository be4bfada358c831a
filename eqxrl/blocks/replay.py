"""Uniform replay."""

import math
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Int, PRNGKeyArray, PyTree, Shaped

from eqxrl.blocks.clock import Clock
from eqxrl.blocks.minibatches import take, with_stand_ins
from eqxrl.blocks.transitions import Transition
from eqxrl.envs.spaces import Discrete, Space
from eqxrl.errors import InputError

# A stand-in is sought among at least so many slots. A run in which half are invalid fails anyway.
_CANDIDATES = 32


class ReplayPlan(NamedTuple):
    """For each vector step: where it is written, how many updates follow, and their samples."""

    position: Int[Array, "*step"]
    updates: Int[Array, "*step"]
    indices: Int[Array, "*step update sample"]


class Replay(eqx.Module):
    """A ring of the latest vector steps. Its position comes from a `Clock`, not from a counter.

    Each slot holds a whole transition, so no sample straddles the write head or a reset. An
    invalid transition uses up its slot, and another of the batch is taken in its place. If the
    batch has no other, one from a slot nearby is.
    """

    slots: PyTree[Shaped[Array, "..."]]
    _rows: int = eqx.field(static=True)
    _num_envs: int = eqx.field(static=True)
    _action_dtype: np.dtype | None = eqx.field(static=True, default=None)

    @staticmethod
    def init(example: PyTree, capacity: int, *, action_space: Space | None = None) -> "Replay":
        """An empty ring for batches like `example`; `capacity` rounds down to whole batches.

        Given a `Discrete` space, it holds a `Transition`'s action in the fewest bytes that fit.
        """
        action_dtype = None
        if isinstance(action_space, Discrete):
            action_dtype, narrow = example.action.dtype, np.min_scalar_type(-action_space.n)
            example = example._replace(action=example.action.astype(narrow))
        num_envs = jax.tree.leaves(example)[0].shape[0]
        if not (rows := capacity // num_envs):
            raise InputError(f"buffer_size={capacity}: must be at least num_envs={num_envs}.")
        slots = jax.tree.map(lambda x: jnp.zeros((rows * num_envs, *x.shape[1:]), x.dtype), example)
        slots = jax.tree.map(_all_invalid, slots, is_leaf=_has_flags)  # none is written yet
        return Replay(slots, rows, num_envs, action_dtype)

    def plan(
        self,
        clock: Clock,
        key: PRNGKeyArray,
        batch_size: int,
        *,
        every: int,
        after: int,
        compact: bool = False,
        times: int = 1,
    ) -> ReplayPlan:
        """One iteration, with `times` updates `every` so many env steps `after` the first so many.

        A step's samples are among the slots that are written once it is. Beside a small ring they
        are a notable share of memory, so `compact` keeps them in the narrowest integers that fit.
        Those suit `take` and `take_n_steps`, but other arithmetic on them may overflow.
        """
        shape = (clock.num_steps, math.ceil(self._num_envs / every) * times, batch_size)
        filled = clock.steps_up_to(self._rows)[:, None, None] * self._num_envs
        indices = jax.random.randint(key, shape, 0, filled, jnp.int32)
        if compact:
            indices = indices.astype(np.min_scalar_type(-self._rows * self._num_envs))
        position = clock.steps_modulo(self._rows) * self._num_envs
        return ReplayPlan(position, clock.events(every, after) * times, indices)

    def add(self, batch: PyTree[Shaped[Array, "env ..."]], position: Int[Array, ""]) -> "Replay":
        def write(slots: Array, new: Array) -> Array:
            return jax.lax.dynamic_update_slice_in_dim(slots, new, position, axis=0)

        if self._action_dtype is not None:
            batch = batch._replace(action=batch.action.astype(self.slots.action.dtype))
        # Without the barrier XLA may fuse a write into a later read too, and so copy the ring.
        slots = jax.lax.optimization_barrier(jax.tree.map(write, self.slots, batch))
        return Replay(slots, self._rows, self._num_envs, self._action_dtype)

    def take(self, indices: Int[Array, " sample"]) -> PyTree[Shaped[Array, "sample ..."]]:
        return self._read(self.usable(indices))

    def take_n_steps(
        self,
        indices: Int[Array, " sample"],
        position: Int[Array, ""],
        n: int,
        gamma: Float[ArrayLike, ""],
    ) -> tuple[Transition, Float[ArrayLike, "..."]]:
        """`Transition`s that each span up to `n` steps, and the discount over each span.

        A span stops at its episode's end, before an invalid step, and at the latest step, which
        is at `position`.
        """
        if n == 1:
            return self.take(indices), gamma
        indices = self.usable(indices)
        row, env = jnp.divmod(indices, self._num_envs)
        ahead = jnp.arange(min(n, self._rows))[:, None]
        slots = (row + ahead) % self._rows * self._num_envs + env
        ended = jnp.logical_or(self.slots.terminated[slots], self.slots.truncated[slots])
        written = ahead <= (position // self._num_envs - row) % self._rows
        counted = written & (jnp.cumsum(ended, axis=0) == ended)  # no end before this step
        counted &= ~self.slots.invalid[slots] | (ahead == 0)
        reward = jnp.where(counted, gamma**ahead * self.slots.reward[slots], 0).sum(axis=0)
        length = counted.sum(axis=0)
        first = self._read(indices)
        last = self._read(slots[length - 1, jnp.arange(len(indices))])
        return last._replace(obs=first.obs, action=first.action, reward=reward), gamma**length

    def rewards_up_to(self, position: Int[Array, ""], steps: int) -> Transition:
        """The rewards and flags of up to so many latest vector steps, shaped `[step, env]`."""
        count = min(steps, self._rows) * self._num_envs
        slots = (position + self._num_envs - count + jnp.arange(count, dtype=jnp.int32)) % self.size
        latest = take(self.slots._replace(obs=None, action=None, next_obs=None), slots)
        return jax.tree.map(lambda x: x.reshape(-1, self._num_envs), latest)

    def _read(self, indices: Int[Array, " sample"]) -> Any:
        batch = take(self.slots, indices)
        if self._action_dtype is None:
            return batch
        return batch._replace(action=batch.action.astype(self._action_dtype))

    @property
    def size(self) -> int:
        return self._rows * self._num_envs

    def usable(self, indices: Int[Array, " sample"]) -> Int[Array, " sample"]:
        """The slots that are read for these: a stand-in for each that is invalid."""
        indices = jnp.asarray(indices, jnp.int32)
        parts = list(filter(_has_flags, jax.tree.leaves(self.slots, _has_flags)))
        if not parts:
            return indices
        flags, candidates = parts[0].invalid, indices
        if (lacking := _CANDIDATES - len(indices)) > 0:
            earlier = (indices[0] - jnp.arange(1, lacking + 1, dtype=jnp.int32)) % len(flags)
            candidates = jnp.concatenate([indices, earlier])
        return with_stand_ins(candidates, take(flags, candidates))[: len(indices)]


def _has_flags(node: Any) -> bool:
    return isinstance(node, Transition) and getattr(node.invalid, "ndim", None) == 1


def _all_invalid(node: Any) -> Any:
    return node._replace(invalid=jnp.ones_like(node.invalid)) if _has_flags(node) else node
