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

import jax

_INSTALLED = (
    *site.getsitepackages(),
    site.getusersitepackages(),
    sysconfig.get_path("stdlib"),
    str(Path(__file__).parents[1]),
    "<frozen ",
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
    return not filename.startswith(_INSTALLED)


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
    if inspect.ismodule(value) and not _is_own(getattr(value, "__file__", None) or "<frozen "):
        return value
    entries = value if isinstance(value, dict) else getattr(value, "__dict__", {})
    if callable(value) or not entries:
        return value
    named = {name: part for name, part in entries.items() if name in words}
    module = sys.modules.get(type(value).__module__)
    is_data = dataclasses.is_dataclass(value) or not jax.tree_util.all_leaves([value])
    is_own = _is_own(getattr(module, "__file__", None) or "") and not inspect.ismodule(value)
    return named or (value if is_data or is_own else None)
