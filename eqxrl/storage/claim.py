"""Take a run folder for one job: a new run, or the same run resumed."""

import contextlib
import errno
import logging
import os
import secrets
import shutil
from pathlib import Path
from typing import Any

import filelock
import yaml

from eqxrl.errors import InputError
from eqxrl.settings import show
from eqxrl.storage.checkpoints import CHECKPOINT
from eqxrl.storage.files import FORMAT, read_json, remove_drafts, write_atomically, write_json
from eqxrl.storage.run_folder import (
    CONFIG,
    CONTENTS,
    PLAN,
    POLICIES,
    SUMMARY,
    describe_platform,
)

# How file systems say that they lack flock. 524 is Linux's own ENOTSUPP, which Python cannot name.
_NO_LOCKS = (errno.ENOSYS, errno.ENOLCK, errno.ENOTSUP, errno.EOPNOTSUPP, 524)


class Claim(contextlib.ExitStack):
    """Holds the folder's locks until it exits. The system frees those of a killed process."""

    def __init__(self, folder: Path, config: dict[str, Any], built_in: bool, resume: bool) -> None:
        super().__init__()
        self._folder, self._config, self._resume = folder, config, resume
        self._built_in = built_in

    def check(self) -> bool:
        """Refuse a folder that cannot be used, and say whether it holds this run, finished."""
        with contextlib.ExitStack() as probes:
            for path in self._folder.glob(".lock*"):
                probes.enter_context(self._lock(path))
            record = self._record()
            if finished := record is not None and (self._folder / SUMMARY).exists():
                shutil.rmtree(self._folder / CHECKPOINT, ignore_errors=True)
        return finished

    def take(self, block_widths: list[int], output: dict[str, Any]) -> dict[str, Any]:
        """Lock the folder and give the run's plan: the one there, or else a new one."""
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise InputError(f"out={self._folder}: {error.strerror}.") from None
        if self.enter_context(self._lock(self._folder / ".lock")) is None:
            logging.getLogger("eqxrl").warning(
                f"{self._folder} is on a file system without locks. Take care that no other job "
                "resumes it while this one runs."
            )
        record, platform = self._record(), describe_platform()
        if (self._folder / SUMMARY).exists():
            raise self._taken(SUMMARY)
        if record is None:
            record = {"format": FORMAT, "id": secrets.token_hex(4), "settings": self._config}
            record |= {"built_in": self._built_in, "block_widths": block_widths, **platform}
            (self._folder / CHECKPOINT).mkdir(exist_ok=True)
        elif record["versions"].items() - platform["versions"].items() or (
            set(record["devices"]) != set(platform["devices"])
        ):
            logging.getLogger("eqxrl").warning(
                f"{self._folder} began on other devices or versions, so its results will not be "
                "bit-identical to those of an unbroken run."
            )
        record["output"] = output
        for part in ("", CHECKPOINT, POLICIES):
            remove_drafts(self._folder / part)
        write_json(self._folder / PLAN, record)
        write_config(self._folder, self._config | record["output"])
        return record

    def join(self, process: int) -> None:
        """Each further process holds a lock too, in case it outlives the first."""
        if process:
            self.enter_context(self._lock(self._folder / f".lock{process}"))

    def _lock(self, path: Path) -> Any:
        """A context that holds the lock, and gives `None` if the file system has no locks."""
        try:
            # A soft lock would outlive a killed job, and shut it out once it is requeued.
            return filelock.FileLock(path, blocking=False, fallback_to_soft=False).acquire()
        except filelock.Timeout:
            raise InputError(f"out={self._folder}: another process is using it.") from None
        except OSError as error:
            if error.errno not in _NO_LOCKS:
                raise
            return contextlib.nullcontext()

    def _record(self) -> dict[str, Any] | None:
        """The summary or plan of the run to resume, or `None` for a free folder."""
        folder = self._folder
        try:
            held = [name for name in CONTENTS if (folder / name).exists()]
            nearest = next(path for path in (folder, *folder.absolute().parents) if path.exists())
        except OSError as error:
            raise InputError(f"out={folder}: {error.strerror}.") from None
        records = [folder / name for name in (SUMMARY, PLAN) if (folder / name).exists()]
        if self._resume and records:
            needed = ["settings"] if SUMMARY in held else ["settings", "id", "block_widths"]
            record = read_json(records[0], FORMAT, [*needed, "built_in", "versions", "devices"])
            self._check_same(record["settings"])
            if record["built_in"] != self._built_in:
                whose = "eqxrl's" if record["built_in"] else "your"
                raise InputError(
                    f"{folder} was begun by {whose} own {self._config['agent']}, and this is "
                    "another of that name. Resume it with the program that began it."
                )
            return record
        if self._resume and CONFIG in held:
            raise InputError(f"{folder} cannot be resumed: it has no {PLAN}.")
        if held := held + [CHECKPOINT] * any(folder.glob(f"{CHECKPOINT}/[!.]*")):
            raise self._taken(held[0])
        if not nearest.is_dir() or not os.access(nearest, os.W_OK):
            raise InputError(f"out={folder}: {nearest} is not a folder that can be written to.")
        return None

    def _check_same(self, stored: dict[str, Any]) -> None:
        """A setting that a later version added is not in `stored`, and cannot be compared."""
        pairs = [(x, stored.get(x), self._config.get(x)) for x in ("sweep", "eval_env", *stored)]
        for name, then, now in pairs:
            if isinstance(then, dict) and isinstance(now, dict) and list(then) == list(now):
                pairs += [(f"{name}.{key}", then[key], now[key]) for key in then]
            elif show(then) != show(now):
                then, now = (show(each)[:200] for each in (then, now))
                raise InputError(
                    f"{self._folder} was begun with {name}={then}, not {now}. A run can be resumed "
                    "only with its own settings."
                )
        if "<lambda>" in repr(stored):
            logging.getLogger("eqxrl").warning(
                f"{self._folder} was begun with a lambda, which is taken to be unchanged. The "
                "arguments of a functools.partial would be checked."
            )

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
