"""Digests of what an agent or env holds beside its settings: arrays, modules and the like.

Settings are stored as they are. These fields cannot be, but a resumed run must have the same.
A function counts by its code and the values that it reads.

A Python env's constructor may hold a key or a password. So of its keywords, only those that were
given to eqxrl are recorded, and a resume and `compare` know the others by their digests.
"""

import argparse
import contextlib
import dataclasses
import dis
import enum
import functools
import hashlib
import inspect
import re
import site
import sys
import sysconfig
import types
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path, PurePath
from typing import Any

import equinox as eqx
import jax
import numpy as np

from eqxrl.agent import AbstractAgent
from eqxrl.blocks.demonstrations import Demonstrations
from eqxrl.envs.base import AbstractEnv
from eqxrl.envs.host.gymnasium import GymnasiumEnv
from eqxrl.settings import plain, settings_of
from eqxrl.trees import is_key

_PLAIN = (bool, int, float, complex, str, bytes, range, enum.Enum, np.dtype, np.generic, PurePath)
_NO_KEYWORDS = ("max_episode_steps", "subprocesses", "info_keys")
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


def fingerprint(agents: Sequence[AbstractAgent], eval_env: AbstractEnv | None) -> dict[str, str]:
    """A digest for each field, such as `env.prize`, of its values in all of these configs."""
    walk, digests = _Walk(), defaultdict(hashlib.sha256)
    for config, agent in enumerate(agents):
        fields = _beside_settings(agent, "") | _of_env(agent.env, "env")
        del fields["env"]
        if eval_env is not None and config == 0:
            fields |= _of_env(eval_env, "eval_env")
        for field, value in fields.items():
            for name, text in walk.of_field(field, value):
                digests[name].update(f"{config} {text}\n".encode(errors="replace"))
    return {name: digest.hexdigest()[:16] for name, digest in digests.items()}


def digest_of(value: Any) -> str:
    entries = sorted(_Walk().entries("", value, ()))
    return hashlib.sha256(repr(entries).encode(errors="replace")).hexdigest()[:16]


def recorded_params(env: AbstractEnv, given: Collection[str] = ()) -> dict[str, Any]:
    """As plain data. `given` names any that were given, though perhaps at their defaults."""
    params, hidden = plain(env.params), unrecorded_params(env)
    for name in (x for x in hidden if x.lower() not in map(str.lower, given)):
        if name not in _fixed_by_partial(env):
            del params[name]
        elif _holds_text(hidden[name]):  # its digest still tells two such envs apart
            params[name] = hide(hidden[name])
    return params


def unrecorded_params(env: AbstractEnv | None) -> dict[str, Any]:
    """The keywords that come from the constructor, its registration or a `functools.partial`."""
    if not isinstance(env, GymnasiumEnv):
        return {}
    told = {*env.changes.values, *_NO_KEYWORDS}
    return {name: plain(value) for name, value in env.params.items() if name not in told}


def env_param_hashes(env: AbstractEnv | None) -> dict[str, str]:
    """What may be written down of `unrecorded_params`."""
    return {name: hide(value) for name, value in unrecorded_params(env).items()}


def hide(value: Any) -> str:
    return f"<hidden_{digest_of(value)[:8]}>"


def _fixed_by_partial(env: AbstractEnv) -> Collection[str]:
    source = env.source.raw if isinstance(env, GymnasiumEnv) else None
    return source.keywords if isinstance(source, functools.partial) else ()


def _holds_text(value: Any) -> bool:
    return any(map(_holds_text, value)) if isinstance(value, list) else isinstance(value, str)


def _of_env(env: AbstractEnv, role: str) -> dict[str, Any]:
    fields = {f"{role}.{name}": value for name, value in _closed_over_by(type(env)).items()}
    if isinstance(env, GymnasiumEnv):  # only some of its keywords are among the settings
        fields |= {f"{role}_params.{name}": value for name, value in env.params.items()}
        fields[f"{role}_params"] = sorted(env.changes.values)
    return fields | _beside_settings(env, f"{role}.")


