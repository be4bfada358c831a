"""Which members of a population copy which, and how their settings then change."""

import collections
import contextlib
import dataclasses
import math
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from typing import Any

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Float, Int, Shaped

from eqxrl.agent import AbstractAgent
from eqxrl.blocks.rollout import EnvBatch
from eqxrl.envs.guard import is_hopeless
from eqxrl.envs.host.calls import Keeper, Ticket
from eqxrl.errors import InputError
from eqxrl.experiments.footprint import check_fits, device_bytes
from eqxrl.experiments.monitor import Monitor
from eqxrl.experiments.outcomes import Outcomes
from eqxrl.experiments.plan import ConfigError, Plan, RunBlock, config_at_fault
from eqxrl.experiments.program import Lanes, Program, Scored
from eqxrl.experiments.request import Request
from eqxrl.experiments.sweep import tidy
from eqxrl.experiments.trainer import BlockTrainer
from eqxrl.experiments.workers import POLL_SECONDS, WorkerPool, stop_on_signals
from eqxrl.policy import Policy
from eqxrl.results import COPIED, EVAL_RETURN, INVALID, SELECTION_RETURN, TUNED
from eqxrl.settings import Limits, plain, settings_of, show
from eqxrl.storage.checkpoints import Arrays, Finished, from_raw, raw_arrays
from eqxrl.training import loop
from eqxrl.training.metrics import point_ends
from eqxrl.trees import Packed, for_jit, inputs_read, nodes_by_path, traced_values

_SHARE = 0.25  # of a population, at each end
_REDRAW_CHANCE = 0.25
_FACTORS = (0.8, 1.2)


