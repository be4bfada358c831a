"""What is compared: runs sorted into methods and tasks, how each is scored, and how it was trained.

A method is a folder, or several under one name, with the settings that a sweep varied. A task is an
env with its parameters.
"""

import collections
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from eqxrl import stats
from eqxrl.agent import agent_name, built_in_agents
from eqxrl.envs.base import AbstractEnv
from eqxrl.envs.params import ENV_PARAMS, split_env_params
from eqxrl.envs.spaces import ALL
from eqxrl.errors import InputError, match_name
from eqxrl.ranking import best_of_each_seed, is_evaluated, is_finished_population
from eqxrl.report.formatting import counted
from eqxrl.results import (
    COUNTS,
    EVAL_INFO,
    EVAL_RETURN,
    Run,
    Runs,
    describe_config,
    differences,
    end_values,
    final_env_params,
    share_a_source,
    trained_part,
)
from eqxrl.settings import ANNEAL, defaults_of, plain, show, without_brackets
from eqxrl.storage.fingerprints import hide
from eqxrl.storage.migrations import FORMERLY

ByTask = dict[str, dict[str, list[Run]]]


RETURN = "episode_return"
MIXED = "greedy or sampled"
_LONGEST_VALUE = 40
TOO_FEW = f"An interval needs at least {stats.FEWEST_SEEDS} seeds."
ONE_SOURCE = "Seeds that began from one source are not independent, and get no interval."


def by_task(folders: list[tuple[str, Runs]]) -> ByTask:
    """For each task, the runs of each method. A search is represented by its winner.

    A population is represented by its best member.
    """
    groups = []
    for name, found in folders:
        if is_finished_population(found):
            groups.append((f"{name} best member".strip(), best_of_each_seed(found), found.agent))
            continue
        runs = found.winner or found
        for at, config in enumerate(differences(runs.configs)):
            # Where an annealed parameter ends is part of the task, and where it starts is not.
            of_task = {x for x in config if x.removeprefix(ANNEAL).startswith(ENV_PARAMS)}
            of_task -= end_values(runs[at, 0].settings).keys()
            own = {x: config[x] for x in config if x != "env" and x not in of_task}
            label = "winner" if found.winner else describe_config(own)
            groups.append((f"{name} {label}".strip(), runs[at, :], runs.agent))

    tasks: ByTask = {}
    for index, (method, runs, agent) in enumerate(groups):
        methods = tasks.setdefault(task_label(runs[0], [each[0] for _, each, _ in groups]), {})
        if method in methods and _full_settings(methods[method][0], agent) == _full_settings(
            runs[0], agent
        ):
            methods[method] = _join_seeds(method, methods[method], runs)
        else:
            methods[f"{method} #{index}" if method in methods else method] = runs
    return tasks


def _full_settings(run: Run, agent: str) -> dict[str, Any]:
    """A run's settings. One that its version lacked gets the value that it then had in effect."""
    classes = [each for each in built_in_agents() if agent_name(each) == agent]
    defaults = plain(defaults_of(classes[0])) if classes else {"anneal": None}
    settings = {name: FORMERLY.get(name, defaults[name]) for name in defaults} | run.settings
    if settings.get("channels_first") is False:  # which a run records only where it was given
        settings["channels_first"] = None
    # Among a run's settings, null entries are all entries.
    return settings | {x: None for x in ("actor_obs", "critic_obs") if settings.get(x) == ALL}


def _join_seeds(method: str, runs: list[Run], more: list[Run]) -> list[Run]:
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
    if both_scored and is_evaluated(runs) and runs[0].eval_greedy != more[0].eval_greedy:
        raise InputError(f"The folders of {method} cannot be joined: they differ in eval_greedy.")
    return runs + more


def runs_in(tasks: ByTask) -> list[Run]:
    return [run for methods in tasks.values() for seeds in methods.values() for run in seeds]


def env_of(run: Run) -> str:
    return without_brackets(run.settings["env"])


