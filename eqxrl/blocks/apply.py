"""The one way in which a network is called.

It follows Equinox's conventions. A call that takes `key` is given one. A network with stateful
layers takes their state after its inputs, and gives it back last. Either is also given `inference`,
if it takes that. A network with neither is plain, and is called as it is.
"""

import abc
import contextlib
import functools
import inspect
import logging
from collections.abc import Callable, Collection
from typing import Any, TypeAlias, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, PRNGKeyArray, PyTree

from eqxrl.blocks.loops import spare_keys
from eqxrl.errors import InputError
from eqxrl.trees import Packed, cast_like, inputs_read, loses_values, select

Network: TypeAlias = Callable[..., Any]
"""An Equinox module that is written for one observation, or a `Learner`'s network."""


Statistics = dict[str, PyTree[Array]]
"""The state of a network's layers, by the names of their indices. Most networks have none."""


class AbstractWrapper(eqx.Module):
    """Changes what a network is given or gives, and leaves its key and state to `Bound`."""

    network: eqx.AbstractVar[Any]

    @abc.abstractmethod
    def run(
        self, bind: Callable[[Any], "Bound"], obs: PyTree[Array], *others: Any
    ) -> tuple[Any, Any]:
        """The output, and this wrapper with the statistics that the call leaves."""

    def __call__(self, *inputs: Any, key: PRNGKeyArray | None = None) -> Any:
        return Bound(self, key)(*inputs)


class Bound:
    """A network that is called like a plain one: this gives it keys, and keeps its statistics.

    It changes as it is called, so each is made and used up within one row of a batch.
    """

    def __init__(self, network: Any, key: PRNGKeyArray | None, inference: bool = False) -> None:
        self.network, self.key, self.inference = network, key, inference

    def __call__(self, *inputs: Any) -> Any:
        key = None
        if self.key is not None:
            self.key, key = jax.random.split(self.key)
        if isinstance(self.network, AbstractWrapper):
            bind = functools.partial(Bound, key=key, inference=self.inference)
            output, self.network = self.network.run(bind, *inputs)
        elif key is None and takes_key(self.network):
            output, self.network = self._run_without_noise(inputs)
        else:
            output, self.network = self._run(self.network, inputs, key)
        return output

    def _run(self, network: Any, inputs: Any, key: PRNGKeyArray | None) -> tuple[Any, Any]:
        if is_plain(network):
            return network(*inputs), network
        taken = _parameters(network)
        options: dict[str, Any] = {"key": key, "inference": self.inference}
        options = {name: value for name, value in options.items() if name in taken}
        if not indices_of(network):
            return network(*inputs, **options), network
        if "state" in taken:
            *outputs, state = network(*inputs, state=eqx.nn.State(network), **options)
        else:
            *outputs, state = network(*inputs, eqx.nn.State(network), **options)
        return outputs[0] if len(outputs) == 1 else tuple(outputs), with_state(network, state)

    def _run_without_noise(self, inputs: Any) -> tuple[Any, Any]:
        """`key=None` turns noisy layers off. Many networks split their key whatever their mode."""
        with contextlib.suppress(Exception):  # any other fault comes again
            return self._run(self.network, inputs, None)
        network = muted(self.network)
        if depends_on_key(lambda key: self._run(network, inputs, key)[0]):
            logging.getLogger("eqxrl").warning(
                f"{type(network).__name__} is random in inference mode, and cannot be called with "
                "key=None. So greedy actions and values keep one fixed draw of its noise."
            )
        return self._run(network, inputs, jax.random.key(0))[0], self.network


def module_of(network: Any) -> Any:
    if isinstance(network, Bound):
        return network.network
    return network.unpack() if isinstance(network, Packed) else network


def _parameters(network: Any) -> Collection[str]:
    if isinstance(network, AbstractWrapper):
        return _parameters(network.network)
    if isinstance(network, Frozen):
        return _parameters(network.module)
    parameters = inspect.signature(network).parameters.values() if callable(network) else ()
    names = {each.name for each in parameters if each.kind is not each.VAR_POSITIONAL}
    # A default layer takes a key whatever its settings, and says whether it has any use for it.
    return names if getattr(network, "_uses_key", True) else names - {"key"}


def takes_key(network: Any) -> bool:
    return "key" in _parameters(module_of(network))


def is_plain(network: Network) -> bool:
    """Whether it takes no key and has no state, and so is the same in training as in acting."""
    network = module_of(network)
    return not takes_key(network) and not indices_of(network)


def in_inference(network: Any) -> Any:
    network = module_of(network)
    return network if is_plain(network) else eqx.nn.inference_mode(network)


def ready_to_act(network: Any, key: PRNGKeyArray | None) -> Any:
    if isinstance(network, Bound):  # its mode is settled
        return network
    network = self_contained(module_of(network))
    return network if is_plain(network) else Bound(in_inference(network), key, inference=True)


def keys_for(network: Any, key: PRNGKeyArray | None, shape: tuple[int, ...]) -> Array | None:
    """A key for each of `shape` calls, if the network takes any."""
    return spare_keys(key, shape) if key is not None and takes_key(network) else None


def _call(network: Callable[..., Any], *inputs: Any) -> Any:
    return network(*inputs)


def apply(
    network: Network,
    *batches: PyTree[Array],
    key: PRNGKeyArray | None = None,
    through: Callable[..., PyTree[Array]] = _call,
    shared: bool = False,
) -> PyTree[Array]:
    """A network's outputs for a batch, as in acting: running statistics, and no dropout.

    Args:
        network: A module, or a `Learner`'s network.
        batches: Its inputs, each with a leading axis of samples.
        key: For noisy layers, which are off without one. Each sample gets its own.
        through: Is called as `through(network, *row)` in place of `network(*row)`, with a network
            that needs no key or state. Read a distribution there, since some cannot leave `vmap`.
        shared: All samples get one key, so that noise is drawn only once.
    """

    def on_row(key: PRNGKeyArray | None, *row: PyTree[Array]) -> PyTree[Array]:
        return through(ready_to_act(network, key), *row)

    return _over_rows(on_row, network, batches, key, shared, out_axes=0)


