"""Noisy layers (Fortunato et al. 2018)."""

import math

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from eqxrl.nn.matmul import matmul


class NoisyDense(eqx.Module):
    """A dense layer whose weights are `μ + σ·f(ε_in)·f(ε_out)`, with `f(x) = sign(x)·√|x|`.

    Without a key, or `muted`, they are `μ`. Each `σ` is learned, from `spread / √inputs`.
    """

    weight: Float[Array, "*seed in_size out_size"]
    bias: Float[Array, "*seed out_size"]
    weight_spread: Float[Array, "*seed in_size out_size"]
    bias_spread: Float[Array, "*seed out_size"]
    muted: bool

    def __init__(
        self, in_size: int, out_size: int, *, key: PRNGKeyArray, spread: float = 0.5
    ) -> None:
        self.muted = False
        bound = 1 / math.sqrt(in_size)
        means = jax.random.uniform(key, ((in_size + 1) * out_size,), jnp.float32, -bound, bound)
        self.weight, self.bias = means[out_size:].reshape(in_size, out_size), means[:out_size]
        self.weight_spread = jnp.full_like(self.weight, spread * bound)
        self.bias_spread = jnp.full_like(self.bias, spread * bound)

    def __call__(
        self, x: Float[Array, " in_size"], *, key: PRNGKeyArray | None = None
    ) -> Float[Array, " out_size"]:
        if key is None or self.muted:
            return matmul(x, self.weight) + self.bias
        noise = jax.random.truncated_normal(key, -2, 2, (sum(self.weight.shape),), jnp.float32)
        of_input, of_output = jnp.split(jnp.sign(noise) * jnp.sqrt(jnp.abs(noise)), [len(x)])
        # Factored so, samples with noise of their own need no weights of their own.
        spread = matmul(x * of_input, self.weight_spread) + self.bias_spread
        return matmul(x, self.weight) + self.bias + spread * of_output
