"""Atomic writes, and files of named arrays with a versioned manifest."""

import json
import math
import os
import secrets
import zlib
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy

from eqxrl.errors import InputError


def write_atomically(path: Path, content: bytes) -> None:
    """After a crash at any moment, `path` holds all of its old content or all of the new."""
    draft = path.with_name(f".{path.name}.{secrets.token_hex(4)}.tmp")
    try:
        with draft.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None
    finally:
        draft.unlink(missing_ok=True)


def remove_drafts(folder: Path) -> None:
    """Those of `write_atomically`, which a process left when it was killed."""
    for draft in folder.glob(f".*.{'[0-9a-f]' * 8}.tmp"):
        draft.unlink()


def read_bytes(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None


def damaged(path: Path, cause: object, remedy: str = "") -> InputError:
    if isinstance(cause, KeyError):
        cause = f"it lacks {cause}"
    return InputError(f"{path} is damaged: {cause}. {remedy}".strip())


def check_format(path: Path, found: Any, newest: int) -> None:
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


def read_json(path: Path, newest: int, needed: list[str]) -> dict[str, Any]:
    """A JSON object that has the `needed` keys, and a `format` of up to `newest`."""
    content = read_bytes(path)
    try:
        data = json.loads(content, object_hook=_read_infinities)
        found = data["format"]
    except (KeyError, TypeError, ValueError) as error:
        raise damaged(path, error) from None
    check_format(path, found, newest)
    if missing := [key for key in needed if key not in data]:
        raise damaged(path, KeyError(missing[0]))
    return data


def _spell_infinities(data: Any) -> Any:
    """Strict JSON has no infinity, which `max_grad_norm` may be. It is written as text."""
    if isinstance(data, dict):
        return {name: _spell_infinities(value) for name, value in data.items()}
    if isinstance(data, list):
        return [_spell_infinities(value) for value in data]
    return str(data) if isinstance(data, float) and not math.isfinite(data) else data


def _read_infinities(entries: dict[str, Any]) -> dict[str, Any]:
    return {name: float(x) if x in ("inf", "-inf") else x for name, x in entries.items()}


def write_arrays(path: Path, arrays: dict[str, Any], manifest: dict[str, Any]) -> None:
    # safetensors silently garbles an array that is not contiguous.
    arrays = {name: np.asarray(array, order="C") for name, array in arrays.items()}
    text = json.dumps(manifest, allow_nan=False)
    metadata = {"eqxrl": text, "crc32": _checksum(text, arrays)}
    write_atomically(path, safetensors.numpy.save(arrays, metadata))


def read_arrays(
    path: Path, kind: str, newest: int, remedy: str = ""
) -> tuple[dict[str, np.ndarray], dict[str, Any]]:
    """The arrays and manifest of a file of the given kind, in a format up to `newest`."""
    if not path.is_file():
        raise InputError(f"Cannot read {path}: there is no such file.")
    try:
        with safetensors.safe_open(path, framework="numpy") as file:
            metadata = file.metadata() or {}
            arrays = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        manifest = json.loads(metadata.get("eqxrl", "{}"))
    except (safetensors.SafetensorError, OSError, ValueError) as error:
        raise damaged(path, error, remedy) from None
    if not isinstance(manifest, dict) or manifest.get("kind") != kind:
        raise InputError(f"{path} is not an eqxrl {kind}. {remedy}".strip())
    check_format(path, manifest.get("format"), newest)
    if metadata.get("crc32") != _checksum(metadata["eqxrl"], arrays):
        raise damaged(path, "its content does not match its checksum", remedy)
    return arrays, manifest


def _checksum(manifest: str, arrays: dict[str, np.ndarray]) -> str:
    checksum = zlib.crc32(manifest.encode())
    for name in sorted(arrays):
        checksum = zlib.crc32(arrays[name].tobytes(), zlib.crc32(name.encode(), checksum))
    return f"{checksum:08x}"
