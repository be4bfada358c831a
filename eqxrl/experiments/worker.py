"""Share a plan's blocks among threads, one per device or core.

Each thread trains a block from Python, call by call, with evaluations and checkpoints between.
"""

import collections
import contextlib
import functools
import logging
import math
import os
import re
import signal
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import FIRST_EXCEPTION, Future, ThreadPoolExecutor, wait
from typing import Any

import jax
import numpy as np
from jaxtyping import Array, Bool, Float, Shaped

from eqxrl.agent import AbstractAgent
from eqxrl.blocks.loops import spare_keys
from eqxrl.envs.host.callbacks import OpenEnvs
from eqxrl.experiments.distributed import PATIENCE
from eqxrl.experiments.meshes import agreed, check_same
from eqxrl.experiments.monitor import Monitor
from eqxrl.experiments.outcomes import Outcomes
from eqxrl.experiments.plan import ConfigError, Plan, RunBlock, config_at_fault, mesh_at
from eqxrl.experiments.program import BlockInputs, Evaluation, Program, policies_of
from eqxrl.experiments.request import Earlier, RunOptions
from eqxrl.experiments.warm_starts import warm_start_block
from eqxrl.policy import Policy
from eqxrl.results import BEST, EVAL_INFO, EVAL_RETURN, Run, continued
from eqxrl.storage.checkpoints import Checkpoints, Finished
from eqxrl.storage.layouts import from_raw, raw_arrays
from eqxrl.training.evaluate import EvaluationFaults, evaluate
from eqxrl.training.loop import Carry, Keys
from eqxrl.training.metrics import point_ends
from eqxrl.training.sharded_state import ShardedState, put_on

POLL_SECONDS = 0.2
# Long enough to hide Python's share, short enough for a lively bar and a prompt Ctrl-C.
_CALL_SECONDS = 0.3
_CHEAP_COPY_SECONDS = 0.003
_UNHANDLED: dict[signal.Signals, Any] = {
    signal.SIGINT: signal.default_int_handler,
    signal.SIGTERM: signal.SIG_DFL,
}


