"""Distributions as they are typed: `uniform(0,1)`, `loguniform(1e-4,1e-2)` and `choice(a,b)`."""

import math
import re
from typing import Any

from eqxrl.errors import InputError, match_name
from eqxrl.settings.converting import split_commas

_CALL = re.compile(r"\s*([A-Za-z_]\w*)\((.*)\)\s*", re.DOTALL)


def is_distribution(value: Any) -> bool:
    """Whether this is text like `uniform(0,1)`, or a frozen distribution of `scipy.stats`."""
    return bool(_CALL.fullmatch(value)) if isinstance(value, str) else hasattr(value, "ppf")


def choices_of(value: Any) -> list[str] | None:
    """The entries of `choice(a,b)`."""
    call = _CALL.fullmatch(value) if isinstance(value, str) else None
    return split_commas(call[2]) if call and call[1].lower() == "choice" else None


def range_of(name: str, distribution: str) -> tuple[str, float, float]:
    """The kind and the bounds of a distribution that is no choice."""
    kind, _, arguments = distribution.strip().removesuffix(")").partition("(")
    kind = match_name("distribution", kind, ["uniform", "loguniform", "choice"])
    floor = 0 if kind == "loguniform" else -math.inf
    try:
        low, high = map(float, split_commas(arguments))
    except ValueError:
        low = high = math.nan
    if not floor < low < high < math.inf:
        sign = "positive " if floor == 0 else ""
        raise InputError(f"{name}={distribution}: needs two {sign}bounds, the lower one first.")
    return kind, low, high