def task_label(run: Run, everyone: list[Run]) -> str:
    """The env, with the parameters in which any run on it differs."""
    rivals = [each for each in everyone if env_of(each) == env_of(run)]
    pairs = [(final_env_params(each.settings), each._env_param_hashes) for each in [*rivals, run]]
    *_, own = differences(_comparable_params(pairs))
    return f"{env_of(run)} {describe_config(own)}".strip()


def _comparable_params(pairs: list[tuple[dict[str, Any], dict[str, str]]]) -> list[dict[str, Any]]:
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
    firsts = [(name, run) for name, runs in sweeps for run in runs[:, 0]]
    params = _comparable_params([(x.eval_env_params, x._eval_env_param_hashes) for _, x in firsts])
    first, run = firsts[0]
    for (name, other), own in zip(firsts, params, strict=True):
        if (other.eval_env, own) != (run.eval_env, params[0]):
            which = f"Two folders of {name}" if name == first else f"{first} and {name}"
            raise InputError(
                f"{which} have different eval_env settings, so their evaluations do not "
                "compare. Use score=training, with a metric of training."
            )


# Scores


def is_evaluation(metric: str) -> bool:
    return metric == EVAL_RETURN or metric.startswith(EVAL_INFO)


def actions_of(runs: Iterable[Run]) -> str:
    """A word for how these runs acted in their evaluations."""
    kinds = {"greedy" if run.eval_greedy else "sampled" for run in runs}
    return kinds.pop() if len(kinds) == 1 else MIXED


class Measure(NamedTuple):
    """A metric to draw, and how a run is scored.

    Attributes:
        scored: The metric that gives the score.
        final: The score is that of the final evaluation, and not the metric's last tenth.
        sign: 1 where higher is better, and -1 where lower is.
        actions: What `actions_of` says of the runs.
        summed: What `sum_over_agents` says of them.
    """

    metric: str = RETURN
    scored: str = RETURN
    final: bool = False
    sign: int = 1
    actions: str = "greedy"
    summed: bool = False

    @property
    def title(self) -> str:
        titles = {RETURN: "Episode return", EVAL_RETURN: f"{self.actions.capitalize()} return"}
        if self.metric not in titles:
            return self.metric
        return titles[self.metric] + (", summed over agents" if self.summed else "")

    @property
    def basis(self) -> str:
        if self.final:
            return f"{self.actions} {self.scored if self.is_of_info else 'return'}"
        return f"{'return' if self.scored == RETURN else self.scored} in the last tenth"

    @property
    def is_of_info(self) -> bool:
        return self.final and self.scored.startswith(EVAL_INFO)

    @property
    def is_of_evaluations(self) -> bool:
        """Whether the scores are on the `eval_env`, where there is one."""
        return self.final or is_evaluation(self.scored)

    def score(self, run: Run) -> float:
        """NaN for a run that did not finish, or has no finite score."""
        if run.status != "finished":
            return math.nan
        if self.is_of_info:
            score = run.eval_info.get(self.scored.removeprefix(EVAL_INFO))
        else:
            score = run.eval_return if self.final else run.last_tenth(self.scored)
        return score if score is not None and math.isfinite(score) else math.nan

    def signed_scores(self, runs: Sequence[Run]) -> list[float]:
        """Scores where higher is better. A failure has the worst, an unfinished run none."""
        scores = [self.score(run) for run in runs if run.status != "unfinished"]
        return [-math.inf if math.isnan(score) else self.sign * score for score in scores]


def sum_over_agents(runs: Iterable[Run]) -> bool:
    """Whether all their returns add up the rewards of several agents."""
    return all((run._num_rewards_summed or 1) > 1 for run in runs)


def ended_an_episode(run: Run) -> bool:
    """In training. An agent that takes no env steps never does."""
    return bool(np.nansum(run.metrics["episodes"]))


def usual_curve(runs: Sequence[Run]) -> str:
    """The return in training. Where no run has one, that in evaluations, or else the loss."""
    if any(map(ended_an_episode, runs)):
        return RETURN
    logged = [x for run in runs for x, curve in run.metrics.items() if np.isfinite(curve).any()]
    own = [name for name in logged if name not in COUNTS]
    return next((name for name in (EVAL_RETURN, "loss", *own) if name in own), RETURN)


