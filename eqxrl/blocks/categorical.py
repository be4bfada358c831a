"""A categorical distribution that is cheap for the few actions of most envs."""

import functools
from typing import Any

import distrax
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

_FEW = 8


def categorical(logits: Float[Array, "*batch category"]) -> distrax.Categorical:
    return FewCategories(logits) if logits.shape[-1] <= _FEW else distrax.Categorical(logits=logits)


def largest(values: Float[Array, "*batch category"]) -> Float[Array, "*batch"]:
    """The maximum over the last axis. A true reduction fuses with the layer before it, slowly."""
    return _fold(jnp.maximum, values) if values.shape[-1] <= _FEW else values.max(axis=-1)


def best(values: Float[Array, "*batch category"]) -> Int[Array, "*batch"]:
    """The first index of the maximum, likewise. As in `argmax`, NaN beats a barred −inf."""
    if values.shape[-1] > _FEW:
        return jnp.argmax(values, axis=-1)
    highest, *others = jnp.unstack(values, axis=-1)
    index = jnp.zeros(highest.shape, int)
    for other_index, other in enumerate(others, start=1):
        index = jnp.where((other > highest) | jnp.isnan(other), other_index, index)
        highest = jnp.maximum(other, highest)
    return index


def total(values: Float[Array, "*batch category"]) -> Float[Array, "*batch"]:
    """The sum over the last axis, likewise."""
    return _fold(jnp.add, values) if values.shape[-1] <= _FEW else values.sum(axis=-1)


def scores_of(distribution: distrax.Categorical) -> Float[Array, "*batch category"]:
    """The logits up to a constant, which is all that sampling and masking need."""
    return jnp.asarray(getattr(distribution, "unnormalized_logits", distribution.logits))


class FewCategories(distrax.Categorical):
    """`distrax.Categorical`, with each sum over categories written out.

    On a CPU, a reduction over a short last axis is a slow kernel of its own, while a few
    additions fuse with their neighbours.
    """

    def __init__(self, logits: Float[Array, "*batch category"]) -> None:
        super().__init__(logits=logits)
        self.unnormalized_logits = logits

    @property
    def logits(self) -> Float[Array, "*batch category"]:
        logits = self.unnormalized_logits
        shifted = logits - jax.lax.stop_gradient(_fold(jnp.maximum, logits))[..., None]
        return shifted - jnp.log(_fold(jnp.add, jnp.exp(shifted)))[..., None]

    def log_prob(self, value: Any) -> Float[Array, "..."]:
        chosen = jax.nn.one_hot(value, self.num_categories, dtype=bool)
        log_prob = _fold(jnp.add, jnp.where(chosen, self.logits, 0.0))
        return jnp.where((value >= 0) & (value < self.num_categories), log_prob, -jnp.inf)

    def entropy(self) -> Float[Array, "*batch"]:
        logits = self.logits
        # An action of probability 0 adds nothing, and must not make the gradient NaN.
        return -_fold(jnp.add, jnp.exp(logits) * jnp.where(logits > -jnp.inf, logits, 0.0))


def _fold(combine: Any, x: Float[Array, "*batch category"]) -> Float[Array, "*batch"]:
    return functools.reduce(combine, jnp.unstack(x, axis=-1))
