"""Gated recurrent cells. Their work on the input is kept apart, to do it for all steps at once."""

import abc
import functools
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.nn import sigmoid
from jaxtyping import Array, Bool, Float, Inexact, PRNGKeyArray

from eqxrl.nn.initializers import orthogonal
from eqxrl.nn.layers import Dense

# A GPU's host launches each turn of a loop, so there a turn takes several steps.
_STEPS_PER_LAUNCH = 8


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


def linear_recurrence(
    factors: Inexact[Array, "*step size"],
    drives: Inexact[Array, "step size"],
    start: Inexact[Array, " size"],
    ended: Bool[Array, " step"],
) -> Inexact[Array, "step size"]:
    """Each `h′ = factor·h + drive`, by an associative scan. A step that `ended` zeroes `h`."""

    def join(earlier: tuple[Array, Array], later: tuple[Array, Array]) -> tuple[Array, Array]:
        return later[0] * earlier[0], later[0] * earlier[1] + later[1]

    # A factor of zero forgets all that came before, which is a reset.
    restarts = jnp.pad(ended[:-1], (1, 0))[:, None]
    kept, added = jax.lax.associative_scan(join, (jnp.where(restarts, 0, factors), drives))
    return kept * start + added


class _AbstractGatedCell(AbstractCell):
    """Its gates are a layer of the input and one of its last output, with which a memory begins."""

    from_input: eqx.AbstractVar[Dense]
    from_memory: eqx.AbstractVar[Dense]

    @staticmethod
    @abc.abstractmethod
    def _recur(
        seen: Float[Array, " gate"], kept: Float[Array, " gate"], memory: Array
    ) -> tuple[Array, Array]:
        """The output and the next memory, from what `from_input` and `from_memory` gave."""

    def __call__(self, x: Float[Array, " size"], memory: Array) -> tuple[Array, Array]:
        return self._recur(self.from_input(x), self.from_memory(_last_output(memory)), memory)

    def unroll(
        self, xs: Float[Array, "step size"], memory: Array, ended: Bool[Array, " step"]
    ) -> Float[Array, "step size"]:
        weight, bias = self.from_memory.weight, self.from_memory.bias
        biases = jnp.broadcast_to(bias, (len(xs), len(bias)))
        return _unroll(self._recur, weight, biases, self.from_input(xs), memory, ended)


def _last_output(memory: Float[Array, "*part size"]) -> Float[Array, " size"]:
    return jnp.atleast_2d(memory)[0]


def _step_by_step(
    recur: Callable[..., tuple[Array, Array]],
    weight: Float[Array, "size gate"],
    biases: Float[Array, "step gate"],
    seen: Float[Array, "step gate"],
    memory: Float[Array, "*part size"],
    ended: Bool[Array, " step"],
) -> Float[Array, "step size"]:
    # The backward pass computes the gates again, which takes less memory than keeping them.
    recur = jax.checkpoint(recur, prevent_cse=False)

    def step(memory: Array, inputs: tuple[Array, Array, Array]) -> tuple[Array, Array]:
        bias, seen, ended = inputs
        output, memory = recur(seen, _last_output(memory) @ weight + bias, memory)
        return jnp.where(ended, 0, memory), output

    together = 1 if jax.default_backend() == "cpu" else _STEPS_PER_LAUNCH
    return jax.lax.scan(step, memory, (biases, seen, ended), unroll=together)[1]


_unroll = jax.custom_jvp(_step_by_step, nondiff_argnums=(0,))


@_unroll.defjvp
def _unroll_tangent(recur: Any, primals: Any, tangents: Any) -> tuple[Array, Array]:
    """Treats a change of the weight as one of each step's bias.

    The weight's gradient is then one product after the loop, and not a whole matrix at each step.
    """
    weight, biases, seen, memory, ended = primals
    d_weight, d_biases, d_seen, d_memory, _ = tangents
    fixed_weight = functools.partial(_step_by_step, recur, weight, ended=ended)
    outputs, tangent_of = jax.linearize(fixed_weight, biases, seen, memory)
    before = jnp.vstack([_last_output(memory), jnp.where(ended[:, None], 0, outputs)[:-1]])
    return outputs, tangent_of(d_biases + before @ d_weight, d_seen, d_memory)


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

    @staticmethod
    def _recur(
        seen: Float[Array, " gate"], kept: Float[Array, " gate"], memory: Array
    ) -> tuple[Array, Array]:
        seen, kept = seen.reshape(3, -1), kept.reshape(3, -1)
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

    @staticmethod
    def _recur(
        seen: Float[Array, " gate"], kept: Float[Array, " gate"], memory: Array
    ) -> tuple[Array, Array]:
        write, keep, content, show = (seen + kept).reshape(4, -1)
        cell = sigmoid(keep) * memory[1] + sigmoid(write) * jnp.tanh(content)
        output = sigmoid(show) * jnp.tanh(cell)
        return output, jnp.stack([output, cell])
