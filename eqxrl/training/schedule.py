"""Share a plan's blocks among threads, one per device or core, and gather their runs."""

import collections
import functools
import math
import threading
import time
from collections.abc import Callable, Iterable
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from typing import Any

import jax

from eqxrl.policy import Policy
from eqxrl.results import Run
from eqxrl.settings import plain
from eqxrl.storage.checkpoints import Checkpoints, Finished
from eqxrl.storage.run_folder import RunFolder
from eqxrl.training.block import Lanes, Program
from eqxrl.training.chunks import BlockTrainer
from eqxrl.training.curves import point_steps
from eqxrl.training.monitor import Monitor
from eqxrl.training.placement import Block
from eqxrl.training.plan import Plan
from eqxrl.training.signals import stop_on_signals

_POLL_SECONDS = 0.2


class Schedule:
    """
    Attributes:
        began: When the first program was ready.
    """

    def __init__(
        self, plan: Plan, folder: RunFolder | None, monitor: Monitor, checkpoint_seconds: float
    ) -> None:
        self._plan, self._folder, self._monitor = plan, folder, monitor
        self._store = folder and Checkpoints(folder.path)
        self._checkpoint_seconds = checkpoint_seconds
        self._workers = plan.workers()
        self._compiling = {place: threading.Lock() for place in self._workers}
        self._programs: dict[Any, Program] = {}
        self._runs: dict[int, list[Run]] = {}
        self._stop = threading.Event()
        self.began: float | None = None

    def train(self, blocks: Iterable[Block], meanwhile: Callable[[], object]) -> None:
        """Train what is left of `blocks`, calling `meanwhile` now and then from this thread.

        On a signal or an error every thread writes a checkpoint before anything is raised.
        """
        queue = collections.deque(block for block in blocks if not self._take_up(block))
        with stop_on_signals(self._stop), ThreadPoolExecutor(len(self._workers)) as pool:
            futures = [pool.submit(self._work, place, queue) for place in self._workers]
            try:
                while wait(futures, _POLL_SECONDS, FIRST_EXCEPTION).not_done:
                    if self._stop.is_set():
                        break
                    if self.began:
                        meanwhile()
            except BaseException:
                self._stop.set()
                raise
        for future in futures:
            future.result()
        if self._stop.is_set():
            raise KeyboardInterrupt

    def runs(self) -> list[Run]:
        """Every run of the plan, those that other processes trained included."""
        runs = {
            (run.config, run.seed): run
            for block in self._plan.blocks()
            for run in self._runs.get(block.number) or self._stored_runs(block)
        }
        configs, seeds = range(len(self._plan.variants)), self._plan.options.seed_list
        return [runs[config, seed] for config in configs for seed in seeds]

    def _take_up(self, block: Block) -> bool:
        """Whether an earlier process finished this block. Tells the monitor how far it got."""
        agent = self._plan.variants[block.runs[0][0]].agent
        if not (self._folder and self._store):
            return False
        if self._store.is_finished(block.number) and self._folder.has_policies(block.runs):
            self._monitor.skip(block, agent.iterations)
            metrics = self._store.finished(block.number, block.runs).metrics
            self._monitor.observe(block, agent.iterations, 0, metrics)
            return True
        self._store.check(block.number, block.runs)
        self._monitor.skip(block, self._store.latest_iteration(block.number))
        return False

    def _work(self, place: jax.sharding.Sharding, queue: collections.deque[Block]) -> None:
        try:
            while not self._stop.is_set():
                try:
                    block = queue.popleft()
                except IndexError:
                    return
                self._train_block(block, place)
        except BaseException:
            self._stop.set()
            raise

    def _train_block(self, block: Block, place: jax.sharding.Sharding) -> None:
        lanes = self._plan.lanes(block.runs, place)
        program = self._program(block, lanes, place)
        trainer = BlockTrainer(self._plan, block, lanes, program, self._store)
        self._monitor.observe(block, trainer.done, 0, trainer.metrics())
        for iterations in trainer.chunks():
            trainer.save(unless_within=self._checkpoint_seconds)
            try:
                self._monitor.observe(block, trainer.done, iterations, trainer.metrics())
            except BaseException:
                trainer.save()
                raise
            if self._stop.is_set():
                return trainer.save()
        finished, policies = trainer.finish()
        if self._folder and self._store:
            try:
                self._folder.write_policies(block.runs, policies)
            except OSError:
                trainer.save()
                raise
            self._store.save_finished(block.number, block.runs, finished)
        getters = [functools.partial(_policy_at, policies, at) for at in range(len(block.runs))]
        self._runs[block.number] = self._make_runs(block, finished, getters)
        return None

    def _program(self, block: Block, lanes: Lanes, place: jax.sharding.Sharding) -> Program:
        key = (self._plan.group_of[block.runs[0][0]].configs[0], place)
        if key not in self._programs:
            with self._compiling[place]:
                if key not in self._programs:
                    self._programs[key] = self._plan.trace(lanes).compile()
                    self.began = self.began or time.perf_counter()
        return self._programs[key]

    def _stored_runs(self, block: Block) -> list[Run]:
        assert self._folder
        assert self._store
        getters = [
            functools.partial(self._folder.read_policy, *run, self._plan.variants[run[0]].agent)
            for run in block.runs
        ]
        return self._make_runs(block, self._store.finished(block.number, block.runs), getters)

    def _make_runs(self, block: Block, finished: Finished, getters: list[Any]) -> list[Run]:
        agent = self._plan.variants[block.runs[0][0]].agent
        steps = point_steps(agent, self._plan.options.log_points)
        runs = []
        for lane, (config, seed) in enumerate(block.runs):
            variant, score = self._plan.variants[config], finished.eval_return[lane]
            runs.append(
                Run(
                    config,
                    seed,
                    variant.settings,
                    "finished" if finished.finite[lane] else "diverged",
                    plain(score) if math.isfinite(score) else None,
                    steps.copy(),
                    {name: curves[lane] for name, curves in finished.metrics.items()},
                    getters[lane],
                )
            )
        return runs


def _policy_at(batch: Policy, lane: int) -> Policy:
    return jax.device_put(jax.tree.map(lambda leaf: leaf[lane], batch))
