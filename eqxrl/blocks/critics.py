"""Twin critics of continuous actions."""

from collections.abc import Sequence
from typing import Any

import chex
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray, PyTree

from eqxrl.blocks.calls import Network, apply, apply_in_training, module_of
from eqxrl.blocks.loops import Metrics
from eqxrl.blocks.randomness import spare_keys
from eqxrl.blocks.transitions import ReplayBatch, Transition
from eqxrl.trees import Packed


def critic_values(
    critics: Sequence[Network] | Packed,
    obs: PyTree[Array],
    action: Float[Array, "sample ..."],
    key: PRNGKeyArray | None = None,
) -> list[Float[Array, " sample"]]:
    """Each critic's values for a batch, as `apply` gives them."""
    return [
        apply(critic, obs, action, key=key).reshape(len(action))
        for critic, key in _with_keys(critics, key)
    ]


def critic_loss(
    critics: Sequence[Network],
    batch: Transition,
    target: Float[Array, " sample"],
    key: PRNGKeyArray | None = None,
) -> tuple[Float[Array, ""], Metrics]:
    """`½·Σᵢ mean((Qᵢ(s, a) − y)²)`, with the first critic's mean value as the metric `mean_q`."""
    values, statistics = [], {}
    for critic, own_key in _with_keys(critics, key):
        value, own_statistics = apply_in_training(critic, batch.obs, batch.action, key=own_key)
        values.append(value.reshape(len(batch.action)))
        statistics |= own_statistics
    chex.assert_equal_shape([*values, target])
    losses: Any = sum((each - target) ** 2 for each in values)
    metrics = {"mean_q": values[0].mean(), **statistics}
    if not isinstance(batch, ReplayBatch):
        return 0.5 * jnp.mean(losses), metrics
    errors = jnp.mean(jnp.abs(jnp.stack(values) - target), axis=0)
    return 0.5 * batch.mean(losses), metrics | batch.priorities(errors)


def _with_keys(critics: Any, key: PRNGKeyArray | None) -> list[tuple[Any, PRNGKeyArray | None]]:
    critics = module_of(critics)
    keys = [None] * len(critics) if key is None else spare_keys(key, (len(critics),))
    return list(zip(critics, keys, strict=True))
