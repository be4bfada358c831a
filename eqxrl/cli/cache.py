"""JAX's persistent compilation cache: a global setting, so only the command line touches it."""

import contextlib
import os
from pathlib import Path

import filelock
import jax
import platformdirs
from jax.experimental.compilation_cache import compilation_cache

LARGEST_CACHE = 2**30


def use_compilation_cache(enabled: bool) -> None:
    """Keep compiled programs between runs. JAX's own environment variables take precedence."""
    compilation_cache.reset_cache()  # JAX settled the matter when the env was built
    if not enabled:
        jax.config.update("jax_enable_compilation_cache", False)
        return
    folder = Path(platformdirs.user_cache_dir("eqxrl"))
    defaults = {
        "jax_compilation_cache_dir": str(folder),
        "jax_persistent_cache_min_compile_time_secs": 0,
    }
    # A folder that the user chose may hold other programs' entries, which are not ours to evict.
    if "JAX_COMPILATION_CACHE_DIR" not in os.environ and _prepare_for_eviction(folder):
        defaults["jax_compilation_cache_max_size"] = LARGEST_CACHE
    for name, value in defaults.items():
        if name.upper() not in os.environ:
            jax.config.update(name, value)


def _prepare_for_eviction(folder: Path) -> bool:
    """Whether JAX can bound this cache: it needs a lock, and each entry's time of last use."""
    if not jax.config.values["jax_enable_compilation_cache"]:
        return False
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with contextlib.suppress(filelock.Timeout), filelock.FileLock(folder / ".lockfile", 0):
            # An unbounded cache kept no such times, and JAX 0.10 fails on an entry without one.
            for entry in folder.glob("*-cache"):
                used = entry.with_name(f"{entry.name.removesuffix('-cache')}-atime")
                if not used.exists():
                    used.write_bytes(entry.stat().st_mtime_ns.to_bytes(8, "little"))
    except (OSError, NotImplementedError):
        return False
    return True
