"""The best policy that each run of a block has shown in its evaluations."""

import contextlib
import functools
import logging
import math
import time
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jaxtyping import Array, Bool, Float, Shaped

from eqxrl.agent import AbstractAgent
from eqxrl.blocks.loops import spare_keys
from eqxrl.envs.host.calls import Keeper
from eqxrl.experiments.outcomes import Outcomes
from eqxrl.experiments.plan import Plan, RunBlock, config_at_fault
from eqxrl.experiments.program import Lanes, Program, Scored, policies_of
from eqxrl.experiments.request import Earlier
from eqxrl.experiments.warm_starts import warm_start_block
from eqxrl.policy import Policy
from eqxrl.results import BEST, EVAL_RETURN, Run, continued
from eqxrl.storage.checkpoints import Checkpoints, Finished, from_raw, raw_arrays
from eqxrl.training.evaluate import EvaluationFaults, evaluate
from eqxrl.training.loop import Carry, Keys
from eqxrl.training.metrics import point_ends


class BestPolicies:
    """One batch of policies on the host, however many evaluations there are.

    Args:
        shapes: Those of the block's policies.

    Attributes:
        held: The lanes whose best is here. That of another came before an extension, if at all.
    """

    held: Bool[np.ndarray, " lane"]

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
        self, lanes: Lanes, final: Policy, episodes: int, earlier: Sequence[Run]
    ) -> Float[np.ndarray, " lane"]:
        """The highest of many scores is partly luck, so each best policy plays new episodes.

        Args:
            lanes: The block's.
            final: Its last policies, which stand in where a lane has no best one here.
            episodes: How many to play.
            earlier: The runs that it extends, if any, whose best may still be the best.
        """
        returns = np.full(len(self.held), np.nan, np.float32)
        returns[: len(earlier)] = np.array([run.best_eval_return for run in earlier], float)
        if self.held.any():
            arrays = {name: np.array(leaf) for name, leaf in raw_arrays(final).items()}
            for name, leaf in arrays.items():
                leaf[self.held] = self._arrays[name][self.held]
            played = _play_anew(lanes, from_raw(arrays, self._shapes), episodes)
            returns[self.held] = np.asarray(played)[self.held]
        return returns

    def saved(self) -> dict[str, Any]:
        return {"held": self.held, "policy": self._arrays}

    def restore(self, saved: dict[str, Any]) -> None:
        self.held, self._arrays = jax.tree.map(np.array, (saved["held"], saved["policy"]))


@functools.partial(jax.jit, static_argnames="episodes")
def _play_anew(lanes: Lanes, policies: Policy, episodes: int) -> Float[Array, " lane"]:
    def play(agent: AbstractAgent, keys: Keys, policy: Policy) -> Float[Array, ""]:
        env = lanes.packed_eval_env.unpack() or agent.env
        return evaluate(policy, env, spare_keys(keys.evaluate, ()), episodes).mean()

    return lanes.map(play, policies)


# MERGED
# Train one block from Python, stride by stride, with evaluation and checkpoints between.

# Long enough to hide Python's share, short enough for a lively bar and a prompt Ctrl-C.
_STRIDE_SECONDS = 0.3
_CHEAP_COPY_SECONDS = 0.003


