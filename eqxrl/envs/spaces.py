"""Spaces, the layout of an env's actions, and the entries of an observation that a network reads.

Shapes are static and bounds are leaves, so a sweep may change a bound.
"""

import copy
import dataclasses
import itertools
import math
from collections import OrderedDict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.core import Tracer
from jax.typing import DTypeLike
from jaxtyping import Array, ArrayLike, Bool, Float, Int, PyTree, Shaped

from eqxrl.errors import InputError, unknown_name
from eqxrl.settings import show
from eqxrl.trees import leaves_by_path

ALL, STATE, PRIVILEGED, MASK = "all", "state", "privileged_state", "action_mask"

Entries = tuple[str, ...] | str | None
"""Names of entries of an observation, one such name, or `all`. A nested one is `outer/inner`."""

_AS_GOOD_AS_INFINITE = 1e38  # the largest float32 is 3.4e38, which people round, and halve


class Discrete(eqx.Module):
    """One of `n` integers, counted from `start`.

    `Discrete(3)` is 0, 1 or 2, and `Discrete(3, start=-1)` is -1, 0 or 1. Network outputs and
    action masks are always indexed from 0.
    """

    n: int = eqx.field(static=True, converter=int)
    start: int = eqx.field(static=True, converter=int, default=0)

    def __check_init__(self) -> None:
        if self.n < 1:
            raise InputError(f"Discrete({self.n}): needs at least one value.")

    @property
    def shape(self) -> tuple[int, ...]:
        return ()

    @property
    def dtype(self) -> np.dtype:
        return np.dtype(np.int32)


class MultiDiscrete(eqx.Module):
    """A vector of integers, whose entry `i` has `nvec[i]` values, counted from `start[i]`.

    In `MultiDiscrete([3, 2])`, the first entry is 0, 1 or 2, and the second is 0 or 1.
    """

    nvec: tuple[int, ...] = eqx.field(static=True)
    start: tuple[int, ...] = eqx.field(static=True)

    def __init__(
        self,
        nvec: Sequence[int] | Shaped[ArrayLike, " entry"],
        start: Sequence[int] | Shaped[ArrayLike, "..."] = 0,
    ) -> None:
        sizes = np.asarray(nvec)
        if sizes.ndim != 1 or not sizes.size or sizes.min() < 1:
            raise InputError(f"MultiDiscrete({nvec}): needs a flat list of positive sizes.")
        if np.shape(start) not in ((), sizes.shape):
            raise InputError(f"MultiDiscrete({nvec}, start={start}): needs a start for each size.")
        self.nvec = tuple(map(int, sizes))
        self.start = tuple(map(int, np.broadcast_to(np.asarray(start), sizes.shape)))

    @property
    def shape(self) -> tuple[int, ...]:
        return (len(self.nvec),)

    @property
    def dtype(self) -> np.dtype:
        return np.dtype(np.int32)


_Bound: TypeAlias = "ArrayLike | Sequence[_Bound]"


class Box(eqx.Module):
    """Arrays between `low` and `high`, which broadcast to `shape` and may be infinite.

    `Box(-1, 1, (3,))` is a vector of three floats, each from -1 to 1. A bound at the largest float
    counts as infinite, because many envs write that to mean no bound.
    """

    low: Float[ArrayLike, "..."]
    high: Float[ArrayLike, "..."]
    shape: tuple[int, ...] = eqx.field(static=True)
    dtype: np.dtype = eqx.field(static=True)

    def __init__(
        self,
        low: _Bound,
        high: _Bound,
        shape: Sequence[int] | None = None,
        dtype: DTypeLike = np.float32,
    ) -> None:
        # NumPy where it can be, so that describing a space compiles nothing.
        traced = any(isinstance(x, Tracer) for x in jax.tree.leaves((low, high)))
        self.low, self.high = (_bound(x, dtype, jnp if traced else np) for x in (low, high))
        bounds_shape = np.broadcast_shapes(self.low.shape, self.high.shape)
        self.shape = bounds_shape if shape is None else tuple(map(int, shape))
        self.dtype = np.dtype(dtype)
        if not traced and not np.all(self.low <= self.high):
            raise InputError(f"Box(low={low}, high={high}): low must not be above high.")

    def stacked(self, depth: int) -> "Box":
        """This box with a new first axis of length `depth`, over which its bounds broadcast."""
        box = copy.copy(self)
        object.__setattr__(box, "shape", (depth, *self.shape))
        return box

    @property
    def is_bounded(self) -> bool:
        """Whether every bound is finite. Traced bounds are assumed to be finite."""
        known = [np.asarray(x) for x in (self.low, self.high) if not isinstance(x, Tracer)]
        return all(np.isfinite(bound).all() for bound in known)

    @property
    def midpoint(self) -> Float[Array, "..."]:
        """The centre; along an unbounded axis, the point nearest to zero."""
        bounded = jnp.isfinite(self.low) & jnp.isfinite(self.high)
        low, high = jnp.where(bounded, self.low, 0), jnp.where(bounded, self.high, 0)
        return jnp.clip(low / 2 + high / 2, self.low, self.high)


