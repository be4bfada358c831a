"""Take a sweep from its claim on a folder, through training, to its results."""

import contextlib
import dataclasses
import importlib
import logging
import secrets
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax

from eqxrl.agent import AbstractAgent, agent_name, is_built_in
from eqxrl.envs.guard import describe_invalid
from eqxrl.envs.interface import AbstractEnv
from eqxrl.errors import InputError
from eqxrl.experiments import hosts
from eqxrl.experiments.earlier import former_settings
from eqxrl.experiments.monitor import Monitor
from eqxrl.experiments.options import OutputOptions, RunOptions
from eqxrl.experiments.outcomes import Outcomes
from eqxrl.experiments.placement import describe_devices
from eqxrl.experiments.plan import Plan
from eqxrl.experiments.sweeps.variants import Variant, describe_sweep, make_variants
from eqxrl.experiments.workers import WorkerPool
from eqxrl.ranking import rank
from eqxrl.report.numbers import counted
from eqxrl.report.progress import Progress
from eqxrl.report.to_tensorboard import tensorboard_logger
from eqxrl.report.to_wandb import wandb_logger
from eqxrl.results import INVALID, Chunk, Runs
from eqxrl.settings import plain, values_of
from eqxrl.storage.claim import Claim, Identity
from eqxrl.storage.fingerprints import fingerprint
from eqxrl.storage.home import Home
from eqxrl.storage.records import PLAN, SUMMARY, recipe_of
from eqxrl.storage.run_folder import WINNER, RunFolder, Training, load_runs, read_record


