"""Whether a network is random, and how its noise is turned off."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
from jaxtyping import PRNGKeyArray, PyTree

from eqxrl.trees import inputs_read


def muted(network: PyTree) -> PyTree:
    """The network with every field named `muted` set, for noisy layers that get a key anyway."""

    def mute(path: Any, leaf: Any) -> Any:
        return True if path[-1:] == (jax.tree_util.GetAttrKey("muted"),) else leaf

    return jax.tree.map_with_path(mute, network)


def depends_on_key(function: Callable[[PRNGKeyArray], PyTree]) -> bool:
    """Whether its key reaches what it gives. Many networks take one, and only hand it on."""
    return inputs_read(lambda key: eqx.filter(function(key), eqx.is_array), jax.random.key(0))[-1]
