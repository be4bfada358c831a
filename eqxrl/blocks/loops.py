"""Loops and branches that a GPU runs without the host's help.

Small networks are bound by the host. It waits for the predicate of any loop of traced length, and
it launches one by one whatever XLA cannot put into a CUDA graph.
"""

import functools
import math
from collections import defaultdict
from collections.abc import Callable
from typing import Any, TypeVar

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_batching import custom_vmap
from jaxtyping import Array, Bool, Float, Int, Integer, PRNGKeyArray, PyTree, Shaped

from eqxrl.blocks.collectives import device_count, has_collective, max_over_devices
from eqxrl.trees import cast_like, select, widened

State = TypeVar("State")
Metrics = dict[str, Any]
"""The arrays that a loss or an update reports, by name."""

# Parting joined leaves copies them, which for larger ones costs more than a kernel of their own.
_LARGEST_JOINED = 2**12

Tables = list[Shaped[Array, "step ..."]]


def scan(
    step: Callable[[State, Any], tuple[State, Any]], state: State, inputs: PyTree[Array]
) -> tuple[State, Any]:
    """`jax.lax.scan(step, state, inputs)`, with each step a single launch on a GPU."""
    if jax.config.jax_disable_jit:  # pyright: ignore[reportAttributeAccessIssue]
        return jax.lax.scan(step, state, inputs)  # which gives `step` concrete values to debug
    chex.assert_equal_shape_prefix(jax.tree.leaves(inputs), 1)
    # Jitted, so that finding its shapes costs no second trace. A module's method has no hash.
    step = jax.jit(functools.partial(step))
    row = jax.eval_shape(lambda: jax.tree.map(lambda leaf: leaf[0], inputs))
    state = jax.tree.map(_promoted, state, step.eval_shape(state, row)[0])
    state = widened(state, lambda state: step.eval_shape(state, row)[0])
    if jax.default_backend() == "cpu":  # which launches nothing, and would only pay for the tables
        return jax.lax.scan(step, state, inputs)
    return _scan_in_one_graph(step, state, inputs, RowLayout(step.eval_shape(state, row)[1]))


def _scan_in_one_graph(
    step: Callable[[State, Any], tuple[State, Any]],
    state: State,
    inputs: PyTree[Array],
    layout: "RowLayout",
) -> tuple[State, Any]:
    length = len(jax.tree.leaves(inputs)[0])

    def read(index: Int[Array, ""]) -> PyTree[Array]:
        def row(leaf: Array) -> Array:
            return jax.lax.dynamic_index_in_dim(leaf, index, 0, False, allow_negative_indices=False)

        return jax.tree.map(row, inputs)

    def advance(carry: Any, _: None) -> Any:
        state, index, tables = carry
        state, outputs = step(state, read(index))
        return (state, index + 1, layout.write(tables, outputs, index)), None

    # Where XLA can foresee an index, the host copies that row, which cuts the graph in two.
    first = jax.lax.optimization_barrier(jnp.int32(0))
    state, _, tables = jax.lax.scan(advance, (state, first, layout.empty(length)), length=length)[0]
    return state, layout.stacked(tables)


def scan_until(
    is_too_far: Callable[[Metrics], Bool[Array, ""]],
    update: Callable[[State, Any], tuple[State, Metrics]],
    state: State,
    inputs: PyTree[Array],
) -> tuple[State, Metrics]:
    """`scan` with early stopping: once an update's metrics fail a test, it and the rest are undone.

    Later metrics are NaN, and `updates_kept` is added. Dropped updates still take their time.
    """

    def step(carry: tuple[State, Array], row: Any) -> Any:
        before, stopped = carry
        after, metrics = update(before, row)
        stops = stopped | is_too_far(metrics)
        metrics = jax.tree.map(lambda value: jnp.where(stopped, jnp.nan, value), metrics)
        return (select(stops, before, after), stops), {**metrics, "updates_kept": ~stops}

    (state, _), metrics = scan(step, (state, jnp.bool(False)), inputs)
    return state, metrics


def _promoted(leaf: Any, next_leaf: jax.ShapeDtypeStruct) -> Any:
    """As in `lax.scan`, a state that begins as a Python number takes the dtype that steps give."""
    if jax.typeof(leaf).weak_type and jnp.result_type(leaf) != next_leaf.dtype:
        return jnp.asarray(leaf, jnp.result_type(leaf, next_leaf))
    return leaf


