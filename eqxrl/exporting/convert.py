"""From a policy to an ONNX model, by jax2onnx.

While it traces, jax2onnx swaps much of `jax.numpy` and Equinox for stand-ins, which would stay in
JAX's caches. So the policy is traced beforehand, and the converter sees only JAX's primitives.
"""

import contextlib
import functools
import logging
import threading
import traceback
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import Tracer
from jax.extend.core import JaxprEqn, Literal, jaxpr_as_fun
from jaxtyping import Array

from eqxrl._compat import dce_jaxpr
from eqxrl.exporting.interface import ExportError, Interface, narrowed

_OPSET = 21

_MEMORY_NOTE = "Each memory is zeros at an episode's start, and after that the next_memory before."
_ONE_AT_A_TIME = threading.Lock()

# Primitives that only call a function, and the parameter that holds it.
_CALLS = {
    "jit": "jaxpr",
    "remat2": "jaxpr",
    "custom_jvp_call": "call_jaxpr",
    "custom_vjp_call": "call_jaxpr",
}
# Those that treat a real part and an imaginary one alike.
_PART_BY_PART = {
    *["add", "sub", "neg", "reduce_sum", "broadcast_in_dim", "reshape", "squeeze", "transpose"],
    *["slice", "split", "unstack", "concatenate", "stack"],
}


def convert(interface: Interface) -> bytes:
    shapes = interface.input_shapes(*jax.export.symbolic_shape("batch"))
    with _ONE_AT_A_TIME, _leaving_no_trace(), jax.enable_x64(False):
        import jax2onnx
        import onnx

        warnings.filterwarnings("ignore", "Explicitly requested dtype")  # 32 bits are meant
        try:
            act = _traced(functools.partial(interface.act, narrowed(interface.policy)), shapes)
            model = jax2onnx.to_onnx(
                act, shapes, model_name="policy", opset=_OPSET, input_names=interface.input_names
            )
        except Exception as error:
            raise ExportError(
                f"{_failed_operation(error)} could not be converted", error
            ) from error
    # Outputs get nodes of their own, because one array may be two of them, or also an input.
    for output, name in zip(model.graph.output, interface.output_names, strict=True):
        model.graph.node.append(onnx.helper.make_node("Identity", [output.name], [name]))
        output.name = name
        output.type.tensor_type.shape.dim[0].dim_param = "batch"  # a reshape loses that name
    # Some of these shapes are wrong about the batch, and a runtime works them out for itself.
    del model.graph.value_info[:]
    model.doc_string = _MEMORY_NOTE if interface.first_memory else ""
    return model.SerializeToString()


def _traced(function: Callable[..., Any], shapes: list[Any]) -> Callable[..., Any]:
    whole = jax.make_jaxpr(function)(*shapes)
    # A critic need not be one that converts, and its weights stay out of the file.
    needed, _ = dce_jaxpr(whole.jaxpr, keep_inputs=True)
    simple = jax.make_jaxpr(functools.partial(_simplified, needed, whole.consts))(*shapes)
    return jaxpr_as_fun(simple)


def _failed_operation(error: Exception) -> str:
    """Few of the converter's errors say which operation it was at."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    equations = [x for frame in frames for x in frame.f_locals.values() if isinstance(x, JaxprEqn)]
    return f"its use of JAX's `{equations[-1].primitive.name}`" if equations else "its network"


@contextlib.contextmanager
def _leaving_no_trace() -> Iterator[None]:
    """jax2onnx replaces `jnp.cumsum` for good, and sets up the root logger by logging to it."""
    functions, handler = dict(vars(jnp)), logging.NullHandler()
    logging.root.addHandler(handler)
    writer = logging.getLogger("onnx_ir.serde")  # it warns of shapes, which are not kept anyway
    was_disabled, writer.disabled = writer.disabled, True
    try:
        with warnings.catch_warnings():
            yield
    finally:
        logging.root.removeHandler(handler)
        writer.disabled = was_disabled
        jnp.__dict__.update(functions)


# Restate a traced policy in operations that jax2onnx and ONNX Runtime both have


class _Complex(NamedTuple):
    """ONNX Runtime has no complex numbers, and S5's state is made of them."""

    real: Array
    imag: Array


def _simplified(jaxpr: Any, consts: Sequence[Any], *inputs: Any) -> list[Any]:
    """Evaluate a jaxpr. All that depends on no input is worked out now, and becomes a constant."""
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*consts, *inputs], strict=True))

    def read(variable: Any) -> Any:
        return variable.val if isinstance(variable, Literal) else values[variable]

    for equation in jaxpr.eqns:
        results = _evaluate(equation, [read(each) for each in equation.invars])
        values.update(zip(equation.outvars, results, strict=True))
    return [read(each) for each in jaxpr.outvars]


def _evaluate(equation: JaxprEqn, inputs: list[Any]) -> Any:
    primitive, params = equation.primitive, equation.params
    if primitive.name in _CALLS:
        called = params[_CALLS[primitive.name]]
        return _simplified(getattr(called, "jaxpr", called), getattr(called, "consts", ()), *inputs)

    def bind(*inputs: Any, **changes: Any) -> Any:
        return primitive.bind(*inputs, **primitive.get_bind_params(params | changes))

    if _is_constant(equation, inputs):
        with jax.ensure_compile_time_eval():
            results = bind(*inputs)
    elif any(isinstance(each, _Complex) for each in inputs) or primitive.name == "complex":
        results = _in_parts(bind, primitive.name, inputs)
    elif primitive.name in _RESTATED:
        results = _RESTATED[primitive.name](bind, params, *inputs)
    else:
        results = bind(*inputs)
    return results if primitive.multiple_results else [results]


