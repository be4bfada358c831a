"""Quantile regression DQN (Dabney et al. 2018), with DQN's defaults."""

import jax
from jaxtyping import Array, Float, PRNGKeyArray

import eqxrl.blocks as blocks
import eqxrl.nn as nn
from eqxrl.agents.dqn import AbstractQAgent
from eqxrl.blocks import Metrics, Network, ReplayBatch
from eqxrl.settings import setting


class QRDQN(AbstractQAgent):
    """QR-DQN for discrete actions: DQN that learns evenly spaced quantiles of its returns.

    A network maps one observation to quantiles, shaped `[action, quantile]`.
    """

    num_quantiles: int = setting(
        32, "Number of quantiles predicted for each action.", at_least=1, at_most=10_000
    )

    @property
    def network_spec(self) -> nn.Spec:
        return super().network_spec.with_options(outputs=self.num_quantiles)

    def compute_loss(
        self, network: Network, target_network: Network, batch: ReplayBatch, key: PRNGKeyArray
    ) -> tuple[Float[Array, ""], Metrics]:
        """The quantile Huber loss of `Z(s, a)` against `r + γⁿ·Z_target(s′, a′)`."""
        next_outputs, next_action = self.look_ahead(network, target_network, batch, key)
        targets = batch.targets(blocks.row_of(next_outputs, next_action))

        outputs, statistics = self.predict(network, batch, key)
        quantiles, fractions = (
            blocks.row_of(outputs, batch.action),
            blocks.midpoints(targets.shape[1]),
        )
        losses = jax.vmap(blocks.quantile_huber_loss, (0, None, 0))(quantiles, fractions, targets)
        metrics = {"mean_q": quantiles.mean(), **batch.priorities(losses), **statistics}
        return batch.mean(losses), metrics
