"""Which of the settings, as typed or saved, are the axes of a sweep."""

import contextlib
import re
from typing import Any

from eqxrl.envs.params import is_randomizing
from eqxrl.errors import InputError
from eqxrl.settings import Setting
from eqxrl.settings.converting import split_commas
from eqxrl.settings.distributions import is_distribution

_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2}(,\d{3})+(\.\d+)?")
_DECIMAL = re.compile(r"[+-]?(\d+,0\d+|0,\d+|[1-9],\d+[eE][+-]?\d+)")


def axis_of(name: str, value: Any, setting: Setting | None) -> Any:
    """The values or the distribution that `value` stands for; `None` if it is a single value."""
    if isinstance(value, list) and setting:  # a file's list, for a setting that does not take it
        with contextlib.suppress(InputError):
            setting(value)
            return None
        takes_lists = any("list" in kind.allowed for kind in setting.kinds)
        return value if not takes_lists or all(isinstance(x, list) for x in value) else None
    if not isinstance(value, str):
        return None
    if is_distribution(value) and len(split_commas(value)) == 1:
        return None if is_randomizing(name) else value
    values = split_commas(value)
    if len(values) == 1:
        return None
    _refuse_one_number(name, value.strip(), setting)
    if "" in values:
        raise InputError(f"{name}={value}: a comma lacks a value. Put no space after one.")
    return values


def refuse_bare_comma(name: str, value: Any) -> None:
    """A file has lists for its sweeps, so there `9,81` is more likely one number."""
    if isinstance(value, str) and re.fullmatch(r"[+-]?\d+,\d+", value):
        raise InputError(
            f"{name}: {value} has a comma, which is neither a decimal point nor a separator of "
            f"thousands. Write the number without it, or for a sweep choice({value})."
        )


def _refuse_one_number(name: str, text: str, setting: Setting | None) -> None:
    """A comma makes a sweep, so one that was meant as part of a number must not pass for that."""
    is_large = setting is not None and isinstance(setting.default, int) and setting.default >= 500
    if _THOUSANDS.fullmatch(text) and (is_large or ",0" in text):
        sweep = "" if ",0" in text else f", or for a sweep '{name}=choice({text})'"
        raise InputError(
            f"{name}={text}: a comma separates the values of a sweep, not thousands. Write "
            f"{name}={text.replace(',', '')}{sweep}."
        )
    if _DECIMAL.fullmatch(text) and (setting is None or setting.traced):
        first, second = text.split(",")
        sweep = "" if second.startswith("0") else f", or for a sweep {name}={first}.0,{second}"
        raise InputError(
            f"{name}={text}: a comma separates the values of a sweep, and is no decimal point. "
            f"Write {name}={first}.{second}{sweep}."
        )
