"""Keep derivatives of whole runs finite and right. Each value is that of the plain function."""

import functools
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, ArrayLike, Float, PyTree


@jax.custom_jvp
def safe_sqrt(x: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    """A square root whose slope at 0 is taken as 0, where `jnp.sqrt` gives infinity."""
    return jnp.sqrt(x)


safe_sqrt.defjvps(lambda tangent, root, _: tangent * jnp.where(root > 0, 0.5, 0) / _nonzero(root))


def _nonzero(x: Array) -> Array:
    return jnp.where(x == 0, 1, x)


@jax.custom_jvp
def safe_max(values: Float[Array, " value"]) -> Float[Array, ""]:
    """`max`, whose own slope is NaN where XLA computes the values twice and rounds them apart."""
    return values.max()


safe_max.defjvps(lambda tangents, _, values: tangents[jnp.argmax(values)])


@jax.custom_jvp
def held_constant(values: PyTree[Float[Array, "..."]]) -> PyTree[Float[Array, "..."]]:
    """`stop_gradient` for a loss, which still lets `jax.grad` of a whole run pass through.

    It stops the innermost derivative that reaches any of the `values`.
    """
    return values


@held_constant.defjvp
def _no_tangent(primals: Any, tangents: Any) -> Any:
    return primals[0], jax.tree.map(jnp.zeros_like, tangents[0])


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def optimizer_step(
    optimizer: Callable[[Any], optax.GradientTransformation],
    lr: Float[ArrayLike, ""],
    grads: PyTree[Array],
    state: Any,
    weights: PyTree[Array],
) -> tuple[PyTree[Array], Any]:
    """An optimiser's updates and next state.

    In its derivative, a factor that is not finite counts as 0. Adam has one for a unit that is
    never active, where it takes the root of 0, and RAdam in the branch that it leaves unused.
    """
    return optimizer(lr).update(grads, state, weights)


@optimizer_step.defjvp
def _step_tangent(optimizer: Any, primals: Any, tangents: Any) -> Any:
    def step(lr: Any, grads: PyTree[Array], state: Any, weights: PyTree[Array]) -> Any:
        return optimizer(lr).update(grads, state, weights)

    def finite(factor: Any) -> Any:
        is_float = eqx.is_inexact_array(factor)
        return jnp.where(jnp.isfinite(factor), factor, 0) if is_float else factor

    _, linear = jax.linearize(step, *primals)
    return optimizer_step(optimizer, *primals), jax.tree.map(finite, linear)(*tangents)
