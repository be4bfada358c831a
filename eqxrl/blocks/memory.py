"""Run a network with or without a memory.

A recurrent network has an `initial_memory()` method, is called as `network(obs, memory)`, and gives
its next memory as the last entry of a tuple.
"""

import abc
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, PRNGKeyArray, PyTree

from eqxrl.blocks.calls import Bound, Network, module_of, ready_to_act
from eqxrl.blocks.frozen import Frozen
from eqxrl.blocks.statistics import statistics_of, with_state, with_statistics
from eqxrl.errors import InputError
from eqxrl.trees import cast_like, loses_values, select


class AbstractReplayed(eqx.Module):
    """A default network that takes all of one env's steps at once, with its layers' state."""

    @abc.abstractmethod
    def _replay(
        self, obs: PyTree[Array], memory: Any, ended: Array, actions: Any, state: eqx.nn.State
    ) -> tuple[PyTree[Array], eqx.nn.State]: ...


def initial_memory(network: Network | None) -> PyTree[Array]:
    """The memory at an episode's start, or `None` for a network that has none."""
    module = module_of(network)
    if isinstance(module, Frozen):
        return initial_memory(module.module)
    if not hasattr(module, "initial_memory"):
        return None
    memory = module.initial_memory()
    return cast_like(memory, memory)


def forward(
    network: Network, obs: PyTree[Array], memory: PyTree[Array], key: PRNGKeyArray | None = None
) -> tuple[Any, PyTree[Array]]:
    """What a network gives for one observation, and apart from that its next memory.

    It is called as in acting, and `key` is for noisy layers.
    """
    network = ready_to_act(network, key)
    if memory is None:
        return network(obs), None
    *output, next_memory = network(obs, memory)
    for later, first in zip(*map(jax.tree.leaves, (next_memory, memory)), strict=False):
        later, first = (jax.typeof(leaf).dtype for leaf in (later, first))
        if loses_values(later, first) and not jnp.issubdtype(later, jnp.integer):
            raise InputError(
                f"The network's memory starts as {first}, which cannot hold the {later} that it "
                f"gives. Make initial_memory give {later}."
            )
    return output[0] if len(output) == 1 else tuple(output), cast_like(next_memory, memory)


def after_action(network: Network, memory: PyTree[Array], action: Array) -> PyTree[Array]:
    """The memory once an action is chosen. It changes only in a network that reads its last one."""
    remember = getattr(module_of(network), "_after_action", None)
    return memory if remember is None else remember(memory, action)


def unroll(
    network: Network,
    read: Callable[..., PyTree[Array]],
    obs: PyTree[Array],
    memory: PyTree[Array],
    ended: Bool[Array, " step"],
    *others: PyTree[Array],
    actions: Array | None = None,
) -> PyTree[Array]:
    """`read(output, obs, *others)` at each step of one env, replayed from `memory`.

    The memory starts anew after each step that `ended`. Outputs go to `read` and are not returned,
    because some distributions cannot leave a loop.

    A plain network may split itself into `unroll(obs, memory, ended) -> features` and
    `head(feature)`. Only its recurrence then has to run step by step. One that reads its last
    action must be given the `actions` that were taken.
    """
    ready = ready_to_act(network, None)
    if hasattr(ready, "unroll") and hasattr(ready, "head"):
        features = ready.unroll(obs, memory, ended)
        return jax.vmap(lambda x, *rest: read(ready.head(x), *rest))(features, obs, *others)

    bound = ready if isinstance(ready, Bound) else Bound(ready, None)
    if isinstance(module := bound.network, AbstractReplayed):
        outputs, state = module._replay(obs, memory, ended, actions, eqx.nn.State(module))
        bound.network = with_state(module, state)
        return jax.vmap(read)(outputs, obs, *others)

    def step(carry: Any, inputs: Any) -> Any:
        (memory, statistics, key), (ended, action, obs, *others) = carry, inputs
        now = Bound(with_statistics(bound.network, statistics), key, bound.inference)
        output, memory = forward(now, obs, memory)
        memory = memory if action is None else after_action(now, memory, action)
        memory = select(ended, initial_memory(ready), memory)
        return (memory, statistics_of(now.network), now.key), read(output, obs, *others)

    start = (memory, statistics_of(bound.network), bound.key)
    inputs = (ended, actions, obs, *others)
    (_, statistics, bound.key), results = jax.lax.scan(step, start, inputs)
    bound.network = with_statistics(bound.network, statistics)
    return results
