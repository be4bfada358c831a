"""How any network is called: on a batch, in a loss, on one observation, and along an episode.

This is all that a network can say of itself, and the first two are Equinox's conventions:

- A call that takes `key` is given one, and one that takes `inference` is told its mode. A module
  that has no use for its key says so with the attribute `uses_key = False`.
- With stateful layers, a call takes their state after its inputs, and gives it back last.
- A recurrent network has a method `initial_memory()`. It is called as `network(obs, memory)`, and
  gives its next memory last. One that can run many steps at once is an `AbstractRecurrent`.
- A part that is not to be trained is wrapped in `Frozen`.

A network with no key and no state is plain, and is called as it is.
"""

import abc
import contextlib
import copy
import dataclasses
import inspect
import logging
from collections.abc import Callable
from typing import Any, TypeAlias, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, PRNGKeyArray, PyTree

from eqxrl.blocks.collectives import DEVICES, device_count
from eqxrl.blocks.loops import spare_keys
from eqxrl.errors import InputError
from eqxrl.trees import Packed, cast_like, inputs_read, loses_values, select

Network: TypeAlias = Callable[..., Any]
"""An Equinox module that is written for one observation, or a `Learner`'s network."""

Statistics = dict[str, PyTree[Array]]
"""The state of a network's layers, by the names of their indices. Most networks have none."""

Module = TypeVar("Module")

# The one entry of `Statistics` where none changed. It shows that a loss has passed them on.
HAS_STATISTICS = "has_statistics"


def apply(
    network: Network,
    *batches: PyTree[Array],
    key: PRNGKeyArray | None = None,
    through: Callable[..., PyTree[Array]] | None = None,
    shared: bool = False,
) -> PyTree[Array]:
    """A network's outputs for a batch, in inference mode: running statistics, and no dropout.

    A network that cannot be called with `key=None` gets a fixed key when none is given, with every
    field named `muted` set to true. A warning says so if that key still affects the output.

    Args:
        network: A module, or a `Learner`'s network.
        batches: Its inputs, each with a leading axis of samples.
        key: For noisy layers, which are off without one. Each sample gets its own.
        through: A function to call as `through(network, *row)` instead of `network(*row)`. Inside
            it, call the network, its methods and its layers with their inputs alone. Each gets
            its key, mode and state unless you pass your own. A method gets the state if it has a
            parameter named `state`, or if the call leaves out its last argument. If there are keys
            or state to pass, `network` is a proxy there, so do anything that needs a pytree, such
            as a weight penalty, outside. Read a distribution inside, as some cannot leave `vmap`.
        shared: All samples get one key, so that noise is drawn only once.
    """
    is_random = _is_random(network, through)

    def on_row(key: PRNGKeyArray | None, *row: PyTree[Array]) -> PyTree[Array]:
        ready = ready_to_act(network, key, always_bind=is_random)
        return through(ready, *row) if through else ready(*row)

    return _over_rows(on_row, batches, key if is_random else None, shared, out_axes=0)


def apply_in_training(
    network: Network,
    *batches: PyTree[Array],
    key: PRNGKeyArray | None,
    through: Callable[..., PyTree[Array]] | None = None,
    shared: bool = False,
) -> tuple[PyTree[Array], Statistics]:
    """Like `apply`, but with dropout and the batch's own statistics. Use this in a loss.

    It also returns the new statistics of the stateful layers that it passed through. Add that dict
    to the loss's metrics, where `Learner.update` finds it.

    ```python
    loss, metrics = super().compute_loss(network, batch, key)
    reward, statistics = apply_in_training(
        network, batch.obs, key=key, through=lambda network, obs: network.predict_reward(obs)
    )
    return loss + ((reward - batch.reward) ** 2).mean(), statistics | metrics
    ```

    If two passes share a layer, the later entry in the dict wins. So `statistics | metrics` keeps
    the statistics from the agent's own loss.
    """
    network = self_contained(module_of(network))
    is_random, is_stateful = _is_random(network, through), bool(indices_of(network))
    if not is_random and not is_stateful:
        return apply(network, *batches, through=through), {}
    if device_count() > 1:
        network = jax.tree.map(_over_all_devices, network, is_leaf=_is_batch_norm)

    def on_row(key: PRNGKeyArray | None, *row: PyTree[Array]) -> tuple[PyTree[Array], Statistics]:
        context = _Context(key, inference=False)
        bound = _Bound(network, context)
        output = through(bound, *row) if through else bound(*row)
        return output, context.statistics or ({HAS_STATISTICS: ()} if is_stateful else {})

    return _over_rows(on_row, batches, key if is_random else None, shared, out_axes=(0, None))


