"""The memory that one run needs, and the memory that there is.

The need is read from the run's traced program, before anything is compiled or allocated.
"""

import contextlib
import math
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

import jax
import numpy as np
import psutil

from eqxrl._compat import dce_jaxpr
from eqxrl.agent import AbstractAgent
from eqxrl.errors import InputError
from eqxrl.training import loop
from eqxrl.trees import Packed, equations, for_jit

_NO_LIMIT = 2**62  # version 1 writes the largest multiple of a page; version 2 writes "max"


class Footprint(NamedTuple):
    """Sizes are in bytes, for one run."""

    state: int
    largest_array: int
    largest_product: int
    """The most that one matrix product reads and writes."""
    reads: list[bool]
    """For each traced leaf of the agent, whether anything depends on it."""

    @property
    def at_least(self) -> int:
        return max(self.state, self.largest_array)

    @property
    def at_most(self) -> int:
        """A generous guess, which allows for temporary arrays and for a checkpoint's copy."""
        return 3 * self.state + 6 * self.largest_array

    def on_each(self, devices: int) -> "Footprint":
        """Where so many devices share the run. Its envs and replay are what is large."""
        state, array, product = (-(-size // devices) for size in self[:3])
        return Footprint(state, array, product, self.reads)


def footprint_of(agent: AbstractAgent) -> Footprint:
    """Any fault in a user's env or network shows here."""

    def one_iteration(packed: Packed[AbstractAgent], iteration: Any) -> Any:
        agent, key = packed.unpack(), jax.random.key(iteration)
        state, report = loop.step(agent, loop.initial_state(agent, key), iteration, key)
        return state, report, loop.policy_of(agent, state)

    traced = jax.jit(one_iteration).trace(for_jit(agent), np.int32(0))
    _, reads = dce_jaxpr(traced.jaxpr.jaxpr)
    products = [x for x in equations(traced.jaxpr.jaxpr) if x.primitive.name == "dot_general"]
    return Footprint(
        sum(map(size_of, jax.tree.leaves(traced.out_info[0]))),
        largest_array(traced),
        max((sum(size_of(x.aval) for x in (*p.invars, *p.outvars)) for p in products), default=0),
        reads[:-1],
    )


def largest_array(traced: jax.stages.Traced) -> int:
    return max(size_of(var.aval) for x in equations(traced.jaxpr.jaxpr) for var in x.outvars)


def size_of(array: Any) -> int:
    return math.prod(array.shape) * array.dtype.itemsize if hasattr(array, "shape") else 0


def host_bytes() -> int:
    total = psutil.virtual_memory().total
    return min(total, memory_limit() or total)


def device_bytes() -> int:
    return (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit") or host_bytes()


def check_fits(what: str, needed: int, available: int, advice: str) -> None:
    if needed > available:
        raise InputError(
            f"{what} needs at least {needed / 2**30:,.1f} GiB of memory, and there are "
            f"{available / 2**30:,.1f}. {advice}"
        )


def memory_limit(root: Path = Path("/")) -> int | None:
    """The tightest limit that Linux's control groups set, as in Docker or under Slurm.

    `root` is the folder that holds `proc` and `sys`.
    """
    limits = []
    with contextlib.suppress(OSError, ValueError):  # not Linux
        for path in _limit_files(root):
            with contextlib.suppress(OSError, ValueError):
                limits.append(int(path.read_text()))
    return min((limit for limit in limits if 0 < limit < _NO_LIMIT), default=None)


def _limit_files(root: Path) -> Iterator[Path]:
    """Those of this process's group and of all above it: Slurm limits the job, not the task."""
    groups = {}
    for line in _lines(root / "proc/self/cgroup"):
        _, controllers, group = line.split(":", 2)
        groups |= dict.fromkeys(controllers.split(","), PurePosixPath(group))

    for line in _lines(root / "proc/self/mountinfo"):
        mount, _, file_system = line.partition(" - ")
        kind, *_, options = file_system.split()
        if kind == "cgroup2":
            group, name = groups.get(""), "memory.max"
        elif kind == "cgroup" and "memory" in options.split(","):
            group, name = groups.get("memory"), "memory.limit_in_bytes"
        else:
            continue
        # A container sees only its own part of the tree, from `top` down.
        top, folder = mount.split()[3:5]
        if group and group.is_relative_to(top) and ".." not in group.parts:
            inner = group.relative_to(top)
            yield from (root / folder.lstrip("/") / x / name for x in (inner, *inner.parents))


def _lines(path: Path) -> list[str]:
    return path.read_text(errors="replace").splitlines()