class BlockTrainer:
    """A block on its way, from its start or from its latest checkpoint.

    A stride is the iterations of one call of the compiled program. Its length changes no result.

    Attributes:
        done: How many iterations have run.
        mishaps: Those of each evaluation so far.
    """

    def __init__(
        self,
        plan: Plan,
        block: RunBlock,
        lanes: Lanes,
        program: Program,
        outcomes: Outcomes,
        envs: Keeper,
    ) -> None:
        self.block, self._lanes, self._program = block, lanes, program
        self._outcomes, self._store, options = outcomes, outcomes.store, plan.options
        self._iteration_steps = lanes.agent.steps_per_iteration
        self._ends = point_ends(lanes.agent.iterations, options.log_points)
        self._evaluations = self._ends[point_ends(len(self._ends), options.eval_points) - 1]
        self._snapshots = point_ends(lanes.agent.iterations, options.snapshots)
        self._stops = np.unique([*self._evaluations, *self._snapshots, self._ends[-1]])

        with config_at_fault():
            self._envs = envs
            self._carry = envs.take_over(jax.block_until_ready(program.start(lanes)))
        self._scores = np.full((np.size(lanes.seeds), len(self._ends)), np.nan, np.float32)
        self._partial = np.zeros(len(self._scores), np.int32)  # episodes, in earlier evaluations
        self._best = BestPolicies(program.score.out_info.policy) if options.eval_points else None
        self._eval_episodes = options.eval_episodes
        self._earlier = plan.request.extends.runs_of(block.runs) if plan.request.extends else []
        self.done = 0
        self.mishaps: list[EvaluationFaults] = []
        self._stride, self._copying_seconds = 1, 0.0
        if saved := self._store and self._latest(self._store):
            self.done, arrays = saved
            self._restore(arrays)
            self._start_episodes_anew()
        elif plan.request.extends:
            self._extend(plan.request.extends)
            self._start_episodes_anew()
        elif plan.request.start is not None:
            state = warm_start_block(plan.request, block.runs, self._carry.state)
            self._carry = self._carry._replace(state=state)
        self._saved_at, self._saved_when = self.done, time.monotonic()
        if saved and self._was_stopped_evaluating():
            self._evaluate()

    @property
    def is_done(self) -> bool:
        return self.done >= self._ends[-1]

    def advance(self, until: float = math.inf) -> None:
        """Train for a moment, and at most up to the next evaluation or snapshot."""
        stop = self._stops[np.searchsorted(self._stops, self.done, "right")]
        first, last = self.done, int(min(self.done + self._stride, stop, until))
        began = time.perf_counter()
        (self._run_with_python_envs if self._envs.has_envs else self._run)(last)
        last = self.done
        # Copying the curves after a stride must stay a small share, however long they are.
        seconds = _STRIDE_SECONDS * max(1, self._copying_seconds / _CHEAP_COPY_SECONDS)
        fitting = int((last - first) * seconds / (time.perf_counter() - began))
        self._stride = max(1, min(fitting, 8 * self._stride))
        if last in self._snapshots:
            with config_at_fault():
                policies = jax.device_get(policies_of(self._lanes, self._carry.state))
            step = last * self._iteration_steps
            self._outcomes.add_snapshots(self.block.runs, str(step), policies)
        if last in self._evaluations:
            self._evaluate()
        if self._envs.error:
            self._raise_after_saving(self._envs.error)

    def save(self, *, unless_within: float = 0) -> None:
        """Write a checkpoint, unless the last is that many seconds old or holds the same."""
        due = time.monotonic() - self._saved_when >= unless_within
        if self._store and due and self.done > self._saved_at:
            self._store.save(self.block.name, self.block.runs, self.done, self._arrays())
            self._saved_at, self._saved_when = self.done, time.monotonic()

    @contextlib.contextmanager
    def saved_on_error(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            self.save()
            raise

    def metrics(self) -> dict[str, Shaped[np.ndarray, "run point"]]:
        """The curves so far, the unfinished point included."""
        # Copied, because a view would keep the next stride from reusing the buffer.
        began = time.thread_time()
        metrics = jax.tree.map(np.array, self._carry.curves).metrics()
        self._copying_seconds = time.thread_time() - began
        if len(self._evaluations):
            metrics[EVAL_RETURN] = self._scores.copy()
        metrics = {name: curves[: len(self.block.runs)] for name, curves in metrics.items()}
        if not self._earlier:
            return metrics
        first, steps = self._earlier[0], self._ends * self._iteration_steps
        earlier = {x: np.stack([run.metrics[x] for run in self._earlier]) for x in first.metrics}
        return continued(first.steps, earlier, steps, metrics)[1]

    def finish(self) -> tuple[Finished, Policy]:
        """The block's results, and its policies as one batch on the host."""
        scored, count = jax.device_get(self._score()), len(self.block.runs)
        mishaps = {}
        if scored.mishaps is not None:
            mishaps = self.mishaps[-1].counts() | {"earlier": self._partial[:count]}
        finite, eval_return = scored.finite[:count], scored.eval_return[:count]
        if self._best and (lanes := np.flatnonzero(self._best.held[:count])).size:
            best = jax.tree.map(lambda leaf: leaf[lanes], self._best.policies())
            self._outcomes.add_snapshots([self.block.runs[x] for x in lanes], BEST, best)
        best_returns = None
        if self._best:
            with config_at_fault():
                best_returns = self._best.fresh_returns(
                    self._lanes, scored.policy, self._eval_episodes, self._earlier
                )[:count]
        self._outcomes.add_states(self.block, self._carry.state)
        return Finished(self.metrics(), finite, eval_return, mishaps, best_returns), scored.policy

    def _run(self, last: int) -> None:
        with config_at_fault():
            span = np.int32(self.done), np.int32(last)
            carry = self._program.advance(self._lanes, self._carry, *span)
            self._carry, self.done = jax.block_until_ready(carry), last

    def _run_with_python_envs(self, last: int) -> None:
        """An iteration at a time, so that no more than one is lost to an env that has failed."""
        while self.done < last and not self._envs.error:
            self._run(self.done + 1)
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
                f"Going on with new episodes in {runs}, since a Python env's state is not saved. "
                "The results are not bit-identical to those of a run that was never stopped."
            )

    def _was_stopped_evaluating(self) -> bool:
        if not (self._envs.has_envs and self.done in self._evaluations):
            return False
        return bool(np.isnan(self._scores[:, np.searchsorted(self._ends, self.done)]).all())

    def _evaluate(self) -> None:
        assert self._best
        # Such a checkpoint lacks this score, so a run that can resume exactly keeps its last one.
        with self.saved_on_error() if self._envs.has_envs else contextlib.nullcontext():
            scored = self._score()
        returns = np.asarray(scored.eval_return)
        self._best.offer(
            scored.policy, returns[: len(self.block.runs)], self.metrics()[EVAL_RETURN]
        )
        self._scores[:, np.searchsorted(self._ends, self.done)] = returns
        if scored.mishaps is not None and not self.is_done:
            self._partial += np.asarray(scored.mishaps.cut) + np.asarray(scored.mishaps.invalid)

    def _score(self) -> Scored:
        with config_at_fault():
            scored = jax.block_until_ready(self._program.score(self._lanes, self._carry))
        if scored.mishaps is not None:  # lanes beyond the runs only repeat them
            count = len(self.block.runs)
            self.mishaps.append(EvaluationFaults(*(np.asarray(x)[:count] for x in scored.mishaps)))  # pyright: ignore[reportArgumentType]
        return scored

    def _latest(self, store: Checkpoints) -> tuple[int, dict[str, Any]] | None:
        """Its latest checkpoint, or else its rows in that of the block that it was split from."""
        source = next((x for x in self.block.lineage() if store.latest_iteration(x.name)), None)
        saved = source and store.latest(
            source.name, source.runs, self._arrays(), self._iteration_steps
        )
        if not (source and saved) or source is self.block:
            return saved or None
        first = source.runs.index(self.block.runs[0])
        rows = np.resize(first + np.arange(len(self.block.runs)), len(self._scores))
        return saved[0], jax.tree.map(lambda leaf: leaf[rows], saved[1])

    def _restore(self, arrays: dict[str, Any]) -> None:
        self._scores = np.array(arrays["eval_returns"])
        self._partial = np.array(arrays["eval_partial"])
        if self._best:
            self._best.restore(arrays["best"])
        self._put(Carry(arrays["state"], self._carry.curves.with_columns(arrays["curves"])))

    def _extend(self, earlier: Earlier) -> None:
        """The curves on the device are an unbroken run's, whose first points stay empty."""
        self.done = int(self._earlier[0].steps[-1]) // self._iteration_steps
        for lane, run in enumerate(self._earlier):
            kinds = ("earlier", "cut", "invalid")
            self._partial[lane] = sum(run.eval_mishaps.get(kind, 0) for kind in kinds)
        env_steps = self.done * self._iteration_steps
        state = earlier.states.batch(self.block.runs, self._carry.state, env_steps)
        self._put(self._carry._replace(state=state))

    def _put(self, carry: Carry) -> None:
        del self._carry  # the device need not hold both
        self._carry = jax.device_put(
            carry, jax.tree.leaves(self._lanes)[0].sharding, may_alias=False
        )

    def _arrays(self) -> dict[str, Any]:
        state, curves = self._carry
        evaluations: dict[str, Any] = {"eval_returns": self._scores, "eval_partial": self._partial}
        if self._best:
            evaluations["best"] = self._best.saved()
        return {"state": state, "curves": curves.columns(), **evaluations}
