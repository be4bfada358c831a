"""Pass what blocks have done to the progress display and to callbacks."""

import threading
from collections.abc import Callable, Sequence

import numpy as np
from jaxtyping import Shaped

from eqxrl.report.progress import Progress
from eqxrl.results import Chunk, config_labels
from eqxrl.training.curves import point_steps
from eqxrl.training.placement import Block
from eqxrl.training.plan import Plan


class Monitor:
    """Any thread may call it, and callbacks still run one at a time."""

    def __init__(
        self, plan: Plan, display: Progress, callbacks: Sequence[Callable[[Chunk], object]]
    ) -> None:
        self._plan, self._display, self._callbacks = plan, display, callbacks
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
        known = (curve[~np.isnan(curve)] for curve in metrics["episode_return"])
        returns = [float(curve[-1]) for curve in known if curve.size]
        self._display.advance(self._plan.steps(block, new), block.number, returns)
        if not self._callbacks or not done:
            return
        agent = self._plan.variants[block.runs[0][0]].agent
        step = done * agent.steps_per_iteration
        steps = point_steps(agent, self._plan.options.log_points)
        points = slice(
            self._points_told.get(block.number, 0), np.searchsorted(steps, step, "right")
        )
        self._points_told[block.number] = int(points.stop)
        with self._lock:
            for lane, (config, seed) in enumerate(block.runs):
                chunk = Chunk(
                    config,
                    seed,
                    self._labels[config],
                    self._plan.variants[config].settings,
                    step,
                    done == agent.iterations,
                    steps[points],
                    {name: curves[lane, points] for name, curves in metrics.items()},
                )
                for callback in self._callbacks:
                    callback(chunk)
