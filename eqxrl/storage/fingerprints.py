"""Digests of what an agent or env holds beside its settings: arrays, modules and the like.

Settings are stored as they are. These fields cannot be, but a resumed run must have the same.
"""

import dataclasses
import enum
import functools
import hashlib
import sys
import types
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import PurePath
from typing import Any

import jax
import numpy as np

from eqxrl.agent import AbstractAgent
from eqxrl.envs.hosted.gymnasium import GymnasiumEnv
from eqxrl.envs.interface import AbstractEnv
from eqxrl.settings import settings_of
from eqxrl.storage.closures import closed_over_by, parts_of_function
from eqxrl.trees import is_key

_PLAIN = (bool, int, float, complex, str, bytes, range, enum.Enum, np.dtype, np.generic, PurePath)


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


def _of_env(env: AbstractEnv, role: str) -> dict[str, Any]:
    fields = {f"{role}.{name}": value for name, value in closed_over_by(type(env)).items()}
    if isinstance(env, GymnasiumEnv):  # only some of its keywords are among the settings
        fields |= {f"{role}_params.{name}": value for name, value in env.params.items()}
        fields[f"{role}_params"] = sorted(env.changes.values)
    return fields | _beside_settings(env, f"{role}.")


def _beside_settings(module: Any, prefix: str) -> dict[str, Any]:
    """A setting that is callable is stored only by name, and may be an object with fields."""
    if _is_registered(module):
        return {}
    settings = settings_of(module)
    return {prefix + x: v for x, v in _fields(module).items() if x not in settings or callable(v)}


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
        return name, closed_over_by(value) if isinstance(value, type) else parts_of_function(value)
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