@dataclasses.dataclass(frozen=True)
class Job:
    """A sweep whose settings have been checked.

    Attributes:
        recipes: For each config, the name of the recipe that it took settings from, if any.
        is_winner: Whether it trains a search's winner again.
    """

    agent: AbstractAgent
    variants: list[Variant]
    options: RunOptions
    eval_env: AbstractEnv | None
    output: OutputOptions
    recipes: list[str | None]
    callback: Callable[[Chunk], object] | None = None
    progress: bool = False
    is_winner: bool = False

    def run(self, home: Home | None, *, resume: bool) -> Runs:
        job = self._as_begun_in(home.path) if home and resume else self
        runs = job._run(home, resume)
        _warn_of_invalid_steps(runs)
        if all(run.status == "failed" for run in runs) and not self.is_winner:
            raise InputError(runs[0, 0].error)  # any other failure of them all was raised as it was
        return runs

    def _as_begun_in(self, folder: Path) -> "Job":
        if not ((folder / PLAN).exists() or (folder / SUMMARY).exists()):
            return self
        stored = read_record(folder)["settings"]
        if stored["agent"] != agent_name(type(self.agent)):
            return self  # which the claim refuses
        if not (changes := former_settings(folder, stored, self.variants)):
            return self
        agent = dataclasses.replace(self.agent, **changes)
        variants = make_variants(agent, [variant.changes for variant in self.variants])
        return dataclasses.replace(self, agent=agent, variants=variants)

    def _run(self, home: Home | None, resume: bool) -> Runs:
        began = time.perf_counter()
        if home is None:
            return self._train(self._plan(), None, began).runs
        fields = fingerprint([variant.agent for variant in self.variants], self.eval_env)
        claim = Claim(home, Identity(self._config(), is_built_in(type(self.agent)), fields), resume)
        if hosts.lead_does(claim.check):
            return load_runs(home.path, like=self._agent_with)
        plan = self._plan()
        recipe = self.recipes[0] if len(set(self.recipes)) == 1 else self.recipes
        with claim:
            record = hosts.lead_does(
                lambda: claim.take(plan.widths, recipe, values_of(self.output))
            )
            hosts.Round().gather(lambda: claim.hold(record, jax.process_index()))
            plan.keep_widths(record["block_widths"], home.path / PLAN)
            # A resumed run keeps the recipes that it began with.
            recipes = [recipe_of(record, config) for config in range(len(self.variants))]
            folder = RunFolder(home, record)
            training = dataclasses.replace(self, recipes=recipes)._train(plan, folder, began)
            hosts.lead_does(lambda: self._write(folder, training))
        return training.runs

    def _agent_with(self, settings: dict[str, Any]) -> AbstractAgent:
        return next((x.agent for x in self.variants if x.settings == settings), self.agent)

    def _plan(self) -> Plan:
        return Plan(self.variants, self.options, self.eval_env)

    def _config(self) -> dict[str, Any]:
        config = {
            "agent": agent_name(type(self.agent)),
            **describe_sweep(self.agent, self.variants),
        }
        if env := self.eval_env:
            config |= {"eval_env": env.name, "eval_env_params": plain(env.params)}
        return config | values_of(self.options)

    def _train(self, plan: Plan, folder: RunFolder | None, began: float) -> Training:
        blocks = plan.blocks()[jax.process_index() :: jax.process_count()]
        shown = self.progress and hosts.is_lead()
        outcomes = Outcomes(plan, folder, self.recipes)
        with contextlib.ExitStack() as stack:
            display = Progress(self._title(), sum(map(plan.steps, blocks)), enabled=shown)
            loggers = [stack.enter_context(logger) for logger in self._loggers(folder)]
            monitor = Monitor(plan, stack.enter_context(display), loggers, self.callback)
            pool = WorkerPool(plan, outcomes, monitor, float(self.output.checkpoint_seconds))
            training = hosts.Round()

            def meanwhile() -> None:
                training.check()
                if folder:  # slow to import, so the otherwise idle main thread does it
                    importlib.import_module("eqxrl.report.plots")
                    importlib.import_module("scipy.stats")

            def train_share() -> tuple[int, dict[str, str]]:
                pool.train(blocks, meanwhile)
                return display.steps_trained, outcomes.errors

            shares = training.gather(train_share)
        compiled = pool.began or began
        steps, seconds = sum(steps for steps, _ in shares), time.perf_counter() - compiled
        timing = {
            "compile_seconds": compiled - began,
            "train_seconds": seconds,
            "steps": steps,
            "steps_per_second": steps / seconds,
        }
        outcomes.errors = {name: text for _, errors in shares for name, text in errors.items()}
        configs = [variant.config for variant in self.variants]
        runs = Runs(agent_name(type(self.agent)), configs, outcomes.runs())
        stopped = [run for run in runs if run._get_policy is None]
        if len(stopped) == len(runs) and not self.is_winner:
            raise pool.first_error or RuntimeError(stopped[0].error)
        if self.options.winner_seeds:
            runs.winner = self._train_winners(runs, folder)
            hosts.Round().gather(lambda: len(outcomes.store_again()))
        return Training(runs, timing, outcomes.checksums, resumable=bool(stopped))

    def _loggers(self, folder: RunFolder | None) -> Iterator[Any]:
        output, home = self.output, folder and folder.home
        if output.tensorboard and home:
            yield tensorboard_logger(home)
        if output.wandb_mode != "disabled":
            names = {"project": output.wandb_project, "entity": output.wandb_entity}
            run_id = folder.plan["id"] if folder else secrets.token_hex(4)
            yield wandb_logger(home, run_id, mode=output.wandb_mode, **names)

    def _train_winners(self, runs: Runs, folder: RunFolder | None) -> Runs | None:
        """The best score of many is partly luck, so the winner is judged on seeds of its own."""
        fresh = {"seeds": self.options.winner_seeds, "seed": max(runs.seeds) + 1, "winner_seeds": 0}
        firsts = [ranking[0] for ranking in rank(runs, scored_on_one_env=self.eval_env is not None)]
        best = [x for x in firsts if any(run.status != "failed" for run in runs[x, :])]
        if not best:
            return None
        job = dataclasses.replace(
            self,
            variants=[self.variants[config] for config in best],
            options=dataclasses.replace(self.options, **fresh),
            recipes=[self.recipes[config] for config in best],
            is_winner=True,
        )
        if folder is None:
            return job.run(None, resume=False)
        hosts.lead_does(lambda: folder.make_way_for_winner(job._config()))
        return job.run(Home(folder.home.path / WINNER, folder.home), resume=True)

    def _title(self) -> str:
        envs = ", ".join(dict.fromkeys(variant.settings["env"] for variant in self.variants))
        sizes = [
            counted(len(self.variants), "config"),
            counted(len(self.options.seed_list), "seed"),
        ]
        title = f"{type(self.agent).__name__} on {envs}"
        if self.variants[0].config:
            title += f", {' of '.join(sizes)},"
        return f"{title} for {describe_devices()}"

    def _write(self, folder: RunFolder, training: Training) -> None:
        from eqxrl.report.plots import draw_curves, panels_of

        plot = draw_curves(panels_of(type(self.agent).__name__, training.runs))
        folder.write_results(training, plot)


def _warn_of_invalid_steps(runs: Runs) -> None:
    for env in dict.fromkeys(run.settings["env"] for run in runs):
        on_env = [run for run in runs if run.settings["env"] == env and INVALID in run.metrics]
        if invalid := sum(run.metrics[INVALID].sum() for run in on_env):
            steps = sum(run.steps[-1] for run in on_env)
            logging.getLogger("eqxrl").warning(describe_invalid(env, invalid, steps))
