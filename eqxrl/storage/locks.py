"""Let one job at a time have a run folder, and only for a new run or the same run resumed."""

import contextlib
import errno
import logging
import os
import re
import secrets
import shutil
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import filelock
import yaml

from eqxrl.errors import InputError
from eqxrl.settings import show
from eqxrl.storage import migrations
from eqxrl.storage.checkpoints import CHECKPOINT, SNAPSHOTS, STATES
from eqxrl.storage.extensions import settle
from eqxrl.storage.files import (
    FORMAT,
    make_folder,
    refuse_links,
    remove_drafts,
    write_atomically,
    write_json,
)
from eqxrl.storage.records import (
    EXTENDED_FROM,
    PLAN,
    SUMMARY,
    first_difference,
    has_record,
    is_resumable,
    read_record,
    without_length,
)
from eqxrl.storage.run_folder import CONFIG, CONTENTS, POLICIES, UPLOADS, describe_platform

LEASE_SECONDS = 30.0
"""How long a job that has fallen silent keeps a folder, where the file system has no locks."""

_RENEWALS_PER_LEASE = 15
# How file systems say that they lack flock. 524 is Linux's own ENOTSUPP, which Python cannot name.
_NO_LOCKS = (errno.ENOSYS, errno.ENOLCK, errno.ENOTSUP, errno.EOPNOTSUPP, 524)


class Identity(NamedTuple):
    """What a run must keep when it is resumed.

    Attributes:
        fields: A digest of each field of the agent or env that is no setting.
        extends: The id of the finished run that it extends, if any.
        extended_from: Each `total_timesteps` that it has finished at, or a list of them by config.
        begun_in: The format that it was first stored in, before any extension.
        writes: Patterns of the files that it adds to the usual contents of a folder.
        unrecorded: The env parameters that `settings` leaves out.
    """

    settings: dict[str, Any]
    built_in: bool
    fields: dict[str, str]
    extends: str | None
    extended_from: list[int | list[int]]
    begun_in: int
    writes: list[str]
    unrecorded: dict[str, Any]


