"""The memory limit that Linux's control groups put on this process, as in Docker or under Slurm."""

import contextlib
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

_NO_LIMIT = 2**62  # version 1 writes the largest multiple of a page; version 2 writes "max"


def memory_limit(root: Path = Path("/")) -> int | None:
    """The tightest limit in bytes, or `None`. `root` is the folder that holds `proc` and `sys`."""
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
