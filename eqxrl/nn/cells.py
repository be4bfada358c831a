"""Gated recurrent cells. Their work on the input is kept apart, to do it for all steps at once."""

import abc

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.nn import sigmoid
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from eqxrl.nn.initializers import orthogonal
from eqxrl.nn.layers import Dense


class AbstractCell(eqx.Module):
    """Maps features and a memory to as many features and the next memory, which starts at zero."""

    @abc.abstractmethod
    def initial_memory(self) -> Float[Array, "..."]: ...

    @abc.abstractmethod
    def __call__(self, x: Float[Array, " size"], memory: Array) -> tuple[Array, Array]: ...

    @abc.abstractmethod
    def unroll(
        self, xs: Float[Array, "step size"], memory: Array, ended: Bool[Array, " step"]
    ) -> Float[Array, "step size"]:
        """The outputs for a sequence. The memory is zeroed after each step that `ended`."""


class _AbstractGatedCell(AbstractCell):
    from_input: eqx.AbstractVar[Dense]

    @abc.abstractmethod
    def _recur(self, gates: Float[Array, " gate"], memory: Array) -> tuple[Array, Array]: ...

    def __call__(self, x: Float[Array, " size"], memory: Array) -> tuple[Array, Array]:
        return self._recur(self.from_input(x), memory)

    def unroll(
        self, xs: Float[Array, "step size"], memory: Array, ended: Bool[Array, " step"]
    ) -> Float[Array, "step size"]:
        def step(memory: Array, inputs: tuple[Array, Array]) -> tuple[Array, Array]:
            output, memory = self._recur(inputs[0], memory)
            return jnp.where(inputs[1], 0, memory), output

        return jax.lax.scan(step, memory, (self.from_input(xs), ended))[1]


def _layers(size: int, gates: int, key: PRNGKeyArray) -> tuple[Dense, Dense]:
    def each_orthogonal(key: PRNGKeyArray, *_: object) -> Array:
        return jnp.hstack(
            jax.vmap(lambda x: orthogonal()(x, (size, size), jnp.float32))(
                jax.random.split(key, gates)
            )
        )

    input_key, memory_key = jax.random.split(key)
    recurrent = Dense(size, gates * size, key=memory_key, init=each_orthogonal)  # pyright: ignore[reportArgumentType]
    return Dense(size, gates * size, key=input_key), recurrent


class GRU(_AbstractGatedCell):
    """The gated recurrent unit (Cho et al. 2014)."""

    from_input: Dense
    from_memory: Dense

    def __init__(self, size: int, *, key: PRNGKeyArray) -> None:
        self.from_input, self.from_memory = _layers(size, 3, key)

    def initial_memory(self) -> Float[Array, " size"]:
        return jnp.zeros(len(self.from_memory.weight), jnp.float32)

    def _recur(self, gates: Float[Array, " gate"], memory: Array) -> tuple[Array, Array]:
        seen, kept = gates.reshape(3, -1), self.from_memory(memory).reshape(3, -1)
        reset, update = sigmoid(seen[:2] + kept[:2])
        memory = update * memory + (1 - update) * jnp.tanh(seen[2] + reset * kept[2])
        return memory, memory


class LSTM(_AbstractGatedCell):
    """Long short-term memory (Hochreiter and Schmidhuber 1997): its output, then its cell."""

    from_input: Dense
    from_memory: Dense

    def __init__(self, size: int, *, key: PRNGKeyArray) -> None:
        self.from_input, self.from_memory = _layers(size, 4, key)

    def initial_memory(self) -> Float[Array, "2 size"]:
        return jnp.zeros((2, len(self.from_memory.weight)), jnp.float32)

    def _recur(self, gates: Float[Array, " gate"], memory: Array) -> tuple[Array, Array]:
        write, keep, content, show = (gates + self.from_memory(memory[0])).reshape(4, -1)
        cell = sigmoid(keep) * memory[1] + sigmoid(write) * jnp.tanh(content)
        output = sigmoid(show) * jnp.tanh(cell)
        return output, jnp.stack([output, cell])