def match_metric(option: str, name: str, tasks: ByTask, *, final: bool) -> str:
    """The metric that `name` spells. Every method that has finished must have logged it.

    With `final`, the `info` of the final evaluation counts too, though it has no curve.
    """
    known = {RETURN: None}
    for run in runs_in(tasks):
        known |= dict.fromkeys([*run.metrics, *(EVAL_INFO + x for x in run.eval_info if final)])
    if name.lower() == EVAL_RETURN and EVAL_RETURN not in known:
        raise InputError(
            f"{option}={name}: these runs were trained without eval_points. By default, compare "
            "scores them by their final policies' returns."
        )
    words = ["greedy", "training"] if option == "score" else []  # for the error to suggest
    metric = match_name(option, name, [*words, *known])
    for task, methods in tasks.items():
        for method, seeds in methods.items():
            if metric != RETURN and _lacks_metric(seeds, metric, final=final):
                raise InputError(f"{option}={metric}: {method} did not log it on {task}.")
    return metric


def _lacks_metric(runs: list[Run], metric: str, *, final: bool) -> bool:
    """In a folder, a config that lacks a metric of another has an empty column."""
    finished = [run for run in runs if run.status == "finished"]
    if final and metric.startswith(EVAL_INFO):
        name = metric.removeprefix(EVAL_INFO)
        return bool(finished) and not any(name in run.eval_info for run in finished)
    if any(metric not in run.metrics for run in finished):
        return True
    return bool(finished) and all(np.isnan(run.metrics[metric]).all() for run in finished)


class Summary(NamedTuple):
    """A statistic, its 95% interval, and its standard deviation over seeds, where those exist."""

    value: float
    low: float | None = None
    high: float | None = None
    std: float | None = None

    @classmethod
    def of(cls, estimate: stats.Estimate, by_seed: Sequence[float] = ()) -> "Summary":
        low, high = (None if x is None else float(x) for x in estimate[1:])
        std = float(np.std(by_seed, ddof=1)) if len(by_seed) > 1 else None
        return cls(float(estimate.value), low, high, std)

    @property
    def spread(self) -> list[float]:
        """What a table shows of it: the interval, or else the standard deviation."""
        if self.low is not None and self.high is not None:
            return [self.low, self.high]
        return [] if self.std is None else [self.std]


def summary_of(scores: Iterable[float | None], runs: Sequence[Run]) -> Summary | None:
    """The IQM of the finite scores. `runs` are those that the scores came from."""
    known = [each for each in scores if each is not None and math.isfinite(each)]
    return Summary.of(if_independent(stats.iqm_interval(known), [runs]), known) if known else None


def if_independent(estimate: stats.Estimate, groups: Iterable[Sequence[Run]]) -> stats.Estimate:
    """The estimate, with its interval only if no group's seeds share a source."""
    return estimate._replace(low=None, high=None) if any(map(share_a_source, groups)) else estimate


# Captions: the env that scored the runs, their steps and their recipes


def env_label(env: AbstractEnv, recorded: dict[str, Any]) -> str:
    """Its name, and those of its `recorded` parameters that are not at their defaults."""
    changed = _differing(env.params, env._default_params())
    return _label(env.name, {name: value for name, value in recorded.items() if name in changed})


def trained_on(run: Run) -> str:
    return without_brackets(run._env_label or run.settings["env"])


def evaluated_on(run: Run) -> str:
    """Where a folder has no label, what tells the `eval_env` from the run's own stands in."""
    if run.eval_env is None:
        return trained_on(run)
    own = final_env_params(run.settings) if run.eval_env == env_of(run) else {}
    label = run._eval_env_label or _label(run.eval_env, _differing(run.eval_env_params, own))
    return without_brackets(label)


def describe_curriculum(run: Run) -> str:
    """The end of a sentence. An env's label has only the values at which annealing ends."""
    starts = run.settings["env_params"]
    moved = split_env_params(end_values(run.settings))[0]
    parts = [f"{name} annealed from {show(starts[name])}" for name in moved]
    return f", with {' and '.join(parts)}" if parts else ""


