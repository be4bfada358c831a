"""What a table or a figure must say of its runs: the env that scored them, steps and recipes."""

import collections
from collections.abc import Iterable, Sequence
from typing import Any

from eqxrl.envs.interface import AbstractEnv
from eqxrl.ranking import has_bred
from eqxrl.report.methods import ByTask
from eqxrl.report.numbers import counted
from eqxrl.results import Run, Runs, describe_config, trained_part
from eqxrl.settings import show

_LONGEST_VALUE = 40


def env_label(env: AbstractEnv, recorded: dict[str, Any]) -> str:
    """Its name, and those of its `recorded` parameters that are not at their defaults."""
    changed = _differing(env.params, env._default_params())
    return _label(env.name, {name: value for name, value in recorded.items() if name in changed})


def _differing(params: dict[str, Any], usual: dict[str, Any]) -> dict[str, Any]:
    return {x: value for x, value in params.items() if show(value) != show(usual.get(x, ...))}


def _label(env: str, params: dict[str, Any]) -> str:
    texts = {name: show(value) for name, value in params.items()}
    cut = {x: f"{text[:_LONGEST_VALUE]}…" for x, text in texts.items() if text[_LONGEST_VALUE:]}
    return f"{env} {describe_config(texts | cut)}".strip()


def trained_on(run: Run) -> str:
    return run._env_label or run.settings["env"]


def evaluated_on(run: Run) -> str:
    """Where a folder has no label, what tells the `eval_env` from the run's own stands in."""
    if run.eval_env is None:
        return trained_on(run)
    own = run.settings["env_params"] if run.eval_env == run.settings["env"] else {}
    return run._eval_env_label or _label(run.eval_env, _differing(run.eval_env_params, own))


def steps_taken(run: Run) -> int:
    return int(trained_part(run).steps.max(initial=0))


def recipes_of(runs: Iterable[Run]) -> list[str]:
    return list(dict.fromkeys(run.recipe for run in runs if run.recipe))


def describe_conditions(tasks: ByTask, *, evaluated: bool) -> list[str]:
    """Sentences for a caption. `evaluated` scores come from evaluations, and not from training."""
    runs = [run for methods in tasks.values() for seeds in methods.values() for run in seeds]
    names = {trained_on(run): run.settings["env"] for run in runs}
    where = next(iter(names))
    if len(names) > 1:
        changed = "; ".join(label for label, name in names.items() if label != name)
        where = f"each env ({changed})" if changed else "each env"
    if evaluated and runs[0].eval_env:
        envs = f"Scored on {evaluated_on(runs[0])}, after training on {where}."
    else:
        envs = f"Trained and scored on {where}."
    return [envs, _describe_training(tasks)]


def _describe_training(tasks: ByTask) -> str:
    """The steps and any recipe of each method. What several share is said once."""
    by_method = collections.defaultdict(dict)
    for task, methods in tasks.items():
        for method, runs in methods.items():
            by_method[method].setdefault(_training(runs), []).append(task)
    alike = collections.defaultdict(list)
    for method, found in by_method.items():
        parts = [f"{x} on {', '.join(on)}" if len(found) > 1 else x for x, on in found.items()]
        alike["; ".join(parts)].append(method)
    if len(alike) == 1:
        return f"Each run has {next(iter(alike))}."
    return " ".join(f"{', '.join(methods)}: {text}." for text, methods in alike.items())


def _training(runs: Sequence[Run]) -> str:
    ended = [steps_taken(run) for run in runs if run.status != "unfinished"]
    steps = ended or [max(map(steps_taken, runs))]
    text = counted(max(steps), "step") + ("" if ended else " so far")
    if min(steps) < max(steps):
        text = f"{min(steps):,} to {text}"
    if any(run._origin is not None for run in runs):
        text += " after a warm start"
    if recipes := recipes_of(runs):
        text += f" with the recipe {' or '.join(recipes)}"
    return text


def describe_choice(name: str, runs: Runs) -> str:
    """The further training that went into a method which was chosen by its score."""
    if has_bred(runs):
        return f"The best member of {name} is one of {len(runs.configs):,}, all trained as long."
    if runs.winner:
        configs = counted(len(runs.configs), "config")
        return f"The winner of {name} is one of {configs}, trained again on fresh seeds."
    return ""
