"""Atomic writes, bounded reads that follow no link, and versioned files of JSON or of arrays."""

import contextlib
import errno
import json
import math
import os
import re
import secrets
import shutil
import zlib
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy

from eqxrl.errors import InputError
from eqxrl.storage import migrations

FORMAT = 3
"""The number of every file that is written. migrations.py says how earlier ones differ."""

_LONGEST_STREAM = 2**24

# What eqxrl opens in a run folder. Any other file is only replaced, which follows no link.
_FILES = ("summary.json", "metrics.csv", "config.yaml", "start.safetensors")
_TREES = ("checkpoint", "policies", "snapshots", "states", "tensorboard")
_RUN_FOLDERS = ("winner", "extension", ".extended")
_OF_WANDB = "wandb"  # which keeps links of its own in there


def write_atomically(path: Path, content: bytes) -> None:
    """After a crash at any moment, `path` holds all of its old content or all of the new."""
    with _drafting(path) as draft:
        draft.write_bytes(content)


@contextlib.contextmanager
def _drafting(path: Path) -> Iterator[Path]:
    """A file to write, which then replaces `path`.

    It has a folder to itself, because safetensors keeps a temporary file of its own beside it.
    If the folder around it is moved meanwhile, the write fails, and reaches no other at that path.
    """
    folder = path.with_name(f".{path.name}.{secrets.token_hex(4)}.tmp")
    draft = folder / "draft"
    try:
        folder.mkdir()
        draft.touch()
        usual_mode = draft.stat().st_mode
        yield draft
        if draft.stat().st_mode != usual_mode:  # safetensors lets only the owner read
            draft.chmod(usual_mode)
        with draft.open("r+b") as file:
            os.fsync(file.fileno())
        draft.replace(path)
        sync_folder(path.parent)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def make_folder(folder: Path) -> None:
    """Like `mkdir`, and the folder is still there after a power cut."""
    if not folder.is_dir():
        folder.mkdir(parents=True, exist_ok=True)
        sync_folder(folder.parent)


def sync_folder(folder: Path) -> None:
    """A new name is on the disk only once its folder is. Not every system can do that."""
    try:
        descriptor = os.open(folder, os.O_RDONLY)
    except PermissionError:  # Windows opens no folder
        return
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP, errno.ENOSYS):
            raise
    finally:
        os.close(descriptor)


def remove_drafts(folder: Path) -> None:
    """Those that a process left when it was killed."""
    for draft in folder.glob(f".*.{'[0-9a-f]' * 8}.tmp"):
        if draft.is_dir() and not draft.is_symlink():
            shutil.rmtree(draft)
        else:
            draft.unlink()


def read_bytes(path: Path, at_most: int | None = None) -> bytes:
    """A pipe or a device may never end, so it always has a limit."""
    try:
        with path.open("rb") as file:
            if at_most is None and path.is_file():
                return file.read()
            at_most = at_most or _LONGEST_STREAM
            content = file.read(at_most + 1)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    if len(content) > at_most:
        raise InputError(f"{path} is too long: it may hold at most {at_most:,} bytes.")
    return content


def damaged(path: Path, cause: object, remedy: str = "") -> InputError:
    if isinstance(cause, KeyError):
        cause = f"it lacks {cause}"
    return InputError(f"{path} is damaged: {cause}. {remedy}".strip())


def _check_format(path: Path, found: Any, newest: int = FORMAT) -> None:
    if type(found) is not int or found < 1:
        raise damaged(path, f"its format is {found!r}")
    if found > newest:
        raise InputError(
            f"{path} is in format {found}, and this eqxrl reads formats up to {newest}. "
            "Upgrade eqxrl to open it."
        )


def write_json(path: Path, data: dict[str, Any]) -> None:
    text = json.dumps(_spell_infinities(data), indent=2, allow_nan=False)
    write_atomically(path, f"{text}\n".encode())


def read_json(path: Path) -> dict[str, Any]:
    """A JSON object in a format that this version reads."""
    content = read_bytes(path)
    try:
        data = json.loads(content, object_hook=read_infinities)
        found = data["format"]
    except (KeyError, RecursionError, TypeError, ValueError) as error:
        raise damaged(path, error) from None
    _check_format(path, found)
    return data


def _spell_infinities(data: Any) -> Any:
    """Strict JSON has no infinity, which `max_grad_norm` may be. It is written as text."""
    if isinstance(data, dict):
        return {name: _spell_infinities(value) for name, value in data.items()}
    if isinstance(data, list):
        return [_spell_infinities(value) for value in data]
    return str(data) if isinstance(data, float) and not math.isfinite(data) else data


