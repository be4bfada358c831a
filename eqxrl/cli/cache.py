"""JAX's persistent compilation cache: a global setting, so only the command line touches it."""

import os

import jax
import platformdirs
from jax.experimental.compilation_cache import compilation_cache


def use_compilation_cache(enabled: bool) -> None:
    """Keep compiled programs between runs. JAX's own environment variables take precedence."""
    compilation_cache.reset_cache()  # JAX settled the matter when the env was built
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
