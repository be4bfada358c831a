"""Implicit quantile networks (Dabney et al. 2018), with DQN's defaults."""

import jax
from jaxtyping import Array, Float, PRNGKeyArray

import eqxrl.blocks as blocks
import eqxrl.nn as nn
from eqxrl.agents.dqn import AbstractQAgent
from eqxrl.blocks import Metrics, Network, ReplayBatch
from eqxrl.settings import setting


class IQN(AbstractQAgent):
    """IQN for discrete actions: DQN that learns the whole quantile function of its returns.

    A network takes one observation and a `key`, from which it draws fractions in (0, 1). It
    returns `(quantiles, fractions)`, with the quantiles shaped `[action, quantile]`.
    """

    num_quantiles: int = setting(
        32, "Number of quantile fractions sampled for each observation.", at_least=1, at_most=10_000
    )

    @property
    def shares_noise(self) -> bool:
        return False  # each sample draws fractions of its own

    @property
    def network_spec(self) -> nn.Spec:
        spec = super().network_spec.with_options(outputs=self.num_quantiles)
        return spec._replace(network_class=nn.ImplicitQuantileNetwork)

    def compute_loss(
        self, network: Network, target_network: Network, batch: ReplayBatch, key: PRNGKeyArray
    ) -> tuple[Float[Array, ""], Metrics]:
        """The quantile Huber loss of `Z_τ(s, a)` against `r + γⁿ·Z_target,τ′(s′, a′)`."""
        (next_outputs, _), next_action = self.look_ahead(network, target_network, batch, key)
        if not self.double:  # draws that both chose an action and valued it would favour its luck
            other_key = jax.random.fold_in(key, 2)
            _, next_action = self.look_ahead(network, target_network, batch, other_key)
        targets = batch.targets(blocks.row_of(next_outputs, next_action))

        (outputs, fractions), statistics = self.predict(network, batch, key)
        quantiles = blocks.row_of(outputs, batch.action)
        losses = jax.vmap(blocks.quantile_huber_loss)(quantiles, fractions, targets)
        metrics = {"mean_q": quantiles.mean(), **batch.priorities(losses), **statistics}
        return batch.mean(losses), metrics