def copies(
    scores: Float[np.ndarray, " member"], rng: np.random.Generator
) -> Iterator[tuple[int, int]]:
    """Pairs of a member and the one that it copies. None is on both sides.

    A score of NaN is unknown, and that member is left alone. One of −∞ is always replaced.
    """
    known = np.flatnonzero(~np.isnan(scores))
    order = known[np.argsort(-scores[known], kind="stable")]
    count = min(math.ceil(_SHARE * len(order)), len(order) // 2)
    best = [member for member in order[:count] if scores[member] > -np.inf]
    for place, member in enumerate(order):
        if best and (place >= len(order) - count or scores[member] == -np.inf):
            model = best[rng.integers(len(best))]
            if scores[model] > scores[member]:
                yield int(member), int(model)


def varied(value: float, drawn: list[float], limits: Limits, rng: np.random.Generator) -> float:
    """One of the values that the population began with, or else this one a fifth up or down."""
    if rng.random() < _REDRAW_CHANCE:
        return drawn[rng.integers(len(drawn))]
    moved = value * _FACTORS[rng.integers(2)]
    ahead = (limits.at_most,) if moved > value else (limits.above, limits.at_least)
    for bound in (limit for limit in ahead if limit is not None):
        if min(value, moved) <= bound <= max(value, moved):  # a discount of 0.99 becomes 0.995
            moved = (value + bound) / 2
    return tidy(moved, whole=False)


# MERGED
# What a request must be like for its configs to form populations.


def checked_plan(request: Request) -> Plan:
    """Every block is held from the first round to the last, so they must all fit at once."""
    _check_request(request)
    plan = Plan(request)
    group = plan.group_of[0]
    if len(group.configs) < len(request.variants) or group.footprint is None:
        raise InputError("pbt_rounds: the configs must share one compiled program, and do not.")
    read = _read_after_the_start(request.variants[0].agent)
    if unread := [name for name in tuned_settings(request) if name not in read]:
        raise InputError(
            f"pbt_rounds: {unread[0]} is read only at the start, if at all, so a member's new "
            "value would have no effect. Fix it, or tune it in a search without pbt_rounds."
        )
    blocks, devices = len(plan.blocks()), len(set(plan.workers()))
    on_one = blocks if jax.default_backend() == "cpu" else math.ceil(blocks / devices)
    needed = on_one * plan.widths[0] * group.footprint.state
    check_fits(
        "With pbt_rounds, keeping every run", needed, device_bytes(), "Lower trials or seeds."
    )
    return plan


def tuned_settings(request: Request) -> list[str]:
    """Those in which the configs differ."""
    configs = [variant.config for variant in request.variants]
    names = dict.fromkeys(name for config in configs for name in config)
    return [name for name in names if len({show(config.get(name)) for config in configs}) > 1]


def round_points(request: Request) -> Int[np.ndarray, " round"]:
    """How many points the curves have after each round. With `eval_points`, the last is scored."""
    options = request.options
    points = min(request.variants[0].agent.iterations, options.log_points)
    marks = point_ends(points, options.eval_points or points)
    if options.pbt_rounds > len(marks):
        scored = " that are evaluated" if options.eval_points else ""
        raise InputError(
            f"pbt_rounds={options.pbt_rounds}: a round ends on a point of the curves, and they "
            f"have only {len(marks)}{scored}. Lower it, or raise total_timesteps, log_points or "
            "eval_points."
        )
    return marks[point_ends(len(marks), options.pbt_rounds) - 1]


def _read_after_the_start(agent: AbstractAgent) -> set[str]:
    """The traced values that still matter once the state is given, as it is to a copy."""

    def start(packed: Packed[AbstractAgent], iteration: Any) -> Any:
        return loop.initial_state(packed.unpack(), jax.random.key(iteration))

    def go_on(packed: Packed[AbstractAgent], state: Any, iteration: Any) -> Any:
        agent = packed.unpack()
        state, _ = loop.step(agent, state, iteration, jax.random.key(iteration))
        return state, loop.policy_of(agent, state)

    packed, iteration = for_jit(agent), np.int32(0)
    reads = inputs_read(go_on, packed, jax.eval_shape(start, packed, iteration), iteration)
    return {name for name, read in zip(traced_values(agent), reads, strict=False) if read}


def _check_request(request: Request) -> None:
    asked = f"pbt_rounds={request.options.pbt_rounds}"
    if jax.process_count() > 1:
        raise InputError(
            f"{asked}: a population cannot span several processes. Use one, with all of a "
            "machine's devices, or give each process a seed and a folder of its own."
        )
    if request.options.winner_seeds:
        raise InputError(
            f"{asked}: winner_seeds would train a config again, but a member's settings change on "
            "the way. More seeds give more populations."
        )
    if not (names := tuned_settings(request)):
        raise InputError(
            f"{asked}: needs a population, as from trials=16 and lr=loguniform(1e-5,1e-2)."
        )
    for name in names:
        values = [variant.settings.get(name) for variant in request.variants]
        if name not in settings_of(request.agent) or not all(type(x) is float for x in values):
            raise InputError(
                f"{asked}: the members of a population may differ only in float settings of the "
                f"agent, and these differ in {name}."
            )
    round_points(request)


# MERGED
# A block whose lanes can take another's state and other settings between two rounds.

Values = dict[str, float]


class Members(BlockTrainer):
    """Each member's history is in its curves, so checkpoints, loggers and results all have it."""

    def __init__(
        self,
        plan: Plan,
        block: RunBlock,
        lanes: Lanes,
        program: Program,
        outcomes: Outcomes,
        envs: Keeper,
    ) -> None:
        self._plan, self._names = plan, tuned_settings(plan.request)
        self._agents = [plan.variants[config].agent for config, _ in block.runs]
        points = len(plan.point_steps(block))
        self._history = {COPIED: np.full((len(block.runs), points), np.nan, np.float32)}
        for name in self._names:
            first = np.array([getattr(agent, name) for agent in self._agents], np.float32)
            self._history[TUNED + name] = np.repeat(first[:, None], points, axis=1)
        self._selection = np.full_like(self._history[COPIED], np.nan)
        super().__init__(plan, block, lanes, program, outcomes, envs)

    def metrics(self) -> dict[str, Shaped[np.ndarray, "run point"]]:
        own = dict(self._history)
        if self._plan.options.eval_episodes:
            own[SELECTION_RETURN] = self._selection
        return super().metrics() | {name: curves.copy() for name, curves in own.items()}

    def finish(self) -> tuple[Finished, Policy]:
        """The best member is chosen on the episodes of the rounds, and reported on others."""
        with config_at_fault():
            returns = np.asarray(self._program.score(self._lanes, self._carry).eval_return)
        self._selection[:, -1] = returns[: len(self._selection)]
        return super().finish()

    def scores(self, points: slice) -> Float[np.ndarray, " run"]:
        """Over a round: NaN where no episode ended, and −∞ for a member that broke."""
        metrics = {name: curves[:, points] for name, curves in self.metrics().items()}
        episodes = metrics["episodes"].sum(axis=1)
        with np.errstate(invalid="ignore"):
            returns = np.where(metrics["episodes"] > 0, metrics["episode_return"], 0)
            scores = (returns * metrics["episodes"]).sum(axis=1) / episodes
        unknown = episodes == 0
        if EVAL_RETURN in metrics:
            scores, unknown = metrics[EVAL_RETURN][:, -1], False
        steps = np.diff(self._ends, prepend=0)[points].sum() * self._iteration_steps
        broken = is_hopeless(metrics[INVALID].sum(axis=1), steps) | ~(np.isfinite(scores) | unknown)
        for leaf in jax.tree.leaves(nodes_by_path(self._carry.state, Packed)):
            if eqx.is_inexact_array(leaf):
                finite = np.isfinite(np.asarray(leaf)).reshape(len(leaf), -1).all(axis=1)
                broken |= ~finite[: len(broken)]
        return np.where(broken, -np.inf, scores)

    def values(self, lane: int) -> Values:
        return {name: plain(self._history[TUNED + name][lane, -1]) for name in self._names}

    def state(self, lane: int) -> Arrays:
        return {
            x: np.asarray(leaf)[lane].copy() for x, leaf in raw_arrays(self._carry.state).items()
        }

    def take_states(self, models: dict[int, tuple["Members", int]]) -> None:
        """For some lanes, the block and lane to copy. On the host, that compiles nothing."""
        arrays = {name: np.array(leaf) for name, leaf in raw_arrays(self._carry.state).items()}
        # A Python env cannot be copied, so each member plays on in its own.
        own = nodes_by_path(self._carry.state, (EnvBatch, Ticket)) if self._envs.has_envs else {}
        for lane, (block, other) in models.items():
            for name, row in block.state(other).items():
                if not name.startswith(tuple(f"{path}/" for path in own)):
                    arrays[name][lane] = row
        self._put(self._carry._replace(state=from_raw(arrays, self._carry.state)))

    def take_values(self, lane: int, point: int, model: int, choices: list[Values]) -> None:
        """From `point` on, the first choice that the agent accepts."""
        self._history[COPIED][lane, point] = model
        for values in choices:
            with contextlib.suppress(InputError):
                self._agents[lane] = dataclasses.replace(self._agents[lane], **values)
                for name, value in values.items():
                    self._history[TUNED + name][lane, point:] = value
                return

    def apply_values(self) -> None:
        """Settings are arguments of the compiled program, which therefore serves on."""
        rows = np.resize(np.arange(len(self._agents)), len(self._scores))
        seeds = np.array([seed for _, seed in self.block.runs])[rows]
        lanes = Lanes.of(self._agents, rows, seeds, self._plan.request.eval_env, self._lanes.swept)
        self._lanes = jax.device_put(lanes, jax.tree.leaves(self._lanes)[0].sharding)

    def _score(self) -> Scored:
        """The episodes follow from the seeds, and no run has a negative one."""
        own = self._lanes
        if self.is_done:
            seeds = jax.device_put(~np.asarray(own.seeds), jax.tree.leaves(own)[0].sharding)
            self._lanes = dataclasses.replace(own, seeds=seeds)
        try:
            return super()._score()
        finally:
            self._lanes = own

    def _arrays(self) -> dict[str, Any]:
        return super()._arrays() | {"points": self._history}

    def _restore(self, arrays: dict[str, Any]) -> None:
        super()._restore(arrays)
        self._history = {name: np.array(arrays["points"][name]) for name in self._history}
        self._agents = [
            dataclasses.replace(x, **self.values(lane)) for lane, x in enumerate(self._agents)
        ]
        self.apply_values()


# MERGED
# Train all blocks in step, and between rounds let the worst members copy the best.
#
# Checkpoints are written only where every block has run as many iterations, and before any copying.
# So those of one iteration always belong together.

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
