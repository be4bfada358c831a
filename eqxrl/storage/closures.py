"""What a function's results depend on, beside its arguments: its code and the values it reads."""

import contextlib
import dataclasses
import inspect
import site
import sys
import sysconfig
import types
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import equinox as eqx
import jax

_INSTALLED = (
    *site.getsitepackages(),
    site.getusersitepackages(),
    sysconfig.get_path("stdlib"),
    Path(__file__).parents[1],
)
# A field that only one side has is not compared, so another Python's bytecode is not either.
_CODE = "code_in_python{}{}".format(*sys.version_info)


def parts_of_function(function: Any) -> dict[str, Any]:
    """A package's function is known by its name alone, or a closure of one by its values too."""
    if inspect.ismethod(function):
        return {"self": _as_read(function.__self__, set()), "function": function.__func__}
    if not (inspect.isfunction(function) and _is_own(function.__code__.co_filename)):
        if wrapped := inspect.getattr_static(function, "__wrapped__", None):  # as by `jax.jit`
            return {"wrapped": wrapped}
        return _read_by(function, _cells(function)) if _is_local(function) else {}
    code = function.__code__
    names = {name for each in _nested(code) for name in each.co_names}
    values = {name: function.__globals__[name] for name in names & function.__globals__.keys()}
    values |= _cells(function) | _defaults(function)
    listing = [(each.co_code, each.co_names, _constants(each)) for each in _nested(code)]
    return {_CODE: repr(listing), **_read_by(function, values)}


def closed_over_by(cls: type) -> dict[str, Any]:
    """What the methods of a class that was made in a function take from that function."""
    parts = {}
    for method in vars(cls).values() if _is_local(cls) else ():
        parts |= _read_by(method, _cells(method))
    return {name: part for name, part in parts.items() if name != "__class__"}


def _is_own(filename: str) -> bool:
    return not (
        filename.startswith("<frozen ") or any(map(Path(filename).is_relative_to, _INSTALLED))
    )


def _is_own_module(module: types.ModuleType | None) -> bool:
    """One that is built into Python has no file, and nor has a notebook."""
    filename = getattr(module, "__file__", None)
    return _is_own(filename) if filename else module is sys.modules["__main__"]


def _is_local(value: Any) -> bool:
    return "<locals>" in getattr(value, "__qualname__", "")


def _nested(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for inner in filter(inspect.iscode, code.co_consts):
        yield from _nested(inner)


def _constants(code: types.CodeType) -> list[Any]:
    """The order of a set differs between processes."""
    constants = (each for each in code.co_consts if not inspect.iscode(each))
    return [sorted(map(repr, each)) if type(each) is frozenset else each for each in constants]


def _cells(function: Any) -> dict[str, Any]:
    values = {}
    if inspect.isfunction(function):
        for name, cell in zip(
            function.__code__.co_freevars, function.__closure__ or (), strict=True
        ):
            with contextlib.suppress(ValueError):  # it has not been assigned yet
                values[name] = cell.cell_contents
    return values


def _defaults(function: types.FunctionType) -> dict[str, Any]:
    names = function.__code__.co_varnames[: function.__code__.co_argcount]
    pairs = zip(reversed(names), reversed(function.__defaults__ or ()), strict=False)
    return dict(pairs) | (function.__kwdefaults__ or {})


def _read_by(function: Any, values: dict[str, Any]) -> dict[str, Any]:
    if not values:
        return {}
    codes = list(_nested(function.__code__))
    words = {x for each in codes for x in (*each.co_names, *each.co_consts) if isinstance(x, str)}
    return {name: _as_read(values[name], words) for name in sorted(values)}


def _as_read(value: Any, words: set[str]) -> Any:
    """Of a script's settings, only those that the function names, as in `config["LR"]`.

    The others, such as whether to resume, may well differ. So may the insides of a package's
    object, such as a logger.
    """
    entries = value if isinstance(value, dict) else getattr(value, "__dict__", {})
    named = {name: part for name, part in entries.items() if name in words}
    if inspect.ismodule(value) or inspect.isclass(value):
        return named if named and _is_own_module(inspect.getmodule(value)) else value
    if callable(value) or eqx.is_array(value) or not entries:
        return value
    is_data = dataclasses.is_dataclass(value) or not jax.tree_util.all_leaves([value])
    return named or (value if is_data or _is_own_module(inspect.getmodule(type(value))) else None)
