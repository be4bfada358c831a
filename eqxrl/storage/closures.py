"""What a function's results depend on, beside its arguments: its code and the values it reads."""

import argparse
import contextlib
import dataclasses
import dis
import inspect
import re
import site
import sys
import sysconfig
import types
from collections import defaultdict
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
_GLOBAL_LOADS = ("LOAD_GLOBAL", "LOAD_NAME")
_WHOLE = object()


def parts_of_function(function: Any) -> dict[str, Any]:
    """A package's function is known by its name alone, or a closure of one by its values too."""
    if inspect.ismethod(function):
        return {"self": _as_read(function.__self__, {_WHOLE}), "function": function.__func__}
    if not (inspect.isfunction(function) and _is_own(function.__code__.co_filename)):
        if wrapped := inspect.getattr_static(function, "__wrapped__", None):  # as by `jax.jit`
            return {"wrapped": wrapped}
        return _read_by(function, _cells(function)) if _is_local(function) else {}
    code = function.__code__
    values = _globals(function) | _cells(function) | _defaults(function)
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
    uses = defaultdict(set)
    for code in _nested(function.__code__):
        for name, entry in _uses(code):
            uses[name].add(entry)
    return {name: _as_read(values[name], uses[name]) for name in sorted(values)}


def _globals(function: types.FunctionType) -> dict[str, Any]:
    steps = (step for code in _nested(function.__code__) for step in dis.get_instructions(code))
    names = {step.argval for step in steps if step.opname in _GLOBAL_LOADS}
    return {name: function.__globals__[name] for name in names & function.__globals__.keys()}


def _uses(code: types.CodeType) -> Iterator[tuple[str, Any]]:
    """Each load of a variable, with the attribute or constant key that is taken, or `_WHOLE`."""
    steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
    for at, step in enumerate(steps):
        if "LOAD_FAST" in step.opname:  # since Python 3.13 it may load two, or a closure's cell
            *others, name = step.argval if isinstance(step.argval, tuple) else (step.argval,)
            yield from ((other, _WHOLE) for other in others)
            if name not in (*code.co_cellvars, *code.co_freevars):
                yield name, _entry_taken(steps[at + 1 : at + 3])
        elif step.opname in _GLOBAL_LOADS or re.fullmatch("LOAD.*DEREF", step.opname):
            yield step.argval, _entry_taken(steps[at + 1 : at + 3])


def _entry_taken(following: list[dis.Instruction]) -> Any:
    first, last = following[0], following[-1]
    is_attribute = first.opname in ("LOAD_ATTR", "LOAD_METHOD")
    is_subscript = last.opname == "BINARY_SUBSCR" or last.argrepr == "[]"
    is_key = first.opname == "LOAD_CONST" and is_subscript
    return first.argval if is_attribute or is_key else _WHOLE


def _as_read(value: Any, uses: set[Any]) -> Any:
    """Of a script's settings, only those that the function names, as in `config["LR"]`.

    The others, such as whether to resume, may well differ. They count too where the function hands
    the settings on or calls a method of them. The insides of a package's object, such as a logger,
    do not.
    """
    entries = value if isinstance(value, dict) else getattr(value, "__dict__", {})
    named = {name: part for name, part in entries.items() if name in uses}
    is_narrow = bool(uses) and all(x in named and not _is_method(value, x) for x in uses)
    if inspect.ismodule(value) or inspect.isclass(value):
        if not _is_own_module(inspect.getmodule(value)):
            return value
        return (named if is_narrow else _settings_in(value) | named) or value
    if callable(value) or eqx.is_array(value) or not entries:
        return value
    if is_narrow:
        return named
    if isinstance(value, dict | argparse.Namespace | types.SimpleNamespace):
        return entries
    is_data = dataclasses.is_dataclass(value) or not jax.tree_util.all_leaves([value])
    return value if is_data or _is_own_module(inspect.getmodule(type(value))) else named or None


def _is_method(value: Any, name: Any) -> bool:
    owner = value if inspect.isclass(value) else type(value)
    return isinstance(name, str) and inspect.isroutine(getattr(owner, name, None))


def _settings_in(value: Any) -> dict[str, Any]:
    """The data of a class that only groups settings. Any other may hold state, such as a count."""
    if getattr(value, "__bases__", None) != (object,) or "__init__" in vars(value):
        return {}
    public = {name: part for name, part in vars(value).items() if not name.startswith("_")}
    return {name: part for name, part in public.items() if not _is_method(value, name)}
