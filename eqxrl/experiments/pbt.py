"""Population-based training (Jaderberg et al. 2017).

All blocks train in step. Between rounds, the worst members of a population copy the state of the
best (exploit), and perturb their settings (explore). A population may span one machine's devices.

A member that has diverged always copies. One that ended no episode in the round, or that scores as
well as the best, is left alone. A perturbed value may leave the range that was given, but moves at
most halfway to a hard limit, such as 1 for `gamma`. An annealed setting runs from each member's
tuned value to an end value that all share. A Python env cannot be copied, so there a member keeps
its own episodes. Nothing more is compiled than for a search, and a resume is bit-identical.

With no evaluation, the best member is chosen by its return in the ninth tenth of training, and the
last tenth is reported. No winner is trained again, because what was found is a schedule.

Checkpoints are written only where every block has run as many iterations, and before any copying.
So those of one iteration always belong together.
"""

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
from eqxrl.envs.guard import too_many_invalid
from eqxrl.envs.host.callbacks import Handle, OpenEnvs
from eqxrl.errors import InputError
from eqxrl.experiments.footprint import check_fits, device_bytes
from eqxrl.experiments.monitor import Monitor
from eqxrl.experiments.outcomes import Outcomes
from eqxrl.experiments.plan import ConfigError, Plan, RunBlock, config_at_fault
from eqxrl.experiments.program import BlockInputs, Evaluation, Program
from eqxrl.experiments.request import Request
from eqxrl.experiments.sweep import tidy
from eqxrl.experiments.worker import POLL_SECONDS, BlockTrainer, WorkerPool, stop_on_signals
from eqxrl.policy import Policy
from eqxrl.results import COPIED, EVAL_RETURN, INVALID, SELECTION_RETURN, TUNED
from eqxrl.settings import Limits, plain, settings_of, show
from eqxrl.storage.checkpoints import Finished
from eqxrl.storage.layouts import Arrays, from_raw, raw_arrays
from eqxrl.training import loop
from eqxrl.training.metrics import point_ends
from eqxrl.trees import Packed, for_jit, inputs_read, nodes_by_path, traced_values

_SHARE = 0.25  # of a population, at each end
_RESAMPLE_PROBABILITY = 0.25
_FACTORS = (0.8, 1.2)
# Between two meetings of all blocks: long enough to hide the wait, short enough for Ctrl-C.
_INTERVAL_SECONDS = 2.0
_LEAST_SECONDS_A_BLOCK = 0.1

Place = jax.sharding.Sharding
Values = dict[str, float]


