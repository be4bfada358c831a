"""eqxrl's weights in Linen's layout."""

from typing import Any

import jax
from jax.flatten_util import ravel_pytree
from jaxtyping import PRNGKeyArray

from eqxrl import nn


def linen_params(network: nn.ActorCritic | nn.QNetwork) -> dict[str, Any]:
    """Also fits a gradient, which has the network's structure."""
    if isinstance(network, nn.QNetwork):
        return {"params": _layers("Dense", network.head)}
    params = _layers("actor", network.actor) | _layers("critic", network.critic)
    log_std = getattr(network.actions, "log_std", None)
    return {"params": params if log_std is None else {**params, "log_std": log_std}}


def _layers(prefix: str, mlp: nn.MLP) -> dict[str, Any]:
    return {
        f"{prefix}_{depth}": {"kernel": layer.weight, "bias": layer.bias}
        for depth, layer in enumerate(mlp.layers)
    }


def jitter(network: Any, key: PRNGKeyArray, scale: float) -> Any:
    """Add noise to every weight, so that no zero bias or unit ratio can hide a fault."""
    flat, restore = ravel_pytree(network)
    return restore(flat + scale * jax.random.normal(key, flat.shape))


def change(after: Any, before: Any) -> Any:
    """What updates did. Comparing the weights themselves would bury an error in them."""
    return jax.tree.map(lambda new, old: new - old, after, before)
