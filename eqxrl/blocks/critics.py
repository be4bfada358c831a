"""Several critics that are trained together."""

import functools
from collections.abc import Sequence
from typing import Any

import chex
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray, PyTree

from eqxrl.blocks.calls import Network, apply, apply_in_training, module_of
from eqxrl.blocks.loops import Metrics
from eqxrl.blocks.randomness import spare_keys
from eqxrl.blocks.statistics import Statistics
from eqxrl.blocks.transitions import ReplayBatch, Transition
from eqxrl.trees import Packed


def critic_values(
    critics: Sequence[Network] | Packed,
    obs: PyTree[Array],
    action: Float[Array, "sample ..."] | None,
    key: PRNGKeyArray | None = None,
) -> list[Float[Array, "sample ..."]]:
    """Each critic's values for a batch, as `apply` gives them.

    A critic of discrete actions is given `None` for the action, and values them all.
    """
    inputs = (obs,) if action is None else (obs, action)
    return [_shaped(apply(one, *inputs, key=key), action) for one, key in _with_keys(critics, key)]


def critic_values_in_training(
    critics: Sequence[Network],
    obs: PyTree[Array],
    action: Float[Array, "sample ..."] | None,
    key: PRNGKeyArray | None,
) -> tuple[list[Float[Array, "sample ..."]], Statistics]:
    """Each critic's values as `apply_in_training` gives them, and the statistics of them all."""
    inputs, values, statistics = (obs,) if action is None else (obs, action), [], {}
    for critic, own_key in _with_keys(critics, key):
        value, own_statistics = apply_in_training(critic, *inputs, key=own_key)
        values.append(_shaped(value, action))
        statistics |= own_statistics
    return values, statistics


def lowest(values: Sequence[Float[Array, "*shape"]]) -> Float[Array, "*shape"]:
    """The lowest of the critics' values."""
    return functools.reduce(jnp.minimum, values)


def squared_errors(
    values: Sequence[Float[Array, " sample"]], batch: Transition, target: Float[Array, " sample"]
) -> tuple[Float[Array, ""], Metrics]:
    """`½·Σᵢ mean((Qᵢ − y)²)`, with the first critic's mean value as the metric `mean_q`."""
    chex.assert_equal_shape([*values, target])
    losses: Any = sum((each - target) ** 2 for each in values)
    if not isinstance(batch, ReplayBatch):
        return 0.5 * jnp.mean(losses), {"mean_q": values[0].mean()}
    errors = jnp.mean(jnp.abs(jnp.stack(values) - target), axis=0)
    return 0.5 * batch.mean(losses), {"mean_q": values[0].mean(), **batch.priorities(errors)}


def critic_loss(
    critics: Sequence[Network],
    batch: Transition,
    target: Float[Array, " sample"],
    key: PRNGKeyArray | None = None,
) -> tuple[Float[Array, ""], Metrics]:
    """`squared_errors` of the critics' values for the batch's continuous actions."""
    values, statistics = critic_values_in_training(critics, batch.obs, batch.action, key)
    loss, metrics = squared_errors(values, batch, target)
    return loss, metrics | statistics


def _shaped(values: Array, action: Array | None) -> Array:
    """One value may come as a scalar, or with an axis of its own."""
    return values.ravel() if action is not None and values.size == len(action) else values


def _with_keys(critics: Any, key: PRNGKeyArray | None) -> list[tuple[Any, PRNGKeyArray | None]]:
    critics = module_of(critics)
    keys = [None] * len(critics) if key is None else spare_keys(key, (len(critics),))
    return list(zip(critics, keys, strict=True))