def apply_in_training(
    network: Network,
    *batches: PyTree[Array],
    key: PRNGKeyArray | None,
    through: Callable[..., PyTree[Array]] = _call,
    shared: bool = False,
) -> tuple[PyTree[Array], Statistics]:
    """Like `apply`, with dropout and the batch's own statistics. This is the call for a loss.

    It also gives the network's new statistics. A loss adds that dict to its metrics, from where
    `Learner.update` takes them.
    """
    network = self_contained(module_of(network))
    if is_plain(network):
        return apply(network, *batches, through=through), {}

    def on_row(key: PRNGKeyArray | None, *row: PyTree[Array]) -> tuple[PyTree[Array], Statistics]:
        bound = Bound(network, key)
        return through(bound, *row), statistics_of(bound.network)

    return _over_rows(on_row, network, batches, key, shared, out_axes=(0, None))


def _over_rows(
    on_row: Callable[..., Any],
    network: Network,
    batches: tuple[PyTree[Array], ...],
    key: PRNGKeyArray | None,
    shared: bool,
    out_axes: Any,
) -> Any:
    keys = keys_for(network, key, () if shared else (len(jax.tree.leaves(batches)[0]),))
    in_axes = (None if shared else 0, *[0] * len(batches))
    try:
        return jax.vmap(on_row, in_axes, out_axes, axis_name="batch")(keys, *batches)
    except NameError as error:
        if "unbound axis name" not in str(error):
            raise
        raise InputError('A layer that reads its batch must have axis_name="batch".') from error


# MERGED
# The state of stateful layers, such as `BatchNorm`'s running statistics.
#
# Equinox keeps it beside a network. Here it stays inside, as the `init` of each `StateIndex`, so
# that whatever saves, copies or syncs a network takes its statistics along.

Module = TypeVar("Module")


def is_index(node: Any) -> bool:
    return isinstance(node, eqx.nn.StateIndex)


def indices_of(network: PyTree) -> list[Any]:
    return list(filter(is_index, jax.tree.leaves(network, is_index)))


def statistics_of(network: PyTree) -> Statistics:
    return {index.marker: index.init for index in indices_of(network)}


def with_statistics(network: Module, statistics: Statistics) -> Module:
    """`network`, holding those of these statistics that it has an index for."""

    def put(node: Any) -> Any:
        if not is_index(node) or node.marker not in statistics:
            return node
        return eqx.tree_at(lambda index: index.init, node, statistics[node.marker])

    return jax.tree.map(put, network, is_leaf=is_index) if statistics else network


def with_state(network: Module, state: eqx.nn.State) -> Module:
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


# MERGED
# Which parts of a network are trained.


class Frozen(eqx.nn.StatefulLayer):
    """A module that is called like the one it holds, and never trained.

    No optimiser sees its weights, so not even weight decay touches them. It is always in
    inference mode, so its statistics stay as they are. Gradients pass to its inputs, but not to
    its weights.
    """

    module: Callable[..., Any]

    def __init__(self, module: Callable[..., Any]) -> None:
        self.module = module

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        arrays, others = eqx.partition(self.module, eqx.is_array)
        module = eqx.combine(jax.lax.stop_gradient(arrays), others)
        kwargs |= {"inference": True} if "inference" in kwargs else {}
        return eqx.nn.inference_mode(module)(*args, **kwargs)

    def is_stateful(self) -> bool:
        return bool(indices_of(self.module))


def unfrozen_paths(arrays: dict[str, Any]) -> dict[str, Any]:
    """Arrays under the paths that they would have in the same network with nothing frozen."""
    return {f"/{path}".replace("/module/", "/")[1:]: array for path, array in arrays.items()}


def unfrozen(tree: PyTree) -> PyTree:
    """`tree` with each `Frozen` replaced by its module, so that paths tell nothing of freezing."""

    def is_wrapper(node: Any) -> bool:
        return type(node) is Frozen

    return jax.tree.map(
        lambda x: unfrozen(x.module) if is_wrapper(x) else x, tree, is_leaf=is_wrapper
    )


def is_frozen(node: Any) -> bool:
    return isinstance(node, Frozen)


def is_untrained(node: Any) -> bool:
    return is_frozen(node) or is_index(node)


def split_weights(network: PyTree) -> tuple[PyTree, PyTree]:
    """The arrays that an optimiser changes, and all the rest, for `eqx.combine`."""
    return eqx.partition(network, eqx.is_inexact_array, is_leaf=is_untrained)


# MERGED
# Whether a network is random, and how its noise is turned off.


def muted(network: PyTree) -> PyTree:
    """The network with every field named `muted` set, for noisy layers that get a key anyway."""

    def mute(path: Any, leaf: Any) -> Any:
        return True if path[-1:] == (jax.tree_util.GetAttrKey("muted"),) else leaf

    return jax.tree.map_with_path(mute, network)


def depends_on_key(function: Callable[[PRNGKeyArray], PyTree]) -> bool:
    """Whether its key reaches what it gives. Many networks take one, and only hand it on."""
    return inputs_read(lambda key: eqx.filter(function(key), eqx.is_array), jax.random.key(0))[-1]


# MERGED
# Run a network with or without a memory.
#
# A recurrent network has an `initial_memory()` method, is called as `network(obs, memory)`, and
# gives
# its next memory as the last entry of a tuple.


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
