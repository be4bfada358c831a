"""The categorical agent (Bellemare et al. 2017), with DQN's defaults."""

from collections.abc import Mapping

from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray, Shaped

from eqxrl import AbstractQAgent, blocks, nn, setting
from eqxrl.blocks import Metrics, Network, ReplayBatch


class C51(AbstractQAgent):
    """C51 for discrete actions: DQN that learns how its returns are spread over fixed atoms.

    A network maps one observation to logits, shaped `[action, atom]`.
    """

    categorical = True

    num_atoms: int = setting(51, "Returns that it gives a mass to.", at_least=2, at_most=10_000)
    v_min: float = setting(-100.0, "The lowest of those, as discounted and scaled.")
    v_max: float = setting(100.0, "The highest of those.")

    def __check_init__(self) -> None:
        blocks.check_support(self.v_min, self.v_max)

    def init_network(self, key: PRNGKeyArray) -> Network:
        settings = {"outputs": self.num_atoms, **self.implied_settings}
        return nn.build_network(self.network, nn.QNetwork, self.env, key, **settings)

    def compute_loss(
        self, network: Network, target_network: Network, batch: ReplayBatch, key: PRNGKeyArray
    ) -> tuple[Float[Array, ""], Metrics]:
        """The cross-entropy of `Z(s, a)` with `r + γⁿ·Z_target(s′, a′)`, projected on the atoms."""
        next_logits, next_action = self.look_ahead(network, target_network, batch, key)
        logits, statistics = self.predict(network, batch, key)
        rows = blocks.row_of(logits, batch.action), blocks.row_of(next_logits, next_action)
        losses, metrics = blocks.categorical_loss(*rows, batch, self.v_min, self.v_max)
        return batch.mean(losses), {**metrics, **batch.priorities(losses), **statistics}

    def warnings_for(self, metrics: Mapping[str, Shaped[ArrayLike, " point"]]) -> list[str]:
        return blocks.support_warnings(metrics, self.v_min, self.v_max)
