"""Pass what blocks have done to the progress display, the loggers and the callback."""

import contextlib
import dataclasses
import json
import logging
import secrets
import threading
from collections.abc import Iterator, Sequence

import numpy as np
from jaxtyping import Float, Shaped

from eqxrl.envs.guard import describe_invalid, too_many_invalid
from eqxrl.experiments import distributed
from eqxrl.experiments.plan import Plan, RunBlock, describe_devices
from eqxrl.experiments.request import Request
from eqxrl.report.formatting import counted
from eqxrl.report.loggers import Logger, tensorboard_logger, wandb_logger
from eqxrl.report.progress import Progress
from eqxrl.results import FIRST_METRICS, INVALID, BlockChunk, Chunk, Status, config_labels
from eqxrl.storage.run_folder import RunFolder
from eqxrl.training.evaluate import EvaluationFaults

Metrics = dict[str, Shaped[np.ndarray, "run point"]]


class Monitor:
    """Any thread may call it, and loggers and the callback still run one at a time.

    Attributes:
        labels: What tells each config from the others.
    """

    def __init__(self, plan: Plan, display: Progress, loggers: Sequence[Logger]) -> None:
        self._reports = plan.writes_here
        callback = plan.request.callback if self._reports else None
        self._plan, self._display, self._loggers, self._callback = plan, display, loggers, callback
        self._settings = [variant.settings for variant in plan.variants]
        # Parsing is several times quicker than a deep copy, and a wide block needs thousands.
        self._settings_as_text = list(map(json.dumps, self._settings)) if callback else []
        self.labels = config_labels([variant.config for variant in plan.variants])
        self._counted: dict[str, int] = {}
        self._reported: dict[str, int] = {}
        self._warned: set[tuple[str, str]] = set()
        self._lock = threading.Lock()

    @property
    def steps_trained(self) -> int:
        return self._display.steps_trained if self._reports else 0

    def skip(self, block: RunBlock, iteration: int) -> None:
        """Put a block's progress at `iteration`, without counting the steps as trained."""
        self._display.skip(self._count(block, iteration))

    def observe(self, block: RunBlock, iteration: int, metrics: Metrics) -> None:
        """Report that a block has reached `iteration`. Its last points wait for `end`."""
        self._display.advance(self._count(block, iteration), block.name, _latest(metrics).tolist())
        agent, invalid = self._plan.agent_of(block), metrics[INVALID].sum(axis=1).max()
        steps = iteration * agent.steps_per_iteration
        if iteration < agent.iterations and too_many_invalid(
            invalid, steps
        ):  # hours before it fails
            self._warn_once("steps", block, describe_invalid(agent.env.name, invalid, steps))
        if self._last_reported(block) < iteration < self._plan.agent_of(block).iterations:
            self._report(block, iteration, metrics, None)

    def end(self, block: RunBlock, metrics: Metrics, statuses: list[Status]) -> None:
        iterations = self._plan.agent_of(block).iterations
        if was_finished := self._counted.get(block.name) != iterations:
            self.skip(block, iterations)
            self.observe(block, iterations, metrics)
        if self._last_reported(block) < iterations:
            self._report(block, iterations, metrics, statuses, was_finished=was_finished)

    def fail(self, block: RunBlock) -> None:
        """Its last chunk has no new point."""
        self.skip(block, self._plan.agent_of(block).iterations)
        no_points = np.zeros((len(block.runs), 0), np.float32)
        metrics: Metrics = dict.fromkeys(FIRST_METRICS, no_points)
        statuses: list[Status] = ["failed" for _ in block.runs]
        self._report(block, self._last_reported(block), metrics, statuses)

    def warn_of_evaluations(self, block: RunBlock, evaluations: list[EvaluationFaults]) -> None:
        """Of each kind of fault on each env, once. The final evaluation matters most."""
        env = self._plan.request.eval_env or self._plan.agent_of(block).env
        for faults in reversed(evaluations):
            for kind, line in faults.describe(env.name).items():
                self._warn_once(kind, block, line)

    def _warn_once(self, kind: str, block: RunBlock, line: str) -> None:
        if (
            self._reports
            and (key := (kind, self._plan.agent_of(block).env.name)) not in self._warned
        ):
            self._warned.add(key)
            logging.getLogger("eqxrl").warning(line)

    def _count(self, block: RunBlock, iteration: int) -> int:
        """The env steps since this block was last counted."""
        before, self._counted[block.name] = self._counted.get(block.name, 0), iteration
        return self._plan.steps(block, iteration - before)

    def _last_reported(self, block: RunBlock) -> int:
        """Half of a block that failed goes over some iterations again, which are reported once."""
        return max(self._reported.get(each.name, 0) for each in block.lineage())

    def _report(
        self,
        block: RunBlock,
        iteration: int,
        metrics: Metrics,
        statuses: list[Status] | None,
        *,
        was_finished: bool = False,
    ) -> None:
        if not (self._loggers or self._callback):
            return
        agent = self._plan.agent_of(block)
        before, step = (
            x * agent.steps_per_iteration for x in (self._last_reported(block), iteration)
        )
        self._reported[block.name] = iteration
        steps = self._plan.point_steps(block)
        points = slice(*np.searchsorted(steps, [before, step], "right"))
        chunks = BlockChunk(
            block.name,
            self._plan.widths[block.runs[0][0]],
            block.runs,
            self.labels,
            self._settings,
            step,
            statuses is not None,
            steps[points],
            {name: curves[:, points] for name, curves in metrics.items()},
            statuses,
            was_finished,
        )
        with self._lock:
            for logger in self._loggers:
                logger(chunks)
            if self._callback:
                for chunk in chunks:
                    self._callback(self._copy(chunk))

    def _copy(self, chunk: Chunk) -> Chunk:
        return dataclasses.replace(
            chunk,
            settings=json.loads(self._settings_as_text[chunk.config]),
            steps=chunk.steps.copy(),
            metrics={name: curve.copy() for name, curve in chunk.metrics.items()},
        )


