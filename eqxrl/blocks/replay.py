"""Replay buffers: uniform, with each frame stored once, and prioritised.

```python
replay = blocks.Replay.init(collector.blank_transition(env), capacity=10_000)
replay = replay.add(transition)
batch = replay.sample(key, 128, gamma=0.99)
```
"""

import abc
import dataclasses
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import (
    Array,
    ArrayLike,
    Bool,
    Float,
    Int,
    Integer,
    PRNGKeyArray,
    PyTree,
    Shaped,
    UInt,
    UInt8,
)

from eqxrl.blocks.collectives import max_over_devices, of_all_envs
from eqxrl.blocks.derivatives import safe_max
from eqxrl.blocks.loops import draw, same_in_all_runs
from eqxrl.blocks.minibatches import take, with_stand_ins
from eqxrl.blocks.returns import td_target
from eqxrl.blocks.rollout import Transition
from eqxrl.envs.spaces import Discrete, Space
from eqxrl.errors import InputError
from eqxrl.trees import leaves_by_path, loses_values

PRIORITIES = "priorities"

# A stand-in is sought among at least so many slots. A run in which half are invalid fails anyway.
_CANDIDATES = 32
# A million slots are then four levels, and so four kernels, where a binary tree has twenty.
_CHILDREN = 32
_UNIFORM_SHARE = 1e-3


class ReplayBatch(NamedTuple):
    """Sampled transitions, with the fields of a `Transition` and some more.

    With `n_step`, each spans several steps, and its reward is their discounted sum. A loss gets
    its observations normalised and its rewards scaled.

    Attributes:
        terminated: No value follows `next_obs`.
        discount: What the value of `next_obs` is multiplied by.
        weight: With prioritised replay, what each sample's loss is multiplied by.
        slots: Where the samples came from, for `update_priorities`.
        is_demonstration: With `demonstrations`, which samples are among those.
    """

    obs: PyTree[Array]
    action: Shaped[Array, "..."]
    reward: Float[Array, "..."]
    next_obs: PyTree[Array]
    terminated: Bool[Array, "..."]
    truncated: Bool[Array, "..."]
    memory: PyTree[Array] = None
    invalid: Any = None
    extras: PyTree[Array] = None
    discount: Any = None
    weight: Any = None
    slots: Any = None
    is_demonstration: Any = None

    @property
    def ended(self) -> Bool[Array, "..."]:
        return self.terminated | self.truncated

    def target(self, next_value: Float[Array, " sample"]) -> Float[Array, " sample"]:
        """`r + γⁿ·V(s′)`, or `r` alone where `s′` is terminal."""
        return td_target(self.reward, next_value, self.terminated, self.discount)

    def targets(self, next_values: Float[Array, "sample atom"]) -> Float[Array, "sample atom"]:
        """`target`, for each of several values of every `s′`."""
        return jax.vmap(self.target, in_axes=1, out_axes=1)(next_values)

    def mean(self, losses: Float[Array, " sample"]) -> Float[Array, ""]:
        """The mean of the samples' losses, weighted by any importance weights."""
        return jnp.mean(losses if self.weight is None else self.weight * losses)

    def priorities(self, errors: Float[Array, " sample"]) -> dict[str, Array]:
        """A dict to add to a loss's metrics, from which prioritised replay reads the errors."""
        if self.weight is None:
            return {}
        if self.is_demonstration is not None:  # NaN leaves the slot that it displaced alone
            errors = jnp.where(self.is_demonstration, jnp.nan, errors)
        return {PRIORITIES: errors}

    def where(self, which: Bool[Array, " sample"], other: "ReplayBatch") -> "ReplayBatch":
        """This batch, with the samples of another in some of its places."""

        def choose(own: Any, others: Any) -> Array:
            rows = jnp.expand_dims(which, range(1, jnp.ndim(own)))
            return jnp.where(rows, others, own).astype(jnp.result_type(own))

        return jax.tree.map(choose, self, other)


