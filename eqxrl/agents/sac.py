"""Soft actor-critic with a learned temperature (Haarnoja et al. 2018), and its defaults.

`AbstractSoftAgent` is the algorithm, which TQC and CrossQ share. `SAC` adds its target and losses.
"""

import abc
import math
from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.core import Tracer
from jaxtyping import Array, Float, PRNGKeyArray, PyTree, Shaped

import eqxrl.blocks as blocks
import eqxrl.nn as nn
from eqxrl.agents.actor_critic import AbstractActorCriticAgent
from eqxrl.agents.off_policy import Moment
from eqxrl.blocks import Learner, Metrics, Network, ReplayBatch
from eqxrl.envs.spaces import Box, Discrete
from eqxrl.errors import InputError
from eqxrl.policy import Policy
from eqxrl.settings import setting


class SoftLearners(NamedTuple):
    """The networks of SAC and its variants, each with its optimiser, and the target critics."""

    actor: Learner
    critics: Learner
    target_critics: Any
    log_temperature: Learner

    @property
    def temperature(self) -> Float[Array, ""]:
        return jnp.exp(self.log_temperature.network.unpack())


class SoftState(NamedTuple):
    learners: SoftLearners
    replay: blocks.Replay
    collector: blocks.Collector


class AbstractSoftAgent(AbstractActorCriticAgent[SoftState]):
    """The base class of SAC and its variants. A subclass implements a target and two losses.

    Each update trains the critics, and every `policy_delay`-th also trains the actor and the
    temperature. Then the target critics, if there are any, move towards the critics by `tau`.
    """

    has_target_critics: ClassVar[bool] = True

    initial_temperature: float = setting(
        1.0, "Initial temperature (alpha), the weight of the entropy bonus.", above=0
    )
    target_entropy: float | None = setting(
        None,
        "Entropy that the temperature is tuned to reach; null is minus the number of action "
        "dimensions, or 0.89 of the maximum entropy for discrete actions.",
    )

    @property
    def network_spec(self) -> nn.Spec:
        return super().network_spec.with_options(gaussian=True)

    @abc.abstractmethod
    def compute_target(
        self, learners: SoftLearners, batch: ReplayBatch, key: PRNGKeyArray
    ) -> PyTree:
        """What `compute_critic_loss` is given as its `target`."""

    @abc.abstractmethod
    def compute_critic_loss(
        self, critics: Sequence[Network], batch: ReplayBatch, target: PyTree, key: PRNGKeyArray
    ) -> tuple[Float[Array, ""], Metrics]:
        """The loss of the critics, and its metrics."""

    @abc.abstractmethod
    def compute_actor_loss(
        self, actor: Network, learners: SoftLearners, batch: ReplayBatch, key: PRNGKeyArray
    ) -> tuple[Float[Array, ""], Metrics]:
        """The loss of the actor, and its metrics, which must include `entropy`."""

    def usual_entropy(self, batch: ReplayBatch) -> Any:
        """The target entropy to use when `target_entropy` is `None`."""
        return -batch.action[0].size

    def init(self, key: PRNGKeyArray) -> SoftState:
        env_key, *keys = jax.random.split(key, 1 + self.num_critics)
        actor, critics = self.init_actor_and_critics(keys)
        target_critics = critics.target_network() if self.has_target_critics else None
        log_temperature = Learner.init(jnp.log(self.initial_temperature), optax.adam)
        learners = SoftLearners(actor, critics, target_critics, log_temperature)
        return SoftState(learners, *self.init_experience(env_key))

    def act(self, state: SoftState, obs: PyTree[Array], now: Moment) -> Shaped[Array, "env ..."]:
        return blocks.sample_squashed(state.learners.actor.network, obs, now.key)[0]

    def update(
        self, state: SoftState, batch: ReplayBatch, now: Moment
    ) -> tuple[SoftState, Metrics]:
        target_key, actor_key, critic_key = jax.random.split(now.key, 3)
        learners = state.learners

        # The critics.
        target = self.compute_target(learners, batch, target_key)
        critics, critic_metrics = learners.critics.update(
            lambda critics: self.compute_critic_loss(critics, batch, target, critic_key),
            now.lr,
            self.max_grad_norm,
        )
        learners = learners._replace(critics=critics)

        # The actor and the temperature, once in every policy_delay updates.
        wanted = self.usual_entropy(batch) if self.target_entropy is None else self.target_entropy

        def update_actor(delayed: tuple[Learner, Learner]) -> Any:
            actor, log_temperature = delayed
            actor, metrics = actor.update(
                lambda actor: self.compute_actor_loss(actor, learners, batch, actor_key),
                now.lr,
                self.max_grad_norm,
            )
            # The loss `log α·(H − H̄)` lowers the temperature while the entropy is above its target.
            excess = metrics["entropy"] - wanted
            log_temperature, _ = log_temperature.update(lambda x: (x * excess, {}), now.lr)
            return (actor, log_temperature), metrics

        delayed = (learners.actor, learners.log_temperature)
        (actor, log_temperature), actor_metrics = now.every(
            self.policy_delay, update_actor, delayed
        )

        # Sync the target critics.
        targets = learners.target_critics
        if self.has_target_critics:
            targets = blocks.move_towards(targets, critics.network, self.tau)

        state = state._replace(learners=SoftLearners(actor, critics, targets, log_temperature))
        metrics = blocks.name_metrics(critic=critic_metrics, actor=actor_metrics)
        return state, {"temperature": learners.temperature, **metrics}

    def policy(self, state: SoftState) -> Policy:
        return self.make_policy(state, state.learners.actor.network)


class SAC(AbstractSoftAgent):
    """SAC for continuous actions within bounds, or discrete ones.

    ```python
    agent = eqxrl.SAC("Pendulum-v1", total_timesteps=30_000)
    policy = eqxrl.train(agent, jax.random.key(0)).policy
    ```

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
        value, log_prob, _ = self._value_and_log_prob(
            actor, learners.target_critics, obs, key, training=False
        )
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
        value, log_prob, statistics = self._value_and_log_prob(
            actor, critics, batch.obs, key, training=True
        )
        loss = jnp.mean(learners.temperature * log_prob - value)
        return loss, {"entropy": -log_prob.mean(), **statistics}

    def usual_entropy(self, batch: ReplayBatch) -> Any:
        if not isinstance(space := self.env.action_space, Discrete):
            return super().usual_entropy(batch)
        uniform = jax.vmap(blocks.mask_values, (None, 0))(jnp.zeros(space.n), batch.obs)
        return 0.89 * jax.nn.logsumexp(uniform, axis=1).mean()  # the log of the legal actions

    def _value_and_log_prob(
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
        probs, log_probs = jnp.exp(logits), jnp.where(logits > -jnp.inf, logits, 0)
        return (probs * q_values).sum(axis=1), (probs * log_probs).sum(axis=1), statistics

    def _logits(self, actor: Network, obs: PyTree[Array]) -> Float[Array, " action"]:
        """Log-probabilities, which are −inf for actions that are not legal."""
        legal: Any = blocks.mask_distribution(actor(obs), obs, self.env.action_space)
        return legal.logits
