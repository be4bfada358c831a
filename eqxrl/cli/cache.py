"""JAX's persistent compilation cache: a global setting, so only the command line touches it."""

import contextlib
import logging
import os
from pathlib import Path

import jax
import platformdirs
from jax.experimental.compilation_cache import compilation_cache

LARGEST_CACHE = 2**30

_PRIVATE = 0o700
_WRITABLE_BY_OTHERS = 0o022


def use_compilation_cache(enabled: bool) -> None:
    """Keep compiled programs between runs. JAX's own environment variables take precedence."""
    compilation_cache.reset_cache()  # JAX settled the matter when the env was built
    if not enabled:
        jax.config.update("jax_enable_compilation_cache", False)
    if not jax.config.values["jax_enable_compilation_cache"]:
        return
    if "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS" not in os.environ:
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    # A folder that the user chose may be shared on purpose, and hold other programs' entries.
    if "JAX_COMPILATION_CACHE_DIR" in os.environ:
        return
    folder = Path(platformdirs.user_cache_dir("eqxrl"))
    largest = int(os.environ.get("JAX_COMPILATION_CACHE_MAX_SIZE", LARGEST_CACHE))
    try:
        _make_private(folder)
        if largest >= 0:
            _trim(folder, largest)
    except OSError as error:
        logging.getLogger("eqxrl").warning(f"Compiled programs are not kept: {error}")
        return
    jax.config.update("jax_compilation_cache_dir", str(folder))
    # Under a limit of its own, JAX would read every entry at each write.
    jax.config.update("jax_compilation_cache_max_size", -1)


def _make_private(folder: Path) -> None:
    """Its programs are run, so nobody else may have had the chance to write one."""
    folder.parent.mkdir(_PRIVATE, parents=True, exist_ok=True)
    folder.mkdir(_PRIVATE, exist_ok=True)
    if os.name != "posix":  # on Windows it inherits the privacy of the user's profile
        return
    status = folder.stat()
    if status.st_uid != os.geteuid():
        raise PermissionError(f"{folder} belongs to another user.")
    folder.chmod(_PRIVATE)
    if folder.stat().st_mode & _WRITABLE_BY_OTHERS:
        raise PermissionError(f"{folder} is on a file system that lets others write to it.")
    if status.st_mode & _WRITABLE_BY_OTHERS:
        for entry in folder.glob("*-cache"):
            entry.unlink(missing_ok=True)


def _trim(folder: Path, largest: int) -> None:
    """Drop the programs that were used longest ago. Other commands may be doing so too."""
    entries = []
    for entry in os.scandir(folder):
        if entry.name.endswith(("-cache", "-atime")):
            with contextlib.suppress(FileNotFoundError):
                status = entry.stat(follow_symlinks=False)
                entries.append((max(status.st_atime, status.st_mtime), status.st_size, entry.path))
    total = 0
    for _, size, path in sorted(entries, reverse=True):
        total += size
        if total > largest:
            Path(path).unlink(missing_ok=True)