def n_step_batch(
    step_at: Callable[[Int[ArrayLike, "..."]], ReplayBatch],
    later_steps: Int[Array, " sample"],
    n_step: int,
    gamma: Float[ArrayLike, ""],
) -> ReplayBatch:
    """Samples that each span up to `n_step` steps, and stop at a terminal one.

    `step_at(ahead)` gives the single step that lies so far ahead of each sample, and `later_steps`
    says how far that may be.
    """
    if n_step == 1:
        return step_at(0)
    ahead = jnp.arange(n_step, dtype=jnp.int32)[:, None]
    span = jax.vmap(step_at)(jnp.minimum(ahead, later_steps))
    counted = (ahead <= later_steps) & (jnp.cumsum(span.terminated, axis=0) == span.terminated)
    length = counted.sum(axis=0, dtype=jnp.int32)
    last = step_at(length - 1)
    return step_at(0)._replace(
        reward=jnp.where(counted, gamma**ahead * span.reward, 0).sum(axis=0),
        next_obs=last.next_obs,
        terminated=(counted & span.terminated).any(axis=0),
        truncated=last.truncated,
        discount=gamma**length,
    )


class AbstractReplay(eqx.Module):
    """A buffer of the latest vector steps. Slot `row · num_envs + env` holds one transition."""

    @property
    @abc.abstractmethod
    def ring(self) -> "Replay":
        """The plain ring underneath, which knows the position."""

    @abc.abstractmethod
    def _add_vector_step(self, step: Any) -> "AbstractReplay": ...

    @abc.abstractmethod
    def usable(self, indices: Integer[Array, " sample"]) -> Int[Array, " sample"]:
        """These indices, with a valid slot in place of each that holds no valid transition."""

    @abc.abstractmethod
    def read(
        self, slots: Int[Array, " sample"], n_step: int, gamma: Float[ArrayLike, ""]
    ) -> ReplayBatch:
        """The transitions in these `usable` slots, each spanning up to `n_step` steps.

        A span stops at its episode's end, before an invalid step, and at the latest step.
        """

    def add(self, transitions: PyTree[Shaped[Array, "transition ..."]]) -> "AbstractReplay":
        """Store a transition for each env, in place of the oldest ones once the buffer is full.

        Several vector steps may be given at once, one after the other along the same axis. An
        `n_step` sample continues into the next vector step, so if other episodes will follow your
        data, mark its last step `truncated`.
        """
        num_envs, count = self.ring.num_envs, len(jax.tree.leaves(transitions)[0])
        if count % num_envs:
            raise InputError(
                f"Replay stores whole vector steps, so it takes a multiple of num_envs={num_envs} "
                f"transitions, not {count}."
            )
        transitions = jax.tree.map(_with_invalid_flags, transitions, is_leaf=_is_transition)
        given, stored = leaves_by_path(transitions), leaves_by_path(self.ring.slots)
        if odd := sorted(given.keys() ^ stored.keys()):
            raise InputError(
                f"Replay was built for other transitions than these: only one has {odd[0]!r}. "
                "In an agent, override example_transition to match store_transition."
            )
        if count == num_envs:
            return self._add_vector_step(transitions)
        steps = jax.tree.map(lambda x: x.reshape(-1, num_envs, *x.shape[1:]), transitions)
        replay, _ = jax.lax.scan(lambda old, step: (old._add_vector_step(step), None), self, steps)
        return replay

    def sample(
        self,
        key: PRNGKeyArray,
        batch_size: int,
        *,
        gamma: Float[ArrayLike, ""] = 1.0,
        n_step: int = 1,
        importance_exponent: Float[ArrayLike, ""] = 1.0,
        indices: Integer[Array, " sample"] | None = None,
    ) -> ReplayBatch:
        """A batch at random, with replacement.

        Args:
            importance_exponent: With prioritised replay, the exponent β of the batch's weights.
            indices: Uniform draws of slots, if `draw_ahead` has already made them. Prioritised
                replay uses only one in a thousand, and draws the other slots by priority.
        """
        if indices is None:
            key, uniform_key = jax.random.split(key)
            indices = jax.random.randint(uniform_key, (batch_size,), 0, self.ring.filled, jnp.int32)
        slots, weight = self._choose(indices, key, importance_exponent)
        return self.read(slots, n_step, gamma)._replace(weight=weight)

    def _choose(
        self, uniform: Integer[Array, " sample"], key: PRNGKeyArray, exponent: Float[ArrayLike, ""]
    ) -> tuple[Int[Array, " sample"], Float[Array, " sample"] | None]:
        return self.usable(uniform), None

    def update_priorities(
        self,
        slots: Int[Array, " sample"],
        errors: Float[Array, " sample"],
        exponent: Float[ArrayLike, ""],
    ) -> "AbstractReplay":
        """Give a batch's `slots` the priorities `|error|^exponent`. A uniform buffer has none."""
        return self

    def draw_ahead(
        self, key: PRNGKeyArray, num_steps: int, shape: tuple[int, int]
    ) -> Integer[Array, "step update sample"]:
        """Uniform draws for after each of the next vector steps, among the slots filled by then.

        One large draw is faster than many small ones. Beside a small ring it is a notable share of
        memory, so it comes in the narrowest integers that fit. Arithmetic on those may overflow.
        """
        ring = self.ring
        rows = ring.filled // ring.num_envs + jnp.arange(1, num_steps + 1, dtype=jnp.int32)
        filled = jnp.minimum(rows, ring.rows) * ring.num_envs
        indices = jax.random.randint(key, (num_steps, *shape), 0, filled[:, None, None], jnp.int32)
        return indices.astype(np.min_scalar_type(-ring.size))

    def for_iteration(self, iteration: Int[Array, ""]) -> "AbstractReplay":
        """The same buffer, ready for an iteration in which all runs add as many vector steps.

        Whole laps come off its count, which would otherwise overflow after 2³² vector steps. Runs
        under `vmap` that share the `iteration` also share one count, which makes writes faster.
        """
        count, rows = same_in_all_runs(self.ring._count, iteration), self.ring.rows
        count = jnp.minimum(count, rows + count % rows).astype(jnp.int32)
        return eqx.tree_at(lambda replay: replay.ring.added, self, count)

    def latest_rewards(self, num_steps: int) -> Transition:
        """The rewards and flags of the latest `num_steps` vector steps, shaped `[step, env]`."""
        ring = self.ring
        count = min(num_steps, ring.rows) * ring.num_envs
        slots = (ring.position - count + jnp.arange(count, dtype=jnp.int32)) % ring.size
        flags = ring.slots._replace(obs=None, action=None, next_obs=None, extras=None)
        latest = jax.tree.map(lambda x: x.reshape(-1, ring.num_envs), take(flags, slots))
        return of_all_envs(latest, axis=1)


