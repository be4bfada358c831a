"""Structured state-space layers (Smith et al. 2023), with resets (Lu et al. 2023)."""

import functools
import math

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Complex, Float, PRNGKeyArray

from eqxrl.errors import InputError
from eqxrl.nn.cells import AbstractCell, linear_recurrence
from eqxrl.nn.layers import LECUN_NORMAL, Dense

_STEP_RANGE = (0.001, 0.1)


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
        low, high = map(math.log, _STEP_RANGE)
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


def _complex(parts: Float[Array, "*step size"]) -> Complex[Array, "*step mode"]:
    return jax.lax.complex(*jnp.split(parts, 2, axis=-1))


def _real(state: Complex[Array, "*step mode"]) -> Float[Array, "*step size"]:
    return jnp.concatenate([state.real, state.imag], axis=-1)


class S5(AbstractCell):
    """A stack of S5 layers. A sequence is one associative scan per layer."""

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
            states = linear_recurrence(*layer.discretised(xs), _complex(before), ended)
            return layer.output(xs, states), None

        # A loop over the layers, so that the scan's many small stages are compiled once.
        stacked = jax.tree.map(lambda *leaves: jnp.stack(leaves), *self.layers)
        return jax.lax.scan(apply, xs, (stacked, memory))[0]