def _bound(values: Any, dtype: Any, xp: Any) -> Float[np.ndarray, "..."]:
    with np.errstate(over="ignore"):  # the largest float64 becomes infinite, as it should
        values = xp.asarray(values, np.float32)
    largest = np.finfo(np.float16).max if np.dtype(dtype) == np.float16 else _AS_GOOD_AS_INFINITE
    return xp.where(abs(values) >= largest, xp.copysign(np.float32(np.inf), values), values)


Space = Discrete | MultiDiscrete | Box
"""Any one of the three spaces, for type annotations and `isinstance`."""


def start_of(space: Space) -> Int[np.ndarray, "..."]:
    """What the env's values are ahead of a network's: 0, unless a discrete space has a `start`."""
    return np.asarray(0 if isinstance(space, Box) else space.start, np.int32)


def sizes_of(space: Discrete | MultiDiscrete) -> Int[np.ndarray, "..."]:
    """How many values each entry has."""
    return np.asarray(space.n if isinstance(space, Discrete) else space.nvec, np.int32)


def is_category(
    space: Discrete | MultiDiscrete, values: Shaped[Array | np.ndarray, "*shape"]
) -> Bool[ArrayLike, "*shape"]:
    """Which values are among those of the space. One-hot, any other would be all zeros."""
    low: Any = start_of(space)
    high = low + sizes_of(space)
    return (low <= values) & (high > values) & (values == values.round())


def spaces_by_path(space: PyTree[Space]) -> dict[str, Space]:
    """The spaces in a tree of them, in the order of an observation's or an action's leaves."""
    return leaves_by_path(space, _is_space)


def map_spaces(function: Callable[..., Any], space: PyTree[Space], *trees: PyTree) -> PyTree:
    """`function` of each space in a tree of them, and of what the other trees have in its place."""
    return jax.tree.map(function, space, *trees, is_leaf=_is_space)


def is_image(shape: tuple[int, ...], dtype: DTypeLike) -> bool:
    """An array with channels, or a grey one of bytes."""
    return len(shape) > 2 or (len(shape) == 2 and dtype == np.uint8)


def boxes_in(space: PyTree[Space]) -> list[Box]:
    return [part for part in spaces_by_path(space).values() if isinstance(part, Box)]


def logits_shape(space: Discrete | MultiDiscrete) -> tuple[int, ...]:
    return (space.n,) if isinstance(space, Discrete) else (len(space.nvec), max(space.nvec))


def unpadded(space: MultiDiscrete) -> Bool[np.ndarray, "entry action"]:
    """Which logits stand for an action. Short rows are padded to the longest."""
    return np.arange(max(space.nvec)) < sizes_of(space)[:, None]


def zeros_of(space: PyTree[Space]) -> PyTree[Array]:
    """An element of the right structure, shapes and dtypes, for tracing and for buffers."""

    def element(leaf: Space) -> Array:
        return jnp.full(leaf.shape, start_of(leaf), leaf.dtype)

    return map_spaces(element, space)


def describe_space(space: PyTree[Space], *, bounds: bool = True) -> str:
    if isinstance(space, dict):
        entries = [
            f"{name}: {describe_space(space[name], bounds=bounds)}" for name in sorted(space)
        ]
        return f"{{{', '.join(entries)}}}"
    if isinstance(space, tuple):
        return f"({', '.join(describe_space(part, bounds=bounds) for part in space)})"
    start = f", start={show(start_of(space))}" if start_of(space).any() else ""
    if isinstance(space, Discrete):
        return f"Discrete({space.n}{start})"
    if isinstance(space, MultiDiscrete):
        return f"MultiDiscrete({show(space.nvec)}{start})"
    limits = f"{show(space.low)}, {show(space.high)}, " if bounds else ""
    return f"Box({limits}shape={space.shape}, dtype={space.dtype})"


