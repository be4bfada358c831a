"""Read and change the parameters of another package's env."""

import dataclasses
import re
from collections.abc import Iterable, Mapping
from typing import Any

import equinox as eqx
import jax
import numpy as np
from jax.core import Tracer

from eqxrl.errors import InputError
from eqxrl.settings import INT32_MAX, Description, make_setting, show
from eqxrl.settings.converting import Limits

ENV_PARAMS = "env_params."
"""What comes before a parameter's name, where it stands among other settings."""

RANDOMIZE = "randomize."
"""What comes before a parameter's name, for the distribution that each episode draws it from."""


def in_env_params(key: str) -> str:
    """A setting's full name: `randomize.g` is short for `env_params.randomize.g`."""
    return re.sub(r"(?i)^(eval_)?(?=randomize\.)", rf"\g<0>{ENV_PARAMS}", key)


def is_randomizing(key: str) -> bool:
    return key.startswith(ENV_PARAMS + RANDOMIZE)


def displaced_by(keys: Iterable[str]) -> set[str]:
    """A parameter has a value or a distribution, so giving one drops the other. In lower case."""
    displaced = set()
    for key in keys:
        group, separator, name = key.lower().rpartition(ENV_PARAMS)
        other = name.removeprefix(RANDOMIZE) if name.startswith(RANDOMIZE) else RANDOMIZE + name
        displaced.add(group + separator + other)
    return displaced


def split_env_params(
    values: dict[str, Any], prefix: str = ENV_PARAMS
) -> tuple[dict[str, Any], dict[str, Any]]:
    """The env's parameters, without their prefix, and the other entries."""
    params = {key.removeprefix(prefix): values[key] for key in values if key.startswith(prefix)}
    return params, {key: values[key] for key in values if not key.startswith(prefix)}


def params_by_name(params: Any) -> dict[str, Any]:
    """The entries of a dataclass, named tuple or dict of parameters."""
    if dataclasses.is_dataclass(params):
        return {field.name: getattr(params, field.name) for field in dataclasses.fields(params)}
    if isinstance(params, Mapping):
        return dict(params)
    return params._asdict() if hasattr(params, "_asdict") else {}


def change_params(params: Any, changes: dict[str, Any]) -> Any:
    """`params` with `changes`, each checked against the value that it replaces."""
    if not changes:
        return params
    current = params_by_name(params)
    changes = {name: convert_like(name, value, current[name]) for name, value in changes.items()}
    if dataclasses.is_dataclass(params) and not isinstance(params, type):
        return dataclasses.replace(params, **changes)
    return type(params)(**{**current, **changes})


def with_traced_floats(params: Any) -> Any:
    """Make arrays of the floats, and of any integer that is declared as a float."""
    declared = getattr(type(params), "__annotations__", {})
    floats = {
        name: float(value)
        for name, value in params_by_name(params).items()
        if type(value) is int and declared.get(name) in (float, "float")
    }
    if floats and dataclasses.is_dataclass(params) and not isinstance(params, type):
        params = dataclasses.replace(params, **floats)
    return jax.tree.map(lambda leaf: np.float32(leaf) if type(leaf) is float else leaf, params)


def is_whole(name: str, current: Any) -> bool:
    """Whether a parameter takes integers only. One of gymnax's step limits is a float."""
    is_integer = eqx.is_array(current) and current.dtype.kind in "iu"
    return is_integer or type(current) is int or name == "max_steps_in_episode"


def convert_like(name: str, value: Any, current: Any, *, is_size: bool = False) -> Any:
    """`value` as the type of `current`. Values of other types than settings have pass through."""
    is_array = eqx.is_array(current)
    annotation: Any = type(current)
    if is_array:
        annotation = {"f": float, "i": int, "u": int, "b": bool}.get(current.dtype.kind)
        if current.ndim:
            annotation = tuple[annotation, ...] if current.ndim == 1 else None
    limits = Limits()
    if name == "max_steps_in_episode":
        limits = Limits(at_least=1, at_most=INT32_MAX)
    elif annotation is int:
        limits = Limits(at_least=min(current, 1) if is_size else -INT32_MAX, at_most=INT32_MAX)
    convert = make_setting(f"env_params.{name}", annotation, current, Description("", limits))
    if convert is None or current is None or (is_array and isinstance(value, Tracer)):
        return value
    converted = convert(value)
    if not is_array:
        return converted
    if np.shape(converted) != current.shape:
        raise InputError(f"env_params.{name}={show(value)}: must have {current.size} entries.")
    return np.asarray(converted, current.dtype)[()]