def _beside_settings(module: Any, prefix: str) -> dict[str, Any]:
    """A setting that is callable or holds data is stored only by name, so it counts here too."""
    if _is_registered(module):
        return {}
    settings, fields = settings_of(module), {}
    for name, value in _fields(module).items():
        if name not in settings or callable(value) or isinstance(value, Demonstrations):
            fields[prefix + name] = value
    return fields


def _is_registered(value: Any) -> bool:
    """Such an env is all in its name and parameters, whatever its adapter is made of."""
    return isinstance(value, AbstractEnv) and bool(getattr(value, "registered_name", None))


def _fields(value: Any) -> dict[str, Any]:
    return {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}


class _Walk:
    """Reads each field's value and each array once, however many configs share it."""

    def __init__(self) -> None:
        self._arrays: dict[int, tuple[Any, str]] = {}
        self._fields: dict[tuple[str, int], tuple[Any, list[tuple[str, str]]]] = {}
        self._functions: set[Any] = set()

    def of_field(self, name: str, value: Any) -> list[tuple[str, str]]:
        if (name, id(value)) not in self._fields:
            self._functions.clear()
            self._fields[name, id(value)] = value, list(self.entries(name, value, ()))
        return self._fields[name, id(value)][1]

    def entries(self, name: str, value: Any, outer: tuple[int, ...]) -> Iterator[tuple[str, str]]:
        """The name of `value` and of each thing inside it, with text that tells it from others."""
        if id(value) in outer:
            return
        if isinstance(value, jax.Array | np.ndarray):
            yield name, self._array(value)
            return
        text, parts = _open(value)
        yield name, text
        if isinstance(value, types.FunctionType):  # many of a script's functions may call one
            if value in self._functions:
                return
            self._functions.add(value)
        for key, part in parts.items():
            yield from self.entries(f"{name}.{key}", part, (*outer, id(value)))

    def _array(self, array: Any) -> str:
        if id(array) not in self._arrays:
            data = np.asarray(jax.random.key_data(array) if is_key(array) else array, order="C")
            content = b"" if data.dtype.hasobject else data.reshape(-1).view(np.uint8).data
            text = f"{array.dtype} {array.shape} {hashlib.sha256(content).hexdigest()}"
            self._arrays[id(array)] = array, text  # kept, so that no other array gets its id
        return self._arrays[id(array)][1]


def _is_plain(value: Any) -> bool:
    if type(value) in (list, tuple):
        return all(map(_is_plain, value))
    return value is None or isinstance(value, _PLAIN)


def _open(value: Any) -> tuple[str, Mapping[Any, Any]]:
    """Text for what `value` is, the same in every process, and the things that it holds."""
    kind = type(value).__name__
    if _is_plain(value):
        return repr(value), {}
    if _is_registered(value):
        return value.name, value.params
    if isinstance(value, functools.partial):
        return kind, {"func": value.func, "args": value.args, "keywords": value.keywords}
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return kind, _fields(value)
    if isinstance(value, Mapping):
        parts = {_open(key)[0].strip("'"): part for key, part in value.items()}
        return repr(sorted(parts)), parts
    if isinstance(value, list | tuple):
        names = getattr(value, "_fields", range(len(value)))
        return f"{kind} {len(value)}", dict(zip(names, value, strict=True))
    if isinstance(value, set | frozenset):
        return repr(sorted(_open(item)[0] for item in value)), {}
    if isinstance(name := getattr(value, "__name__", None), str):  # a function, class or package
        return name, _closed_over_by(value) if isinstance(value, type) else _parts_of_function(
            value
        )
    if not jax.tree_util.all_leaves([value]):
        return kind, dict(enumerate(jax.tree.leaves(value)))
    return kind, _attributes(value)


def _attributes(value: Any) -> dict[str, Any]:
    """Those of a plain object, such as a gymnax env. Python's own, such as files, are not data."""
    package = type(value).__module__.partition(".")[0]
    if package in sys.stdlib_module_names and not isinstance(value, types.SimpleNamespace):
        return {}
    # A private attribute that is None is most often a cache, which fills as the object is used.
    attributes = getattr(value, "__dict__", {})
    return {x: v for x, v in attributes.items() if v is not None or not x.startswith("_")}


def _parts_of_function(function: Any) -> dict[str, Any]:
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


def _closed_over_by(cls: type) -> dict[str, Any]:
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
