"""Train seeds × configs, on every core, device and host, into a run folder.

`run` and the commands each build a `Request`, and a `Job` takes it through the stages: lock the
folder, plan the blocks, train them, and store the results.
"""

import dataclasses
import importlib
import logging
import os
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Literal, cast

import jax

from eqxrl.agent import AbstractAgent
from eqxrl.envs.guard import describe_invalid
from eqxrl.envs.registry import EnvLike, make_env
from eqxrl.errors import InputError
from eqxrl.experiments import distributed
from eqxrl.experiments.monitor import Monitor, monitoring
from eqxrl.experiments.outcomes import Outcomes
from eqxrl.experiments.plan import Plan
from eqxrl.experiments.request import (
    OutputOptions,
    Request,
    ResumeOptions,
    RunOptions,
    SearchOptions,
)
from eqxrl.experiments.resume import (
    as_begun,
    earlier_winner,
    extension_of,
    is_extension,
    keep_final_policies,
    warn_of_schedules,
)
from eqxrl.experiments.sweep import (
    Config,
    Sweep,
    expand,
    make_variants,
    spot_checks,
    with_schedules,
)
from eqxrl.experiments.warm_starts import with_start
from eqxrl.experiments.worker import WorkerPool
from eqxrl.ranking import rank
from eqxrl.report.progress import describe_networks
from eqxrl.results import INVALID, Chunk, Runs
from eqxrl.settings import values_of
from eqxrl.storage.checkpoints import write_start
from eqxrl.storage.extensions import commit
from eqxrl.storage.loading import load_runs
from eqxrl.storage.locks import RunLock
from eqxrl.storage.records import PLAN, WINNER, read_summary
from eqxrl.storage.run_folder import Results, RunFolder, moved_error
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
    eval_episodes: int | None = None,
    eval_greedy: bool = True,
    eval_points: int = 0,
    eval_env: EnvLike | None = None,
    block_width: int | None = None,
    devices_per_run: int = 1,
    callback: Callable[[Chunk], object] | None = None,
    tensorboard: bool = False,
    wandb_mode: Literal["disabled", "offline", "online"] = "disabled",
    wandb_project: str | None = None,
    wandb_entity: str | None = None,
    progress: bool = False,
) -> Runs:
    """Train every seed of every config. Ctrl-C and SIGTERM raise `KeyboardInterrupt`.

    ```python
    agent = eqxrl.PPO("CartPole-v1", total_timesteps=50_000)
    runs = eqxrl.run(agent, seeds=5, sweep={"lr": [1e-4, 1e-3]}, out="runs/lr")
    print(runs[1, 0].eval_return)  # the second config, the first seed
    ```

    A config is one combination of the swept values, and a run is one seed of one config.

    If a config raises an exception, the error is logged, its runs get the status `failed`, and the
    other configs continue. The exception is raised only if every run fails. To find the config at
    fault, a block of runs is halved until that config is alone, which takes time but changes no
    result. A config's seeds that share a block fail together. An error in `callback` or a disk
    error stops the whole job, with a checkpoint.

    Args:
        agent: The algorithm, its env and its settings.
        seeds: The number of seeds to train, or a list of seeds.
        seed: The first seed. Seed `s` starts from `jax.random.key(s)`.
        sweep: A grid such as `{"lr": [1e-4, 1e-3]}`, or a list of configs such as
            `[{"lr": 1e-4}, {"gamma": 0.9}]`. Keys are settings, `env`, `env_params.NAME` and
            `anneal.NAME`. Values may be text as in Hydra, such as `"1e-4,1e-3"` or `"range(1,4)"`,
            and `sweep` may be part of a Hydra config. An env's name means that env with its default
            parameters, and `None` for `anneal.NAME` keeps that setting constant. A sweep has at
            most 100,000 runs. It is refused if it repeats a config, or varies a float that no
            config reads.
        trials: The number of configs to sample, at most 2,048, when values of `sweep` are
            distributions: text such as `"loguniform(1e-4,1e-2)"`, or frozen `scipy.stats` ones.
            Samples come from a scrambled Sobol sequence, which `seed` decides.
        winner_seeds: The number of new seeds to retrain the best config on, for `Runs.winner`. The
            default is 0, or with `trials` as many as `seeds` and at least 5.
        pbt_rounds: Rounds of population-based training. After each round, a seed's worst configs
            copy the state of its best ones, and continue with perturbed settings.
        start_from: A `Policy`, `TrainResult`, `Run`, `Runs`, policy file or run folder, whose
            networks and normalisation statistics the runs start from. If it has as many seeds as
            `seeds`, as a batch from `jax.vmap` may, they are paired one to one. Otherwise all start
            from the best. `out` keeps a copy, so a resume does not need the source.
        out: A folder for the settings, checkpoints and results. A folder that already holds a run
            is refused, unless you resume it. With `None`, nothing is written.
        resume: Continue from the checkpoint in `out`, if there is one. A run that finished with
            `keep_state` is extended, if `agent` has more `total_timesteps`. If retrying a failed
            config changes a search's winner, the old winner's folder becomes `winner-earlier-XXXX`.
        keep_state: Save each run's final training state in `out`, replay buffer included, so that
            it can be extended.
        snapshots: The number of evenly spaced policies to keep, for `Run.snapshots`. They are
            written to `out` and read on demand. With no `out`, they are held in memory.
        checkpoint_seconds: Seconds between checkpoints. Ctrl-C and SIGTERM also write one. Writing
            or reading one takes a copy of a block's whole state in host memory, in each process
            that trains the block.
        log_points: The maximum number of points on each curve.
        eval_episodes: Episodes in each evaluation. The default is 128 if you give `out` or another
            `eval_` argument, and otherwise 0, which turns evaluation off.
        eval_greedy: Evaluate with deterministic actions. `False` samples them, as in training.
        eval_points: The number of evaluations during training, which give the metrics `eval_return`
            and `eval_info/NAME`. The policy with the best return is kept as `Run.best_policy`.
        eval_env: The env to evaluate on, if not the training env. `anneal` does not change it.
        block_width: The number of runs in a block, which train together in one `jax.vmap`. The
            default suits the device. Another width rounds differently, so its results differ.
        devices_per_run: The number of devices to split each run over. Each steps its share of
            `num_envs`. Devices that do not make up a whole group stay idle.
        callback: Called with a `Chunk` of each run's new metrics as training goes on. Calls come
            one at a time, from a worker thread, and training waits for them.
        tensorboard: Write TensorBoard events into `out`, flushed about every ten seconds. A run
            that diverged or failed gets a scalar `diverged` or `failed` at its last step.
        wandb_mode: `offline` or `online` logs to Weights & Biases. A run that diverged or failed
            gets that word as a tag and as a count in its summary, and shows as failed if none of
            its seeds finished. An extension logs new runs with the whole curves, in the group
            `FOLDER/extension`. Under a W&B sweep, the first seed to report takes the trial's id,
            unless your own `wandb.init()` has it, and the other seeds join as runs of their own.
        wandb_project: The Weights & Biases project.
        wandb_entity: The Weights & Biases team or user.
        progress: Show progress on standard error.
    """
    check_agent(agent)
    if eval_episodes is None:
        wanted = out is not None or eval_points or eval_env is not None or not eval_greedy
        eval_episodes = RunOptions().eval_episodes if wanted else 0
    options = RunOptions(
        seeds=tuple(seeds) if isinstance(seeds, range) else cast(Any, seeds),
        seed=seed,
        log_points=log_points,
        eval_episodes=eval_episodes,
        eval_greedy=eval_greedy,
        eval_points=eval_points,
        snapshots=snapshots,
        start_from=None if start_from is None else name_of(start_from),
        pbt_rounds=pbt_rounds,
        winner_seeds=winner_seeds,
        block_width=block_width,
    )
    output = OutputOptions(
        checkpoint_seconds,
        tensorboard,
        wandb_mode,
        wandb_project,
        wandb_entity,
        keep_state,
        devices_per_run,
    )
    resume, trials = ResumeOptions(resume).resume, SearchOptions(trials).trials
    if out is None:
        if resume or output.tensorboard or jax.process_count() > 1:
            raise InputError("Resuming, TensorBoard and several processes need out, a run folder.")
        if output.keep_state:
            raise InputError("keep_state needs out, a run folder.")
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


