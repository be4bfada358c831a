"""Train all blocks in step, and between rounds let the worst members copy the best.

Checkpoints are written only where every block has run as many iterations, and before any copying.
So those of one iteration always belong together.
"""

import collections
import contextlib
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor, wait

import jax
import numpy as np

from eqxrl.envs.hosted.waiting import Keeper
from eqxrl.experiments.failures import ConfigError, config_at_fault
from eqxrl.experiments.monitor import Monitor
from eqxrl.experiments.outcomes import Outcomes
from eqxrl.experiments.placement import RunBlock
from eqxrl.experiments.plan import Plan
from eqxrl.experiments.population.breeding import copies, varied
from eqxrl.experiments.population.checks import round_points
from eqxrl.experiments.population.members import Members
from eqxrl.experiments.signals import stop_on_signals
from eqxrl.experiments.workers import POLL_SECONDS, WorkerPool
from eqxrl.settings import settings_of
from eqxrl.training.curves import point_ends

# Between two meetings of all blocks: long enough to hide the wait, short enough for Ctrl-C.
_STRETCH_SECONDS = 2.0
_LEAST_SECONDS_A_BLOCK = 0.1

Place = jax.sharding.Sharding


class PopulationPool(WorkerPool):
    def __init__(self, plan: Plan, outcomes: Outcomes, monitor: Monitor) -> None:
        super().__init__(plan, outcomes, monitor)
        self._members: dict[str, Members] = {}
        self._threads = ThreadPoolExecutor(len(self._workers))
        self._keepers = contextlib.ExitStack()
        self._meanwhile: Callable[[], object] = lambda: None
        points = round_points(plan.request).tolist()
        ends = point_ends(plan.variants[0].agent.iterations, plan.options.log_points)
        spans = map(slice, [0, *points], points)
        self._rounds = {int(ends[span.stop - 1]): span for span in spans}  # by where they end
        self._end = int(ends[-1])
        self._last_copying = [0, *self._rounds][-2]

    def train(self, blocks: Iterable[RunBlock], meanwhile: Callable[[], object]) -> None:
        """A member that raises an exception stops them all, since they depend on each other."""
        self._meanwhile, everyone = meanwhile, list(blocks)
        with stop_on_signals(self._stop), self._keepers, self._threads:
            while blocks := self._left(everyone):  # again, if the folder was deleted meanwhile
                try:
                    self._train_in_step(blocks)
                except ConfigError as error:
                    raise error.original from None
                self._outcomes.store_again()

    def _left(self, everyone: list[RunBlock]) -> list[RunBlock]:
        """The blocks to train, with only those checkpoints left that they can all go on from."""
        store = self._outcomes.store
        if not store:
            return [] if self.began else everyone
        blocks = [block for block in everyone if not self._take_up(block)]
        if blocks and store.shared_iteration(x.name for x in blocks) <= self._last_copying:
            blocks = everyone  # a finished block no longer has what the others will copy
        iteration = store.shared_iteration(block.name for block in blocks)
        for block in blocks:
            store.forget_after(block.name, iteration)
        return blocks

    def _train_in_step(self, blocks: list[RunBlock]) -> None:
        self._each(blocks, self._begin)
        done = saved_at = self._members[blocks[0].name].done
        saved_when, stretch = time.monotonic(), 1
        seconds = max(_STRETCH_SECONDS, _LEAST_SECONDS_A_BLOCK * len(blocks) / len(self._workers))
        while done < self._end and not self._stop.is_set():
            if done in self._rounds:
                self._breed(self._rounds[done])
            began, first = time.monotonic(), done
            done = min(done + stretch, next(end for end in self._rounds if end > done))
            self._each(blocks, lambda block, _, until=done: self._advance(block, until))
            fitting = int((done - first) * seconds / max(time.monotonic() - began, 1e-6))
            stretch = max(1, min(fitting, 8 * stretch))
            is_due = time.monotonic() - saved_when >= self._checkpoint_seconds
            # Blocks finish one by one, and by then none may need another.
            if is_due or (done == self._end and saved_at <= self._last_copying):
                self._save()
                saved_at, saved_when = done, time.monotonic()
            self._observe()
            if self._stop.is_set():
                self._save()
        if self._stop.is_set():
            raise KeyboardInterrupt
        self._each(blocks, lambda block, _: self._finish(self._members.pop(block.name)))

    def _each(self, blocks: list[RunBlock], work: Callable[[RunBlock, Place], object]) -> None:
        """A block stays on its device, where any of that device's threads may take it."""
        queues = {place: collections.deque[RunBlock]() for place in self._workers}
        for index, block in enumerate(blocks):
            queues[self._workers[index % len(self._workers)]].append(block)

        def serve(place: Place) -> None:
            while True:
                try:
                    block = queues[place].popleft()
                except IndexError:
                    return
                work(block, place)

        futures = [self._threads.submit(serve, place) for place in self._workers]
        while wait(futures, POLL_SECONDS).not_done:
            if self.began:
                self._meanwhile()
        for future in futures:
            future.result()

    def _begin(self, block: RunBlock, place: Place) -> None:
        with config_at_fault():
            lanes = self._plan.lanes(block.runs, place)
            program = self._program(block, lanes, place)
        envs = self._keepers.enter_context(contextlib.closing(Keeper()))
        self._members[block.name] = Members(self._plan, block, lanes, program, self._outcomes, envs)
        self._monitor.skip(block, self._members[block.name].done)

    def _advance(self, block: RunBlock, until: int) -> None:
        members = self._members[block.name]
        while members.done < until:
            members.advance(until)

    def _save(self) -> None:
        for members in self._members.values():
            members.save()

    def _observe(self) -> None:
        try:
            for members in self._members.values():
                self._monitor.observe(members.block, members.done, members.metrics())
        except BaseException:
            self._save()
            raise

    def _breed(self, points: slice) -> None:
        """The draws depend only on the seed and the round, so a resumed run makes the same."""
        where, scores = {}, {}
        for members in self._members.values():
            where |= {run: (members, lane) for lane, run in enumerate(members.block.runs)}
            scores |= zip(members.block.runs, members.scores(points), strict=True)
        configs, models = range(len(self._plan.variants)), collections.defaultdict(dict)
        for seed in self._plan.options.seed_list:
            rng = np.random.default_rng([seed, points.stop])
            for config, model in copies(np.array([scores[x, seed] for x in configs]), rng):
                (members, lane), (source, source_lane) = where[config, seed], where[model, seed]
                values = source.values(source_lane)
                members.take_values(lane, points.stop, model, [self._varied(values, rng), values])
                models[members][lane] = source, source_lane
        for members, own in models.items():
            members.take_states(own)
            members.apply_values()

    def _varied(self, values: dict[str, float], rng: np.random.Generator) -> dict[str, float]:
        settings, changed = settings_of(self._plan.request.agent), {}
        for name in sorted(values):  # the order of typing changes no draw
            drawn = [variant.settings[name] for variant in self._plan.variants]
            changed[name] = varied(values[name], drawn, settings[name].description.limits, rng)
        return changed
