"""Rank the configs of a sweep, and find the best run."""

import math
from collections.abc import Sequence

from eqxrl import stats
from eqxrl.results import COPIED, SELECTION_RETURN, Run, Runs, final_env_params


def rank(runs: Runs, *, scored_on_one_env: bool = False) -> list[list[int]]:
    """For each task, its configs from best to worst. Returns on different tasks do not compare.

    Configs rank by the interquartile mean of their seeds' `eval_return`, or with no evaluation by
    that of their last tenth. Ties rank by the mean return over training. A seed that diverged or
    failed, or whose score is not finite, counts as the worst. A config with an unfinished seed has
    no rank yet, and such configs come last, in their original order.
    """
    evaluated, by_task = is_evaluated(list(runs)), {}
    for config in range(len(runs.configs)):
        task = "" if scored_on_one_env else task_of(runs[config, 0])
        by_task.setdefault(task, []).append(config)

    def sort_key(config: int) -> tuple[float, ...]:
        seeds = runs[config, :]
        if any(run.status == "unfinished" for run in seeds):
            return ()
        # Many configs may reach the highest return. The one that learned fastest then wins.
        area = float(stats.iqm([_or_worst(run, run.pooled(1)[1][0]) for run in seeds]))
        trained = any(run.status != "failed" for run in seeds)
        return float(stats.iqm(_scores(seeds, evaluated=evaluated))), area, trained

    return [sorted(configs, key=sort_key, reverse=True) for configs in by_task.values()]


def best_run(runs: Runs) -> Run:
    """The best seed of the best config. A tie goes to a finished run, and then to its training."""
    seeds = best_of_each_seed(runs)
    finished = [run.status == "finished" for run in seeds]
    keys = _scores(seeds, evaluated=is_evaluated(seeds)), finished, _scores(seeds, evaluated=False)
    return seeds[max(range(len(seeds)), key=lambda at: [key[at] for key in keys])]


def best_of_each_seed(runs: Runs) -> list[Run]:
    """Each population's best member. Otherwise the best config that has a finished seed, if any."""
    if is_finished_population(runs):
        configs = range(len(runs.configs))
        populations = ([runs[x, at] for x in configs] for at in range(len(runs.seeds)))
        return [max(members, key=_member_key) for members in populations]
    ranked = [runs[config, :] for ranking in rank(runs) for config in ranking]
    return max(ranked, key=lambda seeds: any(run.status == "finished" for run in seeds))


def task_of(run: Run) -> str:
    """Equal for runs on one env with the same parameters."""
    params = run._env_param_hashes | final_env_params(run.settings)
    return repr((run.settings["env"], sorted(params.items())))


def is_evaluated(runs: Sequence[Run]) -> bool:
    """Whether runs that were trained together were evaluated.

    `eval_return` alone does not tell, since one that is not finite is `None` too.
    """
    finished = [run for run in runs if run.status == "finished"]
    found = [run.eval_return is not None or bool(run.eval_mishaps) for run in finished]
    return any(found) or not found


def is_finished_population(runs: Runs) -> bool:
    """Whether these are populations that have trained to their end."""
    return all(COPIED in run.metrics and run.status != "unfinished" for run in runs)


def _scores(runs: Sequence[Run], *, evaluated: bool) -> list[float]:
    """Each run's `eval_return`, or that of its last tenth. With no finite one it is the worst."""
    return [_or_worst(run, run.eval_return if evaluated else run.last_tenth()) for run in runs]


def _or_worst(run: Run, score: float | None) -> float:
    if run.status != "finished" or score is None or not math.isfinite(score):
        return -math.inf
    return score


def _member_key(run: Run) -> tuple[bool, float, float]:
    """Neither `eval_return` nor the last tenth counts, so both are fair scores of the chosen."""
    chosen = float(run.metrics[SELECTION_RETURN][-1]) if SELECTION_RETURN in run.metrics else None
    earlier = [float(tenth) for tenth in run.pooled(10)[1][:-1] if not math.isnan(tenth)]
    training = earlier[-1] if earlier else None
    return run.status == "finished", _or_worst(run, chosen), _or_worst(run, training)
