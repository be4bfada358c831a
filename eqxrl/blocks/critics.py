"""Twin critics of continuous actions."""

from collections.abc import Sequence
from typing import Any

import chex
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PyTree

from eqxrl.blocks.transitions import Transition


def critic_values(
    critics: Sequence[Any], obs: PyTree[Array], action: Float[Array, "sample ..."]
) -> list[Float[Array, " sample"]]:
    """Each critic's values for a batch."""
    return [jax.vmap(critic)(obs, action).reshape(len(action)) for critic in critics]


def critic_loss(
    critics: Sequence[Any], batch: Transition, target: Float[Array, " sample"]
) -> tuple[Float[Array, ""], dict[str, Array]]:
    """`½·Σᵢ mean((Qᵢ(s, a) − y)²)`, with the first critic's mean value as the metric `mean_q`."""
    values = critic_values(critics, batch.obs, batch.action)
    chex.assert_equal_shape([*values, target])
    errors = sum((each - target) ** 2 for each in values)
    return 0.5 * jnp.mean(errors), {"mean_q": values[0].mean()}
