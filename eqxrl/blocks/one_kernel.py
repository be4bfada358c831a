"""Compile the rollout of a few small envs into a single kernel on a CPU.

XLA makes a kernel of every few operations, and hands them from thread to thread. For a step of a
few envs, that costs more than the arithmetic. An undocumented attribute makes a whole call one
kernel, but compilation then fails if the call holds what XLA leaves to a library: a product of two
matrices, a large sum, a sort or a scatter. So only a step that is known to have none takes this
path. `vmap` and `grad` would bring them in, so seeds take turns, and derivatives go the usual way.
"""

import functools
import itertools
from collections.abc import Callable
from typing import Any, TypeVar

import equinox as eqx
import jax
import jax.extend.core
import jax.numpy as jnp
from jax.custom_batching import custom_vmap
from jaxtyping import Array, PyTree

from eqxrl._compat import dce_jaxpr, eval_jaxpr, xla_metadata_call
from eqxrl.blocks.loops import scan

State = TypeVar("State")

# For a vector step of all seeds. Beyond either, the library's matrix products are faster.
_MOST_ENVS = 64
_MOST_MULTIPLY_ADDS = 2**19
# From this many numbers on, XLA leaves an operation to its library.
_TOO_MANY_NUMBERS = 4096
_TOO_LARGE_MATRIX = 2**19  # to multiply by a vector

_NESTING = {"closed_call", "cond", "custom_jvp_call", "custom_vmap_call", "jit", "scan", "while"}
_PLAIN = {
    *["abs", "add", "ceil", "clamp", "div", "floor", "integer_pow", "max", "min", "mul", "neg"],
    *["rem", "round", "sign", "square", "sub", "atan2", "cos", "erf", "erf_inv", "erfc", "exp"],
    *["expm1", "log", "log1p", "logistic", "pow", "rsqrt", "sin", "sqrt", "tanh"],
    *["and", "not", "or", "xor", "shift_left", "shift_right_logical", "select_n"],
    *["eq", "ge", "gt", "is_finite", "le", "lt", "ne"],
    *["argmax", "argmin", "reduce_and", "reduce_max", "reduce_min", "reduce_or", "reduce_sum"],
    *["broadcast_in_dim", "concatenate", "dynamic_slice", "dynamic_update_slice", "gather", "iota"],
    *["pad", "reshape", "rev", "slice", "split", "squeeze", "stack", "transpose", "unstack"],
    *["random_bits", "random_fold_in", "random_split", "random_unwrap", "random_wrap"],
    *["bitcast_convert_type", "convert_element_type", "copy"],
    *["optimization_barrier", "stop_gradient"],
}
_PLAIN_DTYPES = {
    *["bool", "int8", "int32", "int64", "uint8", "uint32", "uint64", "float32", "float64"],
    "key<fry>",
}