class PopulationPool(WorkerPool):
    def __init__(self, plan: Plan, outcomes: Outcomes, monitor: Monitor) -> None:
        super().__init__(plan, outcomes, monitor)
        self._members: dict[str, _Members] = {}
        self._threads = ThreadPoolExecutor(len(self._workers))
        self._open_envs = contextlib.ExitStack()
        self._meanwhile: Callable[[], object] = lambda: None
        points = _round_points(plan.request).tolist()
        ends = point_ends(plan.variants[0].agent.iterations, plan.options.log_points)
        spans = map(slice, [0, *points], points)
        self._rounds = {int(ends[span.stop - 1]): span for span in spans}  # by where they end
        self._end = int(ends[-1])
        self._last_copying = [0, *self._rounds][-2]

    def train(self, blocks: Iterable[RunBlock], meanwhile: Callable[[], object]) -> None:
        """A member that raises an exception stops them all, since they depend on each other."""
        self._meanwhile = meanwhile
        with stop_on_signals(self._stop), self._open_envs, self._threads:
            try:
                if blocks := self._left(list(blocks)):
                    self._train_in_step(blocks)
            except ConfigError as error:
                raise error.original from None

    def _left(self, everyone: list[RunBlock]) -> list[RunBlock]:
        """The blocks to train, with only those checkpoints left that they can all resume from."""
        checkpoints = self._outcomes.checkpoints
        if not checkpoints:
            return everyone
        blocks = [block for block in everyone if not self._load_finished(block)]
        if blocks and checkpoints.shared_iteration(x.name for x in blocks) <= self._last_copying:
            blocks = everyone  # a finished block no longer has what the others will copy
        iteration = checkpoints.shared_iteration(block.name for block in blocks)
        for block in blocks:
            checkpoints.forget_after(block.name, iteration)
        return blocks

    def _train_in_step(self, blocks: list[RunBlock]) -> None:
        self._each(blocks, self._begin)
        iteration = saved_at = self._members[blocks[0].name].iteration
        saved_when, interval = time.monotonic(), 1
        seconds = max(_INTERVAL_SECONDS, _LEAST_SECONDS_A_BLOCK * len(blocks) / len(self._workers))
        while iteration < self._end and not self._stop.is_set():
            if iteration in self._rounds:
                self._exploit_and_explore(self._rounds[iteration])
            began, first = time.monotonic(), iteration
            round_end = next(end for end in self._rounds if end > first)
            iteration = min(first + interval, round_end)
            self._each(blocks, lambda block, _, until=iteration: self._advance(block, until))
            fitting = int((iteration - first) * seconds / max(time.monotonic() - began, 1e-6))
            interval = max(1, min(fitting, 8 * interval))
            is_due = time.monotonic() - saved_when >= self._checkpoint_seconds
            # Blocks finish one by one, and by then none may need another.
            if is_due or (iteration == self._end and saved_at <= self._last_copying):
                self._save()
                saved_at, saved_when = iteration, time.monotonic()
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
            inputs = self._plan.inputs(block.runs, place)
            program = self._program(block, inputs, place)
        envs = self._open_envs.enter_context(contextlib.closing(OpenEnvs()))
        self._members[block.name] = _Members(
            self._plan, block, inputs, program, self._outcomes, envs
        )
        self._monitor.skip(block, self._members[block.name].iteration)

    def _advance(self, block: RunBlock, until: int) -> None:
        members = self._members[block.name]
        while members.iteration < until:
            members.advance(until)

    def _save(self) -> None:
        for members in self._members.values():
            members.save()

    def _observe(self) -> None:
        try:
            for members in self._members.values():
                self._monitor.observe(members.block, members.iteration, members.metrics())
        except BaseException:
            self._save()
            raise

    def _exploit_and_explore(self, points: slice) -> None:
        """The draws depend only on the seed and the round, so a resumed run makes the same."""
        where, scores = {}, {}
        for members in self._members.values():
            where |= {run: (members, index) for index, run in enumerate(members.block.runs)}
            scores |= zip(members.block.runs, members.scores(points), strict=True)
        configs, donors = range(len(self._plan.variants)), collections.defaultdict(dict)
        for seed in self._plan.options.seed_list:
            rng = np.random.default_rng([seed, points.stop])
            for config, donor in copies(np.array([scores[x, seed] for x in configs]), rng):
                (members, index), (source, source_index) = where[config, seed], where[donor, seed]
                values = source.values(source_index)
                choices = [self._perturbed(values, rng), values]
                members.take_values(index, points.stop, donor, choices)
                donors[members][index] = source, source_index
        for members, own in donors.items():
            members.take_states(own)
            members.apply_values()

    def _perturbed(self, values: dict[str, float], rng: np.random.Generator) -> dict[str, float]:
        settings, changed = settings_of(self._plan.request.agent), {}
        for name in sorted(values):  # the order of typing changes no draw
            drawn = [variant.settings[name] for variant in self._plan.variants]
            changed[name] = perturbed(values[name], drawn, settings[name].description.limits, rng)
        return changed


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
            donor = best[rng.integers(len(best))]
            if scores[donor] > scores[member]:
                yield int(member), int(donor)


def perturbed(value: float, drawn: list[float], limits: Limits, rng: np.random.Generator) -> float:
    """One of the values that the population began with, or else this one a fifth up or down."""
    if rng.random() < _RESAMPLE_PROBABILITY:
        return drawn[rng.integers(len(drawn))]
    moved = value * _FACTORS[rng.integers(2)]
    ahead = (limits.at_most,) if moved > value else (limits.above, limits.at_least)
    for bound in (limit for limit in ahead if limit is not None):
        if min(value, moved) <= bound <= max(value, moved):  # a discount of 0.99 becomes 0.995
            moved = (value + bound) / 2
    return tidy(moved, whole=False)


