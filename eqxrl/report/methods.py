"""Sort runs into methods and tasks.

A method is a folder, or several under one name, with the settings that a sweep varied. A task is an
env with its parameters.
"""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from eqxrl.agent import agent_name, built_in_agents
from eqxrl.envs.entries import ALL
from eqxrl.envs.params import ENV_PARAMS
from eqxrl.errors import InputError
from eqxrl.ranking import best_of_each_seed, has_bred, is_evaluated
from eqxrl.results import Run, Runs, describe_config, differences
from eqxrl.settings import defaults_of, plain
from eqxrl.storage.env_params import hide
from eqxrl.storage.records import FORMERLY

Source = Runs | str | os.PathLike[str]
Sources = Source | Sequence[Source]
Named = list[tuple[str, Runs | Path]]
ByTask = dict[str, dict[str, list[Run]]]


def name_sources(methods: Sources | Mapping[str, Sources]) -> Named:
    """Each folder or `Runs` with the name that it was given, if any."""
    by_name = methods if isinstance(methods, Mapping) else {"": methods}
    named: Named = []
    for name, sources in by_name.items():
        for source in sources if isinstance(sources, list | tuple) else [sources]:
            if isinstance(source, Runs):
                named.append((str(name), source))
            elif isinstance(source, str | os.PathLike):
                named.append((str(name), Path(source).expanduser()))
            else:
                raise InputError(f"compare takes run folders and Runs, not {source!r:.60}.")
    return named


def with_names(given: Named) -> Named:
    """A folder with no name goes by its own, and `Runs` by their agent's, where that is enough."""
    if not given:
        raise InputError("compare needs one run folder or more.")
    if len({x.resolve() if isinstance(x, Path) else id(x) for _, x in given}) < len(given):
        raise InputError("compare was given the same folder or Runs twice.")

    def own_name(source: Runs | Path) -> str:
        return source.resolve().name if isinstance(source, Path) else source.agent

    own = [own_name(source) for name, source in given if not name]
    named: Named = []
    for place, (name, source) in enumerate(given):
        if not name and len(set(own)) < len(own):
            name = str(source) if isinstance(source, Path) else f"{source.agent} #{place}"
        named.append((name or own_name(source), source))
    return named


def by_task(folders: list[tuple[str, Runs]]) -> ByTask:
    """For each task, the runs of each method. A search is represented by its winner.

    A population is represented by its best member.
    """
    groups = []
    for name, found in folders:
        if has_bred(found):
            groups.append((f"{name} best member".strip(), best_of_each_seed(found), found.agent))
            continue
        runs = found.winner or found
        for at, config in enumerate(differences(runs.configs)):
            own = {x: config[x] for x in config if x != "env" and not x.startswith(ENV_PARAMS)}
            label = "winner" if found.winner else describe_config(own)
            groups.append((f"{name} {label}".strip(), runs[at, :], runs.agent))

    tasks: ByTask = {}
    for index, (method, runs, agent) in enumerate(groups):
        methods = tasks.setdefault(task_label(runs[0], [each[0] for _, each, _ in groups]), {})
        if method in methods and _in_full(methods[method][0], agent) == _in_full(runs[0], agent):
            methods[method] = _joined(method, methods[method], runs)
        else:
            methods[f"{method} #{index}" if method in methods else method] = runs
    return tasks


def _in_full(run: Run, agent: str) -> dict[str, Any]:
    """Its settings, with each that its version did not have yet as that version behaved."""
    classes = [each for each in built_in_agents() if agent_name(each) == agent]
    defaults = plain(defaults_of(classes[0])) if classes else {}
    settings = {name: FORMERLY.get(name, defaults[name]) for name in defaults} | run.settings
    if settings.get("channels_first") is False:  # which a run records only where it was given
        settings["channels_first"] = None
    # Among a run's settings, null entries are all entries.
    return settings | {x: None for x in ("actor_obs", "critic_obs") if settings.get(x) == ALL}


def _joined(method: str, runs: list[Run], more: list[Run]) -> list[Run]:
    if twice := {run.seed for run in runs} & {run.seed for run in more}:
        raise InputError(f"{method} has seed {min(twice)} in two folders with the same settings.")
    if len({tuple(run.steps) for run in runs + more if run.status != "unfinished"}) > 1:
        raise InputError(
            f"The folders of {method} cannot be joined: their log_points differ, or only some "
            "were extended."
        )
    both_scored = all(any(run.status == "finished" for run in each) for each in (runs, more))
    if both_scored and is_evaluated(runs) != is_evaluated(more):
        raise InputError(f"The folders of {method} cannot be joined: only some were evaluated.")
    return runs + more


def task_label(run: Run, everyone: list[Run]) -> str:
    """The env, with the parameters in which any run on it differs."""
    rivals = [each for each in everyone if each.settings["env"] == run.settings["env"]]
    pairs = [(each.settings["env_params"], each._hidden_params) for each in [*rivals, run]]
    *_, own = differences(_comparable(pairs))
    return f"{run.settings['env']} {describe_config(own)}".strip()


def _comparable(pairs: list[tuple[dict[str, Any], dict[str, str]]]) -> list[dict[str, Any]]:
    """Each env's recorded and hidden parameters as one dict, all in the same order.

    A keyword that one run hides, another may have recorded, as those of formats 1 and 2 did.
    """
    hidden_names = {name for _, hidden in pairs for name in hidden}
    known = {
        hide(recorded[name]): recorded[name]
        for recorded, _ in pairs
        for name in hidden_names & recorded.keys()
    }
    merged = [own | {x: known.get(y, y) for x, y in hidden.items()} for own, hidden in pairs]
    names = dict.fromkeys(name for params in merged for name in params)
    return [{name: params[name] for name in names if name in params} for params in merged]


def check_one_eval_env(sweeps: list[tuple[str, Runs]]) -> None:
    first, runs = sweeps[0]
    params = _comparable(
        [(x.eval_env_params, next(iter(x))._hidden_eval_params) for _, x in sweeps]
    )
    for (name, other), own in zip(sweeps, params, strict=True):
        if (other.eval_env, own) != (runs.eval_env, params[0]):
            which = f"Two folders of {name}" if name == first else f"{first} and {name}"
            raise InputError(
                f"{which} have different eval_env settings, so their greedy returns do not "
                "compare. Use score=training, with a metric of training."
            )
