"""The categorical agent (Bellemare et al. 2017), with DQN's defaults."""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import Tracer
from jaxtyping import Array, ArrayLike, Float, Int, PRNGKeyArray, Shaped

import eqxrl.blocks as blocks
import eqxrl.nn as nn
from eqxrl.agent import Report
from eqxrl.agents.dqn import AbstractQAgent
from eqxrl.blocks import Metrics, Network, ReplayBatch
from eqxrl.errors import InputError
from eqxrl.settings import setting, show

_FIRST_SUPPORT = 100.0
_RETURN_STEPS = 1000  # ten times the horizon of the usual discount
# Small, since an agent learns to avoid an action whose best returns are cut off.
_MOST_CUT = 0.005


class C51State(NamedTuple):
    learner: blocks.Learner
    target_network: Any
    replay: blocks.Replay
    collector: blocks.Collector
    support: Float[Array, "*seed"]
    """How far from 0 an end of the support lies, if it was not given."""


class C51(AbstractQAgent):
    """C51 for discrete actions: DQN that learns a categorical distribution of returns.

    A network maps one observation to logits, shaped `[action, atom]`.
    """

    categorical = True
    _learned_fields = ("support",)

    num_atoms: int = setting(
        51, "Number of atoms in the distribution of returns.", at_least=2, at_most=10_000
    )
    v_min: float | None = setting(
        None,
        "Lowest return that the distribution can represent; null starts at -100, and widens to "
        "cover the returns seen.",
    )
    v_max: float | None = setting(
        None,
        "Highest return that the distribution can represent; null starts at 100, and widens to "
        "cover the returns seen.",
    )

    def __check_init__(self) -> None:
        if self.v_min is not None and self.v_max is not None:
            check_support(self.v_min, self.v_max)

    @property
    def support(self) -> tuple[Float[ArrayLike, ""], Float[ArrayLike, ""]]:
        """The lowest and highest atom. Inside `step`, these are the current, widened values."""
        return (
            -_FIRST_SUPPORT if self.v_min is None else self.v_min,
            _FIRST_SUPPORT if self.v_max is None else self.v_max,
        )

    def init(self, key: PRNGKeyArray) -> Any:
        state = super().init(key)
        if not self.categorical or (self.v_min is not None and self.v_max is not None):
            return state
        support = jnp.float32(_FIRST_SUPPORT)
        if self.v_min is not None:
            support = jnp.maximum(support, 2 * self.v_min)
        if self.v_max is not None:
            support = jnp.maximum(support, -2 * self.v_max)
        return C51State(*state, support)

    def step(self, state: Any, iteration: Int[Array, ""], key: PRNGKeyArray) -> tuple[Any, Report]:
        if not hasattr(state, "support"):
            return super().step(state, iteration, key)
        ends = {
            "v_min": -state.support if self.v_min is None else self.v_min,
            "v_max": state.support if self.v_max is None else self.v_max,
        }
        state, report = AbstractQAgent.step(
            dataclasses.replace(self, **ends), state, iteration, key
        )
        state = state._replace(support=self._widened_support(state))
        return state, Report(report.episodes, {**report.metrics, **ends})

    def _widened_support(self, state: C51State) -> Float[Array, ""]:
        """Twice the largest recent return, if that lies outside. So the atoms seldom move."""
        returns = self._recent_returns(state)
        needed = jnp.maximum(
            -returns.min() if self.v_min is None else 0, returns.max() if self.v_max is None else 0
        )
        is_outside = needed > 1.001 * state.support  # beyond rounding
        return jnp.where(is_outside, 2 * needed, state.support)

    def _recent_returns(self, state: C51State) -> Float[Array, "step env"]:
        """The discounted, scaled return that followed each of the latest steps in replay."""
        latest = state.replay.latest_rewards(_RETURN_STEPS)
        terminal = latest.terminated if self.bootstrap_truncation else latest.ended
        discounts = jnp.where(terminal | latest.invalid, 0, self.gamma)
        on_gpu = jax.default_backend() != "cpu"  # where each turn of a loop is a launch
        rewards = state.collector.normalize_rewards(latest.reward) * self.reward_scale
        returns = blocks.discounted_sums(rewards, discounts, on_gpu)
        # Where no episode has ended, these steps stand in for those that are still to come.
        unseen = discounts.prod(axis=0)
        return jax.lax.stop_gradient(returns / jnp.where(unseen < 1, 1 - unseen, 1))

    @property
    def network_spec(self) -> nn.Spec:
        return super().network_spec.with_options(outputs=self.num_atoms)

    def compute_loss(
        self, network: Network, target_network: Network, batch: ReplayBatch, key: PRNGKeyArray
    ) -> tuple[Float[Array, ""], Metrics]:
        """The cross-entropy of `Z(s, a)` with `r + γⁿ·Z_target(s′, a′)`, projected on the atoms."""
        next_logits, next_action = self.look_ahead(network, target_network, batch, key)
        logits, statistics = self.predict(network, batch, key)
        rows = blocks.row_of(logits, batch.action), blocks.row_of(next_logits, next_action)
        losses, metrics = blocks.categorical_loss(*rows, batch, *self.support)
        return batch.mean(losses), {**metrics, **batch.priorities(losses), **statistics}

    def warnings_for(self, metrics: Mapping[str, Shaped[ArrayLike, " point"]]) -> list[str]:
        return support_warnings(metrics, self.v_min, self.v_max)


def check_support(v_min: Float[ArrayLike, ""], v_max: Float[ArrayLike, ""]) -> None:
    if isinstance(v_min, Tracer) or isinstance(v_max, Tracer):
        return
    if np.asarray(v_min) >= np.asarray(v_max):
        raise InputError(f"v_min={show(v_min)}: must be below v_max={show(v_max)}.")


def support_warnings(
    metrics: Mapping[str, Any],
    v_min: Float[ArrayLike, ""] | None,
    v_max: Float[ArrayLike, ""] | None,
) -> list[str]:
    """A sentence for each given end at which much of the targets' mass was still cut."""
    lines = []
    for side, name, end in (("below", "v_min", v_min), ("above", "v_max", v_max)):
        shares = np.asarray(metrics.get(f"{side}_{name}", []))
        late = shares[len(shares) * 3 // 4 :]
        if end is not None and np.isfinite(late).any() and (share := np.nanmean(late)) > _MOST_CUT:
            lines.append(
                f"Late in training, {share:.1%} of the targets' mass lay {side} "
                f"{name}={show(end)}, so values are cut off. Move {name}, or lower reward_scale."
            )
    return lines
