"""Take a run folder for one job: a new run, or the same run resumed."""

import contextlib
import errno
import logging
import os
import secrets
import shutil
from pathlib import Path
from typing import Any, NamedTuple

import filelock
import yaml

from eqxrl.errors import InputError
from eqxrl.settings import show
from eqxrl.storage.checkpoints import CHECKPOINT
from eqxrl.storage.differences import first_difference, without_length
from eqxrl.storage.files import FORMAT, make_folder, remove_drafts, write_atomically, write_json
from eqxrl.storage.home import Home
from eqxrl.storage.records import PLAN, SUMMARY
from eqxrl.storage.run_folder import (
    CONFIG,
    CONTENTS,
    POLICIES,
    can_go_on,
    describe_platform,
    read_record,
)
from eqxrl.storage.snapshots import SNAPSHOTS
from eqxrl.storage.states import STATES

# How file systems say that they lack flock. 524 is Linux's own ENOTSUPP, which Python cannot name.
_NO_LOCKS = (errno.ENOSYS, errno.ENOLCK, errno.ENOTSUP, errno.EOPNOTSUPP, 524)


class Identity(NamedTuple):
    """What a run must keep when it is resumed.

    Attributes:
        fields: A digest of each field of the agent or env that is no setting.
        extends: The id of the finished run that it goes on from, if any.
        writes: Patterns of the files that it adds to the usual contents of a folder.
    """

    settings: dict[str, Any]
    built_in: bool
    fields: dict[str, str]
    extends: str | None
    writes: list[str]


class Claim(contextlib.ExitStack):
    """Holds the folder's locks until it exits. The system frees those of a killed process.

    Args:
        any_length: Let the number of steps differ from the folder's, as for an extension.
    """

    def __init__(
        self, home: Home, identity: Identity, resume: bool, *, any_length: bool = False
    ) -> None:
        super().__init__()
        self._any_length = any_length
        self._home, self._identity, self._resume = home, identity, resume
        self._warned: set[str] = set()

    @property
    def _folder(self) -> Path:
        return self._home.path

    def check(self) -> bool:
        """Refuse a folder that cannot be used, and say whether it holds this run, finished."""
        with contextlib.ExitStack() as probes:
            for path in self._folder.glob(".lock*"):
                probes.enter_context(self._lock(path))
            if finished := self._record() is not None and not can_go_on(self._folder):
                shutil.rmtree(self._folder / CHECKPOINT, ignore_errors=True)
        return finished

    def lock(self) -> None:
        folder = self._folder
        try:
            make_folder(folder)
        except OSError as error:
            raise InputError(f"out={folder}: {error.strerror}.") from None
        if self.enter_context(self._lock(folder / ".lock")) is None:
            self._warn(
                f"{folder} is on a file system without locks. Take care that no other job "
                "resumes it while this one runs."
            )

    def take(self, planned: dict[str, Any], output: dict[str, Any]) -> dict[str, Any]:
        """Lock the folder and give the run's plan: the one there, or else a new one."""
        self.lock()
        folder, begun, platform = self._folder, self._record(), describe_platform()
        if begun and not can_go_on(folder):
            raise self._taken(SUMMARY)
        if begun and (
            begun["versions"].items() - platform["versions"].items()
            or set(begun["devices"]) != set(platform["devices"])
        ):
            self._warn(
                f"{folder} began on other devices or versions, so its results will not be "
                "bit-identical to those of an unbroken run."
            )
        record = {"format": FORMAT, "id": secrets.token_hex(4), **self._identity._asdict()}
        del record["writes"]
        record |= planned | platform
        record |= (begun or {}) | {"output": output}
        for part in ("", CHECKPOINT, POLICIES, SNAPSHOTS, STATES):
            remove_drafts(folder / part)
        self._write(folder, record)
        return record

    def hold(self, record: dict[str, Any], process: int) -> None:
        """Keep to the folder that was taken, wherever it goes."""
        lock = f".lock{process or ''}"
        if process:  # each further process holds a lock too, in case it outlives the first
            self.enter_context(self._lock(self._folder / lock))

        def furnish(folder: Path) -> None:
            make_folder(folder)
            with contextlib.suppress(InputError):  # this job's own lock may still be there
                self.enter_context(self._lock(folder / lock))
            self._write(folder, record)

        self.enter_context(self._home.held(record["id"], furnish))

    def _write(self, folder: Path, record: dict[str, Any]) -> None:
        make_folder(folder / CHECKPOINT)
        write_json(folder / PLAN, record)
        write_config(folder, self._identity.settings | record["output"])

    def _lock(self, path: Path) -> Any:
        """A context that holds the lock, and gives `None` if the file system has no locks."""
        try:
            # A soft lock would outlive a killed job, and shut it out once it is requeued.
            lock = filelock.FileLock(
                path, blocking=False, fallback_to_soft=False, thread_local=False
            )
            return lock.acquire()
        except filelock.Timeout:
            raise InputError(f"out={path.parent}: another process is using it.") from None
        except OSError as error:
            if error.errno not in _NO_LOCKS:
                raise
            return contextlib.nullcontext()

    def _record(self) -> dict[str, Any] | None:
        """The summary or plan of the run to resume, or `None` for a free folder."""
        folder = self._folder
        try:
            held = [name for name in CONTENTS if (folder / name).exists()]
            held += [pattern for pattern in self._identity.writes if any(folder.glob(pattern))]
            nearest = next(path for path in (folder, *folder.absolute().parents) if path.exists())
        except OSError as error:
            raise InputError(f"out={folder}: {error.strerror}.") from None
        if self._resume and (SUMMARY in held or (folder / PLAN).exists()):
            record = read_record(folder)
            self._check_extends(record.get("extends"))
            self._check_same(record["settings"])
            if record["built_in"] != self._identity.built_in:
                whose = "eqxrl's" if record["built_in"] else "your"
                raise InputError(
                    f"{folder} was begun by {whose} own {record['settings']['agent']}, and this is "
                    "another of that name. Resume it with the program that began it."
                )
            self._check_fields(record.get("fields"))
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
        if stored and not self._identity.extends and can_go_on(self._folder):
            raise InputError(
                f"{self._folder} extends the run in the folder around it. Resume that one."
            )

    def _check_same(self, stored: dict[str, Any]) -> None:
        sides = stored, self._identity.settings
        if difference := first_difference(
            *map(without_length, sides) if self._any_length else sides
        ):
            name, then, now = difference
            raise InputError(
                f"{self._folder} was begun with {name}={show(then)[:200]}, not {show(now)[:200]}. "
                "A run can be resumed only with its own settings."
            )
        if "<lambda>" in repr(stored):
            self._warn(
                f"{self._folder} was begun with a lambda, which is taken to be unchanged. The "
                "arguments of a functools.partial would be checked."
            )

    def _check_fields(self, stored: dict[str, str] | None) -> None:
        """As with settings, a field that only one side has cannot be compared."""
        fields = self._identity.fields
        if stored is None and fields:
            self._warn(
                f"{self._folder} has no record of fields that are not settings, so "
                f"{next(iter(fields))} and any others are taken to be unchanged."
            )
        for name, digest in (stored or {}).items():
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
