"""Prioritised replay (Schaul et al. 2016), at a cost that grows with the log of its size."""

import dataclasses
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, Int, PRNGKeyArray

from eqxrl.blocks.derivatives import safe_max
from eqxrl.blocks.frame_replay import FrameReplay
from eqxrl.blocks.randomness import draw
from eqxrl.blocks.transitions import Transition

# A million slots are then four levels, and so four kernels, where a binary tree has twenty.
_CHILDREN = 32
_UNIFORM_SHARE = 1e-3


class SumTree(eqx.Module):
    """A mass for each slot, and above those the sums of each 32, level by level.

    Sums are always added up afresh from their children, so rounding does not build up in them.
    """

    levels: list[Float[Array, "*seed _ 32"]]

    @staticmethod
    def empty(size: int) -> "SumTree":
        levels = []
        while not levels or size > 1:
            size = -(-size // _CHILDREN)
            levels.append(jnp.zeros((size, _CHILDREN), jnp.float32))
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


def importance_weights(
    chances: Float[Array, " sample"], exponent: Float[ArrayLike, ""]
) -> Float[Array, " sample"]:
    """`(N·P)^−β`, over the batch's largest. `N` cancels."""
    return (-safe_max(-chances) / chances) ** exponent


class PrioritizedReplay(eqx.Module):
    """A replay whose slots are drawn in proportion to their masses, `|error|^α`.

    Attributes:
        steps: The `Replay` or `FrameReplay` that holds the transitions.
        largest: The largest mass so far, which each new transition gets.
        filled: How many slots have been written.
    """

    steps: Any
    tree: SumTree
    largest: Float[Array, "*seed"]
    filled: Int[Array, "*seed"]

    @staticmethod
    def init(steps: Any) -> "PrioritizedReplay":
        return PrioritizedReplay(steps, SumTree.empty(steps.size), jnp.float32(1), jnp.int32(0))

    def plan(self, *arguments: Any, **schedule: Any) -> Any:
        return self.steps.plan(*arguments, **schedule)

    def add(self, batch: Transition, position: Int[Array, ""]) -> "PrioritizedReplay":
        slots = position + jnp.arange(len(batch.reward), dtype=jnp.int32)
        masses = jnp.where(batch.invalid, 0, self.largest)
        steps, filled = self.steps.add(batch, position), jnp.maximum(self.filled, slots[-1] + 1)
        if isinstance(steps, FrameReplay):
            dropped = steps.just_dropped()
            slots = jnp.concatenate([slots, jnp.maximum(dropped, 0)])
            masses = jnp.concatenate([masses, jnp.where(dropped < 0, jnp.nan, 0)])
        return PrioritizedReplay(steps, self.tree.with_masses(slots, masses), self.largest, filled)

    def rewards_up_to(self, *arguments: Any) -> Any:
        return self.steps.rewards_up_to(*arguments)

    def take_n_steps(self, *arguments: Any) -> Any:
        return self.steps.take_n_steps(*arguments)

    def draw(
        self, uniform: Int[Array, " sample"], key: PRNGKeyArray
    ) -> tuple[Int[Array, " sample"], Float[Array, " sample"]]:
        """Slots, and the chance that each had. One in a thousand is from `uniform` instead."""
        shares, coins = draw(jax.random.uniform, key, (2, len(uniform)), jnp.float32)
        slots = jnp.where(coins < _UNIFORM_SHARE, uniform.astype(jnp.int32), self.tree.find(shares))
        slots = self.steps.usable(slots)
        share = self.tree.masses(slots) / jnp.maximum(self.tree.total, 1e-30)
        is_framed = isinstance(self.steps, FrameReplay)
        kept = self.steps.kept(self.filled).sum() if is_framed else self.filled
        return slots, (1 - _UNIFORM_SHARE) * share + _UNIFORM_SHARE / kept

    def with_errors(
        self,
        slots: Int[Array, " sample"],
        errors: Float[Array, " sample"],
        exponent: Float[ArrayLike, ""],
    ) -> "PrioritizedReplay":
        """With new masses for the slots whose errors are finite."""
        is_smooth = jnp.isfinite(errors) & (errors != 0)  # elsewhere a power has no finite slope
        powers = jnp.abs(jnp.where(is_smooth, errors, 1)) ** exponent
        at_zero = jnp.where(errors == 0, exponent == 0, jnp.nan)
        masses = jnp.where(is_smooth, powers, at_zero).astype(jnp.float32)
        largest = jnp.maximum(self.largest, safe_max(jnp.where(jnp.isnan(masses), 0, masses)))
        return dataclasses.replace(self, tree=self.tree.with_masses(slots, masses), largest=largest)
