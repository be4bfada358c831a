"""Soft actor-critic with a learned temperature (Haarnoja et al. 2018), and its defaults."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.core import Tracer
from jaxtyping import Array, Float, PRNGKeyArray, PyTree, Shaped

from eqxrl import AbstractSoftAgent, Box, Discrete, InputError, Moment, SoftLearners, blocks
from eqxrl.blocks import Metrics, Network, ReplayBatch


class SAC(AbstractSoftAgent):
    """SAC for continuous actions within bounds, or discrete ones.

    A network has an `actor`, from an observation to a distribution that `tanh` then squashes, and
    a `critic`, from an observation and an action in [-1, 1] to a value. For discrete actions, the
    distribution is categorical, and the critic maps an observation to a Q-value per action.
    """

    acts_in = (Box, Discrete)
    usual_env = "Pendulum-v1"

    def __check_init__(self) -> None:
        space, wanted = self.env.action_space, self.target_entropy
        if not isinstance(space, Discrete) or wanted is None or isinstance(wanted, Tracer):
            return
        most = math.log(space.n)
        if not 0 <= wanted < most:
            raise InputError(
                f"target_entropy={wanted:g}: must be below log({space.n}) = {most:.3g}, the most "
                "that these actions can have, and at least 0. It could never be reached."
            )

    @property
    def _is_discrete(self) -> bool:
        return isinstance(self.env.action_space, Discrete)

    def act(self, state: Any, obs: PyTree[Array], now: Moment) -> Shaped[Array, "env ..."]:
        if not self._is_discrete:
            return super().act(state, obs, now)
        actor = state.learners.actor.network
        return jax.random.categorical(
            now.key, blocks.apply(actor, obs, key=now.key, through=self._logits)
        )

    def compute_target(
        self, learners: SoftLearners, batch: ReplayBatch, key: PRNGKeyArray
    ) -> Float[Array, " sample"]:
        """`r + γ·(min Q_target(s′, a′) − α·log π(a′|s′))`, with `a′` from the current actor."""
        actor, obs = learners.actor.network, batch.next_obs
        value, log_prob, _ = self._outlook(actor, learners.target_critics, obs, key, training=False)
        return batch.target(value - learners.temperature * log_prob)

    def compute_critic_loss(
        self, critics: Sequence[Network], batch: ReplayBatch, target: Array, key: PRNGKeyArray
    ) -> tuple[Float[Array, ""], Metrics]:
        """`½·Σᵢ mean((Qᵢ(s, a) − target)²)`"""
        if not self._is_discrete:
            return blocks.critic_loss(critics, batch, target, key)
        q_values, statistics = blocks.critic_values_in_training(critics, batch.obs, None, key)
        values = [blocks.value_of(each, batch.action) for each in q_values]
        loss, metrics = blocks.squared_errors(values, batch, target)
        return loss, metrics | statistics

    def compute_actor_loss(
        self, actor: Network, learners: SoftLearners, batch: ReplayBatch, key: PRNGKeyArray
    ) -> tuple[Float[Array, ""], Metrics]:
        """`mean(α·log π(a|s) − min Q(s, a))`, differentiated through the choice of `a`."""
        critics = learners.critics.network
        value, log_prob, statistics = self._outlook(actor, critics, batch.obs, key, training=True)
        loss = jnp.mean(learners.temperature * log_prob - value)
        return loss, {"entropy": -log_prob.mean(), **statistics}

    def usual_entropy(self, batch: ReplayBatch) -> Any:
        if not isinstance(space := self.env.action_space, Discrete):
            return super().usual_entropy(batch)
        uniform = jax.vmap(blocks.mask_values, (None, 0))(jnp.zeros(space.n), batch.obs)
        return 0.89 * jax.nn.logsumexp(uniform, axis=1).mean()  # the log of the legal actions

    def _outlook(
        self, actor: Network, critics: Any, obs: PyTree[Array], key: PRNGKeyArray, *, training: bool
    ) -> tuple[Float[Array, " sample"], Float[Array, " sample"], Metrics]:
        """`min Q(s, a)` and `log π(a|s)`, for a sampled `a` or as means over discrete ones."""
        if not self._is_discrete:
            action, log_prob, statistics = blocks.sample_squashed(
                actor, obs, key, training=training
            )
            return (
                blocks.lowest(blocks.critic_values(critics, obs, action, key)),
                log_prob,
                statistics,
            )
        if training:
            logits, statistics = blocks.apply_in_training(actor, obs, key=key, through=self._logits)
        else:
            logits, statistics = blocks.apply(actor, obs, key=key, through=self._logits), {}
        q_values = blocks.lowest(blocks.critic_values(critics, obs, None, key))
        chances, log_chances = jnp.exp(logits), jnp.where(logits > -jnp.inf, logits, 0)
        return (chances * q_values).sum(axis=1), (chances * log_chances).sum(axis=1), statistics

    def _logits(self, actor: Network, obs: PyTree[Array]) -> Float[Array, " action"]:
        """Log-probabilities, which are −inf for actions that are not legal."""
        legal: Any = blocks.mask_distribution(actor(obs), obs, self.env.action_space)
        return legal.logits
