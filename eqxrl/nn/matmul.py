"""A vector-matrix product that spares narrow layers their own kernels.

The first and last layers of an RL network are often a few units wide. As matrix products they
cost nearly as much as a hidden layer. Written as a few multiply-adds, XLA fuses them into the
neighbouring activation for nothing. That holds only where the narrow axis is the summed one: the
forward pass of a first layer, and the backward pass of a last one.
"""

import functools
import operator

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

_NARROW = 8


@jax.custom_jvp
def matmul(
    x: Float[Array, "*batch in_size"], weight: Float[Array, "in_size out_size"]
) -> Float[Array, "*batch out_size"]:
    """`x @ weight`."""
    if not 0 < len(weight) <= _NARROW:
        return x @ weight
    return functools.reduce(operator.add, [x[..., i, None] * row for i, row in enumerate(weight)])


def _tangent_of_input(tangent: Array, _: Array, x: Array, weight: Array) -> Array:
    if weight.shape[1] > _NARROW:
        return tangent @ weight
    # Reverse mode transposes these sums into multiply-adds.
    return jnp.stack([(tangent * column).sum(axis=-1) for column in weight.T], axis=-1)


def _tangent_of_weight(tangent: Array, _: Array, x: Array, weight: Array) -> Array:
    if weight.shape[1] > _NARROW:
        return x @ tangent
    # Column by column: matrix-vector products are compiled inline, with no hand-over to threads.
    return jnp.stack([x @ column for column in tangent.T], axis=-1)


matmul.defjvps(_tangent_of_input, _tangent_of_weight)
