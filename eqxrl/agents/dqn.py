"""Deep Q-learning (Mnih et al. 2015), with PureJaxRL's defaults."""

from typing import Any

import chex
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from eqxrl import AbstractQAgent, blocks, nn, setting
from eqxrl.blocks import Metrics, Network, ReplayBatch


class DQN(AbstractQAgent):
    """DQN for discrete actions. All intervals count env steps, summed over envs.

    A network maps one observation to a Q-value per action.
    """

    double: bool = setting(False, "Let the online network choose the next action to value.")
    dueling: bool = setting(False, "Learn a state's value and its actions' advantages apart.")
    hidden_sizes: tuple[int, ...] | None = setting(
        None, "Widths of the hidden layers; null is [120,84].", above=0
    )
    activation: nn.Activation | None = setting(None, "Nonlinearity of those; null is relu.")

    def __check_init__(self) -> None:
        nn.check_factory(self, "hidden_sizes", "activation", "dueling")

    @property
    def implied_settings(self) -> dict[str, Any]:
        return nn.architecture(self, hidden_sizes=(120, 84), activation="relu", dueling=False)

    def init_network(self, key: PRNGKeyArray) -> Network:
        return nn.build_network(self.network, nn.QNetwork, self.env, key, **self.implied_settings)

    def compute_loss(
        self, network: Network, target_network: Network, batch: ReplayBatch, key: PRNGKeyArray
    ) -> tuple[Float[Array, ""], Metrics]:
        """`mean((Q(s, a) − r − γⁿ·Q_target(s′, a′))²)`, where `a′` is the best legal action."""
        target_key, choice_key, online_key = jax.random.split(key, 3)
        next_q_values = blocks.apply(target_network, batch.next_obs, key=target_key)
        if self.double:
            preferred = blocks.apply(network, batch.next_obs, key=choice_key)
            next_action = jax.vmap(blocks.greedy)(preferred, batch.next_obs)
            target = batch.target(blocks.value_of(next_q_values, next_action))
        else:
            target = batch.target(jax.vmap(blocks.best_value)(next_q_values, batch.next_obs))

        q_values, statistics = blocks.apply_in_training(network, batch.obs, key=online_key)
        q_value = blocks.value_of(q_values, batch.action)
        chex.assert_equal_shape([q_value, target])
        return jnp.mean((q_value - target) ** 2), {"mean_q": q_value.mean(), **statistics}
