"""Which parts of a network are trained."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
from jaxtyping import PyTree

from eqxrl.blocks.statistics import indices_of, is_index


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


def is_frozen(node: Any) -> bool:
    return isinstance(node, Frozen)


def is_untrained(node: Any) -> bool:
    return is_frozen(node) or is_index(node)


def split_weights(network: PyTree) -> tuple[PyTree, PyTree]:
    """The arrays that an optimiser changes, and all the rest, for `eqx.combine`."""
    return eqx.partition(network, eqx.is_inexact_array, is_leaf=is_untrained)
