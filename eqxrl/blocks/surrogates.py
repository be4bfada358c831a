"""The terms of PPO's loss. A `weight` of 0 leaves a sample out."""

import chex
import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float

from eqxrl.blocks.derivatives import safe_sqrt


def standardized(
    advantage: Float[Array, "*sample"], weight: Float[Array, "*sample"]
) -> Float[Array, "*sample"]:
    """`(A − mean) / std`. A lone advantage stays as it is, since it would come to 0."""
    if advantage.size == 1:
        return advantage
    centred = advantage - jnp.mean(weight * advantage)
    return centred / (safe_sqrt(jnp.mean(weight * centred**2)) + 1e-8)


def clipped_surrogate_loss(
    ratio: Float[Array, "*sample"],
    advantage: Float[Array, "*sample"],
    clip_eps: Float[ArrayLike, ""],
    weight: Float[ArrayLike, "..."] = 1.0,
) -> Float[Array, ""]:
    """`−mean(min(r·A, clip(r, 1 − ε, 1 + ε)·A))`"""
    chex.assert_equal_shape([ratio, advantage])
    clipped = jnp.clip(ratio, 1 - clip_eps, 1 + clip_eps)
    return -jnp.mean(weight * jnp.minimum(ratio * advantage, clipped * advantage))


def drift_loss(
    log_ratio: Float[Array, "*sample"],
    advantage: Float[Array, "*sample"],
    alpha: Float[ArrayLike, ""],
    beta: Float[ArrayLike, ""],
    weight: Float[ArrayLike, "..."] = 1.0,
) -> Float[Array, ""]:
    """`−mean(r·A − relu(x − c·tanh(x/c)))` (Lu et al. 2022).

    Where `A ≥ 0`, `x = (r − 1)·A` and `c = α`. Elsewhere, `x = A·log r` and `c = β`.
    """
    chex.assert_equal_shape([log_ratio, advantage])
    ratio, good = jnp.exp(log_ratio), advantage >= 0
    gain, scale = jnp.where(good, ratio - 1, log_ratio) * advantage, jnp.where(good, alpha, beta)
    drift = jax.nn.relu(gain - scale * jnp.tanh(gain / scale))
    return -jnp.mean(weight * (ratio * advantage - drift))


def clipped_value_loss(
    value: Float[Array, "*sample"],
    old_value: Float[Array, "*sample"],
    target: Float[Array, "*sample"],
    clip_eps: Float[ArrayLike, ""],
    weight: Float[ArrayLike, "..."] = 1.0,
) -> Float[Array, ""]:
    """`½·mean(max((V − target)², (clip(V, V_old − ε, V_old + ε) − target)²))`"""
    chex.assert_equal_shape([value, old_value, target])
    clipped = jnp.clip(value, old_value - clip_eps, old_value + clip_eps)
    error = jnp.maximum((value - target) ** 2, (clipped - target) ** 2)
    return 0.5 * jnp.mean(weight * error)
