"""Deep Q-learning (Mnih et al. 2015), with PureJaxRL's defaults."""

from typing import Literal

import chex
import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray, PyTree

from eqxrl import AbstractQAgent, blocks, nn, setting
from eqxrl.blocks import Metrics, Network, ReplayBatch


class DQN(AbstractQAgent):
    """DQN for discrete actions. All intervals count env steps, summed over envs.

    A network maps one observation to a Q-value per action.
    """

    loss: Literal["squared", "huber"] = setting("squared", "What an error costs.")
    munchausen: bool = setting(False, "Add the policy's log-probability to rewards in targets.")
    munchausen_alpha: float = setting(
        0.9, "The weight of that.", at_least=0, at_most=1, needs="munchausen"
    )
    munchausen_tau: float = setting(0.03, "That policy's temperature.", above=0, needs="munchausen")

    def init_network(self, key: PRNGKeyArray) -> Network:
        return nn.build_network(self.network, nn.QNetwork, self.env, key, **self.implied_settings)

    def compute_loss(
        self, network: Network, target_network: Network, batch: ReplayBatch, key: PRNGKeyArray
    ) -> tuple[Float[Array, ""], Metrics]:
        """`mean((Q(s, a) − r − γⁿ·Q_target(s′, a′))²)`, where `a′` is the best legal action."""
        next_q_values, next_action = self.look_ahead(network, target_network, batch, key)
        if self.munchausen:
            q_values = blocks.apply(target_network, batch.obs)
            weights = (self.munchausen_alpha, self.munchausen_tau)
            target = munchausen_target(q_values, next_q_values, batch, *weights)
        elif self.double:
            target = batch.target(blocks.value_of(next_q_values, next_action))
        else:
            target = batch.target(jax.vmap(blocks.best_value)(next_q_values, batch.next_obs))

        q_values, statistics = self.predict(network, batch, key)
        q_value = blocks.value_of(q_values, batch.action)
        chex.assert_equal_shape([q_value, target])
        error = q_value - target
        loss = batch.mean(optax.huber_loss(error) if self.loss == "huber" else error**2)
        return loss, {"mean_q": q_value.mean(), **batch.priorities(error), **statistics}


def munchausen_target(
    q_values: Float[Array, "sample action"],
    next_q_values: Float[Array, "sample action"],
    batch: ReplayBatch,
    alpha: Float[ArrayLike, ""],
    tau: Float[ArrayLike, ""],
) -> Float[Array, " sample"]:
    """`r + α·clip(Q(s, a) − V(s), −1, 0) + γ·V(s′)`, with `V = τ·logsumexp(Q/τ)`.

    That is over legal actions, and each `Q` is the target network's (Vieillard et al. 2020).
    """

    def soft_value(q_values: Float[Array, " action"], obs: PyTree[Array]) -> Float[Array, ""]:
        return jax.nn.logsumexp(blocks.mask_values(q_values / tau, obs)) * tau

    gap = blocks.value_of(q_values, batch.action) - jax.vmap(soft_value)(q_values, batch.obs)
    next_value = jax.vmap(soft_value)(next_q_values, batch.next_obs)
    return batch.target(next_value) + jnp.clip(gap, -1, 0) * alpha
