"""Take a sweep from its claim on a folder, through training, to its results."""

import contextlib
import dataclasses
import importlib
import secrets
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax

from eqxrl.agent import AbstractAgent, agent_name, is_built_in
from eqxrl.envs.interface import AbstractEnv
from eqxrl.report.numbers import counted
from eqxrl.report.progress import Progress
from eqxrl.report.to_tensorboard import tensorboard_logger
from eqxrl.report.to_wandb import wandb_logger
from eqxrl.results import Chunk, Runs
from eqxrl.settings import plain, values_of
from eqxrl.storage.claim import Claim
from eqxrl.storage.run_folder import PLAN, WINNER, RunFolder, load_runs
from eqxrl.sweeps.ranking import rank
from eqxrl.sweeps.variants import Variant, describe_sweep
from eqxrl.training import hosts
from eqxrl.training.monitor import Monitor
from eqxrl.training.options import OutputOptions, RunOptions
from eqxrl.training.placement import describe_devices
from eqxrl.training.plan import Plan
from eqxrl.training.schedule import Schedule


@dataclasses.dataclass(frozen=True)
class Job:
    """A sweep whose settings have been checked."""

    agent: AbstractAgent
    variants: list[Variant]
    options: RunOptions
    eval_env: AbstractEnv | None
    output: OutputOptions
    callback: Callable[[Chunk], object] | None
    progress: bool

    def run(self, out: Path | None, *, resume: bool) -> Runs:
        began = time.perf_counter()
        if out is None:
            return self._train(self._plan(), None, secrets.token_hex(4), began)[0]
        claim = Claim(out, self._config(), is_built_in(type(self.agent)), resume)
        folder = RunFolder(out)
        if hosts.lead_does(claim.check):
            return load_runs(out, like=self._agent_with)
        plan = self._plan()
        with claim:
            record = hosts.lead_does(lambda: claim.take(plan.widths, values_of(self.output)))
            hosts.Round().gather(lambda: claim.join(jax.process_index()))
            plan.keep_widths(record["block_widths"], out / PLAN)
            runs, timing = self._train(plan, folder, record["id"], began)
            hosts.lead_does(lambda: self._write(folder, runs, timing))
        return runs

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

    def _train(
        self, plan: Plan, folder: RunFolder | None, run_id: str, began: float
    ) -> tuple[Runs, dict[str, float]]:
        blocks = plan.blocks()[jax.process_index() :: jax.process_count()]
        shown = self.progress and hosts.is_lead()
        out, output = folder and folder.path, self.output
        with contextlib.ExitStack() as stack:
            display = Progress(self._title(), sum(map(plan.steps, blocks)), enabled=shown)
            loggers = [stack.enter_context(logger) for logger in self._loggers(out, run_id)]
            monitor = Monitor(plan, stack.enter_context(display), loggers, self.callback)
            schedule = Schedule(plan, folder, monitor, float(output.checkpoint_seconds))
            training = hosts.Round()

            def meanwhile() -> None:
                training.check()
                if folder:  # slow to import, so the otherwise idle main thread does it
                    importlib.import_module("eqxrl.report.plots")
                    importlib.import_module("scipy.stats")

            def train_share() -> int:
                schedule.train(blocks, meanwhile)
                return display.steps_trained

            steps = sum(training.gather(train_share))
        compiled = schedule.began or began
        seconds = time.perf_counter() - compiled
        timing = {
            "compile_seconds": compiled - began,
            "train_seconds": seconds,
            "steps": steps,
            "steps_per_second": steps / seconds,
        }
        configs = [variant.config for variant in self.variants]
        runs = Runs(agent_name(type(self.agent)), configs, schedule.runs())
        if self.options.winner_seeds:
            runs.winner = self._winners(runs).run(out and out / WINNER, resume=True)
        return runs, timing

    def _loggers(self, out: Path | None, run_id: str) -> Iterator[Any]:
        output = self.output
        if output.tensorboard and out:
            yield tensorboard_logger(out)
        if output.wandb_mode != "disabled":
            names = {"project": output.wandb_project, "entity": output.wandb_entity}
            yield wandb_logger(out, run_id, mode=output.wandb_mode, **names)

    def _winners(self, runs: Runs) -> "Job":
        """The best score of many is partly luck, so the winner is judged on seeds of its own."""
        fresh = {"seeds": self.options.winner_seeds, "seed": max(runs.seeds) + 1, "winner_seeds": 0}
        rankings = rank(runs, scored_on_one_env=self.eval_env is not None)
        return dataclasses.replace(
            self,
            variants=[self.variants[ranking[0]] for ranking in rankings],
            options=dataclasses.replace(self.options, **fresh),
        )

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

    def _write(self, folder: RunFolder, runs: Runs, timing: dict[str, float]) -> None:
        from eqxrl.report.plots import draw_curves, panels_of

        plot = draw_curves(panels_of(type(self.agent).__name__, runs))
        folder.write_results(runs, plot, timing)