class Replay(AbstractReplay):
    """A ring buffer of the latest vector steps, sampled uniformly.

    Each slot holds a whole transition, so no sample straddles the write position or a reset.

    An invalid transition takes up a slot, but a draw of it is replaced by a valid transition from
    the same batch. A batch of fewer than 32 also looks at neighbouring slots, up to 32 candidates
    in all. The invalid transition is returned only if no candidate is valid.

    Attributes:
        added: The vector steps added so far, less the laps that `for_iteration` has taken off.
    """

    slots: PyTree[Shaped[Array, "..."]]
    added: Int[Array, "*seed"]
    rows: int = eqx.field(static=True)
    num_envs: int = eqx.field(static=True)
    _action_dtype: np.dtype | None = eqx.field(static=True, default=None)

    @staticmethod
    def init(example: PyTree, capacity: int, *, action_space: Space | None = None) -> "Replay":
        """An empty ring for vector steps like `example`; `capacity` rounds down to whole ones.

        Given a `Discrete` space, it holds a `Transition`'s action in the fewest bytes that fit.
        """
        example = jax.tree.map(_with_invalid_flags, example, is_leaf=_is_transition)
        action_dtype = None
        if isinstance(action_space, Discrete):
            action_dtype, narrow = example.action.dtype, np.min_scalar_type(-action_space.n)
            example = example._replace(action=example.action.astype(narrow))
        num_envs = jax.tree.leaves(example)[0].shape[0]
        if not (rows := capacity // num_envs):
            raise InputError(f"buffer_size={capacity}: must be at least num_envs={num_envs}.")
        slots = jax.tree.map(lambda x: jnp.zeros((rows * num_envs, *x.shape[1:]), x.dtype), example)
        slots = jax.tree.map(_all_invalid, slots, is_leaf=_is_transition)  # none is written yet
        return Replay(slots, jnp.int32(0), rows, num_envs, action_dtype)

    @property
    def ring(self) -> "Replay":
        return self

    @property
    def size(self) -> int:
        return self.rows * self.num_envs

    @property
    def position(self) -> Int[Array, ""]:
        """The first slot of the next vector step."""
        return (self._count % self.rows).astype(jnp.int32) * self.num_envs

    @property
    def latest(self) -> Int[Array, ""]:
        """The first slot of the latest vector step."""
        return (self.position - self.num_envs) % self.size

    @property
    def filled(self) -> Int[Array, ""]:
        """How many slots have been written."""
        rows = jnp.minimum(self._count, self.rows)
        return rows.astype(jnp.int32) * self.num_envs

    @property
    def _count(self) -> UInt[Array, ""]:
        return self.added.astype(jnp.uint32)

    def _add_vector_step(self, step: Any) -> "Replay":
        position = self.position

        def write(slots: Array, new: Array) -> Array:
            is_narrowed_action = self._action_dtype is not None and slots is self.slots.action
            if loses_values(new.dtype, slots.dtype) and not is_narrowed_action:
                raise InputError(
                    f"Replay was built for {slots.dtype}, and cannot hold {new.dtype}."
                )
            new = new.astype(slots.dtype)
            return jax.lax.dynamic_update_slice_in_dim(slots, new, position, axis=0)

        # Without the barrier XLA may fuse a write into a later read too, and so copy the ring.
        slots = jax.lax.optimization_barrier(jax.tree.map(write, self.slots, step))
        # XLA folds a plain int32 count into its loop's own, where any other takes a GPU kernel.
        return dataclasses.replace(self, slots=slots, added=self.added + 1)

    def usable(self, indices: Integer[Array, " sample"]) -> Int[Array, " sample"]:
        indices = jnp.asarray(indices, jnp.int32)
        parts = list(filter(_is_transition, jax.tree.leaves(self.slots, _is_transition)))
        if not parts or parts[0].invalid.ndim != 1:
            return indices
        flags, candidates = parts[0].invalid, indices
        if (lacking := _CANDIDATES - len(indices)) > 0:
            earlier = (indices[0] - jnp.arange(1, lacking + 1, dtype=jnp.int32)) % len(flags)
            candidates = jnp.concatenate([indices, earlier])
        return with_stand_ins(candidates, take(flags, candidates))[: len(indices)]

    def take(self, indices: Integer[Array, " sample"]) -> PyTree[Shaped[Array, "sample ..."]]:
        """What was stored at these slots, which may be any pytree and not only a `Transition`."""
        return self._gather(self.usable(indices))

    def read(
        self, slots: Int[Array, " sample"], n_step: int, gamma: Float[ArrayLike, ""]
    ) -> ReplayBatch:
        first = ReplayBatch(*self._gather(slots), discount=gamma, slots=slots)
        if n_step == 1:
            return first
        row, env = jnp.divmod(slots, self.num_envs)
        ahead = jnp.arange(min(n_step, self.rows))[:, None]
        span = (row + ahead) % self.rows * self.num_envs + env
        ended = jnp.logical_or(self.slots.terminated[span], self.slots.truncated[span])
        written = ahead <= (self.latest // self.num_envs - row) % self.rows
        counted = written & (jnp.cumsum(ended, axis=0) == ended)  # no end before this step
        counted &= ~self.slots.invalid[span] | (ahead == 0)
        length = counted.sum(axis=0)
        last = self._gather(span[length - 1, jnp.arange(len(slots))])
        return first._replace(
            reward=jnp.where(counted, gamma**ahead * self.slots.reward[span], 0).sum(axis=0),
            next_obs=last.next_obs,
            terminated=last.terminated,
            truncated=last.truncated,
            discount=gamma**length,
        )

    def _gather(self, slots: Int[Array, " sample"]) -> Any:
        batch = take(self.slots, slots)
        if self._action_dtype is None:
            return batch
        return batch._replace(action=batch.action.astype(self._action_dtype))


def _is_transition(node: Any) -> bool:
    return isinstance(node, Transition)


def _with_invalid_flags(node: Any) -> Any:
    """A transition that was built by hand may have none."""
    if not _is_transition(node) or node.invalid is not None:
        return node
    return node._replace(invalid=jnp.zeros_like(node.terminated, bool))


def _all_invalid(node: Any) -> Any:
    return node._replace(invalid=jnp.ones_like(node.invalid)) if _is_transition(node) else node


class FrameReplay(AbstractReplay):
    """A `Replay` of `Transition`s whose images, stacks of `depth` frames, are stored apart.

    Each env has a ring of frames. A step adds one, and an episode's start adds its whole stack, so
    every transition comes back exactly. The ring has an eighth more frames than there are slots.
    With episodes shorter than `8·depth` steps it runs out first, and the oldest steps are dropped.

    Attributes:
        steps: The transitions, with the place of each image's oldest frame in place of the image.
        frames: A ring for each leaf of the observation that is an image.
        latest: The images that each env showed last.
        head: Where each env's next frame goes.
        last_use: For each frame, the number of the latest step that reads it.
        whole: How many of each env's latest steps have all their frames.
        count: The steps added so far. Only differences are read, so it may wrap.
    """

    steps: Replay
    frames: list[UInt8[Array, "..."]]
    latest: list[UInt8[Array, "..."]]
    head: Int[Array, "*seed env"]
    last_use: Int[Array, "*seed env place"]
    whole: Int[Array, "*seed env"]
    count: Int[Array, "*seed"]
    _is_image: tuple[bool, ...] = eqx.field(static=True)
    _depth: int = eqx.field(static=True)

    @staticmethod
    def init(
        example: Transition, capacity: int, depth: int, *, action_space: Space | None = None
    ) -> "FrameReplay | Replay":
        """Images are the leaves of bytes whose frames have two axes or more.

        If `depth` is above 1, their first axis is the stack's. With no image, a `Replay` will do.
        """
        leaves, num_envs = jax.tree.leaves(example.obs), len(example.reward)
        is_image = tuple(x.dtype == jnp.uint8 and x.ndim >= 3 + (depth > 1) for x in leaves)
        if not any(is_image):
            return Replay.init(example, capacity, action_space=action_space)
        zeros, rows = jnp.zeros(num_envs, jnp.int32), capacity // num_envs
        placed = _with_images(example.obs, is_image, [zeros] * sum(is_image))
        example_step = example._replace(obs=placed, next_obs=placed)
        images = list(map(jnp.zeros_like, _images(example.obs, is_image, depth)))
        places = rows + rows // 8 + 2 * (depth + 1)
        return FrameReplay(
            steps=Replay.init(example_step, capacity, action_space=action_space),
            frames=[jnp.zeros((num_envs, places, *x.shape[2:]), x.dtype) for x in images],
            latest=images,
            head=zeros + depth,
            last_use=jnp.full((num_envs, places), -1, jnp.int32),
            whole=zeros + 1,
            count=jnp.int32(0),
            _is_image=is_image,
            _depth=depth,
        )

    @property
    def ring(self) -> Replay:
        return self.steps

    def _add_vector_step(self, step: Any) -> "FrameReplay":
        num_envs, size = self.last_use.shape
        env, depth = jnp.arange(num_envs, dtype=jnp.int32), self._depth
        seen, reached = (_images(x, self._is_image, depth) for x in (step.obs, step.next_obs))
        continues = jax.vmap(eqx.tree_equal)(seen, self.latest)
        first = jnp.where(continues, self.head - depth, self.head) % size
        # Writing the whole stack either way keeps the shapes fixed, and changes no frame.
        places = (first[:, None] + jnp.arange(depth + 1, dtype=jnp.int32)) % size
        frames = []
        for ring, stack, next_stack in zip(self.frames, seen, reached, strict=True):
            new = jnp.concatenate([stack, next_stack[:, -1:]], axis=1)
            frames.append(ring.at[env[:, None], places].set(new, unique_indices=True))

        obs, next_obs = (
            _with_images(each, self._is_image, [env * size + places[:, at]] * len(seen))
            for at, each in enumerate((step.obs, step.next_obs))
        )
        whole = jax.lax.optimization_barrier(self.count - self.last_use[env, places[:, -1]])
        return dataclasses.replace(
            self,
            steps=self.steps.add(step._replace(obs=obs, next_obs=next_obs)),
            frames=jax.lax.optimization_barrier(frames),
            latest=reached,
            head=(first + depth + 1) % size,
            last_use=self.last_use.at[env[:, None], places].set(self.count),
            whole=whole,
            count=self.count + 1,
        )

    def usable(self, indices: Integer[Array, " sample"]) -> Int[Array, " sample"]:
        return self.steps.usable(self._among_whole(indices))

    def read(
        self, slots: Int[Array, " sample"], n_step: int, gamma: Float[ArrayLike, ""]
    ) -> ReplayBatch:
        batch = self.steps.read(slots, n_step, gamma)
        return batch._replace(
            obs=self._with_frames(batch.obs), next_obs=self._with_frames(batch.next_obs)
        )

    @property
    def kept(self) -> Int[Array, ""]:
        """How many of the filled slots still have all their frames."""
        return jnp.minimum(self.whole, self.ring.filled // self.ring.num_envs).sum()

    def _just_dropped(self) -> Int[Array, " slot"]:
        """Slots among which are all that lost a frame to the latest step. -1 stands for none."""
        env = jnp.arange(self.ring.num_envs, dtype=jnp.int32)
        age = self.whole + jnp.arange(self._depth + 1, dtype=jnp.int32)[:, None]
        return jnp.where(age < self.ring.rows, self._slot(age, env), -1).ravel()

    def with_places(self, change: Callable[[Any], Any]) -> "FrameReplay":
        """With `change` of each number that stands for an image: `env · places + place`."""

        def changed(obs: PyTree) -> PyTree:
            places = itertools.compress(jax.tree.leaves(obs), self._is_image)
            return _with_images(obs, self._is_image, list(map(change, places)))

        slots = self.steps.slots
        slots = slots._replace(obs=changed(slots.obs), next_obs=changed(slots.next_obs))
        return eqx.tree_at(lambda replay: replay.steps.slots, self, slots)

    def _slot(self, age: Int[Array, "..."], env: Int[Array, "..."]) -> Int[Array, "..."]:
        return (self.ring.latest - age * self.ring.num_envs) % self.ring.size + env

    def _among_whole(self, indices: Integer[Array, " sample"]) -> Int[Array, " sample"]:
        """`indices`, with a uniform draw of the whole steps for each that has lost a frame."""
        ring, indices = self.ring, indices.astype(jnp.int32)
        row, env = jnp.divmod(indices, ring.num_envs)
        age = (ring.latest // ring.num_envs - row) % ring.rows
        # The indices are random themselves, so they can seed the second draw.
        key = jax.random.fold_in(jax.random.key(self.count), indices.sum(dtype=jnp.uint32))
        ends = jnp.cumsum(jnp.minimum(self.whole, ring.rows))
        drawn = jax.random.randint(key, indices.shape, 0, ends[-1], jnp.int32)
        drawn_env = jnp.searchsorted(ends, drawn, side="right", method="compare_all")
        other = self._slot(ends[drawn_env] - 1 - drawn, drawn_env)
        return jnp.where(age < self.whole[env], indices, other)

    def _with_frames(self, obs: PyTree[Array]) -> PyTree[Array]:
        size = self.last_use.shape[1]
        place = next(itertools.compress(jax.tree.leaves(obs), self._is_image))
        env, first = jnp.divmod(place[:, None], size)
        places = (first + jnp.arange(self._depth, dtype=jnp.int32)) % size
        stacks = [ring.at[env, places].get(mode="promise_in_bounds") for ring in self.frames]
        images = stacks if self._depth > 1 else [stack[:, 0] for stack in stacks]
        return _with_images(obs, self._is_image, images)


def _images(obs: PyTree[Array], is_image: tuple[bool, ...], depth: int) -> list[Array]:
    """Each with the axes `[env, frame, ...]`."""
    images = itertools.compress(jax.tree.leaves(obs), is_image)
    return [image if depth > 1 else image[:, None] for image in images]


def _with_images(obs: PyTree, is_image: tuple[bool, ...], images: list[Any]) -> PyTree:
    (leaves, structure), given = jax.tree.flatten(obs), iter(images)
    leaves = [next(given) if flag else leaf for leaf, flag in zip(leaves, is_image, strict=True)]
    return jax.tree.unflatten(structure, leaves)


class PrioritizedReplay(AbstractReplay):
    """Replay whose slots are drawn in proportion to `|error|^α` (Schaul et al. 2016).

    α is the agent's `priority_exponent`. C51, QR-DQN, IQN, Rainbow and TQC use a transition's loss
    as its error. One draw in a thousand is uniform, and a draw takes time that grows with the log
    of the buffer's size.

    A sample's value loss is weighted by `(N·P)^−β`, divided by the batch's largest weight. β rises
    from `importance_exponent` to 1 over the run. All the updates after one vector step draw from
    the priorities as they were before those updates.

    Attributes:
        steps: The `Replay` or `FrameReplay` that holds the transitions.
        largest: The largest priority so far, which each new transition gets.
    """

    steps: Any
    tree: "SumTree"
    largest: Float[Array, "*seed"]

    @staticmethod
    def init(steps: AbstractReplay) -> "PrioritizedReplay":
        """Priorities for a buffer that is still empty."""
        return PrioritizedReplay(steps, SumTree.empty(steps.ring.size), jnp.float32(1))

    @property
    def ring(self) -> Replay:
        return self.steps.ring

    def _add_vector_step(self, step: Any) -> "PrioritizedReplay":
        slots = self.ring.position + jnp.arange(self.ring.num_envs, dtype=jnp.int32)
        masses = jnp.where(step.invalid, 0, self.largest)
        steps = self.steps.add(step)
        if isinstance(steps, FrameReplay):
            dropped = steps._just_dropped()
            slots = jnp.concatenate([slots, jnp.maximum(dropped, 0)])
            masses = jnp.concatenate([masses, jnp.where(dropped < 0, jnp.nan, 0)])
        return PrioritizedReplay(steps, self.tree.with_masses(slots, masses), self.largest)

    def usable(self, indices: Integer[Array, " sample"]) -> Int[Array, " sample"]:
        return self.steps.usable(indices)

    def read(
        self, slots: Int[Array, " sample"], n_step: int, gamma: Float[ArrayLike, ""]
    ) -> ReplayBatch:
        return self.steps.read(slots, n_step, gamma)

    def _choose(
        self, uniform: Integer[Array, " sample"], key: PRNGKeyArray, exponent: Float[ArrayLike, ""]
    ) -> tuple[Int[Array, " sample"], Float[Array, " sample"]]:
        slots, probabilities = self.draw(uniform, key)
        # The weights are `(N·P)^−β` over the batch's largest, where `N` cancels.
        return slots, (-max_over_devices(safe_max(-probabilities)) / probabilities) ** exponent

    def draw(
        self, uniform: Integer[Array, " sample"], key: PRNGKeyArray
    ) -> tuple[Int[Array, " sample"], Float[Array, " sample"]]:
        """Slots by priority, or seldom from the `uniform` ones, and the probability of each."""
        shares, coins = draw(jax.random.uniform, key, (2, len(uniform)), jnp.float32)
        slots = jnp.where(coins < _UNIFORM_SHARE, uniform.astype(jnp.int32), self.tree.find(shares))
        slots = self.usable(slots)
        share = self.tree.masses(slots) / jnp.maximum(self.tree.total, 1e-30)
        kept = self.steps.kept if isinstance(self.steps, FrameReplay) else self.ring.filled
        return slots, (1 - _UNIFORM_SHARE) * share + _UNIFORM_SHARE / kept

    def update_priorities(
        self,
        slots: Int[Array, " sample"],
        errors: Float[Array, " sample"],
        exponent: Float[ArrayLike, ""],
    ) -> "PrioritizedReplay":
        """Give each slot whose error is finite the priority `|error|^exponent`."""
        is_smooth = jnp.isfinite(errors) & (errors != 0)  # elsewhere a power has no finite slope
        powers = jnp.abs(jnp.where(is_smooth, errors, 1)) ** exponent
        at_zero = jnp.where(errors == 0, exponent == 0, jnp.nan)
        masses = jnp.where(is_smooth, powers, at_zero).astype(jnp.float32)
        largest = max_over_devices(safe_max(jnp.where(jnp.isnan(masses), 0, masses)))
        largest = jnp.maximum(self.largest, largest)
        return dataclasses.replace(self, tree=self.tree.with_masses(slots, masses), largest=largest)


class SumTree(eqx.Module):
    """A mass for each slot, and above those the sums of each 32, level by level.

    Sums are always added up afresh from their children, so rounding does not build up in them.
    Each level is shaped `[node, 32]`.
    """

    levels: list[Any]

    @staticmethod
    def empty(size: int) -> "SumTree":
        levels = []
        while not levels or size > 1:
            size = -(-size // _CHILDREN)
            levels.append(jnp.zeros((size, _CHILDREN), jnp.float32))
        return SumTree(levels)

    @staticmethod
    def of(masses: Float[Array | np.ndarray, "*seed slot"]) -> "SumTree":
        xp, levels = masses.__array_namespace__(), []
        while not levels or masses.shape[-1] > 1:
            padding = [(0, 0)] * (masses.ndim - 1) + [(0, -masses.shape[-1] % _CHILDREN)]
            levels.append(xp.pad(masses, padding).reshape(*masses.shape[:-1], -1, _CHILDREN))
            masses = levels[-1].sum(axis=-1)
        return SumTree(levels)

    @property
    def total(self) -> Float[Array, ""]:
        return self.levels[-1].sum()

    def masses(self, slots: Int[Array, " sample"]) -> Float[Array, " sample"]:
        return self.levels[0][jnp.divmod(slots, _CHILDREN)]

    def with_masses(
        self, slots: Int[Array, " sample"], masses: Float[Array, " sample"]
    ) -> "SumTree":
        """Where `masses` is NaN, the slot keeps its own. A slot named twice gets the larger."""
        (leaves, *above), skipped = self.levels, jnp.isnan(masses)
        nodes, child = jnp.divmod(slots, _CHILDREN)
        leaves = leaves.at[jnp.where(skipped, len(leaves), nodes), child].set(0, mode="drop")
        # A skipped mass loses to any other. Dropped instead, it would make `jax.grad` NaN.
        leaves = leaves.at[nodes, child].max(jnp.where(skipped, -1, masses))
        levels = [jax.lax.optimization_barrier(leaves)]
        for level in above:
            sums = levels[-1][nodes].sum(axis=1)
            nodes, child = jnp.divmod(nodes, _CHILDREN)
            levels.append(jax.lax.optimization_barrier(level.at[nodes, child].set(sums)))
        return SumTree(levels)

    def find(self, shares: Float[Array, " sample"]) -> Int[Array, " sample"]:
        """The slots in which these shares of the total fall. None has a mass of 0, if any has."""
        nodes, left = jnp.zeros(len(shares), jnp.int32), shares * self.total
        for level in reversed(self.levels):
            masses = level[nodes]
            starts = jnp.cumsum(masses, axis=1) - masses
            reached = (masses > 0) & (starts <= jnp.maximum(left, 0)[:, None])
            child = jnp.where(reached, jnp.arange(_CHILDREN, dtype=jnp.int32), 0).max(axis=1)
            left -= jnp.where(reached, starts, 0).max(axis=1)
            nodes = nodes * _CHILDREN + child
        return nodes