@contextlib.contextmanager
def monitoring(plan: Plan, blocks: list[RunBlock], folder: RunFolder | None) -> Iterator[Monitor]:
    """Open the loggers and the display for this process's `blocks`."""
    request = plan.request
    shown = request.progress and distributed.is_lead()
    with contextlib.ExitStack() as stack:
        display = Progress(_title(request), sum(map(plan.steps, blocks)), enabled=shown)
        wanted = _loggers(request, folder) if plan.writes_here else ()
        loggers = [stack.enter_context(logger) for logger in wanted]
        yield Monitor(plan, stack.enter_context(display), loggers)


def _loggers(
    request: Request, folder: RunFolder | None
) -> Iterator[contextlib.AbstractContextManager[Logger]]:
    output = request.output
    if output.tensorboard and folder:
        yield tensorboard_logger(folder.writable)
    if output.wandb_mode != "disabled":
        names = {"project": output.wandb_project, "entity": output.wandb_entity}
        run_id = folder.record["id"] if folder else secrets.token_hex(4)
        yield wandb_logger(folder and folder.writable, run_id, mode=output.wandb_mode, **names)


def _title(request: Request) -> str:
    variants, seeds = request.variants, request.options.seed_list
    envs = ", ".join(dict.fromkeys(variant.agent.env.name for variant in variants))
    title = f"{type(request.agent).__name__} on {envs}"
    if variants[0].config:
        title += f", {counted(len(variants), 'config')} of {counted(len(seeds), 'seed')},"
    sharing = request.output.devices_per_run
    return f"{title} for {describe_devices()}" + f", {sharing} devices to a run" * (sharing > 1)


def _latest(metrics: Metrics) -> Float[np.ndarray, " known"]:
    """The last return of each run that has ended an episode."""
    ended = metrics["episodes"] > 0
    from_the_end = np.argmax(ended[:, ::-1], axis=1)
    latest = metrics["episode_return"][np.arange(len(ended)), -1 - from_the_end]
    return latest[~np.isnan(latest)]
