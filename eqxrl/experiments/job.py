"""Take a request from its claim on a folder, through training, to its results."""

import dataclasses
import importlib
import logging
import sys
import time
from pathlib import Path
from typing import Any

import jax

from eqxrl.agent import AbstractAgent
from eqxrl.envs.guard import describe_invalid
from eqxrl.errors import InputError
from eqxrl.experiments import distributed
from eqxrl.experiments.monitor import Monitor, monitoring
from eqxrl.experiments.outcomes import Outcomes
from eqxrl.experiments.plan import Plan
from eqxrl.experiments.request import Request
from eqxrl.experiments.resume import (
    as_begun,
    earlier_winner,
    extension_of,
    is_extension,
    keep_final_policies,
    tell_of_schedules,
)
from eqxrl.experiments.warm_starts import with_start
from eqxrl.experiments.workers import WorkerPool
from eqxrl.ranking import rank
from eqxrl.report.progress import describe_networks
from eqxrl.results import INVALID, Runs
from eqxrl.settings import values_of
from eqxrl.storage.extensions import commit
from eqxrl.storage.home import Home
from eqxrl.storage.loading import load_runs
from eqxrl.storage.locks import Claim
from eqxrl.storage.records import PLAN, WINNER
from eqxrl.storage.run_folder import Results, RunFolder
from eqxrl.storage.states import write_start


class Job:
    """
    Args:
        within: The home of the search whose winner this trains, if that has a folder.
        is_winner: Whether it trains a search's winner again.

    Attributes:
        home: Where the run folder is now, which may have moved since the job began.
    """

    def __init__(
        self, request: Request, *, within: Home | None = None, is_winner: bool = False
    ) -> None:
        self._request, self._is_winner = with_start(as_begun(request)), is_winner
        self.home = request.out and Home(request.out, within)

    def run(self) -> Runs:
        began = time.perf_counter()
        if self.home and is_extension(self._request):
            return self._extend(self.home)
        if self.home:
            runs = self._run_in(self.home, began)
        else:
            runs = self._train(_plan(self._request), None, began).runs
        _warn_of_invalid_steps(runs)
        if all(run.status == "failed" for run in runs) and not self._is_winner:
            raise InputError(runs[0, 0].error)  # any other failure of them all was raised as it was
        _pass_on_warnings(self._request, runs)
        return runs

    def _extend(self, home: Home) -> Runs:
        """The finished run stays as it is until all of its extension has finished too."""
        with Claim(home, self._request.identity(), resume=True, any_length=True) as claim:
            distributed.lead_does(claim.check)
            distributed.lead_does(claim.lock)
            request = extension_of(self._request, home.path)
            job = Job(request)
            assert request.extends
            assert job.home
            if distributed.is_lead():
                tell_of_schedules(request, request.extends)
            runs, extension = job.run(), job.home.path
            distributed.Round().gather(
                lambda: None
            )  # until no process looks into that folder any more
            if not distributed.lead_does(lambda: commit(extension)):
                logging.getLogger("eqxrl").warning(
                    f"{home.path} is left as it was, and its extension is in {extension}."
                )
                self.home = job.home
                return runs
        self.home = Home(extension.parent)
        return load_runs(extension.parent, like=self._agent_with)

    def _run_in(self, home: Home, began: float) -> Runs:
        request = self._request
        claim = Claim(home, request.identity(), request.resume)
        if distributed.lead_does(claim.check):
            return load_runs(home.path, like=self._agent_with)
        plan = _plan(request)
        with claim:
            record = distributed.lead_does(
                lambda: claim.take(plan.record(), values_of(request.output))
            )
            distributed.Round().gather(lambda: claim.hold(record, jax.process_index()))
            plan.keep_to(record, home.path / PLAN)
            folder = RunFolder(home, record)
            distributed.lead_does(lambda: home.write(self._write_origins))
            results = self._train(plan, folder, began)
            distributed.lead_does(lambda: self._write(folder, results))
        return results.runs

    def _write_origins(self, folder: Path) -> None:
        if self._request.start is not None:
            write_start(folder, self._request.start)
        if self._request.extends:
            keep_final_policies(self._request.extends, folder)

    def _agent_with(self, settings: dict[str, Any]) -> AbstractAgent:
        matches = (each.agent for each in self._request.variants if each.settings == settings)
        return next(matches, self._request.agent)

    def _train(self, plan: Plan, folder: RunFolder | None, began: float) -> Results:
        request, outcomes = plan.request, Outcomes(plan, folder)
        blocks = plan.blocks()[jax.process_index() :: jax.process_count()]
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
            distributed.Round().gather(lambda: len(outcomes.store_again()))
        return Results(
            runs, timing, outcomes.checksums, outcomes.snapshots, resumable=bool(stopped)
        )

    def _write(self, folder: RunFolder, results: Results) -> None:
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
    """The best score of many is partly luck, so the winner is judged on seeds of its own."""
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
    request = dataclasses.replace(request, out=folder.home.path / WINNER, resume=True)
    return Job(request, within=folder.home, is_winner=True).run()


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
