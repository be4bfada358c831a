"""The config keys of PureJaxRL and its family, as eqxrl's settings."""

import logging
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from eqxrl.errors import InputError
from eqxrl.purejaxrl import purejaxql
from eqxrl.settings import show

_RENAMED = {
    "env_name": ["env"],
    "num_seeds": ["seeds"],
    "buffer_batch_size": ["batch_size"],
    "lr_linear_decay": ["anneal_lr"],
    "normalize_env": ["normalize_obs", "normalize_reward"],
    "entity": ["wandb_entity"],
    "project": ["wandb_project"],
}
# A switch for its own printing, and values that its scripts derive.
_IGNORED = ("debug", "num_updates", "minibatch_size", "obs_dim", "action_dim")
_LOGGING = ("wandb_mode", "entity", "project")


def translate(pairs: Iterable[tuple[str, Any]], known: Collection[str]) -> list[tuple[str, Any]]:
    """Rename PureJaxRL's keys and drop those without effect, unless `known` has such a setting."""
    pairs, ignored = purejaxql.translate(_with_env_params(pairs, known), known)
    translated = []
    for key, value in pairs:
        name = str(key).lower()
        idle = name in _IGNORED or (name in _LOGGING and "wandb_mode" not in known)
        if name not in known and (idle or name.startswith("benchmark")):
            ignored.append(key)
        elif name not in _LOGGING or value != "":  # its scripts leave these blank
            names = [key] if name in known else _RENAMED.get(name, [key])
            translated += [(str(each), value) for each in names]
    if ignored:
        logging.getLogger("eqxrl").warning(
            "Ignored, having no effect here: %s.", ", ".join(ignored)
        )
    return translated


def _with_env_params(
    pairs: Iterable[tuple[str, Any]], known: Collection[str]
) -> list[tuple[str, Any]]:
    """`ENV_KWARGS` as `env_params`."""
    result = []
    for key, value in pairs:
        group, dot, name = str(key).partition(".")
        if group.lower() != "env_kwargs" or group.lower() in known:
            result.append((str(key), value))
        elif dot or isinstance(value, Mapping):
            entries = {name: value} if dot else value
            result += [(f"env_params.{name}", each) for name, each in entries.items()]
        elif show(value).lower() not in ("", "null", "none", "~", "{}"):
            raise InputError(f"{key}={show(value)}: must hold the env's parameters by name.")
    return result
