"""Resume a folder with the settings that it began with, where their defaults now differ."""

import dataclasses
import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from eqxrl.agent import AbstractAgent, describe_agent
from eqxrl.envs.base import AbstractEnv
from eqxrl.envs.host.base import as_in_format_2
from eqxrl.envs.host.gymnasium import GymnasiumEnv
from eqxrl.envs.params import ENV_PARAMS
from eqxrl.envs.spaces import ALL, spaces_by_path
from eqxrl.errors import InputError
from eqxrl.experiments.request import Earlier, Request
from eqxrl.experiments.sweep import (
    Config,
    Variant,
    dormant_settings,
    make_variants,
    program_of,
    usual_schedules,
)
from eqxrl.settings import (
    FORMER_DEFAULTS,
    defaults_of,
    idle_settings,
    show,
    values_of,
    without_idle,
)
from eqxrl.storage.checkpoints import CHECKPOINT, SNAPSHOTS, snapshot_path
from eqxrl.storage.differences import LENGTH, configs_of, first_difference, without_length
from eqxrl.storage.extensions import EXTENSION
from eqxrl.storage.files import make_folder, read_bytes, write_atomically
from eqxrl.storage.loading import read_runs
from eqxrl.storage.records import EXTENDED_FROM, FORMERLY, PLAN, SUMMARY, WINNER, read_summary
from eqxrl.storage.run_folder import can_go_on, read_record
from eqxrl.storage.states import STATES
from eqxrl.training import loop
from eqxrl.trees import Packed, for_jit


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


# MERGED
# Tell a request that extends a finished run, and say how its schedules go on.


def is_extension(request: Request) -> bool:
    """Whether it resumes a finished run with another number of steps."""
    folder = request.out
    if not (request.resume and folder and (folder / SUMMARY).exists()) or can_go_on(folder):
        return False
    if request.extends:  # it trains one
        return False
    stored = {run["config"]: run["settings"].get(LENGTH) for run in read_summary(folder)["runs"]}
    pairs = zip(stored.values(), request.variants, strict=False)
    return any(length != variant.settings.get(LENGTH) for length, variant in pairs)


def extension_of(request: Request, folder: Path) -> Request:
    """The request that trains the further steps. What cannot be extended is refused."""
    earlier = Earlier(folder, read_summary(folder), read_runs(folder))
    for config, variant in enumerate(request.variants):
        before, agent = earlier.runs[config, 0], variant.agent
        begun = (
            f"{folder} was begun with {LENGTH}={show(before.settings.get(LENGTH))}, not "
            f"{agent.total_timesteps}."
        )
        if agent.iterations * agent.steps_per_iteration <= before.steps[-1]:
            least = before.steps[-1] + agent.steps_per_iteration
            raise InputError(f"{begun} An extension needs at least {LENGTH}={least}.")
        if request.options.pbt_rounds or not (folder / STATES).is_dir():
            cause = (
                "A run with pbt_rounds"
                if request.options.pbt_rounds
                else "A run that finished without keep_state=true"
            )
            raise InputError(
                f"{begun} {cause} cannot be extended, but start_from={folder} begins a new run "
                "from its policies."
            )
    out = folder / EXTENSION
    if (out / PLAN).exists() or (out / SUMMARY).exists():
        _check_same_length(out, request)
    elif others := [path for path in out.glob("[!.]*") if path.name != CHECKPOINT]:
        raise InputError(f"{others[0]} is in the way: an extension needs {out} to itself.")
    else:
        for run in earlier.runs:
            earlier.states.check((run.config, run.seed))
    return dataclasses.replace(request, out=out, extends=earlier)


def in_stages(request: Request, lengths: Any) -> list[Request]:
    """What repeats a run that finished at each of these lengths, and was then extended.

    An unbroken run would differ, since schedules span the length that is being trained.
    """
    if not isinstance(lengths, list):
        raise InputError(f"{EXTENDED_FROM}={show(lengths)}: must be a list of {LENGTH}.")
    if not lengths:
        return [request]
    output = dataclasses.replace(request.output, keep_state=True)
    request = dataclasses.replace(request, output=output)
    first, *later = (*(_at_length(request, length) for length in lengths), request)
    stages = [first, *(dataclasses.replace(stage, resume=True) for stage in later)]
    if request.resume and request.out and (request.out / SUMMARY).exists():
        passed = len(read_summary(request.out).get(EXTENDED_FROM, []))
        return stages[min(passed, len(lengths)) :]
    return stages


def _at_length(request: Request, length: Any) -> Request:
    agent, variants = request.agent, request.variants
    configs = [{x: each.changes[x] for x in each.changes if x != LENGTH} for each in variants]
    if not isinstance(length, list):
        agent = dataclasses.replace(agent, total_timesteps=length)
    elif len(length) == len(configs):
        configs = [config | {LENGTH: own} for config, own in zip(configs, length, strict=True)]
    else:
        raise InputError(f"{EXTENDED_FROM}: {show(length)} must have an entry for each config.")
    shorter = make_variants(agent, configs, dormant_settings(request.agent, variants))
    request = dataclasses.replace(request, agent=agent, variants=shorter)
    return request.with_recipes([variant.recipe for variant in variants])


def _check_same_length(out: Path, request: Request) -> None:
    stored = read_record(out)["settings"]
    if stored.get(LENGTH) != request.settings().get(LENGTH):
        raise InputError(
            f"{out} holds an unfinished extension to {LENGTH}={show(stored.get(LENGTH))}. Resume "
            "with that, or delete that folder."
        )


def earlier_winner(search: Earlier | None, winner: Request) -> Earlier | None:
    """The same winner is extended too. A new one trains from its start."""
    if not (search and search.runs.winner and (search.folder / WINNER / STATES).is_dir()):
        return None
    folder = search.folder / WINNER
    summary = read_summary(folder)
    then, now = without_length(summary["settings"]), without_length(winner.settings())
    if first_difference(then, now, winner.unrecorded()):
        return None
    return Earlier(folder, summary, search.runs.winner)


def keep_final_policies(earlier: Earlier, folder: Path) -> None:
    """As snapshots, since more steps may make a policy worse."""
    make_folder(folder / SNAPSHOTS)
    for run in earlier.summary["runs"]:
        final = earlier.folder / run["policy"]
        copy = folder / snapshot_path(run["config"], run["seed"], str(run["steps"]))
        if final.exists() and not copy.exists():
            write_atomically(copy, read_bytes(final))


def tell_of_schedules(request: Request, earlier: Earlier) -> None:
    """A schedule that spans the run shows as a difference between the two lengths' programs."""
    programs = {program_of(x.agent): config for config, x in enumerate(request.variants)}
    for config in programs.values():
        agent, before = request.variants[config].agent, earlier.runs[config, 0]
        shorter = dataclasses.replace(agent, total_timesteps=before.settings[LENGTH])
        if _step_as_text(shorter) != _step_as_text(agent):
            logging.getLogger("eqxrl").warning(
                f"{type(agent).__name__} has a schedule that spans {LENGTH}, as with anneal_lr. It "
                f"goes on as in a run of {agent.total_timesteps:,} steps, from "
                f"{shorter.iterations / agent.iterations:.0%} of the way. So what had decayed "
                "rises again, and the result is not that of an unbroken run."
            )
            return


def _step_as_text(agent: AbstractAgent) -> str:
    def step(packed: Packed[AbstractAgent], iteration: Any) -> Any:
        agent, key = packed.unpack(), jax.random.key(iteration)
        return loop.step(agent, loop.initial_state(agent, key), iteration, key)

    return jax.jit(step).lower(for_jit(agent), np.int32(0)).as_text()
