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
from typing import Any, TypeAlias

import equinox as eqx
import jax
from jaxtyping import Array, PRNGKeyArray, PyTree

from eqxrl.blocks.frozen import Frozen
from eqxrl.blocks.noise import depends_on_key, muted
from eqxrl.blocks.randomness import spare_keys
from eqxrl.blocks.statistics import (
    Statistics,
    indices_of,
    self_contained,
    statistics_of,
    with_state,
)
from eqxrl.errors import InputError
from eqxrl.trees import Packed

Network: TypeAlias = Callable[..., Any]
"""An Equinox module that is written for one observation, or a `Learner`'s network."""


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
