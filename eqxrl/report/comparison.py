"""Hold methods against one another, on each task and over all of them.

A method is a folder, or several under one name, with the settings that a sweep varied. A task is an
env with its parameters.
"""

import numpy as np

from eqxrl import stats
from eqxrl.envs.params import ENV_PARAMS
from eqxrl.errors import InputError
from eqxrl.ranking import is_evaluated, scores
from eqxrl.report.numbers import counted
from eqxrl.report.tables import TOO_FEW, print_groups, print_table, show_estimate
from eqxrl.results import Run, Runs, describe_config, differences

ByTask = dict[str, dict[str, list[Run]]]
Scores = dict[str, list[float]]


def by_task(folders: list[tuple[str, Runs]]) -> ByTask:
    """For each task, the runs of each method. A search is represented by its winner."""
    groups = []
    for name, found in folders:
        runs = found.winner or found
        for at, config in enumerate(differences(runs.configs)):
            own = {x: config[x] for x in config if x != "env" and not x.startswith(ENV_PARAMS)}
            label = "winner" if found.winner else describe_config(own)
            groups.append((f"{name} {label}".strip(), runs[at, :]))

    tasks: ByTask = {}
    for index, (method, runs) in enumerate(groups):
        methods = tasks.setdefault(_task_label(runs[0], [each[0] for _, each in groups]), {})
        if method in methods and methods[method][0].settings == runs[0].settings:
            methods[method] = _joined(method, methods[method], runs)
        else:
            methods[f"{method} #{index}" if method in methods else method] = runs
    return tasks


def _joined(method: str, runs: list[Run], more: list[Run]) -> list[Run]:
    if twice := {run.seed for run in runs} & {run.seed for run in more}:
        raise InputError(f"{method} has seed {min(twice)} in two folders with the same settings.")
    if len(runs[0].steps) != len(more[0].steps):
        raise InputError(f"The folders of {method} cannot be joined: their log_points differ.")
    both_scored = all(any(run.status == "finished" for run in each) for each in (runs, more))
    if both_scored and is_evaluated(runs) != is_evaluated(more):
        raise InputError(f"The folders of {method} cannot be joined: only some were evaluated.")
    return runs + more


def _task_label(run: Run, everyone: list[Run]) -> str:
    """The env, with the parameters in which any run on it differs."""
    rivals = [each for each in everyone if each.settings["env"] == run.settings["env"]]
    own, *_ = differences([each.settings["env_params"] for each in [run, *rivals]])
    return f"{run.settings['env']} {describe_config(own)}".strip()


def check_scored_alike(settings: dict[str, dict]) -> None:
    """Refuse folders whose policies were scored on different envs."""
    scored_on = {
        name: (x.get("eval_env"), x.get("eval_env_params")) for name, x in settings.items()
    }
    first, *others = scored_on
    for other in others:
        if scored_on[other] != scored_on[first]:
            raise InputError(
                f"{first} and {other} have different eval_env settings, so their greedy returns "
                "do not compare. Use score=training."
            )


def print_comparison(tasks: ByTask, *, greedy: bool) -> None:
    for task, methods in tasks.items():
        print_groups(task, list(methods.items()))
        print()
    greedy = greedy and all(is_evaluated(runs) for each in tasks.values() for runs in each.values())
    by_method: dict[str, Scores] = {}
    for task, methods in tasks.items():
        for method, runs in methods.items():
            by_method.setdefault(method, {})[task] = scores(runs, greedy=greedy)
    basis = "greedy return" if greedy else "return in the last tenth"
    _print_aggregates(by_method, list(tasks), basis)
    _print_improvements(by_method, basis)


def _print_aggregates(by_method: dict[str, Scores], tasks: list[str], basis: str) -> None:
    complete = {method: found for method, found in by_method.items() if len(found) == len(tasks)}
    if partial := [method for method in by_method if method not in complete]:
        print(
            f"Not in the normalised IQM, which needs every env: {', '.join(partial)}. To make one "
            "method of several folders, write NAME=FOLDER,FOLDER.\n"
        )
    if len(tasks) < 2 or len(complete) < 2:  # the scale is relative, so one alone says nothing
        return
    found_scales = {x: _scale([s for each in complete.values() for s in each[x]]) for x in tasks}
    references = {task: scale for task, scale in found_scales.items() if scale}
    if alike := [task for task in tasks if task not in references]:
        print(
            "Not in the normalised IQM, because every seed did alike there, which gives no scale: "
            f"{', '.join(alike)}.\n"
        )
    if not references:
        return
    complete = {method: {x: found[x] for x in references} for method, found in complete.items()}
    estimates = {
        method: stats.iqm_interval(
            {x: np.maximum(v, 0) for x, v in stats.normalize(found, references).items()}
        )
        for method, found in complete.items()
    }
    note = (
        f"The {basis}, scaled so that each env's worst seed here is 0 and its best is 1. A "
        "seed that diverged or failed is 0. The 95% intervals resample seeds within each env."
    )
    rows = [[method, show_estimate(each, _share)] for method, each in estimates.items()]
    header = [f"over {counted(len(references), 'env')}", "normalised IQM"]
    print_table(header, rows, _noted(note, estimates))
    print()


def _scale(found: list[float]) -> tuple[float, float] | None:
    """The scores that count as 0 and 1. Where all are equal, nothing says if they are any good."""
    if len(set(found)) == 1:
        return None
    finite = [each for each in found if np.isfinite(each)]
    worst, best = min(finite), max(finite)
    return (worst, best) if worst < best else (best - max(1, abs(best)), best)


def _print_improvements(by_method: dict[str, Scores], basis: str) -> None:
    """Against the first method. Those that share no task with it have a baseline of their own."""
    (first, baseline), *others = by_method.items()
    estimates, rows, apart = {}, [], {}
    for method, found in others:
        if shared := [task for task in found if task in baseline]:
            ours, theirs = ({task: side[task] for task in shared} for side in (found, baseline))
            estimates[method] = stats.probability_of_improvement(ours, theirs)
            rows.append([method, str(len(shared)), show_estimate(estimates[method], _share)])
        else:
            apart[method] = found
    note = (
        f"The chance that a seed has a higher {basis} than a seed of {first}, with its 95% "
        "interval. One that holds 0.5 does not establish a difference."
    )
    if rows:
        header = [f"against {first}", "envs", "probability of improvement"]
        print_table(header, rows, _noted(note, estimates))
        print()
    if apart:
        _print_improvements(apart, basis)


def _noted(note: str, estimates: dict[str, stats.Estimate]) -> str:
    return f"{note} {TOO_FEW}" if any(each.low is None for each in estimates.values()) else note


def _share(value: float) -> str:
    return f"{value:.2f}"
