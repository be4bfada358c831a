"""Uniform replay."""

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Int, PRNGKeyArray, PyTree, Shaped

from eqxrl.blocks.clock import Clock
from eqxrl.blocks.minibatches import take


class Replay(eqx.Module):
    """A ring of the latest vector steps. Its position comes from a `Clock`, not from a counter.

    Each slot holds a whole transition, so no sample straddles the write head or a reset.
    """

    slots: PyTree[Shaped[Array, "..."]]
    rows: int = eqx.field(static=True)
    num_envs: int = eqx.field(static=True)

    @staticmethod
    def init(example: PyTree, capacity: int) -> "Replay":
        """An empty ring for batches like `example`; `capacity` rounds down to whole batches."""
        num_envs = jax.tree.leaves(example)[0].shape[0]
        rows = capacity // num_envs
        slots = jax.tree.map(lambda x: jnp.zeros((rows * num_envs, *x.shape[1:]), x.dtype), example)
        return Replay(slots, rows, num_envs)

    def positions(self, clock: Clock) -> Int[Array, " step"]:
        """Where each vector step of an iteration is written."""
        return clock.steps_modulo(self.rows) * self.num_envs

    def draw_indices(
        self, clock: Clock, key: PRNGKeyArray, shape: tuple[int, ...]
    ) -> Int[Array, "step ..."]:
        """For each vector step, `shape` indices among the slots that are written once it is."""
        filled = clock.steps_up_to(self.rows) * self.num_envs
        limits = filled.reshape(-1, *[1] * len(shape))
        return jax.random.randint(key, (clock.num_steps, *shape), 0, limits, jnp.int32)

    def add(self, batch: PyTree[Shaped[Array, "env ..."]], position: Int[Array, ""]) -> "Replay":
        def write(slots: Array, new: Array) -> Array:
            return jax.lax.dynamic_update_slice_in_dim(slots, new, position, axis=0)

        return Replay(jax.tree.map(write, self.slots, batch), self.rows, self.num_envs)

    def take(self, indices: Int[Array, " sample"]) -> PyTree[Shaped[Array, "sample ..."]]:
        return take(self.slots, indices)