class WorkerPool:
    """Its threads each take the next block as they become free.

    Attributes:
        began: When the first program was ready.
        first_error: The first exception that failed a config.
    """

    def __init__(self, plan: Plan, outcomes: Outcomes, monitor: Monitor) -> None:
        self._plan, self._outcomes, self._monitor = plan, outcomes, monitor
        self._checkpoint_seconds = float(plan.request.output.checkpoint_seconds)
        self._workers = plan.workers()
        self._mesh = mesh_at(self._workers[0])  # one that spans processes is the only worker
        self._spans_processes = plan.processes_per_run > 1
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
        queue = collections.deque(block for block in blocks if not self._load_finished(block))
        with stop_on_signals(self._stop), ThreadPoolExecutor(len(self._workers)) as pool:
            futures = [pool.submit(self._work, place, queue) for place in self._workers]
            try:
                while wait(futures, POLL_SECONDS, FIRST_EXCEPTION).not_done:
                    if self._stop.is_set() and not self._spans_processes:
                        break
                    if self.began:
                        meanwhile()
            except BaseException as error:
                self._stop.set()
                self._exit_if_stuck(futures, error)
                raise
        for future in futures:
            future.result()
        if self._stop.is_set():
            raise KeyboardInterrupt

    def _exit_if_stuck(self, futures: list[Future], cause: object) -> None:
        """A collective may wait for good for a process that has gone, and cannot be cancelled."""
        if self._spans_processes and wait(futures, PATIENCE).not_done:
            logging.getLogger("eqxrl").error(
                f"{cause}. The run can resume from its last checkpoint."
            )
            os._exit(1)

    def _is_stopping(self) -> bool:
        if agreed(self._mesh, self._stop.is_set()):
            self._stop.set()
            return True
        return False

    def _load_finished(self, block: RunBlock) -> bool:
        """Whether an earlier process finished this block. Tells the monitor how far it got."""
        if finished := self._outcomes.load_finished(block):
            self._monitor.end(block, finished.metrics, self._outcomes.statuses(block, finished))
        elif checkpoints := self._outcomes.checkpoints:
            checkpoints.check(block.name, block.runs)
            self._monitor.skip(block, checkpoints.latest_iteration(block.name))
        return finished is not None

    def _work(self, place: jax.sharding.Sharding, queue: collections.deque[RunBlock]) -> None:
        try:
            check_same(self._mesh, len(queue), "blocks left to train")
            while not self._is_stopping():
                try:
                    block = queue.popleft()
                except IndexError:
                    return
                self._train_or_split(block, place)
        except BaseException as error:
            self._stop.set()
            if self._spans_processes and _is_from_xla(error):
                cause = str(error).strip().partition("\n")[0]
                raise ConnectionAbortedError(f"A process of this run failed: {cause}") from error
            raise

    def _train_or_split(self, block: RunBlock, place: jax.sharding.Sharding) -> None:
        """An exception does not say which run raised it, so each half is tried on its own."""
        try:
            with contextlib.closing(OpenEnvs()) as envs:
                return self._train_block(block, place, envs)
        except ConfigError as error:
            if self._spans_processes:
                raise error.original from None  # the other processes may not have seen it
            error.free_arrays()
            self._outcomes.errors[block.name] = str(error)
            self.first_error = self.first_error or error.original
        if not (halves := block.halves()):
            return self._give_up(block)
        self._monitor.skip(block, 0)
        for half in halves:
            if not (self._is_stopping() or self._load_finished(half)):
                self._train_or_split(half, place)
        return None

    def _give_up(self, block: RunBlock) -> None:
        config = block.runs[0][0]
        if config not in self._failed_configs:
            self._failed_configs.add(config)
            name = f"Config {config} {self._monitor.labels[config]}".strip()
            logging.getLogger("eqxrl").error(f"{name} failed: {self._outcomes.errors[block.name]}")
        self._monitor.fail(block)

    def _train_block(self, block: RunBlock, place: jax.sharding.Sharding, envs: OpenEnvs) -> None:
        with config_at_fault():
            inputs = self._plan.inputs(block.runs, place)
            program = self._program(block, inputs, place)
        trainer = BlockTrainer(self._plan, block, inputs, program, self._outcomes, envs)
        self._monitor.skip(block, trainer.iteration)
        self._monitor.observe(block, trainer.iteration, trainer.metrics())
        while not trainer.is_done:
            trainer.advance()
            trainer.save(unless_within=self._checkpoint_seconds)
            with trainer.saved_on_error():
                self._monitor.observe(block, trainer.iteration, trainer.metrics())
            if self._is_stopping():
                return trainer.save()
        return self._finish(trainer)

    def _finish(self, trainer: "BlockTrainer") -> None:
        block = trainer.block
        with trainer.saved_on_error():
            finished, policies = trainer.finish()
            self._monitor.warn_of_evaluations(block, trainer.faults)
            self._monitor.end(block, finished.metrics, self._outcomes.statuses(block, finished))
            if self._plan.writes_here:
                self._outcomes.add(block, finished, policies)

    def _program(
        self, block: RunBlock, inputs: BlockInputs, place: jax.sharding.Sharding
    ) -> Program:
        first = self._plan.group_of[block.runs[0][0]].configs[0]
        if first in self._plan.errors:
            raise self._plan.errors[first]
        key = (first, place)
        if key not in self._programs:
            with self._compiling[place]:
                if key not in self._programs:
                    self._programs[key] = self._compile(inputs)
        if isinstance(program := self._programs[key], Exception):
            raise program
        return program

    def _compile(self, inputs: BlockInputs) -> Program | Exception:
        """An error is kept too, so that no other block waits for the same one."""
        try:
            program = self._plan.trace(inputs).compile()
        except Exception as error:
            return error
        self.began = self.began or time.perf_counter()
        return program


