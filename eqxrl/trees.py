"""Pytree helpers: what is traced and what is static, dtypes that stay fixed, and paths."""

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any, Generic, TypeVar

import equinox as eqx
import jax
import jax.extend.core
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, PyTree

from eqxrl._compat import dce_jaxpr

Tree = TypeVar("Tree")

_MOST_UNROLLED_CHECKS = 8


class Packed(eqx.Module, Generic[Tree]):
    """A pytree whose non-array leaves, such as activation functions, are held as static data.

    It can ride in a `scan` carry and leave a plain `jit` or `vmap`. Calling it calls the tree.
    """

    arrays: Tree
    others: tuple[Any, ...] = eqx.field(static=True)
    structure: Any = eqx.field(static=True)

    def __init__(self, tree: Tree, is_traced: Callable[[Any], bool] | None = None) -> None:
        self.arrays, others = eqx.partition(tree, is_traced or _is_array_or_shape)
        leaves, self.structure = jax.tree.flatten(others)
        self.others = tuple(leaves)

    def unpack(self) -> Tree:
        return eqx.combine(self.arrays, jax.tree.unflatten(self.structure, self.others))

    def __call__(self, *args: Any) -> Any:
        function: Any = self.unpack()
        return function(*args)


def _is_array_or_shape(leaf: Any) -> bool:
    return eqx.is_array(leaf) or isinstance(leaf, jax.ShapeDtypeStruct)


def for_jit(module: Tree) -> Packed[Tree]:
    """An agent or env as an argument of `jax.jit`, though a field holds a module with functions."""
    return Packed(module, lambda leaf: _is_array_or_shape(leaf) or isinstance(leaf, float))


def traced_values(module: PyTree) -> dict[str, np.ndarray]:
    """What `for_jit` leaves traced, by path."""
    leaves = leaves_by_path(for_jit(module).arrays)
    return {
        path: np.asarray(jax.random.key_data(x) if is_key(x) else x) for path, x in leaves.items()
    }


def is_key(leaf: Any) -> bool:
    """Whether this is a new-style PRNG key, which has no ordinary dtype."""
    return isinstance(leaf, jax.Array) and jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def cast_like(tree: Tree, like: PyTree) -> Tree:
    """Give each leaf the dtype that it has in `like`, and no weak type.

    Weak types drift from step to step, and a function fed its own output would trace twice.
    """

    def cast(leaf: Any, model: Any) -> Any:
        if is_key(leaf):
            return leaf
        return jax.lax.convert_element_type(leaf, jnp.result_type(model))

    return jax.tree.map(cast, tree, like)


def loses_values(dtype: Any, cast_to: Any) -> bool:
    """Whether a cast drops fractions or wraps. Rounding a float to a narrower one is a choice."""
    if jnp.issubdtype(cast_to, jax.dtypes.prng_key):
        return False
    if jnp.issubdtype(cast_to, jnp.inexact):
        return jnp.dtype(dtype).kind == "c" != jnp.dtype(cast_to).kind
    return jnp.promote_types(dtype, cast_to) != cast_to


def widened(state: Tree, shapes_after: Callable[[Tree], PyTree]) -> Tree:
    """`state` in dtypes that hold what its steps give: a sum that starts at 0 becomes a float."""

    def widen(leaf: Any, later: Any) -> Any:
        dtype = jax.typeof(leaf).dtype
        if not loses_values(later.dtype, dtype):
            return leaf
        return jnp.asarray(leaf, jnp.promote_types(dtype, later.dtype))

    while True:  # a widened leaf may widen another a step later
        wider = jax.tree.map(widen, state, shapes_after(state))
        if all(x is y for x, y in zip(*map(jax.tree.leaves, (state, wider)), strict=True)):
            return state
        state = wider


def all_finite(tree: PyTree, at_most: float = math.inf) -> Bool[Array, ""]:
    """Whether no leaf holds NaN, infinity, or a float whose size is above `at_most`."""
    checks = [jnp.bool(True)]
    for leaf in jax.tree.leaves(tree):
        if jnp.issubdtype(dtype := jax.typeof(leaf).dtype, jnp.inexact):
            finite = (jnp.abs(leaf) <= min(at_most, float(jnp.finfo(dtype).max))).ravel()
            # A reduction is a kernel of its own, while a few ANDs fuse with their neighbours.
            is_small = 0 < finite.size <= _MOST_UNROLLED_CHECKS
            checks += jnp.unstack(finite) if is_small else [finite.all()]
    return functools.reduce(jnp.logical_and, checks)


def select(condition: Bool[Array, ""], if_true: Tree, if_false: Tree) -> Tree:
    return jax.tree.map(lambda yes, no: jnp.where(condition, yes, no), if_true, if_false)


def leaves_by_path(tree: PyTree, is_leaf: Any = None) -> dict[str, Any]:
    """Leaves under names like `actor/layers/0/weight`, alike for entries, items and fields."""
    return {
        jax.tree_util.keystr(path, simple=True, separator="/"): leaf
        for path, leaf in jax.tree.leaves_with_path(tree, is_leaf)
    }


def nodes_by_path(tree: PyTree, kind: type | tuple[type, ...]) -> dict[str, Any]:
    """The outermost nodes of a class."""
    nodes = leaves_by_path(tree, lambda node: isinstance(node, kind))
    return {path: node for path, node in nodes.items() if isinstance(node, kind)}


def shape_mismatch(found: dict[str, Any], expected: dict[str, Any]) -> str | None:
    """Words for the first difference in names or shapes between two sets of leaves."""
    for path in {**expected, **found}:
        name = f"{path!r}" if path else "the array"
        if path not in found:
            return f"{name} is missing"
        if path not in expected:
            return f"{name} is not expected"
        if found[path].shape != expected[path].shape:
            return f"{name} has shape {found[path].shape}, not {expected[path].shape}"
    return None


def equations(jaxpr: Any) -> Iterator[Any]:
    """Those of a jaxpr and of all that are nested in it."""
    yield from jaxpr.eqns
    for inner in jax.extend.core.subjaxprs(jaxpr):
        yield from equations(inner)


def inputs_read(function: Callable[..., PyTree], *inputs: PyTree) -> list[bool]:
    """For each leaf of the inputs, whether the function's result depends on it."""
    return dce_jaxpr(jax.make_jaxpr(function)(*inputs).jaxpr)[1]
