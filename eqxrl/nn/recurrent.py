"""Recurrent cells. Their work on the input is kept apart, to do it for all steps at once."""

import abc
import functools
import math
from collections.abc import Callable
from typing import Any, Literal

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.nn import sigmoid
from jaxtyping import Array, Bool, Complex, Float, Inexact, PRNGKeyArray

from eqxrl.errors import InputError, match_name
from eqxrl.nn.layers import LECUN_NORMAL, Dense, orthogonal

Memory = Literal["gru", "lstm", "mingru", "s5"]
"""The name of a recurrent layer."""

# A GPU's host launches each turn of a loop, so there a turn takes several steps.
_STEPS_PER_LAUNCH = 8
_S5_STEP_RANGE = (0.001, 0.1)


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


def make_cell(memory: Memory, size: int, key: PRNGKeyArray) -> AbstractCell:
    cells = {"gru": GRU, "lstm": LSTM, "mingru": MinGRU, "s5": S5}
    return cells[match_name("memory", memory, cells)](size, key=key)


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


class MinGRU(AbstractCell):
    """The minimal GRU (Feng et al. 2024), whose gates read the input alone.

    `h′ = (1 − z)·h + z·candidate`, and then the output is `g·h′ + (1 − g)·x`.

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
        memories = _linear_recurrence(1 - update, update * candidate, memory, ended)
        return show * memories + (1 - show) * xs

    def _gates(self, x: Float[Array, "*step size"]) -> tuple[Array, Array, Array]:
        update, candidate, show = jnp.split(self.from_input(x), 3, axis=-1)
        return sigmoid(update), candidate, sigmoid(show)


class _S5Layer(eqx.Module):
    """`h′ = Λ̄·h + B̄·x` and `y = 2·Re(C·h′) + D·x`, then a half-GLU and a skip connection.

    Complex weights and states are stored as their real parts followed by their imaginary ones.
    """

    decay: Float[Array, "*seed mode"]
    frequency: Float[Array, "*seed mode"]
    log_step: Float[Array, "*seed mode"]
    into_state: Float[Array, "*seed size size"]
    from_state: Float[Array, "*seed size size"]
    passthrough: Float[Array, "*seed size"]
    gate: Dense

    def __init__(self, size: int, *, key: PRNGKeyArray) -> None:
        step_key, b_key, c_key, d_key, gate_key = jax.random.split(key, 5)
        frequencies, vectors = _hippo(size)
        self.decay = jnp.full(size // 2, 0.5, jnp.float32)
        self.frequency = jnp.asarray(frequencies, jnp.float32)
        low, high = map(math.log, _S5_STEP_RANGE)
        self.log_step = jax.random.uniform(step_key, (size // 2,), jnp.float32, low, high)
        # B and C are drawn in HiPPO's basis, and carried into that of its eigenvectors.
        real, imaginary = np.real(vectors), np.imag(vectors)
        conjugate = np.hstack([real, -imaginary]).astype(np.float32)
        turned = np.hstack([-imaginary, -real]).astype(np.float32)
        self.into_state = LECUN_NORMAL(b_key, (size, size), jnp.float32) @ conjugate
        parts = LECUN_NORMAL(c_key, (size, 2 * size), jnp.float32).T.reshape(2, size, size)
        self.from_state = (parts[0] @ conjugate + parts[1] @ turned).T
        self.passthrough = jax.random.normal(d_key, (size,), jnp.float32)
        self.gate = Dense(size, size, key=gate_key)

    def discretised(self, x: Float[Array, "*step size"]) -> tuple[Array, Array]:
        """`Λ̄` and `B̄·x`, by a zero-order hold. The decay stays positive, so no state blows up."""
        eigenvalue = jax.lax.complex(-jnp.maximum(self.decay, 1e-4), self.frequency)
        factor = jnp.exp(eigenvalue * jnp.exp(self.log_step))
        return factor, (factor - 1) / eigenvalue * _complex(x @ self.into_state)

    def output(self, x: Float[Array, "*step size"], state: Complex[Array, "*step mode"]) -> Array:
        y = jax.nn.gelu(2 * _real(state) @ self.from_state + self.passthrough * x)
        return x + y * jax.nn.sigmoid(self.gate(y))


@functools.cache
def _hippo(size: int) -> tuple[Float[np.ndarray, " mode"], Complex[np.ndarray, "size mode"]]:
    """The frequencies and eigenvectors of the normal part of HiPPO-LegS.

    That part is −½ plus a skew-symmetric matrix, so its modes come in conjugate pairs. One of each
    is kept.
    """
    roots = np.sqrt(np.arange(size) + 0.5)
    below = np.tril(np.outer(roots, roots), -1)
    frequencies, vectors = np.linalg.eigh(-1j * (below.T - below))
    return frequencies[: size // 2], vectors[:, : size // 2]


def _complex(parts: Float[Array, "*step size"]) -> Complex[Array, "*step mode"]:
    return jax.lax.complex(*jnp.split(parts, 2, axis=-1))


def _real(state: Complex[Array, "*step mode"]) -> Float[Array, "*step size"]:
    return jnp.concatenate([state.real, state.imag], axis=-1)


class S5(AbstractCell):
    """Structured state-space layers (Smith et al. 2023), with resets (Lu et al. 2023).

    A sequence is one associative scan per layer.
    """

    layers: tuple[_S5Layer, ...]

    def __init__(self, size: int, *, key: PRNGKeyArray, depth: int = 4) -> None:
        if size % 2:
            raise InputError(f"memory_size={size}: S5's modes come in pairs, so it must be even.")
        self.layers = tuple(_S5Layer(size, key=each) for each in jax.random.split(key, depth))

    def initial_memory(self) -> Float[Array, "layer size"]:
        return jnp.zeros((len(self.layers), len(self.layers[0].passthrough)), jnp.float32)

    def __call__(self, x: Float[Array, " size"], memory: Array) -> tuple[Array, Array]:
        states = []
        for layer, before in zip(self.layers, memory, strict=True):
            factor, drive = layer.discretised(x)
            states.append(factor * _complex(before) + drive)
            x = layer.output(x, states[-1])
        return x, _real(jnp.stack(states))

    def unroll(
        self, xs: Float[Array, "step size"], memory: Array, ended: Bool[Array, " step"]
    ) -> Float[Array, "step size"]:
        def apply(xs: Array, inputs: tuple[_S5Layer, Array]) -> tuple[Array, None]:
            layer, before = inputs
            states = _linear_recurrence(*layer.discretised(xs), _complex(before), ended)
            return layer.output(xs, states), None

        # A loop over the layers, so that the scan's many small stages are compiled once.
        stacked = jax.tree.map(lambda *leaves: jnp.stack(leaves), *self.layers)
        return jax.lax.scan(apply, xs, (stacked, memory))[0]


def _linear_recurrence(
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
