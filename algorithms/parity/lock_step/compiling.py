"""Compile quickly. These runs are so short that compiling is nearly all of their time."""

from collections.abc import Callable

import jax


def quick_jit(function: Callable) -> jax.stages.Wrapped:
    """`jax.jit`, without the polishing of machine code that takes a CPU most of its time."""
    on_cpu = jax.default_backend() == "cpu"
    return jax.jit(
        function, compiler_options={"xla_backend_optimization_level": 0} if on_cpu else None
    )
