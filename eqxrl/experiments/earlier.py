"""Resume a folder that was begun before one of its settings existed."""

import dataclasses
from collections.abc import Iterator
from typing import Any, NamedTuple

from eqxrl.envs.hosted.gymnasium import GymnasiumEnv
from eqxrl.envs.interface import AbstractEnv
from eqxrl.envs.params import ENV_PARAMS
from eqxrl.errors import InputError
from eqxrl.experiments.request import Request
from eqxrl.experiments.sweeps.variants import dormant_settings, make_variants
from eqxrl.settings import defaults_of, show
from eqxrl.storage.records import FORMERLY, PLAN, SUMMARY
from eqxrl.storage.run_folder import read_record


class _Given(NamedTuple):
    name: str
    value: Any
    default: Any


def as_begun(request: Request) -> Request:
    """The request, with each setting that its folder predates put to what it then did.

    Any value but that one and the default is refused.
    """
    folder = request.out
    if not (request.resume and folder and any((folder / x).exists() for x in (PLAN, SUMMARY))):
        return request
    record = read_record(folder)
    stored = record["settings"]
    if stored["agent"] != request.agent_name:
        return request  # which the claim refuses
    if record.get("output", {}).get("keep_state"):
        output = dataclasses.replace(request.output, keep_state=True)
        request = dataclasses.replace(request, output=output)
    recorded, changes = _names_in(stored), {}
    for name, value, default in _given(request, stored):
        if name in recorded:
            continue
        former = FORMERLY.get(name, default)
        if show(value) not in (show(default), show(former)):
            raise InputError(
                f"{folder} was begun before {name} was a setting, as with {name}={show(former)}, "
                f"not {show(value)}. A run can be resumed only with its own settings."
            )
        if name in FORMERLY and _matters(request, name):
            changes[name] = former
    return _changed(request, changes) if changes else request


def _matters(request: Request, name: str) -> bool:
    """An agent implies a setting that is null only where the env gives it something to do."""
    if defaults_of(request.agent).get(name, True) is not None:
        return True
    return any(name in variant.agent.implied_settings for variant in request.variants)


def _names_in(stored: dict[str, Any]) -> set[str]:
    sweep = stored.get("sweep", [])
    names = set(stored).union(*([sweep] if isinstance(sweep, dict) else sweep))
    for group in ("env_params", "eval_env_params"):
        names |= {f"{group}.{name}" for name in stored.get(group, {})}
    return names


def _given(request: Request, stored: dict[str, Any]) -> Iterator[_Given]:
    """Each setting that has a default. A swept env's parameters are held by the stored sweep."""
    yield from _settings(request.options)
    # A sweep over a new setting is not the stored one, so the first config speaks for all.
    agent = request.variants[0].agent
    yield from _settings(agent)
    if agent.env.name == stored.get("env"):
        yield from _params(agent.env, ENV_PARAMS)
    if request.eval_env and request.eval_env.name == stored.get("eval_env"):
        yield from _params(request.eval_env, f"eval_{ENV_PARAMS}")


def _settings(owner: Any) -> Iterator[_Given]:
    for name, default in defaults_of(owner).items():
        yield _Given(name, getattr(owner, name), default)


def _params(env: AbstractEnv, prefix: str) -> Iterator[_Given]:
    if isinstance(env, GymnasiumEnv):  # its keywords are compared by their digests
        return
    defaults = env._default_params()
    for name, value in env.params.items():
        if name in defaults:
            yield _Given(prefix + name, value, defaults[name])


def _changed(request: Request, changes: dict[str, Any]) -> Request:
    def changed(owner: Any) -> Any:
        own = {name: changes[name] for name in defaults_of(owner) if name in changes}
        return dataclasses.replace(owner, **own)

    agent, recipes = changed(request.agent), [variant.recipe for variant in request.variants]
    configs = [variant.changes for variant in request.variants]
    variants = make_variants(agent, configs, dormant_settings(request.agent, request.variants))
    request = dataclasses.replace(
        request, agent=agent, variants=variants, options=changed(request.options)
    )
    return request.with_recipes(recipes)
