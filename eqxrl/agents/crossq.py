"""CrossQ (Bhatt et al. 2024), with its paper's defaults but for critics half as wide."""

from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Literal

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float, PRNGKeyArray

import eqxrl.blocks as blocks
import eqxrl.nn as nn
from eqxrl.agents.sac import AbstractSoftAgent, SoftLearners
from eqxrl.blocks import Metrics, Network, ReplayBatch
from eqxrl.settings import setting


class CrossQ(AbstractSoftAgent):
    """CrossQ for continuous actions within bounds: SAC with batch renorm, and no target network.

    The network is like SAC's. Your own should use batch normalisation, such as `nn.BatchRenorm`.
    """

    has_target_critics = False
    usual_sizes: ClassVar = {"hidden_sizes": (256, 256), "critic_hidden_sizes": (1024, 1024)}

    lr: float = 1e-3
    policy_delay: int = 3
    hidden_sizes: tuple[int, ...] | None = setting(
        None, "Hidden widths of the actor; null is [256,256].", above=0
    )
    critic_hidden_sizes: tuple[int, ...] | None = setting(
        None, "Hidden widths of each critic; null is [1024,1024].", above=0
    )
    network: nn.Torso | Callable = "mlp"  # pyright: ignore[reportIncompatibleVariableOverride]
    optimizer: Literal["adam"] | Callable = setting(
        "adam",
        "adam (with β₁ = 0.5) or, in Python, a function from the learning rate to an optax "
        "optimiser.",
    )
    tau: None = setting(None, "Unused: CrossQ has no target network.")  # pyright: ignore

    @property
    def network_spec(self) -> nn.Spec:
        return super().network_spec.with_options(batch_renorm=True)

    def init_learner(self, network: Any) -> blocks.Learner:
        optimizer = self.optimizer if callable(self.optimizer) else adam
        return blocks.Learner.init(network, optimizer, elementwise=optimizer is adam)

    def compute_target(
        self, learners: SoftLearners, batch: ReplayBatch, key: PRNGKeyArray
    ) -> tuple[Float[Array, "sample ..."], Float[Array, " sample"]]:
        """`a′` and its bonus `−α·log π(a′|s′)`. The critics value it within their own loss."""
        action, log_prob, _ = blocks.sample_squashed(learners.actor.network, batch.next_obs, key)
        return action, -learners.temperature * log_prob

    def compute_critic_loss(
        self, critics: Sequence[Network], batch: ReplayBatch, target: Any, key: PRNGKeyArray
    ) -> tuple[Float[Array, ""], Metrics]:
        """SAC's loss, with `(s, a)` and `(s′, a′)` in one batch, so that they share statistics."""
        next_action, bonus = target
        pairs = [(batch.obs, batch.action), (batch.next_obs, next_action)]
        obs, action = jax.tree.map(lambda *halves: jnp.concatenate(halves), *pairs)
        both, statistics = blocks.critic_values_in_training(critics, obs, action, key)
        values, next_values = zip(*(jnp.split(each, 2) for each in both), strict=True)
        goal = batch.target(blocks.held_constant(blocks.lowest(next_values)) + bonus)
        loss, metrics = blocks.squared_errors(values, batch, goal)
        return loss, metrics | statistics

    def compute_actor_loss(
        self, actor: Network, learners: SoftLearners, batch: ReplayBatch, key: PRNGKeyArray
    ) -> tuple[Float[Array, ""], Metrics]:
        """`mean(α·log π(a|s) − min Q(s, a))`, with the critics on their running statistics."""
        action, log_prob, statistics = blocks.sample_squashed(actor, batch.obs, key, training=True)
        value = blocks.lowest(
            blocks.critic_values(learners.critics.network, batch.obs, action, key)
        )
        loss = jnp.mean(learners.temperature * log_prob - value)
        return loss, {"entropy": -log_prob.mean(), **statistics}


def adam(lr: Any) -> optax.GradientTransformation:
    return optax.adam(lr, b1=0.5)
