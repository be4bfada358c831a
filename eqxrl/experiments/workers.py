"""Share a plan's blocks among threads, one per device or core."""

import collections
import contextlib
import logging
import signal
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from typing import Any

import jax

from eqxrl.envs.host.calls import Keeper
from eqxrl.experiments.monitor import Monitor
from eqxrl.experiments.outcomes import Outcomes
from eqxrl.experiments.plan import ConfigError, Plan, RunBlock, config_at_fault
from eqxrl.experiments.program import Lanes, Program
from eqxrl.experiments.trainer import BlockTrainer

POLL_SECONDS = 0.2


class WorkerPool:
    """
    Attributes:
        began: When the first program was ready.
        first_error: The first exception that failed a config.
    """

    def __init__(self, plan: Plan, outcomes: Outcomes, monitor: Monitor) -> None:
        self._plan, self._outcomes, self._monitor = plan, outcomes, monitor
        self._checkpoint_seconds = float(plan.request.output.checkpoint_seconds)
        self._workers = plan.workers()
        self._compiling = {place: threading.Lock() for place in self._workers}
        self._programs: dict[Any, Program | Exception] = {}
        self._failed_configs: set[int] = set()
        self._stop = threading.Event()
        self.began: float | None = None
        self.first_error: Exception | None = None

    def train(self, blocks: Iterable[RunBlock], meanwhile: Callable[[], object]) -> None:
        """Train what is left of `blocks`, calling `meanwhile` now and then from this thread.

        A config that fails stops no other. On a signal or any other error, every thread writes a
        checkpoint before anything is raised.
        """
        queue = collections.deque(block for block in blocks if not self._take_up(block))
        with stop_on_signals(self._stop), ThreadPoolExecutor(len(self._workers)) as pool:
            futures = [pool.submit(self._work, place, queue) for place in self._workers]
            try:
                while wait(futures, POLL_SECONDS, FIRST_EXCEPTION).not_done:
                    if self._stop.is_set():
                        break
                    if self.began:
                        meanwhile()
            except BaseException:
                self._stop.set()
                raise
        try:
            for future in futures:
                future.result()
        finally:
            lost = self._outcomes.store_again()  # the folder may have been deleted meanwhile
        if self._stop.is_set():
            raise KeyboardInterrupt
        if lost:
            self.train(lost, meanwhile)

    def _take_up(self, block: RunBlock) -> bool:
        """Whether an earlier process finished this block. Tells the monitor how far it got."""
        if finished := self._outcomes.take_up(block):
            self._monitor.end(block, finished.metrics, self._outcomes.statuses(block, finished))
        elif store := self._outcomes.store:
            store.check(block.name, block.runs)
            self._monitor.skip(block, store.latest_iteration(block.name))
        return finished is not None

    def _work(self, place: jax.sharding.Sharding, queue: collections.deque[RunBlock]) -> None:
        try:
            while not self._stop.is_set():
                try:
                    block = queue.popleft()
                except IndexError:
                    return
                self._train_or_split(block, place)
        except BaseException:
            self._stop.set()
            raise

    def _train_or_split(self, block: RunBlock, place: jax.sharding.Sharding) -> None:
        """An exception does not say which lane raised it, so each half is tried on its own."""
        try:
            with contextlib.closing(Keeper()) as envs:
                return self._train_block(block, place, envs)
        except ConfigError as error:
            error.let_go()
            self._outcomes.errors[block.name] = str(error)
            self.first_error = self.first_error or error.original
        if not (halves := block.halves()):
            return self._give_up(block)
        self._monitor.skip(block, 0)
        for half in halves:
            if not (self._stop.is_set() or self._take_up(half)):
                self._train_or_split(half, place)
        return None

    def _give_up(self, block: RunBlock) -> None:
        config = block.runs[0][0]
        if config not in self._failed_configs:
            self._failed_configs.add(config)
            name = f"Config {config} {self._monitor.labels[config]}".strip()
            logging.getLogger("eqxrl").error(f"{name} failed: {self._outcomes.errors[block.name]}")
        self._monitor.fail(block)

    def _train_block(self, block: RunBlock, place: jax.sharding.Sharding, envs: Keeper) -> None:
        with config_at_fault():
            lanes = self._plan.lanes(block.runs, place)
            program = self._program(block, lanes, place)
        trainer = BlockTrainer(self._plan, block, lanes, program, self._outcomes, envs)
        self._monitor.skip(block, trainer.done)
        self._monitor.observe(block, trainer.done, trainer.metrics())
        while not trainer.is_done:
            trainer.advance()
            trainer.save(unless_within=self._checkpoint_seconds)
            with trainer.saved_on_error():
                self._monitor.observe(block, trainer.done, trainer.metrics())
            if self._stop.is_set():
                return trainer.save()
        return self._finish(trainer)

    def _finish(self, trainer: BlockTrainer) -> None:
        block = trainer.block
        with trainer.saved_on_error():
            finished, policies = trainer.finish()
            self._monitor.warn_of_evaluations(block, trainer.mishaps)
            self._monitor.end(block, finished.metrics, self._outcomes.statuses(block, finished))
            self._outcomes.add(block, finished, policies)

    def _program(self, block: RunBlock, lanes: Lanes, place: jax.sharding.Sharding) -> Program:
        first = self._plan.group_of[block.runs[0][0]].configs[0]
        if first in self._plan.errors:
            raise self._plan.errors[first]
        key = (first, place)
        if key not in self._programs:
            with self._compiling[place]:
                if key not in self._programs:
                    self._programs[key] = self._compile(lanes)
        if isinstance(program := self._programs[key], Exception):
            raise program
        return program

    def _compile(self, lanes: Lanes) -> Program | Exception:
        """An error is kept too, so that no other block waits for the same one."""
        try:
            program = self._plan.trace(lanes).compile()
        except Exception as error:
            return error
        self.began = self.began or time.perf_counter()
        return program


# MERGED
# Turn Ctrl-C and SIGTERM into a request to stop, so that there is time for a checkpoint.

_UNHANDLED: dict[signal.Signals, Any] = {
    signal.SIGINT: signal.default_int_handler,
    signal.SIGTERM: signal.SIG_DFL,
}


@contextlib.contextmanager
def stop_on_signals(stop: threading.Event) -> Iterator[None]:
    """Within this block a signal sets `stop`. A handler of the program's own is left alone.

    Raising from the handler would not do: JAX's garbage-collection hook can swallow the exception.
    """
    in_main_thread = threading.current_thread() is threading.main_thread()
    taken = [x for x in _UNHANDLED if in_main_thread and signal.getsignal(x) == _UNHANDLED[x]]

    def request_stop(*_: object) -> None:
        stop.set()
        if signal.SIGINT in taken:  # a second Ctrl-C does not wait
            signal.signal(signal.SIGINT, signal.default_int_handler)

    for number in taken:
        signal.signal(number, request_stop)
    try:
        yield
    finally:
        for number in taken:
            signal.signal(number, _UNHANDLED[number])
