"""Pytree helpers that keep compiled loops free of retracing."""

from typing import Any, Generic, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, PyTree

Tree = TypeVar("Tree")


class Packed(eqx.Module, Generic[Tree]):
    """A pytree whose non-array leaves, such as activation functions, are held as static data.

    It can ride in a `scan` carry and leave a plain `jit` or `vmap`. Calling it calls the tree.
    """

    arrays: Tree
    others: tuple[Any, ...] = eqx.field(static=True)
    structure: Any = eqx.field(static=True)

    def __init__(self, tree: Tree) -> None:
        self.arrays, others = eqx.partition(tree, _is_array_or_shape)
        leaves, self.structure = jax.tree.flatten(others)
        self.others = tuple(leaves)

    def unpack(self) -> Tree:
        return eqx.combine(self.arrays, jax.tree.unflatten(self.structure, self.others))

    def __call__(self, *args: Any) -> Any:
        function: Any = self.unpack()
        return function(*args)


def _is_array_or_shape(leaf: Any) -> bool:
    return eqx.is_array(leaf) or isinstance(leaf, jax.ShapeDtypeStruct)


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


def select(condition: Bool[Array, ""], if_true: Tree, if_false: Tree) -> Tree:
    return jax.tree.map(lambda yes, no: jnp.where(condition, yes, no), if_true, if_false)


def leaves_by_path(tree: PyTree, is_leaf: Any = None) -> dict[str, Any]:
    """Leaves under names like `actor/layers/0/weight`, alike for entries, items and fields."""
    return {
        jax.tree_util.keystr(path, simple=True, separator="/"): leaf
        for path, leaf in jax.tree.leaves_with_path(tree, is_leaf)
    }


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