def scan_envs(
    step: Callable[[Any, State, Any], tuple[State, Any]],
    state: State,
    inputs: PyTree[Array],
    num_envs: int,
    network: PyTree,
) -> tuple[State, Any]:
    """`scan` of `step(over_envs, state, row)`, which calls `network` through `over_envs`.

    That is `jax.vmap`, or in a single kernel a loop, so that no two matrices are multiplied.
    The sizes of the network and of the batch decide whether that is faster.
    """

    def roll_out(over_envs: Any) -> tuple[State, Any]:
        return scan(functools.partial(step, over_envs), state, inputs)

    weights = sum(leaf.size for leaf in jax.tree.leaves(network) if eqx.is_array(leaf))
    most_seeds = min(_MOST_ENVS, _MOST_MULTIPLY_ADDS // max(weights, 1)) // num_envs
    # Several devices may share the envs, and a kernel cannot hold what passes between them.
    on_one_cpu = jax.default_backend() == "cpu" and jax.device_count() == 1
    if not (most_seeds and on_one_cpu) or jax.config.jax_disable_jit:  # pyright: ignore[reportAttributeAccessIssue]
        return roll_out(jax.vmap)
    kernel, operands, structure = _trace(lambda: roll_out(_sequential_vmap))
    if not _fits_one_kernel(kernel):
        return roll_out(jax.vmap)
    fallback, fallback_operands, _ = _trace(lambda: roll_out(jax.vmap))
    results = _kernel_or_fallback(kernel, fallback, most_seeds)(operands, fallback_operands)
    return jax.tree.unflatten(structure, results)


def _sequential_vmap(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *batches: jax.lax.map(lambda row: function(*row), batches)


def _kernel_or_fallback(kernel: Any, fallback: Any, most_seeds: int) -> Callable[..., list[Array]]:
    """A function of the operands of both jaxprs, which gives the results of whichever suits."""

    def run_fallback(_: list[Array], fallback_operands: list[Array]) -> list[Array]:
        return eval_jaxpr(fallback, [], *fallback_operands)

    @custom_vmap
    def run(kernel_operands: list[Array], _: list[Array]) -> list[Array]:
        return _call_as_kernel(kernel, kernel_operands)

    @run.def_vmap
    def run_seeds(seeds: int, batched: Any, *operands: list[Array]) -> Any:
        own, shared = eqx.partition(list(operands), batched)
        if 0 < seeds <= most_seeds:
            run_seed = _kernel_or_fallback(
                kernel, fallback, most_seeds // seeds
            )  # for an outer `vmap`
            results = jax.lax.map(lambda own: run_seed(*eqx.combine(own, shared)), own)
        else:
            results = jax.vmap(lambda own: run_fallback(*eqx.combine(own, shared)))(own)
        return results, [True] * len(results)

    # Equinox's filters keep what has no tangent out of the derivative, as JAX itself would.
    differentiable = eqx.filter_custom_jvp(lambda *operands: run(*operands))
    differentiable.def_jvp(functools.partial(eqx.filter_jvp, run_fallback))
    return differentiable


def _trace(work: Callable[[], Any]) -> tuple[Any, list[Array], Any]:
    """A jaxpr with no dead code, the arrays that it takes, and the structure of its results."""
    closed, shapes = jax.make_jaxpr(work, return_shape=True)()
    # Traced again, so that what `work` closes over becomes arguments.
    operands = [jnp.asarray(const) for const in closed.consts]
    jaxpr = jax.make_jaxpr(functools.partial(eval_jaxpr, closed.jaxpr))(operands).jaxpr
    jaxpr, is_read = dce_jaxpr(jaxpr)
    return jaxpr, list(itertools.compress(operands, is_read)), jax.tree.structure(shapes)


def _call_as_kernel(jaxpr: Any, operands: list[Array]) -> list[Array]:
    def call(operands: list[Array]) -> Any:
        # XLA aborts if it finds an operand unused, so the call gives back a number of each.
        samples = [operand[(0,) * operand.ndim] for operand in operands]
        return eval_jaxpr(jaxpr, [], *operands), samples

    return xla_metadata_call(call, xla_cpu_small_call="true", inlineable="false")(operands)[0]


def _fits_one_kernel(jaxpr: Any) -> bool:
    """Whether XLA can compile all of this by itself."""
    has_empty_operand = any(var.aval.size == 0 for var in jaxpr.invars)  # with no number to give
    if jaxpr.effects or has_empty_operand:
        return False
    for equation in jaxpr.eqns:
        name = equation.primitive.name
        arrays = [var.aval for var in (*equation.invars, *equation.outvars)]
        if name in _NESTING:
            fits = all(map(_fits_one_kernel, jax.extend.core.jaxprs_in_params(equation.params)))
        elif name == "dot_general":
            fits = _is_product_with_vector(equation)
        else:
            fits = name in _PLAIN and all(x.size < _TOO_MANY_NUMBERS for x in arrays)
        if not fits or not all(str(x.dtype) in _PLAIN_DTYPES for x in arrays):
            return False
    return True


def _is_product_with_vector(product: Any) -> bool:
    vector, matrix = sorted((var.aval for var in product.invars), key=lambda x: x.ndim)
    result = product.outvars[0].aval
    is_float = vector.dtype == matrix.dtype == result.dtype and result.dtype.kind == "f"
    has_vector = vector.ndim == 1 and result.ndim < matrix.ndim <= 2
    is_small = vector.size < _TOO_MANY_NUMBERS and matrix.size < _TOO_LARGE_MATRIX
    return is_float and has_vector and is_small