def describe_entry(path: str) -> str:
    """The subject of a sentence about one leaf of an observation."""
    return f"The observation's {path}" if path else "The observation"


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
    """Calling it brings an agent's action into the parts and shapes that the env declares.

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

    @staticmethod
    def like(action: PyTree) -> "ActionLayout":
        """The layout that leaves an action, or those of a space, as it is."""
        return ActionLayout.of(map_spaces(lambda part: Part(part.shape), action))

    def __call__(self, action: Any) -> PyTree[Array]:
        """An action that is laid out already stays as it is."""
        leaves, structure = jax.tree.flatten(action)
        shapes = [part.shape for part in self.parts]
        if structure == self.structure and list(map(np.shape, leaves)) == shapes:
            return action
        if not jax.tree_util.treedef_is_leaf(structure):  # mixed actions, which were never joined
            return self.structure.unflatten(map(lambda x, to: x.reshape(to), leaves, shapes))
        if self.choices:
            return jnp.stack(jnp.unravel_index(action, self.choices.nvec)) + start_of(self.choices)
        flat, ends = action.ravel(), list(itertools.accumulate(map(math.prod, shapes)))
        pieces = zip(itertools.pairwise([0, *ends]), shapes, strict=True)
        return self.structure.unflatten([flat[a:b].reshape(shape) for (a, b), shape in pieces])

    def to_numpy(self, action: PyTree[Array]) -> PyTree:
        """An action that is laid out, as Gymnasium's spaces contain it."""
        pairs = zip(self.parts, jax.tree.leaves(action), strict=True)
        return self.structure.unflatten([part.to_numpy(leaf) for part, leaf in pairs])


def resolve(setting: str, entries: Any, space: PyTree[Space]) -> tuple[str, ...] | None:
    """The entries that `actor_obs` or `critic_obs` comes to, or `None` if that is all of them."""
    paths = list(spaces_by_path(space))
    outermost = list(dict.fromkeys(path.partition("/")[0] for path in paths))
    if entries is None:
        entries = outermost if setting == "critic_obs" else _unprivileged(paths)
    names = (entries,) if isinstance(entries, str) else tuple(entries)
    if names == (ALL,) and ALL not in outermost:
        return None
    if paths and not names:
        raise InputError(f"{setting}: leaves nothing to read. The entries are {show(outermost)}.")
    for name in names:
        if paths == [""] and name:
            raise InputError(
                f"{setting}={show(entries)}: the observation is one array, not a dict."
            )
        if not any(is_among(path, [name]) for path in paths):
            raise unknown_name(f"{setting} entry", name, dict.fromkeys(outermost + paths))
    return None if all(is_among(path, names) for path in paths) else names


def _unprivileged(paths: Sequence[str]) -> list[str]:
    """The fewest entries that hold every leaf but the privileged ones.

    Those are in a `privileged_state` at any depth, or in a `critic` that stands beside an `actor`.
    """
    hidden = [path for path in paths if is_privileged(path)]
    if any(is_among(path, ["actor"]) for path in paths):
        hidden += [path for path in paths if is_among(path, ["critic"])]
    entries = []
    for path in paths:
        for entry in itertools.accumulate(path.split("/"), "{}/{}".format):
            if not any(is_among(each, [entry]) for each in hidden):
                entries.append(entry)
                break
    return list(dict.fromkeys(entries))


def is_among(path: str, entries: Sequence[str] | None) -> bool:
    """Whether the leaf at `path` belongs to one of these entries. `None` has them all."""
    return entries is None or any(f"{path}/".startswith(f"{name}/") for name in entries)


def is_mask(path: str) -> bool:
    """Whether the leaf at `path` is the action mask, or that of a part of the actions."""
    return is_among(path, [MASK])


def is_privileged(path: str) -> bool:
    """Whether the leaf at `path` is in a `privileged_state`, at any depth."""
    return PRIVILEGED in path.split("/")


def is_needed(path: str, entries: Sequence[str] | None) -> bool:
    """Whether acting on these entries needs the leaf at `path`. A mask always binds."""
    return is_mask(path) or is_among(path, entries)


def needed_spaces(space: PyTree[Space], entries: Sequence[str] | None) -> dict[str, Space]:
    return OrderedDict(x for x in spaces_by_path(space).items() if is_needed(x[0], entries))


def blanked(obs: PyTree[Array], entries: Sequence[str] | None) -> PyTree[Array]:
    """An observation with zeros in place of all but these entries."""
    leaves = [
        leaf if is_needed(path, entries) else jnp.zeros_like(leaf)
        for path, leaf in leaves_by_path(obs).items()
    ]
    return jax.tree.unflatten(jax.tree.structure(obs), leaves)


def _is_space(node: Any) -> bool:
    return isinstance(node, Space)
