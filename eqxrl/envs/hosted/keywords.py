"""The keywords of an env's constructor, which no annotation describes."""

import contextlib
import inspect
from collections.abc import Mapping
from typing import Any

from eqxrl.envs.params import convert_like
from eqxrl.envs.suites.base import Options
from eqxrl.settings.converting import split_commas

_WORDS = {"true": True, "false": False, "null": None}


def parameters_of(function: Any) -> Mapping[str, inspect.Parameter]:
    """A class is read by its `__init__`, since `gymnasium.Env` is generic."""
    return inspect.signature(
        function.__init__ if inspect.isclass(function) else function
    ).parameters


def takes(function: Any, name: str) -> bool:
    parameters = parameters_of(function)
    return name in parameters or any(x.kind == x.VAR_KEYWORD for x in parameters.values())


def plain_defaults(function: Any, given: Options) -> Options:
    """Its defaults, or the values `given` for them, where a run folder can give those back."""
    values = {name: x.default for name, x in parameters_of(function).items()} | given
    return {name: x for name, x in values.items() if _is_plain(x) and name != "render_mode"}


def convert_keyword(name: str, value: Any, default: Any) -> Any:
    """`value` as the type of a scalar default. For any other, text is read by its looks."""
    if isinstance(default, list | tuple) and default and all(type(x) is str for x in default):
        return type(default)(_read(value, as_text=True))
    read = _read(value)
    is_fraction = isinstance(read, float) and not read.is_integer()
    # A default of 0 or 10 is often meant as a float, and one of 1.0 may allow infinity.
    if type(default) in (int, float) and is_fraction:
        return read
    if type(default) in (bool, int, float, str):
        return convert_like(name, value, default)
    return tuple(read) if isinstance(default, tuple) and isinstance(read, list) else read


def _read(value: Any, *, as_text: bool = False) -> Any:
    if isinstance(value, str) and value.startswith("[") and value.endswith("]"):
        value = split_commas(value[1:-1]) if value[1:-1].strip() else []
    if type(value) is list:
        return [_read(item, as_text=as_text) for item in value]
    if as_text or not isinstance(value, str):
        return value
    for number in (int, float):
        with contextlib.suppress(ValueError):
            return number(value)
    return _WORDS.get(value.lower(), value)


def _is_plain(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return all(map(_is_plain, value))
    return value is None or type(value) in (bool, int, float, str)
