"""Pass what blocks have done to the progress display, the loggers and the callback."""

import dataclasses
import json
import logging
import threading
from collections.abc import Callable, Sequence

import numpy as np
from jaxtyping import Float, Shaped

from eqxrl.agent import AbstractAgent
from eqxrl.envs.guard import describe_invalid, is_hopeless
from eqxrl.experiments.placement import RunBlock
from eqxrl.experiments.plan import Plan
from eqxrl.report.loggers import Logger
from eqxrl.report.progress import Progress
from eqxrl.results import FIRST_METRICS, INVALID, BlockChunk, Chunk, Status, config_labels
from eqxrl.training.curves import point_steps
from eqxrl.training.evaluate import Mishaps

Metrics = dict[str, Shaped[np.ndarray, "run point"]]


class Monitor:
    """Any thread may call it, and loggers and the callback still run one at a time.

    Attributes:
        labels: What tells each config from the others.
    """

    def __init__(
        self,
        plan: Plan,
        display: Progress,
        loggers: Sequence[Logger],
        callback: Callable[[Chunk], object] | None,
    ) -> None:
        self._plan, self._display = plan, display
        self._loggers, self._callback = loggers, callback
        self._settings = [variant.settings for variant in plan.variants]
        # Parsing is several times quicker than a deep copy, and a wide block needs thousands.
        self._settings_as_text = list(map(json.dumps, self._settings)) if callback else []
        self.labels = config_labels([variant.config for variant in plan.variants])
        self._counted: dict[str, int] = {}
        self._told: dict[str, int] = {}
        self._warned: set[tuple[str, str]] = set()
        self._lock = threading.Lock()

    def skip(self, block: RunBlock, done: int) -> None:
        """Put a block's progress at `done` iterations, which it did not just run."""
        self._display.skip(self._count(block, done))

    def observe(self, block: RunBlock, done: int, metrics: Metrics) -> None:
        """Report that a block has run `done` iterations. The last of all wait for `end`."""
        self._display.advance(self._count(block, done), block.name, _latest(metrics).tolist())
        agent, invalid = self._agent(block), metrics[INVALID].sum(axis=1).max()
        steps = done * agent.steps_per_iteration
        if done < agent.iterations and is_hopeless(invalid, steps):  # hours before it fails
            self._warn_once("steps", block, describe_invalid(agent.env.name, invalid, steps))
        if self._last_told(block) < done < self._agent(block).iterations:
            self._tell(block, done, metrics, None)

    def end(self, block: RunBlock, metrics: Metrics, statuses: list[Status]) -> None:
        iterations = self._agent(block).iterations
        if self._counted.get(block.name) != iterations:
            self.skip(block, iterations)
            self.observe(block, iterations, metrics)
        if self._last_told(block) < iterations:
            self._tell(block, iterations, metrics, statuses)

    def fail(self, block: RunBlock) -> None:
        """Its last chunk has no new point."""
        self.skip(block, self._agent(block).iterations)
        no_points = np.zeros((len(block.runs), 0), np.float32)
        metrics: Metrics = dict.fromkeys(FIRST_METRICS, no_points)
        statuses: list[Status] = ["failed" for _ in block.runs]
        self._tell(block, self._last_told(block), metrics, statuses)

    def warn_of_evaluations(self, block: RunBlock, evaluations: list[Mishaps]) -> None:
        """Of each kind of mishap on each env, once. The final evaluation matters most."""
        env = self._plan.eval_env or self._agent(block).env
        for mishaps in reversed(evaluations):
            for kind, line in mishaps.describe(env.name).items():
                self._warn_once(kind, block, line)

    def _warn_once(self, kind: str, block: RunBlock, line: str) -> None:
        if (key := (kind, self._agent(block).env.name)) not in self._warned:
            self._warned.add(key)
            logging.getLogger("eqxrl").warning(line)

    def _agent(self, block: RunBlock) -> AbstractAgent:
        return self._plan.variants[block.runs[0][0]].agent

    def _count(self, block: RunBlock, done: int) -> int:
        """The env steps since this block was last counted."""
        before, self._counted[block.name] = self._counted.get(block.name, 0), done
        return self._plan.steps(block, done - before)

    def _last_told(self, block: RunBlock) -> int:
        """Half of a block that failed goes over some iterations again, which are not told twice."""
        return max(self._told.get(each.name, 0) for each in block.lineage())

    def _tell(
        self, block: RunBlock, done: int, metrics: Metrics, statuses: list[Status] | None
    ) -> None:
        if not (self._loggers or self._callback):
            return
        agent = self._agent(block)
        before, step = (x * agent.steps_per_iteration for x in (self._last_told(block), done))
        self._told[block.name] = done
        steps = point_steps(agent, self._plan.options.log_points)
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


def _latest(metrics: Metrics) -> Float[np.ndarray, " known"]:
    """The last return of each run that has ended an episode."""
    ended = metrics["episodes"] > 0
    from_the_end = np.argmax(ended[:, ::-1], axis=1)
    latest = metrics["episode_return"][np.arange(len(ended)), -1 - from_the_end]
    return latest[~np.isnan(latest)]