class Job:
    """One request on its way to its results.

    Args:
        is_winner: Whether it trains a search's winner again.
        confirm_parent: For a folder inside another run's, raises if that has been moved or deleted.

    Attributes:
        out: The folder that has the results. An extension that failed leaves them in its own.
    """

    def __init__(
        self,
        request: Request,
        *,
        is_winner: bool = False,
        confirm_parent: Callable[[], object] = lambda: None,
    ) -> None:
        self._request, self.out = with_start(as_begun(request)), request.out
        self._is_winner, self._confirm_parent = is_winner, confirm_parent

    def run(self) -> Runs:
        began = time.perf_counter()
        if self.out and is_extension(self._request):
            return self._extend(self.out)
        if self.out:
            runs = self._run_in(self.out, began)
        else:
            runs = self._train(_plan(self._request), None, began).runs
        _warn_of_invalid_steps(runs)
        if all(run.status == "failed" for run in runs) and not self._is_winner:
            raise InputError(runs[0, 0].error)  # any other failure of them all was raised as it was
        _pass_on_warnings(self._request, runs)
        return runs

    def _run_in(self, path: Path, began: float) -> Runs:
        request = self._request
        lock = RunLock(path, request.identity(), request.resume)
        if distributed.lead_does(lock.check):
            return load_runs(path, like=self._agent_with)
        plan = _plan(request)
        self._confirm_parent()
        with lock:
            output = values_of(request.output)
            record = distributed.lead_does(lambda: lock.take(plan.record(), output))
            process = jax.process_index()
            distributed.Round().gather(lambda: lock.lock(process) if process else None)
            plan.keep_to(record, path / PLAN)
            folder = RunFolder(path, record, lock.confirm)
            try:
                distributed.lead_does(lambda: self._write_origins(folder))
                results = self._train(plan, folder, began)
                distributed.Round().gather(lambda: None)  # until none reads a checkpoint any more
                distributed.lead_does(lambda: self._write_results(folder, results))
            except FileNotFoundError:
                folder.writable()  # which names the cause, if the folder went during a write
                raise
        return results.runs

    def _extend(self, path: Path) -> Runs:
        """The finished run stays as it is until all of its extension has finished too."""
        with RunLock(path, self._request.identity(), resume=True, any_length=True) as lock:
            distributed.lead_does(lock.check)
            distributed.lead_does(lock.lock)
            request = extension_of(self._request, path)
            extension, earlier = request.out, request.extends
            assert extension
            assert earlier

            def confirm() -> None:
                if read_summary(path)["id"] != earlier.summary["id"]:
                    raise moved_error(path)

            if distributed.is_lead():
                warn_of_schedules(request, earlier)
            runs = Job(request, confirm_parent=confirm).run()
            distributed.Round().gather(confirm)  # after this no process looks into the extension
            if not distributed.lead_does(lambda: commit(extension)):
                logging.getLogger("eqxrl").warning(
                    f"{path} is left as it was, and its extension is in {extension}."
                )
                self.out = extension
                return runs
        return load_runs(path, like=self._agent_with)

    def _write_origins(self, folder: RunFolder) -> None:
        if self._request.start is not None:
            write_start(folder.writable(), self._request.start)
        if self._request.extends:
            keep_final_policies(self._request.extends, folder.writable())

    def _agent_with(self, settings: dict[str, Any]) -> AbstractAgent:
        """A record lacks the settings that were added after it was written."""
        variants = self._request.variants
        matches = (each.agent for each in variants if settings.items() <= each.settings.items())
        return next(matches, self._request.agent)

    def _train(self, plan: Plan, folder: RunFolder | None, began: float) -> Results:
        request, outcomes = plan.request, Outcomes(plan, folder)
        blocks = plan.own_blocks()
        if request.progress and distributed.is_lead() and not self._is_winner:
            print(describe_networks([each.settings for each in request.variants]), file=sys.stderr)
        with monitoring(plan, blocks, folder) as monitor:
            pool, training = _pool(plan, outcomes, monitor), distributed.Round()

            def meanwhile() -> None:
                training.check()
                if folder:  # slow to import, so the otherwise idle main thread does it
                    importlib.import_module("eqxrl.report.plots")
                    importlib.import_module("scipy.stats")

            def train_share() -> tuple[int, dict[str, str]]:
                pool.train(blocks, meanwhile)
                return monitor.steps_trained, outcomes.errors

            shares = training.gather(train_share)
        timing = _timing(began, pool.began or began, sum(steps for steps, _ in shares))
        outcomes.errors = {name: text for _, errors in shares for name, text in errors.items()}
        configs = [variant.config for variant in request.variants]
        runs = Runs(request.agent_name, configs, outcomes.runs())
        stopped = [run for run in runs if run._get_policy is None]
        if len(stopped) == len(runs) and not self._is_winner:
            raise pool.first_error or RuntimeError(stopped[0].error)
        if request.options.winner_seeds:
            runs.winner = _train_winners(request, runs, folder)
        return Results(
            runs, timing, outcomes.checksums, outcomes.snapshots, resumable=bool(stopped)
        )

    def _write_results(self, folder: RunFolder, results: Results) -> None:
        from eqxrl.report.plots import folder_figures

        figures = folder_figures(type(self._request.agent).__name__, results.runs)
        folder.write_results(results, figures)


