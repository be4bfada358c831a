"""The config keys of PureJaxRL and its family, as eqxrl's settings."""

import logging
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from eqxrl.envs.registry import full_name
from eqxrl.errors import InputError
from eqxrl.purejaxrl import purejaxql
from eqxrl.settings import Pairs, choices_of, show, split_commas

Values = dict[str, Any]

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
_BACKEND = "env_params.backend"


def translate(pairs: Pairs, known: Collection[str]) -> Pairs:
    """Rename PureJaxRL's keys and drop those without effect, unless `known` has such a setting."""
    pairs, ignored = purejaxql.translate(_with_env_params(pairs, known), known)
    translated = []
    for key, value in pairs:
        name = key.lower()
        is_unused = name in _IGNORED or (name in _LOGGING and "wandb_mode" not in known)
        if name not in known and (is_unused or name.startswith("benchmark")):
            ignored.append(key)
        elif name not in _LOGGING or value != "":  # its scripts leave these blank
            names = [key] if name in known else _RENAMED.get(name, [key])
            translated += [(each, value) for each in names]
    if ignored:
        logging.getLogger("eqxrl").warning(
            "Ignored, having no effect here: %s.", ", ".join(ignored)
        )
    return translated


def with_implied(values: Values, pairs: Pairs, known: Collection[str]) -> Values:
    """`values`, translated from `pairs`, with what PureJaxRL's scripts do that no key says.

    That follows from `ENV_NAME`, so it is added once a file and the command line are merged.
    """
    names = {name for name, _ in _entries(pairs)}
    if "env_name" in known or "env_name" not in names:
        return values
    # Its DPO is a script of its own, so nothing else in that config names the objective.
    if names & {"dpo_alpha", "dpo_beta"} and "objective" in known and "objective" not in names:
        values = values | {"objective": "dpo"}
    if {key.lower() for key in values} & {_BACKEND, f"sweep.{_BACKEND}", "env_params"}:
        return values
    return _with_backend(values, {full_name(x) for x in env_names(pairs) if _is_positional(x)})


def env_names(pairs: Pairs) -> list[str]:
    """Every env that is named, as it is written."""
    named = [value for name, value in _entries(pairs) if name in ("env", "env_name")]
    return [env for value in named for env in _each(value)]


def _with_env_params(pairs: Pairs, known: Collection[str]) -> Pairs:
    """`ENV_KWARGS` as `env_params`."""
    result = []
    for key, value in pairs:
        group, dot, name = key.partition(".")
        if group.lower() != "env_kwargs" or group.lower() in known:
            result.append((key, value))
        elif dot or isinstance(value, Mapping):
            entries = {name: value} if dot else value
            result += [(f"env_params.{name}", each) for name, each in entries.items()]
        elif show(value).lower() not in ("", "null", "none", "~", "{}"):
            raise InputError(f"{key}={show(value)}: must hold the env's parameters by name.")
    return result


def _is_positional(env: str) -> bool:
    """Whether PureJaxRL runs this name on Brax's `positional` back end.

    Brax's own default is another simulator, with other returns. The swimmer has only that one.
    """
    return full_name(env) == f"brax/{env}" and env.lower() != "swimmer"


def _with_backend(values: Values, positional: set[str]) -> Values:
    """Only the envs that are `positional` get it. If others are swept too, configs are listed."""
    key = "sweep.env" if "sweep.env" in values else "env"
    envs, listed = _each(values.get(key)), values.get("sweep") or [{}]
    if len(envs) > 1:
        configs = [config | {"env": env} for config in listed for env in envs]
    else:
        configs = [{"env": envs[0], **config} if envs else dict(config) for config in listed]
    wanted = [full_name(show(config.get("env"))) in positional for config in configs]
    if not any(wanted):
        return values
    if all(wanted):
        return values | {_BACKEND: "positional"}
    if show(values.get("trials")).lower() not in ("null", "none"):
        raise InputError(
            "ENV_NAME: some of these envs get PureJaxRL's positional back end and some do not, "
            "and one search cannot mix the two. Search them separately, or name them as brax/NAME."
        )
    for config, is_wanted in zip(configs, wanted, strict=True):
        if is_wanted:
            config.setdefault(_BACKEND, "positional")
    return {name: value for name, value in values.items() if name != key} | {"sweep": configs}


def _entries(pairs: Pairs) -> Iterator[tuple[str, Any]]:
    """Each setting in lower case, whether it is fixed, an axis or in a list of configs."""
    for key, value in pairs:
        if key.lower() == "sweep" and isinstance(value, list):
            for config in value:
                yield from _entries(list(config) if isinstance(config, tuple) else [])
        else:
            yield key.lower().removeprefix("sweep."), value


def _each(envs: Any) -> list[str]:
    if isinstance(envs, list):
        return list(map(show, envs))
    return (choices_of(envs) or split_commas(envs)) if isinstance(envs, str) else []
