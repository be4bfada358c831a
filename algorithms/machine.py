"""The hardware and versions that a figure was measured on."""

import importlib.metadata
import os
import platform
import re
from pathlib import Path

import jax

RESULTS = Path(__file__).parent / "results"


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


def markdown_table(header: list[str], rows: list[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *rows])