def forward(
    network: Network, obs: PyTree[Array], memory: PyTree[Array], key: PRNGKeyArray | None = None
) -> tuple[Any, PyTree[Array]]:
    """A network's output for one observation, and its next memory, as a pair.

    The network is in inference mode, and `key` is for noisy layers.
    """
    network = ready_to_act(network, key)
    if memory is None:
        return network(obs), None
    output, next_memory = split_last(network(obs, memory))
    for later, first in zip(*map(jax.tree.leaves, (next_memory, memory)), strict=False):
        later, first = (jax.typeof(leaf).dtype for leaf in (later, first))
        if loses_values(later, first) and not jnp.issubdtype(later, jnp.integer):
            raise InputError(
                f"The network's memory starts as {first}, which cannot hold the {later} that it "
                f"gives. Make initial_memory give {later}."
            )
    return output, cast_like(next_memory, memory)


def unroll(
    network: Network,
    read: Callable[..., PyTree[Array]],
    obs: PyTree[Array],
    memory: PyTree[Array],
    ended: Bool[Array, " step"],
    *others: PyTree[Array],
    actions: Array | None = None,
) -> PyTree[Array]:
    """`read(output, obs, *others)` at each step of one env, starting from `memory`.

    The memory starts anew after each step that `ended`. Outputs go to `read` and are not returned,
    because some distributions cannot leave a loop. A network that reads its last action must be
    given the `actions` that were taken.
    """
    bound = ready_to_act(network, None, always_bind=True)
    module, context = module_of(bound), bound._context
    if _unrolls_itself(module):
        features = bound.unroll(obs, memory, ended, actions)
        return jax.vmap(lambda x, *rest: read(module.head(x), *rest))(features, obs, *others)

    changed: set[str] = set()

    def step(carry: Any, inputs: Any) -> Any:
        (memory, statistics, key), (ended, action, obs, *others) = carry, inputs
        now = _Context(key, context.inference)
        output, memory = forward(_Bound(with_statistics(module, statistics), now), obs, memory)
        memory = memory if action is None else after_action(module, memory, action)
        memory = select(ended, initial_memory(module), memory)
        changed.update(now.statistics)
        return (memory, statistics | now.statistics, now.key), read(output, obs, *others)

    start = (memory, statistics_of(module), context.key)
    (_, statistics, context.key), results = jax.lax.scan(
        step, start, (ended, actions, obs, *others)
    )
    context.statistics |= {name: statistics[name] for name in changed}
    return results


def split_last(outputs: Any) -> tuple[Any, Any]:
    """An output and the memory or state after it. `(a, b, last)` is read as `((a, b), last)`."""
    *output, last = outputs
    return output[0] if len(output) == 1 else tuple(output), last


def _over_rows(
    on_row: Callable[..., Any],
    batches: tuple[PyTree[Array], ...],
    key: PRNGKeyArray | None,
    shared: bool,
    out_axes: Any,
) -> Any:
    if key is not None:
        key = spare_keys(key, () if shared else (len(jax.tree.leaves(batches)[0]),))
    in_axes = (None if shared else 0, *[0] * len(batches))
    try:
        return jax.vmap(on_row, in_axes, out_axes, axis_name="batch")(key, *batches)
    except NameError as error:
        if "unbound axis name" not in str(error):
            raise
        raise InputError('A layer that reads its batch must have axis_name="batch".') from error


