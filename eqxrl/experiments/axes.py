"""A sweep's axes as Hydra writes them: `a,b`, `choice(a,b)` and `range(start,stop,step)`.

The command line, settings files and `run` all read them here, so that they agree.
"""

import contextlib
import math
import re
from decimal import Decimal
from typing import Any

from eqxrl.envs.params import is_randomizing
from eqxrl.errors import InputError
from eqxrl.settings import Setting, choices_of, is_distribution, split_commas
from eqxrl.storage.records import MOST_RUNS

_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2}(,\d{3})+(\.\d+)?")
_DECIMAL = re.compile(r"[+-]?(\d+,0\d+|0,\d+|[1-9],\d+[eE][+-]?\d+)")
_RANGE = re.compile(r"\s*range\((.*)\)\s*", re.IGNORECASE)


def axis_of(name: str, value: Any, setting: Setting | None) -> Any:
    """The values or the distribution that `value` stands for; `None` if it is a single value."""
    if isinstance(value, list) and setting:  # a file's list, for a setting that does not take it
        with contextlib.suppress(InputError):
            setting(value)
            return None
        takes_lists = any(kind.is_list for kind in setting.kinds)
        return value if not takes_lists or all(isinstance(x, list) for x in value) else None
    if not isinstance(value, str):
        return None
    if is_distribution(value) and len(split_commas(value)) == 1:
        return None if is_randomizing(name) else _range_as_choice(name, value)
    values = split_commas(value)
    if len(values) == 1:
        return None
    _refuse_one_number(name, value.strip(), setting)
    if "" in values:
        raise InputError(
            f"{name}={value}: a comma lacks a value. Do not put a space after a comma."
        )
    return values


def listed_seeds(seed: Any) -> list[Any] | None:
    """The seeds of `seed=1,42` or `seed=range(5)`; `None` for a single seed."""
    if isinstance(seed, str):
        if choices := choices_of(_range_as_choice("seed", seed)):
            return choices
        seed = split_commas(seed)
    return seed if isinstance(seed, list) and len(seed) > 1 else None


def _range_as_choice(name: str, text: str) -> str:
    """The values stop short of `stop`. They are decimals, so that three steps of 0.1 make 0.3."""
    if not (call := _RANGE.fullmatch(text)):
        return text
    with contextlib.suppress(ArithmeticError, ValueError):
        numbers = [Decimal(number) for number in split_commas(call[1])]
        if len(numbers) == 1:
            numbers.insert(0, Decimal(0))
        start, stop, step = [*numbers, Decimal(1)] if len(numbers) == 2 else numbers
        if 0 < (count := (stop - start) / step) <= MOST_RUNS:
            values = (str(start + at * step) for at in range(math.ceil(count)))
            return f"choice({','.join(values)})"
    raise InputError(
        f"{name}={text}: must be range(stop), range(start,stop) or range(start,stop,step), and "
        f"give from 1 to {MOST_RUNS:,} values."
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
            f"{name}={text}: a comma separates the values of a sweep, and is not a decimal point. "
            f"Write {name}={first}.{second}{sweep}."
        )