def steps_taken(run: Run) -> int:
    return int(trained_part(run).steps.max(initial=0))


def recipes_of(runs: Iterable[Run]) -> list[str]:
    return list(dict.fromkeys(run.recipe for run in runs if run.recipe))


def describe_conditions(tasks: ByTask, *, evaluated: bool) -> list[str]:
    """Sentences for a caption. `evaluated` scores come from evaluations, and not from training."""
    runs = runs_in(tasks)
    names = {trained_on(run): env_of(run) for run in runs}
    where = next(iter(names))
    if len(names) > 1:
        changed = "; ".join(label for label, name in names.items() if label != name)
        where = f"each env ({changed})" if changed else "each env"
    if evaluated and runs[0].eval_env:
        envs = f"Scored on {evaluated_on(runs[0])}, after training on {where}."
    else:
        envs = f"Trained and scored on {where}."
    sampling = _describe_sampling(tasks) if evaluated else ""
    return list(filter(None, [envs, sampling, _describe_training(tasks)]))


def _describe_sampling(tasks: ByTask) -> str:
    actions = actions_of(runs_in(tasks))
    if actions != MIXED:
        return "Evaluations sampled their actions." if actions == "sampled" else ""
    parts = []
    for task, methods in tasks.items():
        if names := [method for method, runs in methods.items() if not runs[0].eval_greedy]:
            whose = f"for {', '.join(names)} " if len(names) < len(methods) else ""
            parts.append(f"{whose}on {task}")
    return f"Evaluations were greedy, but sampled their actions {'; '.join(parts)}."


def _describe_training(tasks: ByTask) -> str:
    """The steps and any recipe of each method. What several share is said once."""
    by_method = collections.defaultdict(dict)
    for task, methods in tasks.items():
        for method, runs in methods.items():
            by_method[method].setdefault(_steps_and_recipe(runs), []).append(task)
    alike = collections.defaultdict(list)
    for method, found in by_method.items():
        parts = [f"{x} on {', '.join(on)}" if len(found) > 1 else x for x, on in found.items()]
        alike["; ".join(parts)].append(method)
    if len(alike) == 1:
        return f"Each run has {next(iter(alike))}."
    return " ".join(f"{', '.join(methods)}: {text}." for text, methods in alike.items())


def _steps_and_recipe(runs: Sequence[Run]) -> str:
    ended = [steps_taken(run) for run in runs if run.status != "unfinished"]
    steps = ended or [max(map(steps_taken, runs))]
    text = counted(max(steps), "step") + ("" if ended else " so far")
    if min(steps) < max(steps):
        text = f"{min(steps):,} to {text}"
    if any(run._origin is not None for run in runs):
        text += " after a warm start"
    if recipes := recipes_of(runs):
        text += f" with the recipe {' or '.join(recipes)}"
    return text + describe_curriculum(runs[0])


def describe_choice(name: str, runs: Runs, rename: Callable[[str], str]) -> str:
    """The further training that went into a method which was chosen by its score."""
    if is_finished_population(runs):
        name = rename(f"{name} best member").removesuffix(" best member")
        return f"The best member of {name} is one of {len(runs.configs):,}, all trained as long."
    if runs.winner:
        name = rename(f"{name} winner").removesuffix(" winner")
        configs = counted(len(runs.configs), "config")
        return f"The winner of {name} is one of {configs}, trained again on fresh seeds."
    return ""


def _differing(params: dict[str, Any], usual: dict[str, Any]) -> dict[str, Any]:
    return {x: value for x, value in params.items() if show(value) != show(usual.get(x, ...))}


def _label(env: str, params: dict[str, Any]) -> str:
    texts = {name: show(value) for name, value in params.items()}
    cut = {x: f"{text[:_LONGEST_VALUE]}…" for x, text in texts.items() if text[_LONGEST_VALUE:]}
    return f"{env} {describe_config(texts | cut)}".strip()
