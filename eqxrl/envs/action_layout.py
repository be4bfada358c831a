"""From the one array that agents act in to an element of the space that an env declares."""

import dataclasses
import itertools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree, Shaped

from eqxrl.envs.spaces import MultiDiscrete, start_of


class Part(NamedTuple):
    """One array of an env's action.

    Attributes:
        dtype: What a Python env takes.
        bounds: Those of a box of float64, flattened. As a float32, 0.1 is above 0.1.
    """

    shape: tuple[int, ...]
    dtype: str | None = None
    bounds: tuple[tuple[float, ...], tuple[float, ...]] | None = None

    def to_numpy(self, action: Shaped[Array, "..."]) -> Any:
        array = np.array(action, self.dtype)
        if self.bounds:
            np.clip(array, *np.reshape(self.bounds, (2, *self.shape)), out=array)
        # A single integer is a scalar, since an env may look it up in a dict.
        return array if array.dtype.kind == "f" else array[()]


@dataclasses.dataclass(frozen=True)
class ActionLayout:
    """Calling it cuts an agent's action into the env's parts.

    Attributes:
        structure: The tuples and dicts that hold the parts.
        choices: Where an agent's action is one index into all the combinations of these.
    """

    structure: Any
    parts: tuple[Part, ...]
    choices: MultiDiscrete | None = None

    @staticmethod
    def of(parts: PyTree[Part], choices: MultiDiscrete | None = None) -> "ActionLayout":
        leaves, structure = jax.tree.flatten(parts, lambda node: isinstance(node, Part))
        return ActionLayout(structure, tuple(leaves), choices)

    def __call__(self, action: Any) -> PyTree[Array]:
        """An action that is laid out already stays as it is."""
        leaves, structure = jax.tree.flatten(action)
        shapes = [part.shape for part in self.parts]
        if structure == self.structure and list(map(np.shape, leaves)) == shapes:
            return action
        if self.choices:
            return jnp.stack(jnp.unravel_index(action, self.choices.nvec)) + start_of(self.choices)
        flat, ends = action.ravel(), list(itertools.accumulate(map(math.prod, shapes)))
        pieces = zip(itertools.pairwise([0, *ends]), shapes, strict=True)
        return self.structure.unflatten([flat[a:b].reshape(shape) for (a, b), shape in pieces])

    def to_numpy(self, action: PyTree[Array]) -> PyTree:
        """An action that is laid out, as Gymnasium's spaces contain it."""
        pairs = zip(self.parts, jax.tree.leaves(action), strict=True)
        return self.structure.unflatten([part.to_numpy(leaf) for part, leaf in pairs])
