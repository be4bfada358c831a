"""Keep a row for each step of a loop, in as few kernels as can be."""

import functools
from collections import defaultdict
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_batching import custom_vmap
from jaxtyping import Array, Int, PyTree, Shaped

# Parting joined leaves copies them, which for larger ones costs more than a kernel of their own.
_LARGEST_JOINED = 2**12

Tables = list[Shaped[Array, "step ..."]]


class RowLayout:
    """Stores pytrees shaped as `like`: the small leaves in a table per dtype, and others apart."""

    def __init__(self, like: PyTree) -> None:
        self._leaves, self._structure = jax.tree.flatten(like)
        self._apart: list[int] = []
        self._joined: dict[np.dtype, list[int]] = defaultdict(list)
        for index, leaf in enumerate(self._leaves):
            if leaf.size > _LARGEST_JOINED or jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key):
                self._apart.append(index)
            else:
                self._joined[np.dtype("int32") if leaf.dtype == bool else leaf.dtype].append(index)

    def empty(self, length: int) -> Tables:
        rows = jax.eval_shape(self._join, self._leaves)
        return [jnp.zeros((length, *row.shape), row.dtype) for row in rows]

    def write(self, tables: Tables, tree: PyTree[Array], step: Int[Array, ""]) -> Tables:
        rows = self._join(jax.tree.leaves(tree))
        return [_write_row(table, row, step) for table, row in zip(tables, rows, strict=True)]

    def stacked(self, tables: Tables) -> PyTree[Shaped[Array, "step ..."]]:
        """What was written, with a leading axis of steps on each leaf."""
        leaves = dict(zip(self._apart, tables, strict=False))
        for table, group in zip(tables[len(self._apart) :], self._joined.values(), strict=True):
            parts = jax.lax.split(table, [self._leaves[index].size for index in group], axis=1)
            for index, part in zip(group, parts, strict=True):
                like = self._leaves[index]
                leaves[index] = part.reshape(len(part), *like.shape).astype(like.dtype)
        return jax.tree.unflatten(self._structure, [leaves[index] for index in sorted(leaves)])

    def _join(self, leaves: list[Array]) -> list[Array]:
        rows = [leaves[index] for index in self._apart]
        for dtype, group in self._joined.items():
            rows.append(jnp.concatenate([leaves[index].ravel() for index in group], dtype=dtype))
        return rows


_update = functools.partial(jax.lax.dynamic_update_index_in_dim, allow_negative_indices=False)


@jax.custom_jvp
def _write_row(table: Array, row: Array, step: Array) -> Array:
    """`table.at[step].set(row)`, which `vmap` would turn into a scatter that reads the old row."""
    return _writer(axis=0)(table, row, step)


@_write_row.defjvp
def _write_tangent(primals: Any, tangents: Any) -> tuple[Array, Array]:
    # `custom_vmap` has no reverse mode of its own. An integer's tangent is an empty placeholder.
    table, row, step = primals
    is_inexact = jnp.issubdtype(table.dtype, jnp.inexact)
    tangent = _update(*tangents[:2], step, axis=0) if is_inexact else tangents[0]
    return _write_row(table, row, step), tangent


@functools.cache
def _writer(axis: int) -> Any:
    @custom_vmap
    def write(table: Array, row: Array, step: Array) -> Array:
        return _update(table, row, step, axis)

    @write.def_vmap
    def write_lanes(size: int, batched: Any, table: Array, row: Array, step: Array) -> Any:
        table = table if batched[0] else jax.lax.broadcast(table, [size])
        row = row if batched[1] else jax.lax.broadcast(row, [size])
        return _writer(axis + 1)(table, row, step), True  # all lanes are at the same step

    return write
