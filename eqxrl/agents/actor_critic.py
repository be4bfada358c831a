"""What TD3 and SAC's family share: the settings of an actor and its critics."""

from collections.abc import Callable, Sequence
from typing import ClassVar, TypeVar

from jaxtyping import Array, Int, PRNGKeyArray

import eqxrl.nn as nn
from eqxrl.agent import Report
from eqxrl.agents.off_policy import AbstractOffPolicyAgent
from eqxrl.blocks import Learner
from eqxrl.envs.spaces import Box
from eqxrl.errors import InputError
from eqxrl.nn.continuous import with_dropout_rate
from eqxrl.settings import setting, show

State = TypeVar("State")

_SIMBA_SIZES = {"hidden_sizes": (128,), "critic_hidden_sizes": (512, 512)}


class AbstractActorCriticAgent(AbstractOffPolicyAgent[State]):
    """An agent with replay that trains several critics, and less often an actor.

    Attributes:
        usual_sizes: What `hidden_sizes` and `critic_hidden_sizes` come to where they are `None`.
    """

    acts_in = (Box,)
    usual_sizes: ClassVar = {"hidden_sizes": (256, 256)}

    policy_delay: int = setting(1, "Critic updates per actor update.", at_least=1, at_most=1000)
    num_critics: int = setting(2, "Number of critics.", at_least=1, at_most=100)
    dropout: float | None = setting(
        None,
        "Dropout rate in the critics' hidden layers; null is no dropout.",
        at_least=0,
        at_most=0.99,
    )
    layer_norm: bool = setting(False, "Put a layer norm before each of the critics' activations.")
    critic_obs: nn.Entries = None
    hidden_sizes: tuple[int, ...] | None = setting(
        None,
        "Hidden widths of the actor and the critics; null is [256,256], or [400,300] in TD3. With "
        "network=simba it sets only the actor's, and null is [128].",
        above=0,
    )
    critic_hidden_sizes: tuple[int, ...] | None = setting(
        None,
        "Hidden widths of each critic; null follows hidden_sizes, or is [512,512] with "
        "network=simba.",
        above=0,
    )
    activation: nn.Activation | None = setting(
        None, "Activation function of the hidden layers; null is relu."
    )
    network: nn.Backbone | Callable = "mlp"  # pyright: ignore[reportIncompatibleVariableOverride]

    def __check_init__(self) -> None:
        for name in ("dropout", "layer_norm"):
            value = getattr(self, name)
            if value is None or value is False or callable(self.network):
                continue
            if self.network == "simba":
                raise InputError(
                    f"{name}={show(value)}: would have no effect beside network=simba."
                )
            sizes = self.implied_settings
            if not sizes.get("critic_hidden_sizes", sizes["hidden_sizes"]):
                raise InputError(
                    f"{name}={show(value)}: would have no effect on critics with no hidden layer."
                )

    @property
    def network_spec(self) -> nn.Spec:
        sizes = _SIMBA_SIZES if self.network == "simba" else self.usual_sizes
        settings = ("critic_hidden_sizes", "dropout", "layer_norm")
        return nn.Spec(nn.QActorCritic, {**sizes, "activation": "relu"}, settings)

    def init_actor_and_critics(self, keys: Sequence[PRNGKeyArray]) -> tuple[Learner, Learner]:
        """An actor, and a critic for each key."""
        networks = [self.init_network(key) for key in keys]
        critics = tuple(network.critic for network in networks)
        return self.init_learner(networks[0].actor), self.init_learner(critics)

    def step(
        self, state: State, iteration: Int[Array, ""], key: PRNGKeyArray
    ) -> tuple[State, Report]:
        # The state may come from a run with another rate, as it does in a population.
        if self.dropout is not None:
            state = with_dropout_rate(state, self.dropout)
        return super().step(state, iteration, key)
