"""Let one job at a time have a run folder."""

import contextlib
import errno
import re
from collections.abc import Iterator
from pathlib import Path

import filelock

from eqxrl.errors import InputError

LEASE_SECONDS = 30.0
"""How long a job that has fallen silent keeps a folder, where the file system has no locks."""

_RENEWALS_PER_LEASE = 15
# How file systems say that they lack flock. 524 is Linux's own ENOTSUPP, which Python cannot name.
_NO_LOCKS = (errno.ENOSYS, errno.ENOLCK, errno.ENOTSUP, errno.EOPNOTSUPP, 524)


class FolderLock:
    """One process's hold on a folder.

    The system frees the `flock` of a killed process. Without that, the hold is a file that a thread
    keeps fresh, and that can be taken once its process is known to be dead or has fallen silent.
    """

    def __init__(self, folder: Path, process: int = 0) -> None:
        self._suffix = str(process or "")
        self._lock = self._acquire(folder)

    def confirm(self, folder: Path) -> None:
        """A job that was suspended may have lost the folder, which is now at this path."""
        if isinstance(self._lock, filelock.SoftFileLease) and self._lock.compromise:
            self._lock.release()
            self._lock = self._acquire(folder)

    def close(self) -> None:
        self._lock.release()

    def _acquire(self, folder: Path) -> filelock.BaseFileLock:
        lock = filelock.FileLock(
            folder / f".lock{self._suffix}", fallback_to_soft=False, thread_local=False
        )
        try:
            try:
                lock.acquire(blocking=False)
            except OSError as error:
                if error.errno not in _NO_LOCKS:
                    raise
                return _lease(folder / f".lease{self._suffix}")
        except filelock.Timeout:
            raise InputError(f"out={folder}: another process is using it.") from None
        return lock


@contextlib.contextmanager
def unused(folder: Path) -> Iterator[None]:
    """Refuse a folder that any process of another job holds, and keep those out meanwhile."""
    names = (re.fullmatch(r"\.(?:lock|lease)(\d*)", path.name) for path in folder.glob(".l*"))
    with contextlib.ExitStack() as locks:
        for process in sorted({int(name[1] or 0) for name in names if name}):
            locks.callback(FolderLock(folder, process).close)
        yield


def _lease(path: Path) -> filelock.BaseFileLock:
    lease = filelock.SoftFileLease(
        path,
        lease_duration=LEASE_SECONDS,
        heartbeat_interval=LEASE_SECONDS / _RENEWALS_PER_LEASE,
        thread_local=False,
    )
    first = _last_renewal(path)
    # A renewal shows that the holder is alive, so there is no need to wait out its lease.
    lease.acquire(2 * LEASE_SECONDS, cancel_check=lambda: _last_renewal(path) not in (first, None))
    return lease


def _last_renewal(path: Path) -> int | None:
    with contextlib.suppress(FileNotFoundError):
        return path.lstat().st_mtime_ns
    return None
