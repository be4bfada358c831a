"""The hardware, versions and code that a figure was measured with."""

import hashlib
import importlib.metadata
import json
import os
import platform
import re
from pathlib import Path
from typing import Any

import jax

ROOT = Path(__file__).parents[1]
RESULTS = ROOT / "algorithms/results"


def device_name() -> str:
    if jax.default_backend() != "cpu":
        return jax.devices()[0].device_kind
    info = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", info.read_text() if info.exists() else "")
    name = re.sub(r"\((R|TM)\)| Processor| CPU", "", model[1]) if model else platform.machine()
    return f"{name} CPU, {os.cpu_count()} cores"


def results_folder() -> Path:
    return RESULTS / re.sub(r"\W+", "-", device_name()).strip("-").lower()


def describe_machine() -> str:
    packages = ("jax", "equinox", "flax", "gymnax")
    versions = ", ".join(f"{name} {importlib.metadata.version(name)}" for name in packages)
    return f"{device_name()}; Python {platform.python_version()}, {versions}"


def describe_process() -> str:
    """The machine, and the flags that change what XLA makes of a program on it."""
    flags = os.environ.get("XLA_FLAGS", "").strip()
    return f"{describe_machine()}; `XLA_FLAGS={flags}`" if flags else describe_machine()


def fingerprint(*patterns: str) -> str:
    """A short hash of eqxrl's source and of the files under `algorithms/` that match.

    A commit's hash would miss edits that are not committed, and change with the docs.
    """
    patterns = ("eqxrl/**/*.py", *(f"algorithms/{pattern}" for pattern in patterns))
    digest = hashlib.sha256()
    for path in sorted({path for pattern in patterns for path in ROOT.glob(pattern)}):
        digest.update(path.relative_to(ROOT).as_posix().encode() + b"\0" + path.read_bytes())
    return digest.hexdigest()[:12]


def write_json(path: Path, record: Any) -> None:
    """Through another file, so that an interrupted run keeps what it had finished."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_suffix(".draft")
    draft.write_text(json.dumps(record, default=lambda scalar: scalar.item()) + "\n")
    draft.replace(path)


def markdown_table(header: list[str], rows: list[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *rows])
