"""The keywords of a Python env's constructor, as parameters that text on a command line can set.

Their types come from the constructor's defaults and annotations, as far as it has any.
"""

import collections
import contextlib
import inspect
import re
from collections.abc import Mapping
from typing import Any

import jax

from eqxrl.envs.params import convert_like
from eqxrl.envs.suites.base import Options
from eqxrl.errors import InputError
from eqxrl.settings import split_commas

_WORDS = {"true": True, "false": False, "null": None}
_LABEL = re.compile(r"<\w+(\(.*\))?>")
_NO_TYPES = {"None", "Optional", "Union", "typing"}


def parameters_of(function: Any) -> Mapping[str, inspect.Parameter]:
    """A class is read by its `__init__`, since `gymnasium.Env` is generic."""
    constructor = function.__init__ if inspect.isclass(function) else function
    return inspect.signature(constructor).parameters


def plain_defaults(function: Any, given: Options) -> Options:
    """Its defaults, or the values `given` for them, where a run folder can give those back."""
    values = {name: x.default for name, x in parameters_of(function).items()} | given
    spellings = collections.Counter(map(str.lower, values))
    return {
        name: value
        for name, value in values.items()
        if _is_plain(value) and name != "render_mode" and spellings[name.lower()] == 1
    }


def keyword_named(name: str, function: Any, given: Options) -> str | None:
    """The keyword that `name` spells, in any letter case, if `function` takes it."""
    if "." in name:
        raise InputError(
            f"env_params.{name}: a dict cannot be set entry by entry. Give the whole dict to "
            "make_env, or to gymnasium.register."
        )
    found = [x for x in {**parameters_of(function), **given} if x.lower() == name.lower()]
    if len(found) > 1:  # commands and sweeps ignore the case, and would set the wrong one
        raise InputError(
            f"env_params.{name}: {' and '.join(found)} differ only in letter case. Set them with "
            "functools.partial, or in gymnasium.register."
        )
    if found:
        return found[0]
    takes_any = any(x.kind == x.VAR_KEYWORD for x in parameters_of(function).values())
    return name if takes_any else None


def convert_keyword(function: Any, name: str, value: Any, default: Any) -> Any:
    """`value` as the type of a scalar default, or else by its looks where the signature allows."""
    if labels := [x for x in jax.tree.leaves(value) if type(x) is str and _LABEL.fullmatch(x)]:
        raise InputError(
            f"env_params.{name}: {labels[0]} is the label of an object, which only Python can "
            "supply."
        )
    if value is None or (isinstance(value, str) and value.lower() == "null"):
        return None
    types = _annotated_types(function, name)
    if types == {"str"} and isinstance(value, str):
        return value
    if isinstance(default, list | tuple) and default and all(type(x) is str for x in default):
        return type(default)(_read(value, as_text=True))
    read = _read(value)
    is_fraction = isinstance(read, float) and not read.is_integer()
    # A default of 0 or 10 is often meant as a float, and one of 1.0 may allow infinity.
    if type(default) in (int, float) and is_fraction:
        return read
    if type(default) in (bool, int, float, str):
        try:
            return convert_like(name, value, default)
        except InputError:
            if len(types) < 2:
                raise
    return tuple(read) if isinstance(default, tuple) and isinstance(read, list) else read


def _annotated_types(function: Any, name: str) -> set[str]:
    """Their names, since an annotation may be text that cannot be evaluated."""
    parameter = parameters_of(function).get(name)
    if parameter is None or parameter.annotation is parameter.empty:
        return set()
    return set(re.findall(r"\w+", inspect.formatannotation(parameter.annotation))) - _NO_TYPES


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