# Memory.


class AbstractRecurrent(eqx.Module):
    """A recurrent network that can run all the steps of an env at once, which is faster.

    Implement `initial_memory`, `unroll` and `head`. At each step, `head` of the features from
    `unroll` must equal the output of calling the network. If `__call__` takes a `key` or a `state`
    and `unroll` does not, the network is run step by step.
    """

    @abc.abstractmethod
    def initial_memory(self) -> PyTree[Array]:
        """The memory at an episode's start."""

    @abc.abstractmethod
    def unroll(
        self, obs: PyTree[Array], memory: Any, ended: Bool[Array, " step"], actions: Array | None
    ) -> PyTree[Array]:
        """The features of all the steps of one env. The memory resets after each that `ended`.

        Only PQN passes `actions`. This method may take `key` and `state`, as `__call__` does.
        """

    @abc.abstractmethod
    def head(self, features: Any) -> Any:
        """The network's output, without its memory, from the features of one step."""

    def after_action(self, memory: Any, action: PyTree[Array]) -> PyTree[Array]:
        """The memory once an action is chosen. In PQN, override this to read the last action."""
        return memory


def initial_memory(network: Network | None) -> PyTree[Array]:
    """The memory at an episode's start, or `None` for a network that has none."""
    module = module_of(network)
    if hasattr(module, "initial_memory"):
        memory = module.initial_memory()
        return cast_like(memory, memory)
    return initial_memory(module.module) if isinstance(module, Frozen) else None


def after_action(network: Network, memory: PyTree[Array], action: PyTree[Array]) -> PyTree[Array]:
    """The memory once an action is chosen. It changes only in a network that reads its last one."""
    module = module_of(network)
    return module.after_action(memory, action) if isinstance(module, AbstractRecurrent) else memory


def _unrolls_itself(module: Any) -> bool:
    """A subclass may have added dropout or batch norm, which its inherited `unroll` lacks."""
    if not isinstance(module, AbstractRecurrent):
        return False
    lacks_key = takes_key(module) and not takes_key(module.unroll)
    lacks_state = indices_of(module) and "state" not in _signature(module.unroll).parameters
    return not lacks_key and not lacks_state


# Keys and modes.


@dataclasses.dataclass
class _Context:
    """What the calls for one row of a batch share: a key to split, and the statistics changed."""

    key: PRNGKeyArray | None
    inference: bool
    statistics: Statistics = dataclasses.field(default_factory=dict)


class _Bound:
    """Stands in for a module or a method, and gives each call its key, mode and state.

    The module's methods and layers are bound in turn, and its other fields are as they are.
    """

    def __init__(self, module: Any, context: _Context) -> None:
        self._module, self._context = module, context

    def __call__(self, *inputs: Any, **given: Any) -> Any:
        module, context, key = module_of(self), self._context, None
        if context.key is not None:
            context.key, key = jax.random.split(context.key)

        def call(module: Any, key: PRNGKeyArray | None) -> tuple[Any, Statistics]:
            return _call(module, inputs, given, key, context.inference)

        if key is None and takes_key(module):
            output, statistics = _call_without_noise(call, module)
        else:
            output, statistics = call(module, key)
        context.statistics |= statistics
        return output

    def __getattr__(self, name: str) -> Any:
        return self._bind(getattr(self._module, name))

    def __getitem__(self, index: Any) -> Any:
        return self._bind(self._module[index])

    def _bind(self, part: Any) -> Any:
        def is_module(node: Any) -> bool:
            return isinstance(node, eqx.Module)  # as a module's methods are

        def bind(node: Any) -> Any:
            return _Bound(node, self._context) if is_module(node) else node

        return jax.tree.map(bind, part, is_leaf=is_module)


