"""Soft actor-critic with a learned temperature (Haarnoja et al. 2018), and its defaults."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float, PRNGKeyArray, PyTree

from eqxrl import AbstractOffPolicyAgent, Box, Moment, Policy, blocks, nn, setting
from eqxrl.blocks import Learner, Metrics, Network, ReplayBatch


class Learners(NamedTuple):
    actor: Learner
    critics: Learner
    target_critics: Any
    log_temperature: Learner

    @property
    def temperature(self) -> Float[Array, ""]:
        return jnp.exp(self.log_temperature.network.unpack())


class SACState(NamedTuple):
    learners: Learners
    replay: blocks.Replay
    collector: blocks.Collector


class SAC(AbstractOffPolicyAgent[SACState]):
    """SAC for continuous actions within bounds. It acts at random until learning starts.

    A network has an `actor`, from an observation to a distribution that `tanh` then squashes, and
    a `critic`, from an observation and an action in [-1, 1] to a value.
    """

    acts_in = (Box,)

    initial_temperature: float = setting(1.0, "First weight of the entropy.", above=0)
    target_entropy: float | None = setting(
        None, "What the temperature aims at; null is minus the number of action dimensions."
    )
    critic_obs: nn.Entries = None
    hidden_sizes: tuple[int, ...] | None = setting(
        None, "Widths of the actor and of each critic; null is [256,256].", above=0
    )
    activation: nn.Activation | None = setting(None, "Nonlinearity of those; null is relu.")

    def __check_init__(self) -> None:
        nn.check_factory(self, "hidden_sizes", "activation")

    @property
    def implied_settings(self) -> dict[str, Any]:
        return nn.architecture(self, hidden_sizes=(256, 256), activation="relu")

    def init(self, key: PRNGKeyArray) -> SACState:
        env_key, *keys = jax.random.split(key, 3)
        settings = {"gaussian": True, **self.implied_settings}
        networks = nn.build_actor_and_critics(self.network, self.env, keys, **settings)
        actor, critics = map(self.init_learner, networks)
        log_temperature = Learner.init(jnp.log(self.initial_temperature), optax.adam)
        learners = Learners(actor, critics, critics.target_network(), log_temperature)
        return SACState(learners, *self.init_experience(env_key))

    def act(self, state: SACState, obs: PyTree[Array], now: Moment) -> Float[Array, "env ..."]:
        return blocks.sample_squashed(state.learners.actor.network, obs, now.key)[0]

    def update(self, state: SACState, batch: ReplayBatch, now: Moment) -> tuple[SACState, Metrics]:
        target_key, actor_key, critic_key = jax.random.split(now.key, 3)
        learners, step = state.learners, (now.lr, self.max_grad_norm)
        target = self.compute_target(learners, batch, target_key)
        critics, of_critics = learners.critics.update(
            lambda critics: self.compute_critic_loss(critics, batch, target, critic_key), *step
        )
        learners = learners._replace(critics=critics)
        actor, of_actor = learners.actor.update(
            lambda actor: self.compute_actor_loss(actor, learners, batch, actor_key), *step
        )
        # The loss `log α·(H − H̄)` lowers the temperature while the entropy is above its target.
        wanted = -batch.action[0].size if self.target_entropy is None else self.target_entropy
        log_temperature, _ = learners.log_temperature.update(
            lambda log_temperature: (log_temperature * (of_actor["entropy"] - wanted), {}), now.lr
        )
        target_critics = blocks.move_towards(learners.target_critics, critics.network, self.tau)
        state = state._replace(learners=Learners(actor, critics, target_critics, log_temperature))
        metrics = blocks.name_metrics(critic=of_critics, actor=of_actor)
        return state, {"temperature": learners.temperature, **metrics}

    def compute_target(
        self, learners: Learners, batch: ReplayBatch, key: PRNGKeyArray
    ) -> Float[Array, " sample"]:
        """`r + γ·(min Q_target(s′, a′) − α·log π(a′|s′))`, with `a′` from the current actor."""
        action, log_prob, _ = blocks.sample_squashed(learners.actor.network, batch.next_obs, key)
        values = blocks.critic_values(learners.target_critics, batch.next_obs, action, key)
        return batch.target(jnp.minimum(*values) - learners.temperature * log_prob)

    def compute_critic_loss(
        self, critics: Sequence[Network], batch: ReplayBatch, target: Array, key: PRNGKeyArray
    ) -> tuple[Float[Array, ""], Metrics]:
        """`½·Σᵢ mean((Qᵢ(s, a) − target)²)`"""
        return blocks.critic_loss(critics, batch, target, key)

    def compute_actor_loss(
        self, actor: Network, learners: Learners, batch: ReplayBatch, key: PRNGKeyArray
    ) -> tuple[Float[Array, ""], Metrics]:
        """`mean(α·log π(a|s) − min Q(s, a))`, differentiated through the sampled `a`."""
        action, log_prob, statistics = blocks.sample_squashed(actor, batch.obs, key, training=True)
        value = jnp.minimum(*blocks.critic_values(learners.critics.network, batch.obs, action, key))
        loss = jnp.mean(learners.temperature * log_prob - value)
        return loss, {"entropy": -log_prob.mean(), **statistics}

    def policy(self, state: SACState) -> Policy:
        return self.make_policy(state, state.learners.actor.network)