def when(condition: Bool[Array, ""], change: Callable[[State], State], state: State) -> State:
    """`change(state)` if the condition holds, and otherwise `state`.

    Under `vmap`, `lax.cond` always runs both branches. This runs `change` only if a seed needs it.
    """

    traced = jax.jit(lambda state: change(state))  # a fresh function: `change` may hold tracers
    state = widened(state, traced.eval_shape)

    def change_where_needed(state: State) -> State:
        return select(condition, cast_like(traced(state), state), state)

    is_needed = condition
    if device_count() > 1 and has_collective(traced.trace(state).jaxpr.jaxpr):
        is_needed = max_over_devices(jnp.asarray(condition))  # then all must take part
    return jax.lax.cond(in_any_run(is_needed), change_where_needed, lambda same: same, state)


@custom_vmap
def in_any_run(condition: Bool[Array, ""]) -> Bool[Array, ""]:
    return condition


@in_any_run.def_vmap
def _any_of_runs(_size: int, _batched: Any, conditions: Array) -> tuple[Array, bool]:
    return in_any_run(conditions.any()), False  # called again, for an outer `vmap`


@custom_vmap
def same_in_all_runs(count: Integer[Array, ""], iteration: Int[Array, ""]) -> Integer[Array, ""]:
    """A count that follows from the iteration, with no axis for the runs that share that.

    Under `vmap`, a write at an index that has such an axis is a scatter, and slower than a slice.
    """
    return count


@same_in_all_runs.def_vmap
def _first_of_runs(size: int, batched: Any, counts: Array, iteration: Array) -> tuple[Array, bool]:
    if batched[1] or not size:
        return counts, batched[0]
    return same_in_all_runs(counts[0], iteration), False


def repeat(
    count: Int[Array, ""],
    update: Callable[[Int[Array, ""], State], tuple[State, Metrics]],
    state: State,
    *,
    at_most: int,
) -> tuple[State, Metrics]:
    """Apply `update(index, state)` `count` times, and average its metrics.

    During warm-up the count is 0. A metric is then NaN, which means missing, as it does when
    `update` gives it.

    `at_most` is the largest `count` that there can be. A loop of a traced length would make a GPU
    wait, and `jax.grad` could not pass it.
    """
    traced = jax.jit(lambda index, state: update(index, state))
    state = widened(state, lambda state: traced.eval_shape(jnp.int32(0), state)[0])
    names = list(traced.eval_shape(jnp.int32(0), state)[1])

    def run(index: Int[Array, ""], state: State) -> tuple[State, Float[Array, " metric"]]:
        new_state, metrics = traced(jax.lax.convert_element_type(index, jnp.int32), state)
        means = [jnp.nanmean(metrics[x]) if jnp.ndim(metrics[x]) else metrics[x] for x in names]
        return cast_like(new_state, state), jnp.array(means, jnp.float32)

    def skip(_: Int[Array, ""], state: State) -> tuple[State, Float[Array, " metric"]]:
        return state, jnp.full(len(names), jnp.nan, jnp.float32)

    def run_if_due(index: Int[Array, ""], state: State) -> tuple[State, Float[Array, " metric"]]:
        return jax.lax.cond(index < count, run, skip, index, state)

    def add_up(index: Int[Array, ""], carry: Any) -> Any:
        state, values = run_if_due(index, carry[0])
        sums = jnp.stack([values, jnp.ones_like(values)])
        return state, carry[1] + jnp.where(jnp.isnan(values), 0, sums)

    if at_most == 1:
        state, means = run_if_due(jnp.int32(0), state)
    else:
        start = (state, jnp.zeros((2, len(names)), jnp.float32))
        state, (totals, counts) = jax.lax.fori_loop(0, at_most, add_up, start)
        means = totals / counts
    return state, dict(zip(names, means, strict=True))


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
    def write_runs(size: int, batched: Any, table: Array, row: Array, step: Array) -> Any:
        table = table if batched[0] else jax.lax.broadcast(table, [size])
        row = row if batched[1] else jax.lax.broadcast(row, [size])
        return _writer(axis + 1)(table, row, step), True  # all runs are at the same step

    return write


def draw(
    sampler: Callable[..., Array], key: PRNGKeyArray, shape: tuple[int, ...], *args: Any
) -> Array:
    """`sampler(key, shape, *args)`, drawn as one vector and then reshaped.

    The CPU compiler unrolls the generator along short trailing axes, which can take it seconds.
    """
    return sampler(key, (math.prod(shape),), *args).reshape(shape)


def spare_keys(key: PRNGKeyArray, shape: tuple[int, ...]) -> Array:
    """Keys that are independent of whatever is drawn or split from `key` itself."""
    return draw(jax.random.split, jax.random.fold_in(key, jnp.uint32(2**32 - 1)), shape)