class _Members(BlockTrainer):
    """A block whose runs can take another's state and other settings between two rounds.

    Each member's history is in its curves, so checkpoints, loggers and results all have it.
    """

    def __init__(
        self,
        plan: Plan,
        block: RunBlock,
        inputs: BlockInputs,
        program: Program,
        outcomes: Outcomes,
        envs: OpenEnvs,
    ) -> None:
        self._plan, self._names = plan, _tuned_settings(plan.request)
        self._agents = [plan.variants[config].agent for config, _ in block.runs]
        points = len(plan.point_steps(block))
        self._history = {COPIED: np.full((len(block.runs), points), np.nan, np.float32)}
        for name in self._names:
            first = np.array([getattr(agent, name) for agent in self._agents], np.float32)
            self._history[TUNED + name] = np.repeat(first[:, None], points, axis=1)
        self._selection = np.full_like(self._history[COPIED], np.nan)
        super().__init__(plan, block, inputs, program, outcomes, envs)

    def metrics(self) -> dict[str, Shaped[np.ndarray, "run point"]]:
        own = dict(self._history)
        if self._plan.options.eval_episodes:
            own[SELECTION_RETURN] = self._selection
        return super().metrics() | {name: curves.copy() for name, curves in own.items()}

    def finish(self) -> tuple[Finished, Policy]:
        """The best member is chosen on the episodes of the rounds, and reported on others."""
        with config_at_fault():
            scored = self._program.score(self._inputs, self._carry, np.int32(self.iteration))
            returns = np.asarray(scored.eval_return)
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
        broken = too_many_invalid(metrics[INVALID].sum(axis=1), steps) | ~(
            np.isfinite(scores) | unknown
        )
        for leaf in jax.tree.leaves(nodes_by_path(self._carry.state, Packed)):
            if eqx.is_inexact_array(leaf):
                finite = np.isfinite(np.asarray(leaf)).reshape(len(leaf), -1).all(axis=1)
                broken |= ~finite[: len(broken)]
        return np.where(broken, -np.inf, scores)

    def values(self, index: int) -> Values:
        return {name: plain(self._history[TUNED + name][index, -1]) for name in self._names}

    def state(self, index: int) -> Arrays:
        return {
            x: np.asarray(leaf)[index].copy() for x, leaf in raw_arrays(self._carry.state).items()
        }

    def take_states(self, donors: dict[int, tuple["_Members", int]]) -> None:
        """For some runs, the block and index to copy. On the host, that compiles nothing."""
        arrays = {name: np.array(leaf) for name, leaf in raw_arrays(self._carry.state).items()}
        # A Python env cannot be copied, so each member plays on in its own.
        own = nodes_by_path(self._carry.state, (EnvBatch, Handle)) if self._envs.has_envs else {}
        for index, (block, other) in donors.items():
            for name, row in block.state(other).items():
                if not name.startswith(tuple(f"{path}/" for path in own)):
                    arrays[name][index] = row
        self._put(self._carry._replace(state=from_raw(arrays, self._carry.state)))

    def take_values(self, index: int, point: int, donor: int, choices: list[Values]) -> None:
        """From `point` on, the first choice that the agent accepts."""
        self._history[COPIED][index, point] = donor
        for values in choices:
            with contextlib.suppress(InputError):
                self._agents[index] = dataclasses.replace(self._agents[index], **values)
                for name, value in values.items():
                    self._history[TUNED + name][index, point:] = value
                return

    def apply_values(self) -> None:
        """Settings are arguments of the compiled program, which therefore serves on."""
        rows = np.resize(np.arange(len(self._agents)), len(self._scores))
        seeds = np.array([seed for _, seed in self.block.runs])[rows]
        inputs = BlockInputs.of(
            self._agents, rows, seeds, self._plan.request.eval_env, self._inputs.swept
        )
        self._inputs = jax.device_put(inputs, jax.tree.leaves(self._inputs)[0].sharding)

    def _score(self) -> Evaluation:
        """The episodes follow from the seeds, and no run has a negative one."""
        own = self._inputs
        if self.is_done:
            seeds = jax.device_put(~np.asarray(own.seeds), jax.tree.leaves(own)[0].sharding)
            self._inputs = dataclasses.replace(own, seeds=seeds)
        try:
            return super()._score()
        finally:
            self._inputs = own

    def _arrays(self) -> dict[str, Any]:
        return super()._arrays() | {"points": self._history}

    def _restore(self, arrays: dict[str, Any]) -> None:
        super()._restore(arrays)
        self._history = {name: np.array(arrays["points"][name]) for name in self._history}
        self._agents = [
            dataclasses.replace(x, **self.values(index)) for index, x in enumerate(self._agents)
        ]
        self.apply_values()


