"""Pass what blocks have done to the progress display, the loggers and the callback."""

import threading
from collections.abc import Callable, Sequence

import numpy as np
from jaxtyping import Float, Shaped

from eqxrl.report.loggers import Logger
from eqxrl.report.progress import Progress
from eqxrl.results import BlockChunk, Chunk, config_labels
from eqxrl.training.curves import point_steps
from eqxrl.training.placement import Block
from eqxrl.training.plan import Plan


class Monitor:
    """Any thread may call it, and loggers and the callback still run one at a time."""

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
        self._labels = config_labels([variant.config for variant in plan.variants])
        self._points_told: dict[int, int] = {}
        self._lock = threading.Lock()

    def skip(self, block: Block, iterations: int) -> None:
        """Count the iterations that an earlier process ran."""
        self._display.skip(self._plan.steps(block, iterations))

    def observe(
        self, block: Block, done: int, new: int, metrics: dict[str, Shaped[np.ndarray, "run point"]]
    ) -> None:
        """Report that a block has run `done` iterations, the last `new` of them just now."""
        returns = _latest(metrics["episode_return"]).tolist()
        self._display.advance(self._plan.steps(block, new), block.number, returns)
        if not (self._loggers or self._callback) or not done:
            return
        config = block.runs[0][0]
        agent = self._plan.variants[config].agent
        step = done * agent.steps_per_iteration
        steps = point_steps(agent, self._plan.options.log_points)
        points = slice(
            self._points_told.get(block.number, 0), np.searchsorted(steps, step, "right")
        )
        self._points_told[block.number] = int(points.stop)
        chunks = BlockChunk(
            block.number,
            self._plan.widths[config],
            block.runs,
            self._labels,
            self._settings,
            step,
            done == agent.iterations,
            steps[points],
            {name: curves[:, points] for name, curves in metrics.items()},
        )
        with self._lock:
            for logger in self._loggers:
                logger(chunks)
            if self._callback:
                for chunk in chunks:
                    self._callback(chunk)


def _latest(curves: Float[np.ndarray, "run point"]) -> Float[np.ndarray, " known"]:
    """The last value of each curve that has any."""
    from_the_end = np.argmax(~np.isnan(curves[:, ::-1]), axis=1)
    latest = curves[np.arange(len(curves)), -1 - from_the_end]
    return latest[~np.isnan(latest)]
