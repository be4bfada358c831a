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
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import JaxprEqn, jaxpr_as_fun
from jax.interpreters.partial_eval import dce_jaxpr

from eqxrl.exporting.interface import ExportError, Interface, narrowed
from eqxrl.exporting.simplifying import simplified

OPSET = 21

_MEMORY_NOTE = "Each memory is zeros at an episode's start, and after that the next_memory before."
_ONE_AT_A_TIME = threading.Lock()


def convert(interface: Interface) -> bytes:
    shapes = interface.input_shapes(*jax.export.symbolic_shape("batch"))
    with _ONE_AT_A_TIME, _leaving_no_trace(), jax.enable_x64(False):
        import jax2onnx
        import onnx

        warnings.filterwarnings("ignore", "Explicitly requested dtype")  # 32 bits are meant
        try:
            act = _traced(functools.partial(interface.act, narrowed(interface.policy)), shapes)
            model = jax2onnx.to_onnx(
                act, shapes, model_name="policy", opset=OPSET, input_names=interface.input_names
            )
        except Exception as error:
            raise ExportError(f"{_culprit(error)} could not be converted", error) from error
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
    needed, _ = dce_jaxpr(whole.jaxpr, [True] * len(whole.out_avals), instantiate=True)
    simple = jax.make_jaxpr(functools.partial(simplified, needed, whole.consts))(*shapes)
    return jaxpr_as_fun(simple)


def _culprit(error: Exception) -> str:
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
