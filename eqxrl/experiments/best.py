"""The best policy that each run of a block has shown in its evaluations."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jaxtyping import Array, Bool, Float

from eqxrl.agent import AbstractAgent
from eqxrl.blocks.randomness import spare_keys
from eqxrl.experiments.program import Lanes
from eqxrl.policy import Policy
from eqxrl.results import Run
from eqxrl.storage.checkpoints import from_raw
from eqxrl.storage.layouts import raw_arrays
from eqxrl.training.evaluate import evaluate
from eqxrl.training.loop import Keys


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
