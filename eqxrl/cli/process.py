"""Settings of the whole process, which the command line owns. The library never sets these."""

import os

import jax
import platformdirs


def use_compilation_cache(enabled: bool) -> None:
    """Keep compiled programs between runs. JAX's own environment variables take precedence."""
    if not enabled:
        jax.config.update("jax_enable_compilation_cache", False)
        return
    defaults = {
        "jax_compilation_cache_dir": platformdirs.user_cache_dir("eqxrl"),
        "jax_persistent_cache_min_compile_time_secs": 0,
    }
    for name, value in defaults.items():
        if name.upper() not in os.environ:
            jax.config.update(name, value)


def run_kernels_on_calling_threads() -> None:
    """Stop XLA from handing small CPU kernels from thread to thread. Call it before JAX starts.

    `run` has a thread of its own for each block of seeds.
    """
    os.environ.setdefault("PJRT_NPROC", "1")
    jax.config.update("jax_cpu_enable_async_dispatch", False)
