"""Turn a value, as typed or as passed, into the type that an annotation names."""

import math
import numbers
import types
import typing
from collections.abc import Callable
from decimal import Decimal, InvalidOperation
from typing import Any, Literal, NamedTuple

import jax
import numpy as np
from jax.core import Tracer

_BOOLEANS = {
    **dict.fromkeys(["true", "yes", "on", "1"], True),
    **dict.fromkeys(["false", "no", "off", "0"], False),
}
_FLOAT32_MAX = float(str(np.finfo(np.float32).max))  # as a file spells it, which is a little more
_INT64_MAX = 2**63 - 1


class Limits(NamedTuple):
    """The range of a number. It is finite unless `at_most` is infinity."""

    above: float | None = None
    at_least: float | None = None
    at_most: float | None = None

    def check(self, number: float) -> None:
        if not (
            (math.isfinite(number) or number == self.at_most)
            and (self.above is None or number > self.above)
            and (self.at_least is None or number >= self.at_least)
            and (self.at_most is None or number <= self.at_most)
        ):
            raise ValueError(number)

    def describe(self, noun: str) -> str:
        if self.above == 0 and self.at_most in (None, math.inf):
            return f"a positive {noun}" + (" or inf" if self.at_most else "")
        words = ("above", "at least", "at most")
        parts = [
            f"{word} {limit}" for word, limit in zip(words, self, strict=True) if limit is not None
        ]
        return f"a {noun} that is {' and '.join(parts)}" if parts else f"a finite {noun}"


class Kind(NamedTuple):
    """One type of value: what it allows, in words, and a parser that raises `ValueError`."""

    allowed: str
    parse: Callable[[Any], Any]
    traced: bool = False
    is_choice: bool = False


def kinds_of(annotation: Any, limits: Limits) -> list[Kind]:
    """The kinds that an annotation admits; empty if it is not that of a setting."""
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if origin in (typing.Union, types.UnionType):
        # `None` goes first, so that a string setting does not take the word "null".
        options = sorted(arguments, key=lambda option: option is not types.NoneType)
        kinds = [kinds_of(option, limits) for option in options]
        return [kind for group in kinds for kind in group] if all(kinds) else []
    if origin is Literal:
        allowed = ", ".join(map(str, arguments))
        return [Kind(allowed, lambda value: _choice(value, arguments), is_choice=True)]
    if origin is tuple and arguments[1:] == (...,) and arguments[0] in (int, float, str):
        [item] = kinds_of(arguments[0], limits)
        allowed = f"a list in brackets, each entry {item.allowed}"
        return [Kind(allowed, lambda value: tuple(map(item.parse, _items(value))), item.traced)]
    if Callable in (annotation, origin):
        return [Kind("a callable", _callable)]
    if annotation is float:
        return [Kind(limits.describe("number"), lambda value: _float(value, limits), traced=True)]
    if annotation is int:
        return [Kind(limits.describe("whole number"), lambda value: _int(value, limits))]
    if annotation is bool:
        return [Kind("true or false", _bool)]
    if annotation is str:
        return [Kind("text", _text)]
    if annotation is None or annotation is types.NoneType:
        return [Kind("null", _none)]
    return []


def _decimal(value: Any) -> Decimal:
    """Text and numbers take one exact path, so that `1e6` is whole and `010` is ten."""
    if isinstance(value, np.ndarray | jax.Array) and not isinstance(value, Tracer):
        value = np.asarray(value)[()]
    if isinstance(value, bool) or not isinstance(value, str | numbers.Real):
        raise ValueError(value)
    try:
        return Decimal(str(value).lower().replace(".inf", "inf"))  # YAML's spelling
    except InvalidOperation:
        raise ValueError(value) from None


def _float(value: Any, limits: Limits) -> Any:
    if isinstance(value, Tracer) and np.shape(value) == ():
        return value.astype(np.float32)
    number = float(_decimal(value))
    if _FLOAT32_MAX < abs(number) < math.inf:
        raise ValueError(value)
    # A NumPy scalar, unlike a Python float, is also traced by `eqx.filter_jit`.
    single = np.float32(number)
    limits.check(float(str(single)))
    return single


def _int(value: Any, limits: Limits) -> int:
    number = _decimal(value)
    if not number.is_finite() or number.copy_abs() > _INT64_MAX or number != int(number):
        raise ValueError(value)
    limits.check(int(number))
    return int(number)


def _bool(value: Any) -> bool:
    return _BOOLEANS[_choice(value, tuple(_BOOLEANS))]


def _choice(value: Any, choices: tuple[Any, ...]) -> Any:
    for choice in choices:
        if str(choice).lower() == str(value).strip().lower():
            return choice
    raise ValueError(value)


def _items(value: Any) -> list[Any]:
    if isinstance(value, str) and value.strip()[:1] + value.strip()[-1:] in ("[]", "()"):
        inside = value.strip()[1:-1].strip().removesuffix(",")
        return [item.strip() for item in inside.split(",")] if inside else []
    if isinstance(value, list | tuple) or np.ndim(value) == 1:
        return list(value)
    raise ValueError(value)


def split_commas(text: str) -> list[str]:
    """The parts between the commas that stand outside any brackets."""
    parts, depth = [""], 0
    for letter in text:
        depth += (letter in "[(") - (letter in "])")
        if letter == "," and depth == 0:
            parts.append("")
        else:
            parts[-1] += letter
    return [part.strip() for part in parts]


def _callable(value: Any) -> Callable[..., Any]:
    if not callable(value):
        raise ValueError(value)
    return value


def _text(value: Any) -> str:
    if not isinstance(value, str) or not value:
        raise ValueError(value)
    return value


def _none(value: Any) -> None:
    _choice(value, ("none", "null", "~"))