def _is_constant(equation: JaxprEqn, inputs: list[Any]) -> bool:
    results: list[Any] = [each.aval for each in equation.outvars]
    sizes = [*(size for each in results for size in each.shape), equation.params.get("dim")]
    has_batch = any(map(jax.export.is_symbolic_dim, sizes))
    return not has_batch and not any(isinstance(each, Tracer) for each in jax.tree.leaves(inputs))


def _in_parts(bind: Callable[..., Any], name: str, inputs: list[Any]) -> Any:
    if name == "complex":
        return _Complex(*jnp.broadcast_arrays(*inputs))
    if name in ("real", "imag"):
        return getattr(inputs[0], name)
    with jax.ensure_compile_time_eval():
        reals, imaginaries = [x.real for x in inputs], [x.imag for x in inputs]
    if name == "mul":
        (a, c), (b, d) = reals, imaginaries
        return _Complex(a * c - b * d, a * d + b * c)
    if name in _PART_BY_PART:
        return jax.tree.map(_Complex, bind(*reals), bind(*imaginaries))
    raise NotImplementedError("its numbers are complex")


def _select(bind: Callable[..., Array], _: Any, which: Array, *cases: Array) -> Array:
    """ONNX Runtime does not choose among booleans, nor among most narrow integers."""
    dtype = jax.typeof(cases[0]).dtype
    if dtype.kind not in "biu" or dtype.itemsize >= 4:
        return bind(which, *cases)
    return bind(which, *(jnp.asarray(each, jnp.int32) for each in cases)).astype(dtype)


def _pad(bind: Callable[..., Array], params: Any, array: Array, fill: Array) -> Array:
    """jax2onnx pads only an array whose sizes are all fixed, as a batch's are not."""
    widths = params["padding_config"]
    if any(between or min(before, after) < 0 for before, after, between in widths):
        return bind(array, fill)
    for axis, (before, after, _) in enumerate(widths):
        outer, inner = array.shape[:axis], array.shape[axis + 1 :]
        first, last = ([jnp.full((*outer, n, *inner), fill)] if n else [] for n in (before, after))
        array = jnp.concatenate([*first, array, *last], axis)
    return array


def _gather(bind: Callable[..., Array], params: Any, table: Array, indices: Array) -> Array:
    """Out of bounds, JAX clips an index or fills the result, and jax2onnx may do neither."""
    numbers, sizes = params["dimension_numbers"], params["slice_sizes"]
    lasts = np.array([table.shape[x] - sizes[x] for x in numbers.start_index_map], np.int32)
    indices = jnp.asarray(indices, jnp.int32)
    clipped = jnp.clip(indices, 0, lasts)
    is_inside = (clipped == indices).all(axis=-1)
    # An axis that is taken whole needs no index, and jax2onnx goes wrong where it has one.
    kept = {i: x for i, x in enumerate(numbers.start_index_map) if lasts[i] > 0}
    if 0 < len(kept) < len(numbers.start_index_map):
        clipped = jnp.concatenate([clipped[..., i : i + 1] for i in kept], axis=-1)
        numbers = numbers._replace(start_index_map=tuple(kept.values()))
    found = bind(table, clipped, dimension_numbers=numbers, mode=jax.lax.GatherScatterMode.CLIP)
    if params["mode"] != jax.lax.GatherScatterMode.FILL_OR_DROP:
        return found
    is_inside = jnp.broadcast_to(jnp.expand_dims(is_inside, numbers.offset_dims), found.shape)
    return _select(
        jax.lax.select_n, {}, is_inside, jnp.full_like(found, params["fill_value"]), found
    )


def _scatter(bind: Callable[..., Array], params: Any, *inputs: Array) -> Array:
    """jax2onnx would leave out the function of an `.at[].apply`."""
    if params["update_jaxpr"] is not None:
        raise NotImplementedError("write `.at[i].apply(f)` with `.set`")
    return bind(*inputs)


def _remainder(bind: Callable[..., Array], _: Any, dividend: Array, divisor: Array) -> Array:
    """jax2onnx takes a remainder only of an array whose sizes are all fixed."""
    if jnp.issubdtype(jax.typeof(dividend).dtype, jnp.integer):
        return dividend - jax.lax.div(dividend, divisor) * divisor
    # One by one, since a rounded quotient would be a whole period off just before a wrap.
    dividend, divisor = jnp.broadcast_arrays(dividend, divisor)
    remainders = jax.lax.map(lambda pair: bind(*pair), (dividend.ravel(), divisor.ravel()))
    return remainders.reshape(dividend.shape)


def _max_pool(bind: Callable[..., Array], params: Any, maps: Array) -> Array:
    """ONNX Runtime pools arrays of three axes at most, so those that are not pooled become one."""
    unpooled = {"window_dimensions": 1, "window_strides": 1, "padding": (0, 0)}
    unpooled |= {"base_dilation": 1, "window_dilation": 1}
    axes = range(maps.ndim)
    outer = [i for i in axes if all(params[name][i] == x for name, x in unpooled.items())]
    inner = [i for i in axes if i not in outer]
    changes = {name: (x, *(params[name][i] for i in inner)) for name, x in unpooled.items()}
    maps = maps.transpose(*outer, *inner)
    pooled = bind(maps.reshape(-1, *maps.shape[len(outer) :]), **changes)
    pooled = pooled.reshape(*maps.shape[: len(outer)], *pooled.shape[1:])
    return jnp.moveaxis(pooled, range(len(outer)), outer)


_RESTATED: dict[str, Callable[..., Array]] = {
    "select_n": _select,
    "pad": _pad,
    "gather": _gather,
    "scatter": _scatter,
    "rem": _remainder,
    "reduce_window_max": _max_pool,
}
