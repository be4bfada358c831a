"""Train seeds × configs, on every core, device and host, into a run folder."""

import dataclasses
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Literal

import jax

from eqxrl.agent import AbstractAgent
from eqxrl.envs.registry import EnvLike, make_env
from eqxrl.errors import InputError
from eqxrl.experiments.job import Job
from eqxrl.experiments.plan import Plan
from eqxrl.experiments.request import (
    OutputOptions,
    Request,
    ResumeOptions,
    RunOptions,
    SearchOptions,
)
from eqxrl.experiments.sweep import (
    Config,
    Sweep,
    expand,
    make_variants,
    spot_checks,
    with_schedules,
)
from eqxrl.results import Chunk, Runs
from eqxrl.training.train import check_agent
from eqxrl.training.warm_start import StartLike, name_of


def run(
    agent: AbstractAgent,
    *,
    seeds: int | Sequence[int] = 1,
    seed: int = 0,
    sweep: Sweep = None,
    trials: int | None = None,
    winner_seeds: int | None = None,
    pbt_rounds: int = 0,
    start_from: StartLike | None = None,
    out: str | os.PathLike[str] | None = None,
    resume: bool = False,
    keep_state: bool = False,
    snapshots: int = 0,
    checkpoint_seconds: float = 60,
    log_points: int = 200,
    eval_episodes: int = 128,
    eval_points: int = 0,
    eval_env: EnvLike | None = None,
    block_width: int | None = None,
    callback: Callable[[Chunk], object] | None = None,
    tensorboard: bool = False,
    wandb_mode: Literal["disabled", "offline", "online"] = "disabled",
    wandb_project: str | None = None,
    wandb_entity: str | None = None,
    progress: bool = False,
) -> Runs:
    """Train every seed of every config. Ctrl-C and SIGTERM raise `KeyboardInterrupt`.

    A config that raises an exception stops no other: it is logged, and its runs have the status
    `failed`. Only if every run fails is the exception raised.

    Args:
        agent: The algorithm, its env and its settings.
        seeds: How many seeds to train, or a list of them.
        seed: The first of them. Seed `s` starts from `jax.random.key(s)`.
        sweep: A grid such as `{"lr": [1e-4, 1e-3]}`, or a list of configs such as `{"lr": 1e-4}`.
            Keys are settings, `env` and `env_params.NAME`.
        trials: How many configs to sample, where entries of `sweep` are distributions: frozen ones
            of `scipy.stats`, or text such as `"loguniform(1e-4,1e-2)"`.
        winner_seeds: How many fresh seeds train the best config again, for `Runs.winner`. By
            default none, or after a search as many as `seeds` and at least 5.
        pbt_rounds: Cut training into so many rounds. After each, the worst configs of a seed copy
            the state of its best, and go on with changes to their settings.
        start_from: A policy, a result, runs, a policy file or a run folder, whose networks and
            statistics the runs begin with. One with as many seeds is taken seed by seed.
        out: A folder for the settings, checkpoints and results. One that holds a run is refused.
            With `None`, nothing is written, and nothing is evaluated without `eval_points`.
        resume: Go on from the checkpoint in `out`, if it has one. A finished run that kept its
            state is extended, if `agent` has more `total_timesteps`.
        keep_state: Keep in `out` all that is needed to extend the runs, replay included.
        snapshots: How many policies to keep on the way, evenly spaced, for `Run.snapshots`.
        checkpoint_seconds: The time between checkpoints. A signal brings one forward.
        log_points: The most points on each curve.
        eval_episodes: How many greedy episodes score a policy.
        eval_points: At how many of its points the metric `eval_return` scores the policy. The
            best of those is kept as `Run.best_policy`.
        eval_env: The env that policies are scored on, if not their own.
        block_width: How many runs train side by side. Results depend on it in their rounding.
        callback: Gets a `Chunk` per run after each chunk, one at a time, from a worker thread.
        tensorboard: Write TensorBoard events into `out`.
        wandb_mode: `offline` or `online` logs to Weights & Biases.
        wandb_project: The project there.
        wandb_entity: The team there.
        progress: Show progress on standard error.
    """
    check_agent(agent)
    listed: Any = tuple(seeds) if isinstance(seeds, range) else seeds
    options = RunOptions(
        seeds=listed,
        seed=seed,
        log_points=log_points,
        eval_episodes=eval_episodes,
        eval_points=eval_points,
        snapshots=snapshots,
        start_from=None if start_from is None else name_of(start_from),
        pbt_rounds=pbt_rounds,
        winner_seeds=winner_seeds,
        block_width=block_width,
    )
    output = OutputOptions(
        checkpoint_seconds, tensorboard, wandb_mode, wandb_project, wandb_entity, keep_state
    )
    resume, trials = ResumeOptions(resume).resume, SearchOptions(trials).trials
    if out is None:
        if resume or output.tensorboard or jax.process_count() > 1:
            raise InputError("Resuming, TensorBoard and several processes need out, a run folder.")
        if output.keep_state:
            raise InputError("keep_state needs out, a run folder.")
        if not options.eval_points:
            options = dataclasses.replace(options, eval_episodes=0)
    configs = expand(sweep, agent, trials, options.seed, len(options.seed_list))

    def request_for(configs: list[Config]) -> Request:
        return Request(
            agent=agent,
            variants=make_variants(agent, with_schedules(agent, configs)),
            options=options.for_search() if trials else options,
            eval_env=None if eval_env is None else make_env(eval_env),
            output=output,
            out=None if out is None else Path(out),
            resume=resume,
            callback=callback,
            progress=progress,
            start_from=start_from,
        )

    if sample := spot_checks(configs, agent):
        Plan(request_for(sample), stands_for=len(configs))
    return Job(request_for(configs)).run()