def _plan(request: Request) -> Plan:
    if not request.options.pbt_rounds:
        return Plan(request)
    from eqxrl.experiments.pbt import checked_plan

    return checked_plan(request)


def _pool(plan: Plan, outcomes: Outcomes, monitor: Monitor) -> WorkerPool:
    if not plan.options.pbt_rounds:
        return WorkerPool(plan, outcomes, monitor)
    from eqxrl.experiments.pbt import PopulationPool

    return PopulationPool(plan, outcomes, monitor)


def _train_winners(search: Request, runs: Runs, folder: RunFolder | None) -> Runs | None:
    """The best score of many is partly luck, so the winner is scored on seeds of its own."""
    firsts = [ranking[0] for ranking in rank(runs, scored_on_one_env=search.eval_env is not None)]
    best = [x for x in firsts if any(run.status != "failed" for run in runs[x, :])]
    if not best:
        return None
    variants = [search.variants[config] for config in best]
    request = dataclasses.replace(search, variants=variants, options=search.options.for_winner())
    request = dataclasses.replace(request, extends=earlier_winner(search.extends, request))
    if folder is None:
        return Job(request, is_winner=True).run()
    distributed.lead_does(lambda: folder.make_way_for_winner(request.settings()))
    request = dataclasses.replace(request, out=folder.path / WINNER, resume=True)
    return Job(request, is_winner=True, confirm_parent=folder.writable).run()


def _timing(began: float, compiled: float, steps: int) -> dict[str, float]:
    seconds = time.perf_counter() - compiled
    return {
        "compile_seconds": compiled - began,
        "train_seconds": seconds,
        "steps": steps,
        "steps_per_second": steps / seconds,
    }


def _warn_of_invalid_steps(runs: Runs) -> None:
    for env in dict.fromkeys(run.settings["env"] for run in runs):
        on_env = [run for run in runs if run.settings["env"] == env and INVALID in run.metrics]
        if invalid := sum(run.metrics[INVALID].sum() for run in on_env):
            steps = sum(run.steps[-1] for run in on_env)
            logging.getLogger("eqxrl").warning(describe_invalid(env, invalid, steps))


def _pass_on_warnings(request: Request, runs: Runs) -> None:
    """Those of the first run whose agent has any. A search could give thousands alike."""
    for run in runs:
        if lines := request.variants[run.config].agent.warnings_for(run.metrics):
            logging.getLogger("eqxrl").warning(" ".join(lines))
            return
