"""A block whose lanes can take another's state and other settings between two rounds."""

import contextlib
import dataclasses
from typing import Any

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Float, Shaped

from eqxrl.blocks.rollout import EnvBatch
from eqxrl.envs.guard import is_hopeless
from eqxrl.envs.hosted.tickets import Ticket
from eqxrl.envs.hosted.waiting import Keeper
from eqxrl.errors import InputError
from eqxrl.experiments.failures import config_at_fault
from eqxrl.experiments.outcomes import Outcomes
from eqxrl.experiments.placement import RunBlock
from eqxrl.experiments.plan import Plan
from eqxrl.experiments.population.checks import tuned_settings
from eqxrl.experiments.program import Lanes, Program, Scored
from eqxrl.experiments.trainer import BlockTrainer
from eqxrl.policy import Policy
from eqxrl.results import COPIED, EVAL_RETURN, INVALID, SELECTION_RETURN, TUNED
from eqxrl.settings import plain
from eqxrl.storage.checkpoints import Finished, from_raw
from eqxrl.storage.layouts import Arrays, raw_arrays
from eqxrl.trees import Packed, nodes_by_path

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
