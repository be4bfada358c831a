"""Atomic writes, and files of named arrays with a versioned manifest."""

import json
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


def read_bytes(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None


def damaged(path: Path, cause: object) -> InputError:
    if isinstance(cause, KeyError):
        cause = f"it lacks {cause}"
    return InputError(f"{path} is damaged: {cause}.")


def check_format(path: Path, found: Any, newest: int) -> None:
    if type(found) is not int or found < 1:
        raise damaged(path, f"its format is {found!r}")
    if found > newest:
        raise InputError(
            f"{path} is in format {found}, and this eqxrl reads formats up to {newest}. "
            "Upgrade eqxrl to open it."
        )


def write_arrays(path: Path, arrays: dict[str, Any], manifest: dict[str, Any]) -> None:
    # safetensors silently garbles an array that is not contiguous.
    arrays = {name: np.asarray(array, order="C") for name, array in arrays.items()}
    text = json.dumps(manifest, allow_nan=False)
    metadata = {"eqxrl": text, "crc32": _checksum(text, arrays)}
    write_atomically(path, safetensors.numpy.save(arrays, metadata))


def read_arrays(path: Path, kind: str, newest: int) -> tuple[dict[str, np.ndarray], dict[str, Any]]:
    """The arrays and manifest of a file of the given kind, in a format up to `newest`."""
    if not path.is_file():
        raise InputError(f"Cannot read {path}: there is no such file.")
    try:
        with safetensors.safe_open(path, framework="numpy") as file:
            metadata = file.metadata() or {}
            arrays = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        manifest = json.loads(metadata.get("eqxrl", "{}"))
    except (safetensors.SafetensorError, OSError, ValueError) as error:
        raise damaged(path, error) from None
    if not isinstance(manifest, dict) or manifest.get("kind") != kind:
        raise InputError(f"{path} is not an eqxrl {kind}.")
    check_format(path, manifest.get("format"), newest)
    if metadata.get("crc32") != _checksum(metadata["eqxrl"], arrays):
        raise damaged(path, "its content does not match its checksum")
    return arrays, manifest


def _checksum(manifest: str, arrays: dict[str, np.ndarray]) -> str:
    checksum = zlib.crc32(manifest.encode())
    for name in sorted(arrays):
        checksum = zlib.crc32(arrays[name].tobytes(), zlib.crc32(name.encode(), checksum))
    return f"{checksum:08x}"
