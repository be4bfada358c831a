"""Fit a request to the folder that it resumes, or to the finished run that it extends.

A resumed run keeps the settings that it began with, where their defaults now differ. An extension
is a request of its own, which trains the further steps in a folder inside the finished run's.
"""

import dataclasses
import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from eqxrl.agent import AbstractAgent, describe_agent
from eqxrl.envs.base import AbstractEnv
from eqxrl.envs.host.gymnasium import GymnasiumEnv
from eqxrl.envs.params import ENV_PARAMS
from eqxrl.errors import InputError
from eqxrl.experiments.request import Earlier, Request
from eqxrl.experiments.sweep import (
    Config,
    Variant,
    make_variants,
    settings_idle_in_base,
    usual_schedules,
)
from eqxrl.recipes import GENERAL, whole_recipe
from eqxrl.settings import (
    defaults_of,
    idle_settings,
    show,
    values_of,
    without_idle,
)
from eqxrl.storage import migrations
from eqxrl.storage.checkpoints import CHECKPOINT, SNAPSHOTS, STATES, snapshot_path
from eqxrl.storage.extensions import EXTENSION
from eqxrl.storage.files import FORMAT, make_folder, read_bytes, write_atomically
from eqxrl.storage.loading import read_runs
from eqxrl.storage.records import (
    EXTENDED_FROM,
    LENGTH,
    SUMMARY,
    WINNER,
    configs_of,
    first_difference,
    has_record,
    is_resumable,
    read_record,
    read_summary,
    without_length,
)


def as_begun(request: Request) -> Request:
    """The request, with each setting that its folder predates put to what it then did.

    Any value but that one and the default is refused. Schedules that were left to follow the
    run's length stay as they were, though an extension is longer.
    """
    folder = request.out
    if not (request.resume and folder and has_record(folder)):
        return request
    record = read_record(folder)
    stored = record["settings"]
    if stored["agent"] != request.agent_name:
        return request  # which the folder's lock refuses
    if record["output"].get("keep_state"):
        output = dataclasses.replace(request.output, keep_state=True)
        request = dataclasses.replace(request, output=output)
    recorded, changes = _names_in(stored), {}
    for name, value, default in _given(request, stored):
        if name in recorded:
            continue
        former = migrations.FORMERLY.get(name, default)
        if show(value) not in (show(default), show(former)):
            raise InputError(
                f"{folder} was begun before {name} was a setting, so it trained with "
                f"{name}={show(former)}, not {show(value)}. A run can be resumed only with its own "
                "settings."
            )
        if name in migrations.FORMERLY and _matters(request, name):
            changes[name] = former
    changes |= migrations.former_settings(record, [variant.agent for variant in request.variants])
    request = _changed(request, changes) if changes else request
    return _as_in_format(_with_stored_defaults(request, record), record["begun_in"])


def _as_in_format(request: Request, begun_in: int) -> Request:
    if begun_in == FORMAT:
        return request

    def with_former_env(agent: AbstractAgent) -> AbstractAgent:
        return dataclasses.replace(agent, env=migrations.former_env(agent.env, begun_in))

    def former(variant: Variant) -> Variant:
        agent = with_former_env(variant.agent)
        settings = describe_agent(agent) | {"env_params": variant.settings["env_params"]}
        config = {x: settings[x] if x == "env" else value for x, value in variant.config.items()}
        return variant._replace(agent=agent, settings=settings, config=config)

    return dataclasses.replace(
        request,
        agent=with_former_env(request.agent),
        variants=list(map(former, request.variants)),
        eval_env=request.eval_env and migrations.former_env(request.eval_env, begun_in),
        begun_in=begun_in,
    )


def _with_stored_defaults(request: Request, record: dict[str, Any]) -> Request:
    """A setting that was left out keeps the value that it got at the start."""
    stored = record["settings"]
    swept = configs_of(stored.get("sweep")) or [{}]
    if len(swept) != len(request.variants):
        return request  # which the folder's lock refuses
    pairs = list(zip(request.variants, (stored | config for config in swept), strict=True))
    left_out = [_left_out(*pair, record, config) for config, pair in enumerate(pairs)]
    names = [
        name
        for name in sorted(set.intersection(*left_out))
        if any(variant.settings[name] != then[name] for variant, then in pairs)
    ]
    if not names:
        return request
    configs = []
    for variant, then in zip(request.variants, swept, strict=True):
        others = {name: value for name, value in variant.changes.items() if name not in names}
        configs.append(others | {name: then[name] for name in names if name in then})
    return _changed(request, {name: stored[name] for name in names if name in stored}, configs)