def _call(
    module: Any, inputs: Any, given: dict[str, Any], key: PRNGKeyArray | None, inference: bool
) -> tuple[Any, Statistics]:
    """The module's output and the statistics that it changed. What is `given` is not replaced."""
    if is_plain(module):
        return module(*inputs, **given), {}
    signature = _signature(module)
    filled = signature.bind_partial(*inputs, **given).arguments
    unfilled = {name: x for name, x in signature.parameters.items() if name not in filled}
    options = dict(given)
    if "key" in unfilled and takes_key(module):
        options["key"] = key
    if "inference" in unfilled:
        options["inference"] = inference

    state, indices = eqx.nn.State(module), indices_of(module)
    before = [state.get(index) for index in indices]
    if (
        indices
        and "state" in unfilled
        and unfilled["state"].kind != inspect.Parameter.VAR_POSITIONAL
    ):
        output, state = split_last(module(*inputs, state=state, **options))
    elif indices and _has_room_for_state(module, inputs, options):
        output, state = split_last(module(*inputs, state, **options))
    else:
        return module(*inputs, **options), {}
    pairs = zip(indices, before, strict=True)
    changed = {x.marker: state.get(x) for x, old in pairs if state.get(x) is not old}
    return output, changed


def _has_room_for_state(module: Any, inputs: Any, options: dict[str, Any]) -> bool:
    """Whether it takes one more input. A method's optional one is for something else."""

    def accepts(*inputs: Any) -> bool:
        with contextlib.suppress(TypeError):
            return bool(_signature(module).bind(*inputs, **options))
        return False

    is_method = hasattr(module, "__self__")
    return accepts(*inputs, None) and not (is_method and accepts(*inputs))


def _call_without_noise(call: Callable[[Any, Any], Any], module: Any) -> tuple[Any, Statistics]:
    """`key=None` turns noisy layers off, but many networks split their key whatever their mode."""
    with contextlib.suppress(Exception):  # any other fault comes again
        return call(module, None)

    def mute(path: Any, leaf: Any) -> Any:
        return True if path[-1:] == (jax.tree_util.GetAttrKey("muted"),) else leaf

    muted = jax.tree.map_with_path(mute, module)
    if depends_on_key(lambda key: call(muted, key)[0]):
        logging.getLogger("eqxrl").warning(
            f"{type(getattr(module, '__self__', module)).__name__} is random in inference mode, "
            "and cannot be called with key=None. So greedy actions and values keep one fixed draw "
            "of its noise."
        )
    return call(muted, jax.random.key(0))


def depends_on_key(function: Callable[[PRNGKeyArray], PyTree]) -> bool:
    """Whether its key reaches what it gives. Many networks take one, and only hand it on."""
    return inputs_read(lambda key: eqx.filter(function(key), eqx.is_array), jax.random.key(0))[-1]


def module_of(network: Any) -> Any:
    """The Equinox module behind whatever stands for a network."""
    if isinstance(network, _Bound):
        return with_statistics(network._module, network._context.statistics)
    return network.unpack() if isinstance(network, Packed) else network


def ready_to_act(network: Any, key: PRNGKeyArray | None, *, always_bind: bool = False) -> Any:
    """The network in inference mode, to be called with no key or state."""
    if isinstance(network, _Bound):  # its mode is settled
        return network
    network = self_contained(module_of(network))
    if is_plain(network) and not always_bind:
        return network
    if not is_plain(network) or _has_random_parts(network):
        network = eqx.nn.inference_mode(network)
    return _Bound(network, _Context(key, inference=True))


def in_inference(network: Any) -> Any:
    network = module_of(network)
    return network if is_plain(network) else eqx.nn.inference_mode(network)


def is_plain(network: Network) -> bool:
    """Whether it takes no key and has no state, and so is the same in training as in acting."""
    network = module_of(network)
    return not takes_key(network) and not indices_of(network)


def takes_key(network: Any) -> bool:
    module = module_of(network)
    if isinstance(module, Frozen):
        return takes_key(module.module)
    is_taken = callable(module) and "key" in _signature(module).parameters
    return is_taken and getattr(module, "uses_key", True)


