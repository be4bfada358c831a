"""The one way in which a network is called.

It follows Equinox's conventions. A call that takes `key` is given one. A network with stateful
layers takes their state after its inputs, and gives it back last. A network with neither is
plain, and is called as it is.
"""

import abc
import inspect
from collections.abc import Callable
from typing import Any, TypeAlias

import equinox as eqx
import jax
from jaxtyping import Array, PRNGKeyArray, PyTree

from eqxrl.blocks.frozen import Frozen
from eqxrl.blocks.randomness import spare_keys
from eqxrl.blocks.statistics import Statistics, indices_of, statistics_of, with_state
from eqxrl.trees import Packed

Network: TypeAlias = Callable[..., Any]
"""An Equinox module that is written for one observation, or a `Learner`'s network."""


class AbstractWrapper(eqx.Module):
    """Changes what a network is given or gives, and leaves its key and state to `Bound`."""

    network: eqx.AbstractVar[Any]

    @abc.abstractmethod
    def run(self, *inputs: Any, key: PRNGKeyArray | None) -> tuple[Any, Any]:
        """The output, and this wrapper with the statistics that the call leaves."""

    def __call__(self, *inputs: Any, key: PRNGKeyArray | None = None) -> Any:
        return self.run(*inputs, key=key)[0]


class Bound:
    """A network that is called like a plain one: this gives it keys, and keeps its statistics.

    It changes as it is called, so each is made and used up within one row of a batch.
    """

    def __init__(self, network: Any, key: PRNGKeyArray | None) -> None:
        self.network, self.key = network, key

    def __call__(self, *inputs: Any) -> Any:
        key = None
        if self.key is not None:
            self.key, key = jax.random.split(self.key)
        if isinstance(self.network, AbstractWrapper):
            output, self.network = self.network.run(*inputs, key=key)
        elif key is None and takes_key(self.network):
            output, self.network = _run_without_noise(self.network, inputs)
        else:
            output, self.network = _run(self.network, inputs, key)
        return output


def _run(network: Any, inputs: tuple[Any, ...], key: PRNGKeyArray | None) -> tuple[Any, Any]:
    options = {"key": key} if takes_key(network) else {}
    if not indices_of(network):
        return network(*inputs, **options), network
    *outputs, state = network(*inputs, eqx.nn.State(network), **options)
    return outputs[0] if len(outputs) == 1 else tuple(outputs), with_state(network, state)


def _run_without_noise(network: Any, inputs: tuple[Any, ...]) -> tuple[Any, Any]:
    """`key=None` turns noisy layers off. Many networks split their key whatever their mode."""
    try:
        return _run(network, inputs, None)
    except Exception:  # any other fault comes again
        return _run(network, inputs, jax.random.key(0))


def module_of(network: Any) -> Any:
    if isinstance(network, Bound):
        return network.network
    return network.unpack() if isinstance(network, Packed) else network


def takes_key(network: Any) -> bool:
    network = module_of(network)
    if isinstance(network, AbstractWrapper):
        return takes_key(network.network)
    if isinstance(network, Frozen):
        return takes_key(network.module)
    # A default network takes one whatever its settings, and says whether it has any use for it.
    has_use = callable(network) and getattr(network, "_uses_key", True)
    return has_use and "key" in inspect.signature(network).parameters


def is_plain(network: Network) -> bool:
    """Whether it takes no key and has no state, and so is the same in training as in acting."""
    network = module_of(network)
    return not takes_key(network) and not indices_of(network)


def in_inference(network: Any) -> Any:
    network = module_of(network)
    return network if is_plain(network) else eqx.nn.inference_mode(network)


def ready_to_act(network: Any, key: PRNGKeyArray | None) -> Callable[..., Any]:
    if isinstance(network, Bound):  # its mode is settled
        return network
    network = module_of(network)
    return network if is_plain(network) else Bound(eqx.nn.inference_mode(network), key)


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
    network = module_of(network)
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
    return jax.vmap(on_row, in_axes, out_axes, axis_name="batch")(keys, *batches)
