"""Read the spaces of Gymnasium, gymnax and their look-alikes, without importing any of them."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import Tracer
from jaxtyping import PyTree

from eqxrl.envs.spaces import (
    ActionLayout,
    Box,
    Discrete,
    MultiDiscrete,
    Part,
    Space,
    sizes_of,
    start_of,
)
from eqxrl.errors import InputError

_MOST_CHOICES = 2**16
_CONTAINERS = ("Tuple", "Dict")
_OF_VARYING_SIZE = ("Text", "Graph", "Sequence", "OneOf")
_KINDS = ("Discrete", "MultiDiscrete", "MultiBinary", "Box", *_CONTAINERS, *_OF_VARYING_SIZE)


class Actions(NamedTuple):
    """A space that agents can act in, and the way from its elements to those that the env takes."""

    space: PyTree[Space]
    convert: ActionLayout


def read_actions(declared: Any) -> Actions:
    """Further axes are joined into one vector, and so are parts, unless their kinds are mixed."""
    parts, structure = jax.tree.flatten(unpacked(declared), is_leaf=_is_own)
    read = [_read_action(part) for part in parts]
    layout = ActionLayout(structure, tuple(Part(shape) for _, shape in read))
    if jax.tree_util.treedef_is_leaf(structure) and parts:
        return Actions(read[0][0], layout)

    boxes = [space for space, _ in read if isinstance(space, Box)]
    if not read:
        raise _refusal("action", declared, "It must have at least one part.")
    if 0 < len(boxes) < len(read):
        return Actions(structure.unflatten(space for space, _ in read), layout)
    if boxes:
        return Actions(_joined_boxes(boxes), layout)
    spaces: list[Any] = [space for space, _ in read]
    sizes, starts = np.hstack(list(map(sizes_of, spaces))), np.hstack(list(map(start_of, spaces)))
    return Actions(MultiDiscrete(sizes, starts), layout)


def hosted_layout(declared: Any) -> ActionLayout:
    """With the dtypes that a Python env takes."""

    def part(space: Any) -> Part:
        shape, dtype = _read(space, "action")[1], np.dtype(space.dtype)
        if dtype != np.float64:
            return Part(shape, dtype.name)
        low, high = (tuple(np.ravel(bound).tolist()) for bound in (space.low, space.high))
        return Part(shape, dtype.name, (low, high))

    return ActionLayout.of(jax.tree.map(part, unpacked(declared)))


def read_observations(declared: Any) -> PyTree[Space]:
    """A space for each leaf of an observation. Bits, and grids of categories, are integer boxes."""

    def read(part: Any) -> Space:
        space, shape = _read(part, "observation")
        if kind_of(part) == "MultiBinary":
            return Box(0, 1, shape, np.int8)
        if isinstance(space, MultiDiscrete) and shape != space.shape:
            low, high = start_of(space), start_of(space) + space.nvec - 1
            return Box(low.reshape(shape), high.reshape(shape), shape, np.int32)
        return space

    return jax.tree.map(read, unpacked(declared), is_leaf=_is_own)


def unpacked(declared: Any) -> PyTree:
    """`declared`, with tuples and dicts in place of its `Tuple` and `Dict` spaces."""
    entries = declared.spaces if kind_of(declared) in _CONTAINERS else declared
    if isinstance(entries, Mapping):
        return {name: unpacked(entry) for name, entry in entries.items()}
    if isinstance(entries, list | tuple):
        return tuple(map(unpacked, entries))
    return declared


def kind_of(space: Any) -> str | None:
    """Gymnasium's name for it. Attributes alone mislead: a `MultiBinary` has an `n` too."""
    for each in type(space).__mro__:
        if each.__name__ in _KINDS:
            return each.__name__
    if hasattr(space, "nvec"):
        return "MultiDiscrete"
    if hasattr(space, "n"):
        return None if getattr(space, "shape", ()) else "Discrete"
    if hasattr(space, "low") and hasattr(space, "high"):
        return "Box"
    return "Tuple" if isinstance(getattr(space, "spaces", None), list | tuple | Mapping) else None


def _read_action(part: Any) -> tuple[Space, tuple[int, ...]]:
    space, shape = _read(part, "action")
    if not isinstance(space, Box) or _is_own(part):
        return space, shape
    if jnp.issubdtype(space.dtype, jnp.floating):
        return Box(space.low, space.high, shape), shape  # networks give float32
    if any(isinstance(bound, Tracer) for bound in (space.low, space.high)):
        raise _refusal("action", part, "The bounds of integers must be fixed. Use MultiDiscrete.")
    low, high = (
        np.broadcast_to(np.asarray(x, float), shape).ravel() for x in (part.low, part.high)
    )
    if not (high - low < _MOST_CHOICES).all():
        raise _refusal("action", part, f"An integer may have at most {_MOST_CHOICES:,} values.")
    sizes, low = (high - low + 1).astype(int), low.astype(int)
    return (MultiDiscrete(sizes, low) if shape else Discrete(sizes[0], low[0])), shape


def _read(part: Any, role: str) -> tuple[Space, tuple[int, ...]]:
    """The space, and the shape of the env's own elements."""
    if _is_own(part):
        return part, part.shape
    kind, start = kind_of(part), getattr(part, "start", None)
    start = 0 if start is None else start
    if kind == "Discrete" and hasattr(part, "n"):
        return Discrete(part.n, start), ()
    if kind == "MultiBinary":
        shape = _as_shape(part.n)
        return MultiDiscrete([2] * math.prod(shape)), shape
    sizes = getattr(part, "nvec", getattr(part, "num_categories", None))  # the second is JaxMARL's
    if kind == "MultiDiscrete" and sizes is not None:
        sizes, start = np.asarray(sizes), np.broadcast_to(start, np.shape(sizes))
        return MultiDiscrete(sizes.ravel(), start.ravel()), sizes.shape
    if kind == "Box" and hasattr(part, "low"):
        shape, dtype = getattr(part, "shape", None), getattr(part, "dtype", np.float32)
        shape = None if shape is None else _as_shape(shape)
        box = Box(part.low, part.high, shape, jax.dtypes.canonicalize_dtype(dtype))
        return box, box.shape
    allowed = "Discrete, MultiDiscrete, MultiBinary, Box, and a Tuple or Dict of those"
    raise _refusal(role, part, f"Allowed: {allowed}.")


def _joined_boxes(boxes: list[Box]) -> Box:
    xp: Any = jnp if any(isinstance(x, Tracer) for x in jax.tree.leaves(boxes)) else np
    low = xp.concatenate([xp.broadcast_to(box.low, box.shape).ravel() for box in boxes])
    high = xp.concatenate([xp.broadcast_to(box.high, box.shape).ravel() for box in boxes])
    return Box(low, high)


def _as_shape(size: Any) -> tuple[int, ...]:
    return tuple(map(int, np.ravel(size)))


def _is_own(node: Any) -> bool:
    return isinstance(node, Space)


def _refusal(role: str, space: Any, advice: str) -> InputError:
    name, text = type(space).__name__, repr(space)
    return InputError(f"Its {role} space has {text if name in text else name}. {advice}")
