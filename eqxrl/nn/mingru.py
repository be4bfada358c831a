"""The minimal GRU (Feng et al. 2024), whose gates read the input alone."""

import jax.numpy as jnp
from jax.nn import sigmoid
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from eqxrl.nn.cells import AbstractCell, linear_recurrence
from eqxrl.nn.layers import Dense


class MinGRU(AbstractCell):
    """`h′ = (1 − z)·h + z·candidate`, and then the output `g·h′ + (1 − g)·x`.

    The candidate and the gates `z` and `g` come from `x` alone, so a sequence is one product and
    an associative scan. The output's gate lets the present input past a memory that is held.
    """

    from_input: Dense

    def __init__(self, size: int, *, key: PRNGKeyArray) -> None:
        self.from_input = Dense(size, 3 * size, key=key)

    def initial_memory(self) -> Float[Array, " size"]:
        return jnp.zeros(len(self.from_input.weight), jnp.float32)

    def __call__(
        self, x: Float[Array, " size"], memory: Float[Array, " size"]
    ) -> tuple[Float[Array, " size"], Float[Array, " size"]]:
        update, candidate, show = self._gates(x)
        memory = (1 - update) * memory + update * candidate
        return show * memory + (1 - show) * x, memory

    def unroll(
        self,
        xs: Float[Array, "step size"],
        memory: Float[Array, " size"],
        ended: Bool[Array, " step"],
    ) -> Float[Array, "step size"]:
        update, candidate, show = self._gates(xs)
        memories = linear_recurrence(1 - update, update * candidate, memory, ended)
        return show * memories + (1 - show) * xs

    def _gates(self, x: Float[Array, "*step size"]) -> tuple[Array, Array, Array]:
        update, candidate, show = jnp.split(self.from_input(x), 3, axis=-1)
        return sigmoid(update), candidate, sigmoid(show)
