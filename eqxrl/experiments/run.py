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
from eqxrl.experiments.options import OutputOptions, ResumeOptions, RunOptions, SearchOptions
from eqxrl.experiments.sweeps.grid import Sweep, expand
from eqxrl.experiments.sweeps.variants import make_variants
from eqxrl.report.loggers import check_loggers
from eqxrl.results import Chunk, Runs
from eqxrl.settings import show
from eqxrl.storage.home import Home
from eqxrl.training.train import check_agent


def run(
    agent: AbstractAgent,
    *,
    seeds: int | Sequence[int] = 1,
    seed: int = 0,
    sweep: Sweep = None,
    trials: int | None = None,
    winner_seeds: int | None = None,
    out: str | os.PathLike[str] | None = None,
    resume: bool = False,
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
        out: A folder for the settings, checkpoints and results. One that holds a run is refused.
            With `None`, nothing is written, and nothing is evaluated without `eval_points`.
        resume: Go on from the checkpoint in `out`, if it has one.
        checkpoint_seconds: The time between checkpoints. A signal brings one forward.
        log_points: The most points on each curve.
        eval_episodes: How many greedy episodes score a policy.
        eval_points: At how many of its points the metric `eval_return` scores the policy.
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
    scoring = (eval_episodes, eval_points)
    options = RunOptions(listed, seed, log_points, *scoring, winner_seeds, block_width)
    wandb = (wandb_mode, wandb_project, wandb_entity)
    output = OutputOptions(checkpoint_seconds, tensorboard, *wandb)
    resume = ResumeOptions(resume).resume
    if out is None:
        if resume or output.tensorboard or jax.process_count() > 1:
            raise InputError("Resuming, TensorBoard and several processes need out, a run folder.")
        if not options.eval_points:
            options = dataclasses.replace(options, eval_episodes=0)
    if callback is not None and not callable(callback):
        raise InputError(f"callback={show(callback)}: must be callable as callback(chunk).")
    job = make_job(agent, sweep, trials, options, eval_env, output)
    job = dataclasses.replace(job, callback=callback, progress=progress)
    return job.run(None if out is None else Home(Path(out)), resume=resume)


def make_job(
    agent: AbstractAgent,
    sweep: Sweep,
    trials: int | None,
    options: RunOptions,
    eval_env: EnvLike | None,
    output: OutputOptions,
) -> Job:
    """Expand the sweep and check the rest, for `run` and the commands alike."""
    trials, count = SearchOptions(trials).trials, len(options.seed_list)
    variants = make_variants(agent, expand(sweep, agent, trials, options.seed, count))
    if trials and options.winner_seeds is None:
        options = dataclasses.replace(options, winner_seeds=options.seeds_after_search)
    if eval_env is not None and not options.eval_episodes:
        raise InputError("eval_env would have no effect, because nothing is evaluated.")
    check_loggers(output.tensorboard, output.wandb_mode)
    eval_env = None if eval_env is None else make_env(eval_env)
    return Job(agent, variants, options, eval_env, output, recipes=[None] * len(variants))