def read_infinities(entries: dict[str, Any]) -> dict[str, Any]:
    def read(value: Any) -> Any:
        if isinstance(value, list):  # such as the range of an env's parameter
            return list(map(read, value))
        return float(value) if value in ("inf", "-inf") else value

    return {name: read(value) for name, value in entries.items()}


def write_arrays(path: Path, arrays: dict[str, Any], manifest: dict[str, Any]) -> None:
    """Each array is fetched from its device, and goes from there to the file with no copy."""
    with _drafting(path) as draft:
        # safetensors silently garbles an array that is not contiguous.
        arrays = {name: np.asarray(array, order="C") for name, array in arrays.items()}
        text = json.dumps(manifest, allow_nan=False)
        checksum = _checksum(text, manifest["format"], arrays, arrays.__getitem__)
        metadata = {"eqxrl": text, "crc32": checksum}
        try:
            safetensors.numpy.save_file(arrays, draft, metadata)
        except safetensors.SafetensorError as error:  # it tells of a full disk only in words
            if found := re.search(r"os error (\d+)", str(error)):
                raise OSError(int(found[1]), os.strerror(int(found[1]))) from None
            raise


def read_arrays(
    path: Path,
    kind: str,
    newest: int,
    remedy: str = "",
    *,
    keep: bool | Callable[[str], bool] = True,
) -> tuple[dict[str, np.ndarray], dict[str, Any]]:
    """The arrays and manifest of a file of the given kind, in a format up to `newest`.

    With `keep=False` the file is only checked, which holds one array at a time. A function
    keeps the arrays whose names it accepts.
    """
    if not path.is_file():
        raise InputError(f"Cannot read {path}: there is no such file.")
    try:
        # A mapped file would count against the process's memory beside the arrays.
        with safetensors.safe_open(path, framework="numpy", backend="pread") as file:
            metadata, names = file.metadata() or {}, file.keys()
            text = metadata.get("eqxrl", "{}")
            manifest = json.loads(text)
            if not isinstance(manifest, dict) or manifest.get("kind") != kind:
                raise InputError(f"{path} is not an eqxrl {kind}. {remedy}".strip())
            _check_format(path, manifest.get("format"), newest)
            kept = filter(keep, names) if callable(keep) else names if keep else []
            arrays = {name: file.get_tensor(name) for name in kept}

            def get(name: str) -> np.ndarray:
                return arrays[name] if name in arrays else file.get_tensor(name)

            checksum = _checksum(text, manifest["format"], names, get)
    except InputError:
        raise
    except (safetensors.SafetensorError, OSError, TypeError, ValueError) as error:
        raise damaged(path, error, remedy) from None
    if metadata.get("crc32") != checksum:
        raise damaged(path, "its content does not match its checksum", remedy)
    return migrations.upgrade_arrays(arrays, manifest), manifest


def stored_checksum(path: Path) -> str:
    """What tells one file of arrays from any other. Only its header is read."""
    with safetensors.safe_open(path, framework="numpy", backend="pread") as file:
        return file.metadata()["crc32"]


def _checksum(
    manifest: str, file_format: int, names: Iterable[str], get: Callable[[str], np.ndarray]
) -> str:
    checksum = zlib.crc32(manifest.encode())
    for name in sorted(names):
        array = get(name)
        label = migrations.checksum_label(name, array, file_format)
        checksum = zlib.crc32(label.encode(), checksum)
        checksum = zlib.crc32(array.reshape(-1).view(np.uint8).data, checksum)
        del array  # before the next is read
    return f"{checksum:08x}"


def refuse_links(folder: Path) -> None:
    """Each part that eqxrl opens must be a plain file or folder. The user's own may be anything."""
    waiting = [(folder, True)]
    while waiting:
        parent, is_run_folder = waiting.pop()
        for entry in _entries(parent):
            name = entry.name
            is_ours = name in (*_FILES, *_TREES, *_RUN_FOLDERS, _OF_WANDB)
            if is_run_folder and not (is_ours or name.startswith((".lock", ".lease"))):
                continue
            if entry.is_dir(follow_symlinks=False):
                if name != _OF_WANDB or not is_run_folder:
                    waiting.append((Path(entry), is_run_folder and name in _RUN_FOLDERS))
            elif not entry.is_file(follow_symlinks=False) and os.path.lexists(entry):
                raise link_error(Path(entry))


def link_error(path: Path) -> InputError:
    kind = "a link" if path.is_symlink() else "a pipe or a device"
    return InputError(
        f"{path} is {kind}, and eqxrl opens none in a run folder. If you trust it, put a copy of "
        "its content in its place."
    )


def _entries(folder: Path) -> list[os.DirEntry[str]]:
    """One that is missing or unreadable is named by whatever needs it."""
    with contextlib.suppress(OSError), os.scandir(folder) as entries:
        return list(entries)
    return []
