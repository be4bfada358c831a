"""Truncated quantile critics (Kuznetsov et al. 2020), with SAC's defaults and two critics."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

import eqxrl.blocks as blocks
import eqxrl.nn as nn
from eqxrl.agents.sac import AbstractSoftAgent, SoftLearners
from eqxrl.blocks import Metrics, Network, ReplayBatch
from eqxrl.errors import InputError
from eqxrl.settings import setting


class TQC(AbstractSoftAgent):
    """TQC for continuous actions within bounds: SAC whose critics learn quantiles of returns.

    The network is like SAC's, but its `critic` returns `num_quantiles` values.
    """

    num_quantiles: int = setting(
        25, "Number of quantiles that each critic predicts.", at_least=2, at_most=10_000
    )
    dropped_quantiles: int = setting(
        2, "How many of the highest quantiles to drop from the target, per critic.", at_least=0
    )

    def __check_init__(self) -> None:
        if self.dropped_quantiles >= self.num_quantiles:
            raise InputError(
                f"dropped_quantiles={self.dropped_quantiles}: must be below "
                f"num_quantiles={self.num_quantiles}."
            )

    @property
    def network_spec(self) -> nn.Spec:
        return super().network_spec.with_options(outputs=self.num_quantiles)

    def compute_target(
        self, learners: SoftLearners, batch: ReplayBatch, key: PRNGKeyArray
    ) -> Float[Array, "sample quantile"]:
        """`r + γ·(z − α·log π(a′|s′))`, for all but the highest of the critics' quantiles `z`."""
        action, log_prob, _ = blocks.sample_squashed(learners.actor.network, batch.next_obs, key)
        quantiles = blocks.critic_values(learners.target_critics, batch.next_obs, action, key)
        kept = truncated(quantiles, self.dropped_quantiles)
        return batch.targets(kept - learners.temperature * log_prob[:, None])

    def compute_critic_loss(
        self, critics: Sequence[Network], batch: ReplayBatch, target: Array, key: PRNGKeyArray
    ) -> tuple[Float[Array, ""], Metrics]:
        """The quantile Huber loss, averaged over every pair of a quantile and a target."""
        quantiles, statistics = blocks.critic_values_in_training(
            critics, batch.obs, batch.action, key
        )
        pooled = jnp.concatenate(quantiles, axis=1)
        fractions = jnp.tile(blocks.midpoints(self.num_quantiles), len(quantiles))
        sums = jax.vmap(blocks.quantile_huber_loss, (0, None, 0))(pooled, fractions, target)
        losses = sums / len(fractions)
        return batch.mean(losses), {
            "mean_q": pooled.mean(),
            **batch.priorities(losses),
            **statistics,
        }

    def compute_actor_loss(
        self, actor: Network, learners: SoftLearners, batch: ReplayBatch, key: PRNGKeyArray
    ) -> tuple[Float[Array, ""], Metrics]:
        """`mean(α·log π(a|s) − Q(s, a))`, where `Q` is the mean of all quantiles."""
        action, log_prob, statistics = blocks.sample_squashed(actor, batch.obs, key, training=True)
        quantiles = blocks.critic_values(learners.critics.network, batch.obs, action, key)
        loss = learners.temperature * log_prob.mean() - jnp.stack(quantiles).mean()
        return loss, {"entropy": -log_prob.mean(), **statistics}


def truncated(
    quantiles: Sequence[Float[Array, "sample quantile"]], dropped: int
) -> Float[Array, "sample kept"]:
    """The critics' quantiles, pooled and sorted, without the highest `dropped` for each critic."""
    pooled = jnp.sort(jnp.concatenate(quantiles, axis=1), axis=1, stable=False)
    return pooled[:, : pooled.shape[1] - dropped * len(quantiles)]