def _is_from_xla(error: BaseException) -> bool:
    """A jitted call may pass XLA's failure on as a `ValueError` that begins with its status."""
    has_status = isinstance(error, ValueError) and re.match("[A-Z_]{7,}: ", str(error))
    return bool(has_status) or isinstance(error, jax.errors.JaxRuntimeError)


class BlockTrainer:
    """A block on its way, from its start or from its latest checkpoint.

    The iterations per call of the compiled program follow from its speed, and change no result.

    Attributes:
        iteration: How many iterations have run.
        faults: The faults of each evaluation so far.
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
        self.block, self._inputs, self._program = block, inputs, program
        self._outcomes, self._checkpoints, options = outcomes, outcomes.checkpoints, plan.options
        self._mesh, self._writes = inputs.mesh, plan.writes_here
        self._spans_processes = plan.processes_per_run > 1
        self._keeps_state = plan.request.output.keep_state
        self._iteration_steps = inputs.agent.steps_per_iteration
        self._ends = point_ends(inputs.agent.iterations, options.log_points)
        self._evaluations = self._ends[point_ends(len(self._ends), options.eval_points) - 1]
        self._snapshots = point_ends(inputs.agent.iterations, options.snapshots)
        self._stops = np.unique([*self._evaluations, *self._snapshots, self._ends[-1]])

        self._envs = envs
        with config_at_fault():
            self._carry = envs.take_over(jax.block_until_ready(program.start(inputs)))
        self._scores = np.full((np.size(inputs.seeds), len(self._ends)), np.nan, np.float32)
        names = program.score.out_info.info if options.eval_points else ()
        self._info = {name: self._scores.copy() for name in names}
        self._partial = np.zeros(len(self._scores), np.int32)  # episodes, in earlier evaluations
        self._best = _BestPolicies(program.score.out_info.policy) if options.eval_points else None
        self._options = options
        self._earlier = plan.request.extends.runs_of(block.runs) if plan.request.extends else []
        self.iteration = 0
        self.faults: list[EvaluationFaults] = []
        self._iterations_per_call, self._copying_seconds = 1, 0.0
        if saved := self._checkpoints and self._latest(self._checkpoints):
            self.iteration, arrays = saved
            self._restore(arrays)
            self._start_episodes_anew()
        elif plan.request.extends:
            self._extend(plan.request.extends)
            self._start_episodes_anew()
        elif plan.request.start is not None:
            state = warm_start_block(plan.request, block.runs, self._state())
            self._put(self._carry._replace(state=state))
        check_same(self._mesh, self.iteration, "iterations in the latest checkpoint")
        self._saved_at, self._saved_when = self.iteration, time.monotonic()
        if saved and self._was_stopped_evaluating():
            self._evaluate()

    @property
    def is_done(self) -> bool:
        return self.iteration >= self._ends[-1]

    def advance(self, until: float = math.inf) -> None:
        """Train for a moment, and at most up to the next evaluation or snapshot."""
        stop = self._stops[np.searchsorted(self._stops, self.iteration, "right")]
        first = self.iteration
        last = int(min(first + self._iterations_per_call, stop, until))
        began = time.perf_counter()
        (self._run_with_python_envs if self._envs.has_envs else self._run)(last)
        last = self.iteration
        # Copying the curves after a call must stay a small share, however long they are.
        seconds = _CALL_SECONDS * max(1, self._copying_seconds / _CHEAP_COPY_SECONDS)
        fitting = int((last - first) * seconds / (time.perf_counter() - began))
        fitting = max(1, min(fitting, 8 * self._iterations_per_call))
        self._iterations_per_call = agreed(self._mesh, fitting)
        if last in self._snapshots:
            self._add_snapshots(
                self.block.runs, str(last * self._iteration_steps), self._policies()
            )
        if last in self._evaluations:
            self._evaluate()
        if self._envs.error:
            self._raise_after_saving(self._envs.error)

    def save(self, *, unless_within: float = 0) -> None:
        """Write a checkpoint, unless the last is that many seconds old or holds the same."""
        due = agreed(self._mesh, time.monotonic() - self._saved_when >= unless_within)
        if self._checkpoints and due and self.iteration > self._saved_at:
            content = self.iteration, self._arrays(), self._policies()
            if self._writes:
                self._checkpoints.save(self.block.name, self.block.runs, *content)
            self._saved_at, self._saved_when = self.iteration, time.monotonic()

    @contextlib.contextmanager
    def saved_on_error(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            if not self._spans_processes:  # or it would need the others, which know nothing
                self.save()
            raise

    def metrics(self) -> dict[str, Shaped[np.ndarray, "run point"]]:
        """The curves so far, the unfinished point included."""
        # Copied, because a view would keep the next call from reusing the buffer.
        began = time.thread_time()
        metrics = jax.tree.map(np.array, self._carry.curves).metrics()
        self._copying_seconds = time.thread_time() - began
        if len(self._evaluations):
            metrics[EVAL_RETURN] = self._scores.copy()
            metrics |= {EVAL_INFO + name: means.copy() for name, means in self._info.items()}
        metrics = {name: curves[: len(self.block.runs)] for name, curves in metrics.items()}
        if not self._earlier:
            return metrics
        first, steps = self._earlier[0], self._ends * self._iteration_steps
        earlier = {x: np.stack([run.metrics[x] for run in self._earlier]) for x in first.metrics}
        return continued(first.steps, earlier, steps, metrics)[1]

    def finish(self) -> tuple[Finished, Policy]:
        """The block's results, and its policies as one batch on the host."""
        scored, count = jax.device_get(self._score()), len(self.block.runs)
        faults = {}
        if scored.faults is not None:
            faults = self.faults[-1].counts() | {"earlier": self._partial[:count]}
        finite, eval_return = scored.finite[:count], scored.eval_return[:count]
        if self._best and (rows := np.flatnonzero(self._best.held[:count])).size:
            best = jax.tree.map(lambda leaf: leaf[rows], self._best.policies())
            self._add_snapshots([self.block.runs[x] for x in rows], BEST, best)
        best_returns = None
        if self._best:
            with config_at_fault():
                best_returns = self._best.fresh_returns(
                    self._inputs, scored.policy, self._options, self._earlier
                )[:count]
        if self._keeps_state:
            state = self._state()  # which every process takes part in
            if self._writes:
                self._outcomes.add_states(self.block, state)
        info = {name: means[:count] for name, means in scored.info.items()}
        finished = Finished(self.metrics(), finite, eval_return, info, faults, best_returns)
        return finished, scored.policy

    def _add_snapshots(self, runs: list[tuple[int, int]], label: str, policies: Policy) -> None:
        if self._writes:
            self._outcomes.add_snapshots(runs, label, policies)

    def _state(self) -> Any:
        """The block's state, as one device would hold it."""
        state = self._carry.state
        return state.on_host().whole() if isinstance(state, ShardedState) else state

    def _policies(self) -> Policy:
        with config_at_fault():
            policies = policies_of(self._inputs, self._carry.state, np.int32(self.iteration))
            return jax.device_get(policies)

    def _run(self, last: int) -> None:
        with config_at_fault():
            span = np.int32(self.iteration), np.int32(last)
            carry = self._program.advance(self._inputs, self._carry, *span)
            self._carry, self.iteration = jax.block_until_ready(carry), last

    def _run_with_python_envs(self, last: int) -> None:
        """An iteration at a time, so that no more than one is lost to an env that has failed."""
        while self.iteration < last and not self._envs.error:
            self._run(self.iteration + 1)
            self._envs.note(self._carry)

    def _raise_after_saving(self, error: BaseException) -> None:
        self.save()
        if self.block.halves():  # they will be tried again, and may then pass
            logging.getLogger("eqxrl").error(f"An env raised {error!r}.")
        with config_at_fault():
            raise error

    def _start_episodes_anew(self) -> None:
        if self._envs.has_envs:
            self._carry = self._envs.start_anew(self._carry)
        if self._envs.has_envs and not self.is_done:
            runs = ", ".join(f"config {config} seed {seed}" for config, seed in self.block.runs)
            logging.getLogger("eqxrl").warning(
                f"Resuming with new episodes in {runs}, since a Python env's state is not saved. "
                "The results are not bit-identical to those of a run that was never stopped."
            )

    def _was_stopped_evaluating(self) -> bool:
        if not (self._envs.has_envs and self.iteration in self._evaluations):
            return False
        return bool(np.isnan(self._scores[:, np.searchsorted(self._ends, self.iteration)]).all())

    def _evaluate(self) -> None:
        assert self._best
        # Such a checkpoint lacks this score, so a run that can resume exactly keeps its last one.
        with self.saved_on_error() if self._envs.has_envs else contextlib.nullcontext():
            scored = self._score()
        returns = np.asarray(scored.eval_return)
        self._best.offer(
            scored.policy, returns[: len(self.block.runs)], self.metrics()[EVAL_RETURN]
        )
        point = np.searchsorted(self._ends, self.iteration)
        self._scores[:, point] = returns
        for name, means in scored.info.items():
            self._info[name][:, point] = means
        if scored.faults is not None and not self.is_done:
            self._partial += np.asarray(scored.faults.cut) + np.asarray(scored.faults.invalid)

    def _score(self) -> Evaluation:
        with config_at_fault():
            scored = jax.block_until_ready(
                self._program.score(self._inputs, self._carry, np.int32(self.iteration))
            )
        if scored.faults is not None:  # rows beyond the runs only repeat them
            count = len(self.block.runs)
            self.faults.append(jax.tree.map(lambda x: np.asarray(x)[:count], scored.faults))
        return scored

    def _latest(self, checkpoints: Checkpoints) -> tuple[int, dict[str, Any]] | None:
        """Its latest checkpoint, or else its rows in that of the block that it was split from."""
        source = next(
            (x for x in self.block.lineage() if checkpoints.latest_iteration(x.name)), None
        )
        saved = source and checkpoints.latest(
            source.name, source.runs, self._arrays(), self._iteration_steps
        )
        if not (source and saved) or source is self.block:
            return saved or None
        first = source.runs.index(self.block.runs[0])
        rows = np.resize(first + np.arange(len(self.block.runs)), len(self._scores))
        return saved[0], jax.tree.map(lambda leaf: leaf[rows], saved[1])

    def _restore(self, arrays: dict[str, Any]) -> None:
        self._scores = np.array(arrays["eval_returns"])
        self._info = jax.tree.map(np.array, arrays["eval_info"])
        self._partial = np.array(arrays["eval_partial"])
        if self._best:
            self._best.restore(arrays["best"])
        self._put(Carry(arrays["state"], self._carry.curves.with_columns(arrays["curves"])))

    def _extend(self, earlier: Earlier) -> None:
        """The curves on the device are an unbroken run's, whose first points stay empty."""
        self.iteration = int(self._earlier[0].steps[-1]) // self._iteration_steps
        for index, run in enumerate(self._earlier):
            kinds = ("earlier", "cut", "invalid")
            self._partial[index] = sum(run.eval_mishaps.get(kind, 0) for kind in kinds)
        env_steps = self.iteration * self._iteration_steps
        state = earlier.states.batch(self.block.runs, self._state(), env_steps)
        self._put(self._carry._replace(state=state))

    def _put(self, carry: Carry) -> None:
        if self._mesh is not None:
            carry = carry._replace(state=self._carry.state.with_whole(carry.state))
        del self._carry  # the device need not hold both
        if self._mesh is not None:
            self._carry = put_on(self._mesh, carry)
        else:
            place = jax.tree.leaves(self._inputs)[0].sharding
            self._carry = jax.device_put(carry, place, may_alias=False)

    def _arrays(self) -> dict[str, Any]:
        state, curves = self._state(), self._carry.curves
        evaluations: dict[str, Any] = {"eval_returns": self._scores, "eval_partial": self._partial}
        if self._best:
            evaluations["best"] = self._best.saved()
        return {"state": state, "curves": curves.columns(), "eval_info": self._info, **evaluations}