def _left_out(
    variant: Variant, then: dict[str, Any], record: dict[str, Any], config: int
) -> set[str]:
    """The settings that have no effect, or the value that they get by default, then and now."""
    agent_class, now = type(variant.agent), variant.settings
    names = set(migrations.former_defaults(then, now))
    if not (schedules := {*variant.agent.shortened_with_run} & {*now} & {*then}):
        return names
    first = record[EXTENDED_FROM][0] if record[EXTENDED_FROM] else then.get(LENGTH)
    if isinstance(first, list):  # a length that is swept has an entry for each config
        first = first[config] if config < len(first) else None
    is_general = variant.recipe == GENERAL
    for_env = whole_recipe(agent_class, GENERAL, variant.agent.env) if is_general else {}
    usual_now, usual_then = (
        usual_schedules(agent_class, given, variant.recipe, for_env)
        for given in ({LENGTH: now[LENGTH]}, migrations.fitted_length(first, record["begun_in"]))
    )
    idle = idle_settings(agent_class, now)
    return names | {
        x for x in schedules if x in idle or (now[x], then[x]) == (usual_now[x], usual_then[x])
    }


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


def _given(request: Request, stored: dict[str, Any]) -> Iterator[tuple[str, Any, Any]]:
    """Each setting's name, value and default. The stored sweep holds a swept env's parameters."""
    yield from _settings(request.options)
    # A sweep over a new setting is not the stored one, so the first config speaks for all.
    agent = request.variants[0].agent
    yield from _settings(agent)
    if agent.env._recorded_name == stored.get("env"):
        yield from _params(agent.env, ENV_PARAMS)
    if request.eval_env and request.eval_env._recorded_name == stored.get("eval_env"):
        yield from _params(request.eval_env, f"eval_{ENV_PARAMS}")


def _settings(owner: Any) -> Iterator[tuple[str, Any, Any]]:
    for name, default in defaults_of(owner).items():
        yield name, getattr(owner, name), default


def _params(env: AbstractEnv, prefix: str) -> Iterator[tuple[str, Any, Any]]:
    if isinstance(env, GymnasiumEnv):  # its keywords are compared by their digests
        return
    defaults = env._default_params()
    for name, value in env.params.items():
        if name in defaults:
            yield prefix + name, value, defaults[name]


def _changed(request: Request, changes: Config, configs: list[Config] | None = None) -> Request:
    def changed(owner: Any) -> Any:
        own = {name: changes[name] for name in defaults_of(owner) if name in changes}
        return dataclasses.replace(owner, **without_idle(owner, own, values_of(owner) | own))

    agent, recipes = changed(request.agent), [variant.recipe for variant in request.variants]
    configs = configs or [variant.changes for variant in request.variants]
    idle = idle_settings(agent, values_of(agent))
    idle_in_base = settings_idle_in_base(request.agent, request.variants)
    idle_in_base |= {name: value for name, value in changes.items() if name in idle}
    variants = make_variants(agent, configs, idle_in_base)
    request = dataclasses.replace(
        request, agent=agent, variants=variants, options=changed(request.options)
    )
    return request.with_recipes(recipes)


def is_extension(request: Request) -> bool:
    """Whether it resumes a finished run with another number of steps."""
    folder = request.out
    if not (request.resume and folder and (folder / SUMMARY).exists()) or is_resumable(folder):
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
    if has_record(out):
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
        passed = len(read_summary(request.out)[EXTENDED_FROM])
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
    shorter = make_variants(agent, configs, settings_idle_in_base(request.agent, variants))
    request = dataclasses.replace(request, agent=agent, variants=shorter)
    return request.with_recipes([variant.recipe for variant in variants])


def _check_same_length(out: Path, request: Request) -> None:
    stored = read_record(out)["settings"]
    if stored.get(LENGTH) != request.settings().get(LENGTH):
        raise InputError(
            f"{out} holds an unfinished extension to {LENGTH}={show(stored.get(LENGTH))}. Resume "
            "with that value, or delete that folder."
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


def warn_of_schedules(request: Request, earlier: Earlier) -> None:
    total = request.variants[0].agent.total_timesteps
    logging.getLogger("eqxrl").warning(
        f"Any schedule that spans {LENGTH}, such as that of anneal_lr, continues as in a run of "
        f"{total:,} steps, from {earlier.runs[0, 0].steps[-1] / total:.0%} of the way. What had "
        "decayed then rises again, and the result is not that of an unbroken run."
    )
