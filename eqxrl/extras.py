"""Packages that only some features need."""

import importlib
import importlib.util
from typing import Any

from eqxrl.errors import InputError


def is_installed(module: str) -> bool:
    return importlib.util.find_spec(module.partition(".")[0]) is not None


def import_extra(module: str, extra: str, needed_for: str) -> Any:
    if not is_installed(module):
        raise InputError(
            f"{needed_for} needs the {extra} extra. In eqxrl's folder, run: "
            f'pip install ".[{extra}]"'
        )
    return importlib.import_module(module)