class _BestPolicies:
    """The best policy that each run has shown in its evaluations, as one batch on the host.

    Args:
        shapes: Those of the block's policies.

    Attributes:
        held: The runs whose best is here. That of another came before an extension, if at all.
    """

    held: Bool[np.ndarray, " row"]

    def __init__(self, shapes: Policy) -> None:
        self._shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), shapes)
        raw = jax.eval_shape(raw_arrays, self._shapes)
        self._arrays = {name: np.zeros(x.shape, x.dtype) for name, x in raw.items()}
        self.held = np.zeros(len(shapes.exploration), bool)

    def offer(
        self,
        policies: Policy,
        scores: Float[np.ndarray, " run"],
        earlier: Float[np.ndarray, "run point"],
    ) -> None:
        """Of policies that score alike, the first is kept."""
        record = np.where(np.isnan(earlier), -np.inf, earlier).max(axis=1)
        better = np.flatnonzero(scores > record)
        if better.size:
            self.held[better] = True
            for name, leaf in raw_arrays(policies).items():
                self._arrays[name][better] = np.asarray(leaf)[better]

    def policies(self) -> Policy:
        return from_raw(self._arrays, self._shapes)

    def fresh_returns(
        self, inputs: BlockInputs, final: Policy, options: RunOptions, earlier: Sequence[Run]
    ) -> Float[np.ndarray, " row"]:
        """The highest of many scores is partly luck, so each best policy plays new episodes.

        Args:
            inputs: The block's.
            final: Its last policies, which stand in where a run has no best one here.
            options: How many episodes to play, and how to act.
            earlier: The runs that it extends, if any, whose best may still be the best.
        """
        returns = np.full(len(self.held), np.nan, np.float32)
        returns[: len(earlier)] = np.array([run.best_eval_return for run in earlier], float)
        if self.held.any():
            arrays = {name: np.array(leaf) for name, leaf in raw_arrays(final).items()}
            for name, leaf in arrays.items():
                leaf[self.held] = self._arrays[name][self.held]
            policies = from_raw(arrays, self._shapes)
            played = _play_anew(inputs, policies, options.eval_episodes, options.eval_greedy)
            returns[self.held] = np.asarray(played)[self.held]
        return returns

    def saved(self) -> dict[str, Any]:
        return {"held": self.held, "policy": self._arrays}

    def restore(self, saved: dict[str, Any]) -> None:
        self.held, self._arrays = jax.tree.map(np.array, (saved["held"], saved["policy"]))


@functools.partial(jax.jit, static_argnames=("episodes", "greedy"))
def _play_anew(
    inputs: BlockInputs, policies: Policy, episodes: int, greedy: bool
) -> Float[Array, " row"]:
    def play(agent: AbstractAgent, keys: Keys, policy: Policy) -> Float[Array, ""]:
        env = inputs.eval_env(agent)
        return evaluate(policy, env, spare_keys(keys.evaluate, ()), episodes, greedy=greedy).mean()

    return inputs.map(play, policies)


@contextlib.contextmanager
def stop_on_signals(stop: threading.Event) -> Iterator[None]:
    """Within this block Ctrl-C and SIGTERM set `stop`, so that there is time for a checkpoint.

    A handler of the program's own is left alone.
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
