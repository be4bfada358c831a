"""The state of stateful layers, such as `BatchNorm`'s running statistics.

Equinox keeps it beside a network. Here it stays inside, as the `init` of each `StateIndex`, so
that whatever saves, copies or syncs a network takes its statistics along.
"""

from typing import Any, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, PyTree

Network = TypeVar("Network")

Statistics = dict[str, PyTree[Array]]
"""The state of a network's layers, by the names of their indices. Most networks have none."""


def is_index(node: Any) -> bool:
    return isinstance(node, eqx.nn.StateIndex)


def indices_of(network: PyTree) -> list[Any]:
    return list(filter(is_index, jax.tree.leaves(network, is_index)))


def statistics_of(network: PyTree) -> Statistics:
    return {index.marker: index.init for index in indices_of(network)}


def with_statistics(network: Network, statistics: Statistics) -> Network:
    """`network`, holding those of these statistics that it has an index for."""

    def put(node: Any) -> Any:
        if not is_index(node) or node.marker not in statistics:
            return node
        return eqx.tree_at(lambda index: index.init, node, statistics[node.marker])

    return jax.tree.map(put, network, is_leaf=is_index) if statistics else network


def with_state(network: Network, state: eqx.nn.State) -> Network:
    return with_statistics(network, {x.marker: state.get(x) for x in indices_of(network)})


def self_contained(network: Any) -> Any:
    """A network, or the pair from `eqx.nn.make_with_state`, with its indices named by path.

    A fresh index is named by identity, so that two networks from one factory would differ as
    pytrees, and be compiled apart.
    """
    match network:
        case tuple((module, eqx.nn.State() as state)):
            network = with_state(module, state)
        case _:
            names = [index.marker for index in indices_of(network)]
            if all(isinstance(name, str) for name in names) and len(set(names)) == len(names):
                return network
    network = with_state(*eqx.nn.make_with_state(lambda: network)())
    return jax.tree.map(_with_unit_variance, network, is_leaf=_is_batch_norm)


def _is_batch_norm(node: Any) -> bool:
    return isinstance(node, eqx.nn.BatchNorm)


def _with_unit_variance(node: Any) -> Any:
    """In mode "ema" the variance is 0 until the first update, and agents act before that."""
    if not _is_batch_norm(node) or node.ema_state_index is None:
        return node
    mean, variance = node.ema_state_index.init
    variance = jnp.where(node.ema_first_time_index.init, 1, variance)
    return with_statistics(node, {node.ema_state_index.marker: (mean, variance)})
