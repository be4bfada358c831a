"""Whether a network is random, and how its noise is turned off."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
from jax.interpreters import partial_eval
from jaxtyping import PRNGKeyArray, PyTree


def muted(network: PyTree) -> PyTree:
    """The network with every field named `muted` set, for noisy layers that get a key anyway."""

    def mute(path: Any, leaf: Any) -> Any:
        return True if path[-1:] == (jax.tree_util.GetAttrKey("muted"),) else leaf

    return jax.tree.map_with_path(mute, network)


def depends_on_key(function: Callable[[PRNGKeyArray], PyTree]) -> bool:
    """Whether its key reaches what it gives. Many networks take one, and only hand it on."""
    program = eqx.filter_make_jaxpr(function)(jax.random.key(0))[0].jaxpr
    _, used = partial_eval.dce_jaxpr(program, [True] * len(program.outvars))
    return used[-1]
