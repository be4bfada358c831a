"""What `start_from` may be, and which of its runs each seed starts from."""

import logging
import os
from collections.abc import Iterator
from pathlib import Path

import jax
import numpy as np
from jax.core import Tracer

from eqxrl.agent import AbstractAgent
from eqxrl.errors import InputError
from eqxrl.policy import Policy
from eqxrl.ranking import best_of_each_seed, best_run, rank
from eqxrl.results import Run, Runs
from eqxrl.settings import show
from eqxrl.storage.loading import load_runs
from eqxrl.storage.policies import load_policy
from eqxrl.training.train import TrainResult
from eqxrl.training.warm_start import Places, Source
from eqxrl.trees import leaves_by_path

StartLike = Policy | TrainResult | Run | Runs | str | os.PathLike[str]


def name_of(start: StartLike) -> str:
    """As a run folder records it."""
    if isinstance(start, str | os.PathLike):
        return str(Path(start).expanduser().absolute())
    if not isinstance(start, Policy | TrainResult | Run | Runs):
        raise InputError(
            f"start_from={show(start)[:60]}: must be a Policy, a TrainResult, a Run, Runs, a "
            "policy file or a run folder."
        )
    return f"<{type(start).__name__}>"


def sources_of(
    start: StartLike, agent: AbstractAgent, places: Places, seeds: int | None
) -> list[Source]:
    """One for each of so many seeds, or one for all. With `None` it is always one."""
    name = name_of(start)
    if isinstance(start, str | os.PathLike):
        path = Path(name)
        if not path.exists():
            raise InputError(f"start_from={name}: there is no such file or folder.")
        start = load_runs(path, like=agent) if path.is_dir() else load_policy(path, like=agent)
    if isinstance(start, Run | Runs):
        runs = [start] if isinstance(start, Run) else _chosen(name, start.winner or start, seeds)
        sources = [_of_run(name, run, places) for run in runs]
    elif isinstance(start, TrainResult):
        saved = {x: leaf for x, leaf in leaves_by_path(start.state).items() if places.holds(x)}
        sources = list(_unbatched(Source(name, start.policy, saved), seeds))
    else:
        sources = list(_unbatched(Source(name, start, {}), seeds))
    for source in sources:
        leaves = [x for x in jax.tree.leaves(source.policy._network) if not isinstance(x, Tracer)]
        if not all(np.isfinite(leaf).all() for leaf in leaves):
            raise InputError(f"start_from={source.name}: its weights are not finite.")
    return sources


def _chosen(name: str, runs: Runs, seeds: int | None) -> list[Run]:
    if any(run.status == "unfinished" for run in runs):
        raise InputError(
            f"start_from={name}: it has not finished. Resume it first, or name a policy file."
        )
    if len(rank(runs)) > 1:
        raise InputError(
            f"start_from={name}: its runs are on several envs or env_params, so none is the best. "
            "Name one of its policy files."
        )
    if not any(run.status == "finished" for run in runs):
        raise InputError(f"start_from={name}: every seed diverged or failed.")
    best = best_run(runs)
    if len(runs.seeds) == seeds:
        return best_of_each_seed(runs)
    if seeds and len(runs.seeds) > 1:
        logging.getLogger("eqxrl").warning(
            f"start_from={name} has {len(runs.seeds)} seeds, and this run has {seeds}. So each "
            f"starts from the best, which is config {best.config}, seed {best.seed}."
        )
    return [best]


def _of_run(name: str, run: Run, places: Places) -> Source:
    name = f"{name} (config {run.config}, seed {run.seed})"
    if run.status != "finished":
        raise InputError(f"start_from={name}: its status is {run.status}.")
    state = run._get_state(places.holds) if run._get_state else {}
    return Source(name, run.policy, state, run._origin)


def _unbatched(source: Source, seeds: int | None) -> Iterator[Source]:
    """What a vmapped `train` gave goes seed by seed too."""
    if seeds is None or source.policy.exploration.shape != (seeds,):
        yield source
        return
    for index in range(seeds):
        policy, state = jax.tree.map(lambda leaf, at=index: leaf[at], (source.policy, source.state))
        yield Source(f"{source.name} (entry {index})", policy, state)
