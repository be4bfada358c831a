"""A vector-matrix product that is cheap for narrow layers.

The first and last layers of an RL network are often a few units wide. As matrix products on a CPU
they cost nearly as much as a hidden layer, most of it in handing work from thread to thread.
Each such product, forward and backward, is written here in a form that XLA runs in place.
On a GPU these forms only add kernels and copies.
"""

import functools
import operator
from typing import Any

import chex
import jax
import jax.numpy as jnp
from jax.custom_batching import custom_vmap
from jaxtyping import Array, Float, Shaped

_NARROW = 8
# Up to here, transposing a layer's input costs less than the faster kernel saves.
_WIDEST_TRANSPOSED = 64


def matmul(
    x: Shaped[Array, "*batch given_size"], weight: Float[Array, "in_size out_size"]
) -> Float[Array, "*batch out_size"]:
    """`x @ weight`."""
    chex.assert_axis_dimension(x, -1, len(weight))
    x = jnp.asarray(x, jnp.result_type(x, weight))
    return _product(x, weight) if jax.default_backend() == "cpu" else x @ weight


@jax.custom_jvp
def _product(x: Array, weight: Array) -> Array:
    if not 0 < len(weight) <= _NARROW:
        return x @ weight
    # A few multiply-adds fuse into the activation that follows.
    return functools.reduce(operator.add, [x[..., i, None] * row for i, row in enumerate(weight)])


def _tangent_of_input(tangent: Array, _: Array, x: Array, weight: Array) -> Array:
    if weight.shape[1] > _NARROW:
        return tangent @ weight
    # Reverse mode transposes these sums into multiply-adds, which fuse too.
    return jnp.stack([(tangent * column).sum(axis=-1) for column in weight.T], axis=-1)


def _tangent_of_weight(tangent: Array, _: Array, x: Array, weight: Array) -> Array:
    if weight.shape[1] <= _NARROW:
        # Column by column, because matrix-vector products are compiled inline.
        return jnp.stack([x @ column for column in tangent.T], axis=-1)
    return (_batch_last(x) if len(weight) <= _WIDEST_TRANSPOSED else x) @ tangent


_product.defjvps(_tangent_of_input, _tangent_of_weight)


@custom_vmap
def _laid_out(x: Array) -> Array:
    return x


@_laid_out.def_vmap
def _laid_out_batch(size: int, _batched: Any, x: Array) -> tuple[Array, bool]:
    if size == 1:
        return x, True
    # Without the barrier, XLA folds the transposition back into the product.
    return jnp.moveaxis(jax.lax.optimization_barrier(jnp.moveaxis(x, 0, -1)), -1, 0), True


@jax.custom_jvp
def _batch_last(x: Array) -> Array:
    """`x` with a vmapped axis stored last, as XLA's fastest kernels need for a gradient `xᵀ·g`."""
    return _laid_out(x)


# `custom_vmap` has no reverse mode of its own, and gradients of gradients need one.
_batch_last.defjvps(lambda tangent, *_: tangent)