def keys_for(network: Any, key: PRNGKeyArray | None, shape: tuple[int, ...]) -> Array | None:
    """A key for each of `shape` calls, if the network takes any."""
    return spare_keys(key, shape) if key is not None and takes_key(network) else None


def _is_random(network: Any, through: Callable[..., Any] | None) -> bool:
    """Whether keys may be needed. `through` can reach more of a network than its call does."""
    return takes_key(network) or (through is not None and _has_random_parts(module_of(network)))


def _has_random_parts(module: Any) -> bool:
    """Whether it has dropout, a layer that says it `uses_key`, or a method that takes a key."""

    def is_random_layer(node: Any) -> bool:
        return isinstance(node, eqx.nn.Dropout) or getattr(node, "uses_key", False)

    methods = inspect.getmembers(type(module), inspect.isfunction)
    methods = [method for name, method in methods if not name.startswith("__")]
    if any("key" in inspect.signature(method).parameters for method in methods):
        return True
    return any(map(is_random_layer, jax.tree.leaves(module, is_random_layer)))


def _signature(module: Any) -> inspect.Signature:
    return _signature(module.module) if isinstance(module, Frozen) else inspect.signature(module)


# Statistics. Equinox keeps the state of layers beside a network. Here it stays inside, as the
# `init` of each `StateIndex`, so that whatever saves, copies or syncs a network takes it along.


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


def self_contained(network: Any) -> Any:
    """A network, or the pair from `eqx.nn.make_with_state`, with its indices named by path.

    A fresh index is named by identity, so that two networks from one factory would differ as
    pytrees, and be compiled apart.
    """
    match network:
        case tuple((module, eqx.nn.State() as state)):
            network = _with_state(module, state)
        case _:
            names = [index.marker for index in indices_of(network)]
            if all(isinstance(name, str) for name in names) and len(set(names)) == len(names):
                return network
    network = _with_state(*eqx.nn.make_with_state(lambda: network)())
    return jax.tree.map(_with_unit_variance, network, is_leaf=_is_batch_norm)


def _with_state(network: Module, state: eqx.nn.State) -> Module:
    return with_statistics(network, {x.marker: state.get(x) for x in indices_of(network)})


def _is_batch_norm(node: Any) -> bool:
    return isinstance(node, eqx.nn.BatchNorm)


def _over_all_devices(node: Any) -> Any:
    """Have a batch norm take its moments from the samples of every device."""
    if not _is_batch_norm(node) or node.axis_name != "batch":
        return node
    node = copy.copy(node)
    object.__setattr__(node, "axis_name", ("batch", DEVICES))  # a static field
    return node


def _with_unit_variance(node: Any) -> Any:
    """In mode "ema" the variance is 0 until the first update, and agents act before that."""
    if not _is_batch_norm(node) or node.ema_state_index is None:
        return node
    mean, variance = node.ema_state_index.init
    variance = jnp.where(node.ema_first_time_index.init, 1, variance)
    return with_statistics(node, {node.ema_state_index.marker: (mean, variance)})


# Parts that are not trained.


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


def unfrozen(tree: PyTree) -> PyTree:
    """`tree` with each `Frozen` replaced by its module, so that paths tell nothing of freezing."""

    def is_wrapper(node: Any) -> bool:
        return type(node) is Frozen  # a subclass may have further fields

    def unwrap(node: Any) -> Any:
        return unfrozen(node.module) if is_wrapper(node) else node

    return jax.tree.map(unwrap, tree, is_leaf=is_wrapper)


def is_frozen(node: Any) -> bool:
    return isinstance(node, Frozen)


def is_untrained(node: Any) -> bool:
    return is_frozen(node) or is_index(node)


def split_weights(network: PyTree) -> tuple[PyTree, PyTree]:
    """The arrays that an optimiser changes, and all the rest, for `eqx.combine`."""
    return eqx.partition(network, eqx.is_inexact_array, is_leaf=is_untrained)
