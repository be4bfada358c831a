"""Resume a folder with the settings that it began with, where their defaults now differ."""

import dataclasses
from collections.abc import Iterator
from typing import Any, NamedTuple

from eqxrl.agent import describe_agent
from eqxrl.envs.entries import ALL
from eqxrl.envs.hosted.gymnasium import GymnasiumEnv
from eqxrl.envs.hosted.interface import as_in_format_2
from eqxrl.envs.interface import AbstractEnv
from eqxrl.envs.params import ENV_PARAMS
from eqxrl.envs.spaces import spaces_by_path
from eqxrl.errors import InputError
from eqxrl.experiments.request import Request
from eqxrl.experiments.schedules import usual_schedules
from eqxrl.experiments.sweeps.grid import Config
from eqxrl.experiments.sweeps.variants import Variant, dormant_settings, make_variants
from eqxrl.settings import defaults_of, show, values_of
from eqxrl.settings.idle import FORMER_DEFAULTS, idle_settings, without_idle
from eqxrl.storage.differences import LENGTH, configs_of
from eqxrl.storage.records import FORMERLY, PLAN, SUMMARY
from eqxrl.storage.run_folder import read_record


class _Given(NamedTuple):
    name: str
    value: Any
    default: Any


def as_begun(request: Request) -> Request:
    """The request, with each setting that its folder predates put to what it then did.

    Any value but that one and the default is refused. Schedules that were left to follow the
    run's length stay as they were, though an extension is longer.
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
    begun_in = record.get("begun_in", record["format"])
    if begun_in < 3 and any(map(_hides_critic, request.variants)):
        changes["actor_obs"] = stored.get("actor_obs") or ALL
    request = _changed(request, changes) if changes else request
    request = dataclasses.replace(_with_stored_defaults(request, stored), begun_in=begun_in)
    return _with_former_envs(request) if begun_in < 3 else request


def _hides_critic(variant: Variant) -> bool:
    """Before format 3, an actor by default read an entry `critic` beside an entry `actor`."""
    if getattr(variant.agent, "actor_obs", ALL) is not None:
        return False
    paths = spaces_by_path(variant.agent.env.observation_space)
    return {"actor", "critic"} <= {path.partition("/")[0] for path in paths}


def _with_former_envs(request: Request) -> Request:
    """Replay and the observations keep the shapes that the stored states have."""

    def former(variant: Variant) -> Variant:
        agent = dataclasses.replace(variant.agent, env=as_in_format_2(variant.agent.env))
        settings = describe_agent(agent) | {"env_params": variant.settings["env_params"]}
        return variant._replace(agent=agent, settings=settings)

    return dataclasses.replace(
        request,
        agent=dataclasses.replace(request.agent, env=as_in_format_2(request.agent.env)),
        variants=list(map(former, request.variants)),
        eval_env=request.eval_env and as_in_format_2(request.eval_env),
    )


def _with_stored_defaults(request: Request, stored: dict[str, Any]) -> Request:
    swept = configs_of(stored.get("sweep")) or [{}]
    if len(swept) != len(request.variants):
        return request  # which the claim refuses
    pairs = [
        (variant, stored | then) for variant, then in zip(request.variants, swept, strict=True)
    ]
    names = [
        name
        for name in (*request.agent.shortened_with_run, *FORMER_DEFAULTS)
        if any(variant.settings.get(name) != then.get(name) for variant, then in pairs)
        and all(_was_left_out(name, variant, then) for variant, then in pairs)
    ]
    if not names:
        return request
    configs = []
    for variant, then in zip(request.variants, swept, strict=True):
        others = {name: value for name, value in variant.changes.items() if name not in names}
        configs.append(others | {name: then[name] for name in names if name in then})
    return _changed(request, {name: stored[name] for name in names if name in stored}, configs)


def _was_left_out(name: str, variant: Variant, then: dict[str, Any]) -> bool:
    """Whether the setting has no effect, or has the value that it gets by default, then and now."""
    agent_class, now = type(variant.agent), variant.settings
    if name not in now or name not in then:
        return False
    if name in FORMER_DEFAULTS:
        return now[name] is None and then[name] == FORMER_DEFAULTS[name]
    if name in idle_settings(agent_class, now):
        return True

    def usual(given: Config) -> int:
        return usual_schedules(agent_class, given, variant.recipe)[name]

    # Before format 3, no schedule was shortened.
    before = usual({LENGTH: then[LENGTH]}), usual({})
    return now[name] == usual({LENGTH: now[LENGTH]}) and then[name] in before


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


def _changed(request: Request, changes: Config, configs: list[Config] | None = None) -> Request:
    def changed(owner: Any) -> Any:
        own = {name: changes[name] for name in defaults_of(owner) if name in changes}
        return dataclasses.replace(owner, **without_idle(owner, own, values_of(owner) | own))

    agent, recipes = changed(request.agent), [variant.recipe for variant in request.variants]
    configs = configs or [variant.changes for variant in request.variants]
    idle = idle_settings(agent, values_of(agent))
    dormant = dormant_settings(request.agent, request.variants)
    dormant |= {name: value for name, value in changes.items() if name in idle}
    variants = make_variants(agent, configs, dormant)
    request = dataclasses.replace(
        request, agent=agent, variants=variants, options=changed(request.options)
    )
    return request.with_recipes(recipes)
