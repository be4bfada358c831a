"""Loops and branches that a GPU runs without the host's help.

Small networks are bound by the host. It waits for the predicate of any loop of traced length, and
it launches one by one whatever XLA cannot put into a CUDA graph.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import chex
import jax
import jax.numpy as jnp
from jax.custom_batching import custom_vmap
from jaxtyping import Array, Bool, Float, Int, PyTree

from eqxrl.blocks.rows import RowLayout
from eqxrl.trees import cast_like, select, widened

State = TypeVar("State")
Metrics = dict[str, Any]


def scan(
    step: Callable[[State, Any], tuple[State, Any]], state: State, inputs: PyTree[Array]
) -> tuple[State, Any]:
    """`jax.lax.scan(step, state, inputs)`, with each step a single launch on a GPU."""
    if jax.config.jax_disable_jit:  # pyright: ignore[reportAttributeAccessIssue]
        return jax.lax.scan(step, state, inputs)  # which gives `step` concrete values to debug
    chex.assert_equal_shape_prefix(jax.tree.leaves(inputs), 1)
    step = jax.jit(step)  # so that finding its shapes costs no second trace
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
    layout: RowLayout,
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
    """`scan`, which drops the first update whose metrics are too far, and all after it.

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

    return jax.lax.cond(in_any_lane(condition), change_where_needed, lambda same: same, state)


@custom_vmap
def in_any_lane(condition: Bool[Array, ""]) -> Bool[Array, ""]:
    return condition


@in_any_lane.def_vmap
def _reduce_lanes(_size: int, _batched: Any, conditions: Array) -> tuple[Array, bool]:
    return in_any_lane(conditions.any()), False  # called again, for an outer `vmap`


def repeat(
    count: Int[Array, ""],
    update: Callable[[Int[Array, ""], State], tuple[State, Metrics]],
    state: State,
    names: Sequence[str] | None = None,
    *,
    at_most: int | None = None,
) -> tuple[State, Metrics]:
    """Apply `update(index, state)` `count` times, and average its metrics, or those `names`.

    During warm-up the count is 0. A metric is then NaN, which means missing, as it does when
    `update` gives it.

    Give `at_most`, the largest `count` that there can be. Without it the loop has a traced length,
    which a GPU waits for and which `jax.grad` cannot pass.
    """
    traced = jax.jit(lambda index, state: update(index, state))
    state = widened(state, lambda state: traced.eval_shape(jnp.int32(0), state)[0])
    names = list(traced.eval_shape(jnp.int32(0), state)[1] if names is None else names)

    def run(index: Int[Array, ""], state: State) -> tuple[State, Float[Array, " metric"]]:
        new_state, metrics = traced(jax.lax.convert_element_type(index, jnp.int32), state)
        means = [jnp.nanmean(metrics[x]) if jnp.ndim(metrics[x]) else metrics[x] for x in names]
        return cast_like(new_state, state), jnp.array(means, jnp.float32)

    def skip(_: Int[Array, ""], state: State) -> tuple[State, Float[Array, " metric"]]:
        return state, jnp.full(len(names), jnp.nan, jnp.float32)

    def run_if_due(index: Int[Array, ""], state: State) -> tuple[State, Float[Array, " metric"]]:
        return jax.lax.cond(index < count, run, skip, index, state)

    def add_up(index: Int[Array, ""], carry: Any) -> Any:
        state, values = (run if at_most is None else run_if_due)(index, carry[0])
        sums = jnp.stack([values, jnp.ones_like(values)])
        return state, carry[1] + jnp.where(jnp.isnan(values), 0, sums)

    if at_most == 1:
        state, means = run_if_due(jnp.int32(0), state)
    else:
        start = (state, jnp.zeros((2, len(names)), jnp.float32))
        length = count if at_most is None else at_most
        state, (totals, counts) = jax.lax.fori_loop(0, length, add_up, start)
        means = totals / counts
    return state, dict(zip(names, means, strict=True))