def checked_plan(request: Request) -> Plan:
    """Every block is held from the first round to the last, so they must all fit at once."""
    _check_request(request)
    if request.output.devices_per_run > 1:
        raise InputError("pbt_rounds: needs devices_per_run=1. Its members use all the devices.")
    plan = Plan(request)
    group = plan.group_of[0]
    if len(group.configs) < len(request.variants) or group.footprint is None:
        raise InputError("pbt_rounds: the configs must share one compiled program, and do not.")
    read = _read_after_the_start(request.variants[0].agent)
    if unread := [name for name in _tuned_settings(request) if name not in read]:
        raise InputError(
            f"pbt_rounds: {unread[0]} is read only at the start, if at all, so a member's new "
            "value would have no effect. Give it one value, or tune it in a search without "
            "pbt_rounds."
        )
    blocks, devices = len(plan.blocks()), len(set(plan.workers()))
    on_one = blocks if jax.default_backend() == "cpu" else math.ceil(blocks / devices)
    needed = on_one * plan.widths[0] * group.footprint.state
    check_fits(
        "With pbt_rounds, keeping every run", needed, device_bytes(), "Lower trials or seeds."
    )
    return plan


def _tuned_settings(request: Request) -> list[str]:
    """Those in which the configs differ."""
    configs = [variant.config for variant in request.variants]
    names = dict.fromkeys(name for config in configs for name in config)
    return [name for name in names if len({show(config.get(name)) for config in configs}) > 1]


def _round_points(request: Request) -> Int[np.ndarray, " round"]:
    """How many points the curves have after each round. With `eval_points`, the last is scored."""
    options = request.options
    points = min(request.variants[0].agent.iterations, options.log_points)
    marks = point_ends(points, options.eval_points or points)
    if options.pbt_rounds > len(marks):
        scored = " that are evaluated" if options.eval_points else ""
        raise InputError(
            f"pbt_rounds={options.pbt_rounds}: each round must end on a logged point, and the "
            f"curves have only {len(marks)}{scored}. Lower pbt_rounds, or raise total_timesteps, "
            "log_points or eval_points."
        )
    return marks[point_ends(len(marks), options.pbt_rounds) - 1]


def _read_after_the_start(agent: AbstractAgent) -> set[str]:
    """The traced values that still matter once the state is given, as it is to a copy."""

    def start(packed: Packed[AbstractAgent], iteration: Any) -> Any:
        return loop.initial_state(packed.unpack(), jax.random.key(iteration))

    def step(packed: Packed[AbstractAgent], state: Any, iteration: Any) -> Any:
        agent = packed.unpack()
        state, _ = loop.step(agent, state, iteration, jax.random.key(iteration))
        return state, loop.policy_of(agent, state)

    packed, iteration = for_jit(agent), np.int32(0)
    reads = inputs_read(step, packed, jax.eval_shape(start, packed, iteration), iteration)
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
            f"{asked}: winner_seeds would train a config again, but a member's settings change "
            "during training. Raise seeds instead, which trains more populations."
        )
    if not (names := _tuned_settings(request)):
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
    _round_points(request)
