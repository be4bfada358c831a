"""Rainbow (Hessel et al. 2018). Its six parts are on, and the rest of its defaults are DQN's."""

import jax.numpy as jnp
import optax
from jaxtyping import Array, Float, PRNGKeyArray

import eqxrl.blocks as blocks
import eqxrl.nn as nn
from eqxrl.agents.c51 import C51
from eqxrl.blocks import Metrics, Network, ReplayBatch
from eqxrl.settings import setting

_LARGEST_PRIORITY = 100  # a cross-entropy has no bound, and one sample could crowd out the rest


class Rainbow(C51):
    """Rainbow for discrete actions: C51 with five more additions, each of which can be turned off.

    A network maps one observation to logits, shaped `[action, atom]`, or to a Q-value per action
    if it is not `distributional`. The settings add no noisy or dueling layers to your own network.
    """

    double: bool = True
    dueling: bool = True
    noisy: bool = True
    n_step: int = 3
    prioritized: bool = True
    priority_exponent: float = 0.5
    distributional: bool = setting(
        True, "Learn a distribution of returns, as C51 does; false learns Q-values, as DQN does."
    )
    num_atoms: int = setting(
        51,
        "Number of atoms in the distribution of returns.",
        at_least=2,
        at_most=10_000,
        needs="distributional",
    )
    v_min: float | None = setting(
        None,
        "Lowest return that the distribution can represent; null starts at -100, and widens to "
        "cover the returns seen.",
        needs="distributional",
    )
    v_max: float | None = setting(
        None,
        "Highest return that the distribution can represent; null starts at 100, and widens to "
        "cover the returns seen.",
        needs="distributional",
    )

    @property
    def categorical(self) -> bool:  # pyright: ignore[reportIncompatibleVariableOverride]
        return self.distributional

    @property
    def network_spec(self) -> nn.Spec:
        outputs = self.num_atoms if self.distributional else None
        return super().network_spec.with_options(outputs=outputs)

    def compute_loss(
        self, network: Network, target_network: Network, batch: ReplayBatch, key: PRNGKeyArray
    ) -> tuple[Float[Array, ""], Metrics]:
        """C51's cross-entropy, or without atoms the Huber loss of DQN's error."""
        next_outputs, next_action = self.look_ahead(network, target_network, batch, key)
        outputs, statistics = self.predict(network, batch, key)
        if self.distributional:
            rows = blocks.row_of(outputs, batch.action), blocks.row_of(next_outputs, next_action)
            losses, metrics = blocks.categorical_loss(*rows, batch, *self.support)
            errors = jnp.minimum(losses, _LARGEST_PRIORITY)
        else:
            q_value = blocks.value_of(outputs, batch.action)
            errors = q_value - batch.target(blocks.value_of(next_outputs, next_action))
            losses, metrics = optax.huber_loss(errors), {"mean_q": q_value.mean()}
        return batch.mean(losses), {**metrics, **batch.priorities(errors), **statistics}