class RunLock(contextlib.ExitStack):
    """Locks a folder for one run, until it exits. A folder that holds another run is refused.

    Args:
        any_length: Let the number of steps differ from the folder's, as for an extension.
    """

    def __init__(
        self, folder: Path, identity: Identity, resume: bool, *, any_length: bool = False
    ) -> None:
        super().__init__()
        self._folder, self._identity = folder, identity
        self._resume, self._any_length = resume, any_length
        self._warned: set[str] = set()
        self._held: FolderLock | None = None

    def check(self) -> bool:
        """Refuse a folder that cannot be used, and say whether it holds this run, finished."""
        refuse_links(self._folder)
        with unused(self._folder):
            if self._record() is None:
                return False
            settle(self._folder)
            if finished := not is_resumable(self._folder):
                shutil.rmtree(self._folder / CHECKPOINT, ignore_errors=True)
        return finished

    def lock(self, process: int = 0) -> None:
        """Each process of a job holds a lock of its own, in case it outlives the first."""
        try:
            make_folder(self._folder)
        except OSError as error:
            raise InputError(f"out={self._folder}: {error.strerror}.") from None
        self._held = self.enter_context(contextlib.closing(FolderLock(self._folder, process)))

    def take(self, planned: dict[str, Any], output: dict[str, Any]) -> dict[str, Any]:
        """Lock the folder and give the run's plan: the one there, or else a new one."""
        self.lock()
        folder, begun, platform = self._folder, self._record(), describe_platform()
        if begun and not is_resumable(folder):
            raise self._taken(SUMMARY)
        if begun and (
            begun["versions"].items() - platform["versions"].items()
            or set(begun["devices"]) != set(platform["devices"])
            or begun["output"].get("devices_per_run", 1) != output.get("devices_per_run", 1)
        ):
            self._warn(
                f"{folder} began on other devices or versions, so its results will not be "
                "bit-identical to those of an unbroken run."
            )
        record = {"format": FORMAT, "id": secrets.token_hex(4), **self._identity._asdict()}
        del record["writes"], record["unrecorded"]
        record |= planned | platform
        record |= (begun or {}) | {"output": output}
        for part in ("", CHECKPOINT, POLICIES, SNAPSHOTS, STATES):
            remove_drafts(folder / part)
        make_folder(folder / CHECKPOINT)
        write_json(folder / PLAN, record)
        stages = {EXTENDED_FROM: record[EXTENDED_FROM]} if record[EXTENDED_FROM] else {}
        shareable = {name: value for name, value in output.items() if name not in UPLOADS}
        write_config(folder, self._identity.settings | stages | shareable)
        return record

    def confirm(self) -> None:
        """Stop, before anything is written, if another job has taken the folder meanwhile."""
        if self._held:
            self._held.confirm()

    def _record(self) -> dict[str, Any] | None:
        """The summary or plan of the run to resume, or `None` for a free folder."""
        folder = self._folder
        try:
            held = [name for name in CONTENTS if (folder / name).exists()]
            held += [pattern for pattern in self._identity.writes if any(folder.glob(pattern))]
            nearest = next(path for path in (folder, *folder.absolute().parents) if path.exists())
        except OSError as error:
            raise InputError(f"out={folder}: {error.strerror}.") from None
        if self._resume and has_record(folder):
            record = read_record(folder)
            self._check_extends(record["extends"])
            self._check_settings(record["settings"])
            self._check_code(record)
            return record
        if self._resume and CONFIG in held:
            raise InputError(f"{folder} cannot be resumed: it has no {PLAN}.")
        if held := held + [CHECKPOINT] * any(folder.glob(f"{CHECKPOINT}/[!.]*")):
            raise self._taken(held[0])
        if not nearest.is_dir() or not os.access(nearest, os.W_OK):
            raise InputError(f"out={folder}: {nearest} is not a folder that can be written to.")
        return None

    def _check_extends(self, stored: str | None) -> None:
        if self._identity.extends not in (None, stored):
            raise InputError(
                f"{self._folder} holds another run than an extension of this one. Move it away."
            )
        if stored and not self._identity.extends and is_resumable(self._folder):
            raise InputError(
                f"{self._folder} extends the run in the folder around it. Resume that one."
            )

    def _check_settings(self, stored: dict[str, Any]) -> None:
        settings = self._identity.settings
        if self._any_length:
            stored, settings = without_length(stored), without_length(settings)
        if difference := first_difference(stored, settings, self._identity.unrecorded):
            name, then, now = difference
            raise InputError(
                f"{self._folder} was begun with {name}={show(then)[:200]}, not {show(now)[:200]}. "
                "A run can be resumed only with its own settings."
            )

    def _check_code(self, record: dict[str, Any]) -> None:
        """As with settings, a field that only one side has cannot be compared."""
        if record["built_in"] != self._identity.built_in:
            whose = "eqxrl's" if record["built_in"] else "your"
            raise InputError(
                f"{self._folder} was begun by {whose} own {record['settings']['agent']}, and this "
                "is a different agent with the same name. Resume it with the program that began it."
            )
        fields = self._identity.fields
        for warning in migrations.unchecked_on_resume(self._folder, record, fields):
            self._warn(warning)
        for name, digest in record.get("fields", {}).items():
            if fields.get(name, digest) != digest:
                raise InputError(
                    f"{self._folder} was begun with another value of {name}. A run can be resumed "
                    "only with its own agent and env."
                )

    def _warn(self, message: str) -> None:
        if message not in self._warned:  # the folder is checked twice
            self._warned.add(message)
            logging.getLogger("eqxrl").warning(message)

    def _taken(self, name: str) -> InputError:
        unfinished = (self._folder / PLAN).exists() and not (self._folder / SUMMARY).exists()
        return InputError(
            f"out={self._folder}: already holds a run ({name}), and none is ever overwritten. "
            + ("Resume it, or choose another folder." if unfinished else "Choose another folder.")
        )


class FolderLock:
    """One process's hold on a folder.

    The system frees the `flock` of a killed process. Without that, the hold is a file that a thread
    keeps fresh, and that can be taken once its process is known to be dead or has fallen silent.
    """

    def __init__(self, folder: Path, process: int = 0) -> None:
        self._folder, self._suffix = folder, str(process or "")
        self._confirming = threading.Lock()
        self._lock = self._acquire(folder)

    def confirm(self) -> None:
        """A job that was suspended may have lost the folder."""
        with self._confirming:
            if isinstance(self._lock, filelock.SoftFileLease) and self._lock.compromise:
                self._lock.release()
                self._lock = self._acquire(self._folder)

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


def write_config(folder: Path, settings: dict[str, Any]) -> None:
    text = yaml.dump(settings, Dumper=_ConfigDumper, sort_keys=False, allow_unicode=True)
    write_atomically(folder / CONFIG, text.encode())


class _ConfigDumper(yaml.SafeDumper):
    """Writes a list of values on one line, as it is typed, and nothing as an alias."""

    def ignore_aliases(self, data: Any) -> bool:
        return True

    def represent_sequence(self, tag: str, sequence: Any, flow_style: Any = None) -> Any:
        configs = any(isinstance(item, dict) for item in sequence)
        return super().represent_sequence(tag, sequence, flow_style=not configs)
