"""Replay that keeps each frame of a screen once."""

import dataclasses
import itertools
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, Int, PyTree, UInt8

from eqxrl.blocks.replay import Replay, ReplayPlan
from eqxrl.blocks.transitions import Transition
from eqxrl.envs.spaces import Space


class FrameReplay(eqx.Module):
    """A `Replay` of `Transition`s whose screens, stacks of `depth` frames, are stored apart.

    Each env has a ring of frames. A step adds one, and an episode's start adds its whole stack, so
    every transition comes back exactly. The ring has an eighth more frames than there are slots.
    With episodes shorter than `8·depth` steps it runs out first, and the oldest steps are dropped.

    Attributes:
        steps: The transitions, with the place of each screen's oldest frame in place of it.
        frames: A ring for each leaf of the observation that is a screen.
        latest: The screens that each env showed last.
        head: Where each env's next frame goes.
        last_use: For each frame, the number of the latest step that reads it.
        whole: How many of each env's latest steps have all their frames.
        count: The steps added so far. Only differences are read, so it may wrap.
        position: Where the latest step was written.
    """

    steps: Replay
    frames: list[UInt8[Array, "..."]]
    latest: list[UInt8[Array, "..."]]
    head: Int[Array, "*seed env"]
    last_use: Int[Array, "*seed env place"]
    whole: Int[Array, "*seed env"]
    count: Int[Array, "*seed"]
    position: Int[Array, "*seed"]
    _is_screen: tuple[bool, ...] = eqx.field(static=True)
    _depth: int = eqx.field(static=True)

    @staticmethod
    def init(
        example: Transition, capacity: int, depth: int, *, action_space: Space | None = None
    ) -> "FrameReplay | Replay":
        """Screens are the leaves of bytes whose frames have two axes or more.

        If `depth` is above 1, their first axis is the stack's. With no screen, a `Replay` will do.
        """
        leaves, num_envs = jax.tree.leaves(example.obs), len(example.reward)
        is_screen = tuple(x.dtype == jnp.uint8 and x.ndim >= 3 + (depth > 1) for x in leaves)
        if not any(is_screen):
            return Replay.init(example, capacity, action_space=action_space)
        zeros, rows = jnp.zeros(num_envs, jnp.int32), capacity // num_envs
        placed = _with_screens(example.obs, is_screen, [zeros] * sum(is_screen))
        example_step = example._replace(obs=placed, next_obs=placed)
        screens = list(map(jnp.zeros_like, _screens(example.obs, is_screen, depth)))
        places = rows + rows // 8 + 2 * (depth + 1)
        return FrameReplay(
            steps=Replay.init(example_step, capacity, action_space=action_space),
            frames=[jnp.zeros((num_envs, places, *x.shape[2:]), x.dtype) for x in screens],
            latest=screens,
            head=zeros + depth,
            last_use=jnp.full((num_envs, places), -1, jnp.int32),
            whole=zeros + 1,
            count=jnp.int32(0),
            position=jnp.int32(0),
            _is_screen=is_screen,
            _depth=depth,
        )

    def plan(self, *arguments: Any, **schedule: Any) -> ReplayPlan:
        return self.steps.plan(*arguments, **schedule)

    def add(self, batch: Transition, position: Int[Array, ""]) -> "FrameReplay":
        num_envs, size = self.last_use.shape
        env, depth = jnp.arange(num_envs, dtype=jnp.int32), self._depth
        seen, reached = (_screens(x, self._is_screen, depth) for x in (batch.obs, batch.next_obs))
        goes_on = jax.vmap(eqx.tree_equal)(seen, self.latest)
        first = jnp.where(goes_on, self.head - depth, self.head) % size
        # Writing the whole stack either way keeps the shapes fixed, and changes no frame.
        places = (first[:, None] + jnp.arange(depth + 1, dtype=jnp.int32)) % size
        frames = []
        for ring, stack, next_stack in zip(self.frames, seen, reached, strict=True):
            new = jnp.concatenate([stack, next_stack[:, -1:]], axis=1)
            frames.append(ring.at[env[:, None], places].set(new, unique_indices=True))

        obs, next_obs = (
            _with_screens(each, self._is_screen, [env * size + places[:, at]] * len(seen))
            for at, each in enumerate((batch.obs, batch.next_obs))
        )
        whole = jax.lax.optimization_barrier(self.count - self.last_use[env, places[:, -1]])
        return dataclasses.replace(
            self,
            steps=self.steps.add(batch._replace(obs=obs, next_obs=next_obs), position),
            frames=jax.lax.optimization_barrier(frames),
            latest=reached,
            head=(first + depth + 1) % size,
            last_use=self.last_use.at[env[:, None], places].set(self.count),
            whole=whole,
            count=self.count + 1,
            position=position,
        )

    def take(self, indices: Int[Array, " sample"]) -> Transition:
        return self._with_frames(self.steps.take(self._among_whole(indices)))

    def take_n_steps(
        self,
        indices: Int[Array, " sample"],
        position: Int[Array, ""],
        n: int,
        gamma: Float[ArrayLike, ""],
    ) -> tuple[Transition, Float[ArrayLike, "..."]]:
        batch, discount = self.steps.take_n_steps(self._among_whole(indices), position, n, gamma)
        return self._with_frames(batch), discount

    def rewards_up_to(self, position: Int[Array, ""], steps: int) -> Transition:
        return self.steps.rewards_up_to(position, steps)

    @property
    def size(self) -> int:
        return self.steps.size

    def usable(self, indices: Int[Array, " sample"]) -> Int[Array, " sample"]:
        return self.steps.usable(self._among_whole(indices))

    def kept(self, filled: Int[Array, ""] | int) -> Int[Array, " env"]:
        """How many steps each env still has, of the `filled` slots."""
        return jnp.minimum(self.whole, filled // len(self.head))

    def just_dropped(self) -> Int[Array, " slot"]:
        """Slots among which are all that lost a frame to the latest step. -1 stands for none."""
        env = jnp.arange(len(self.head), dtype=jnp.int32)
        age = self.whole + jnp.arange(self._depth + 1, dtype=jnp.int32)[:, None]
        return jnp.where(age < self.size // len(env), self._slot(age, env), -1).ravel()

    def _slot(self, age: Int[Array, "..."], env: Int[Array, "..."]) -> Int[Array, "..."]:
        return (self.position - age * len(self.head)) % self.size + env

    def _among_whole(self, indices: Int[Array, " sample"]) -> Int[Array, " sample"]:
        """`indices`, with a uniform draw of the whole steps for each that has lost a frame."""
        num_envs, indices = len(self.head), indices.astype(jnp.int32)
        row, env = jnp.divmod(indices, num_envs)
        age = (self.position // num_envs - row) % (self.size // num_envs)
        # The indices are random themselves, so they can seed the second draw.
        key = jax.random.fold_in(jax.random.key(self.count), indices.sum(dtype=jnp.uint32))
        ends = jnp.cumsum(self.kept(self.size))
        drawn = jax.random.randint(key, indices.shape, 0, ends[-1], jnp.int32)
        drawn_env = jnp.searchsorted(ends, drawn, side="right", method="compare_all")
        other = self._slot(ends[drawn_env] - 1 - drawn, drawn_env)
        return jnp.where(age < self.whole[env], indices, other)

    def _with_frames(self, batch: Transition) -> Transition:
        size = self.last_use.shape[1]

        def read(obs: PyTree[Array]) -> PyTree[Array]:
            place = next(itertools.compress(jax.tree.leaves(obs), self._is_screen))
            env, first = jnp.divmod(place[:, None], size)
            places = (first + jnp.arange(self._depth, dtype=jnp.int32)) % size
            stacks = [ring.at[env, places].get(mode="promise_in_bounds") for ring in self.frames]
            screens = stacks if self._depth > 1 else [stack[:, 0] for stack in stacks]
            return _with_screens(obs, self._is_screen, screens)

        return batch._replace(obs=read(batch.obs), next_obs=read(batch.next_obs))


def _screens(obs: PyTree[Array], is_screen: tuple[bool, ...], depth: int) -> list[Array]:
    """Each with the axes `[env, frame, ...]`."""
    screens = itertools.compress(jax.tree.leaves(obs), is_screen)
    return [screen if depth > 1 else screen[:, None] for screen in screens]


def _with_screens(obs: PyTree, is_screen: tuple[bool, ...], screens: list[Array]) -> PyTree:
    (leaves, structure), given = jax.tree.flatten(obs), iter(screens)
    leaves = [next(given) if flag else leaf for leaf, flag in zip(leaves, is_screen, strict=True)]
    return jax.tree.unflatten(structure, leaves)
