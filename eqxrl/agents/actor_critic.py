"""What TD3 and SAC's family share: the settings of an actor and its critics."""

from collections.abc import Callable
from typing import TypeVar

from jaxtyping import Array, Int, PRNGKeyArray

import eqxrl.nn as nn
from eqxrl.agent import Report
from eqxrl.agents.off_policy import AbstractOffPolicyAgent
from eqxrl.envs.spaces import Box
from eqxrl.nn.layers import with_dropout_rate
from eqxrl.settings import setting

State = TypeVar("State")


class AbstractActorCriticAgent(AbstractOffPolicyAgent[State]):
    """An agent with replay that trains several critics, and less often an actor."""

    acts_in = (Box,)

    policy_delay: int = setting(
        1, "Critic updates for each update of the actor.", at_least=1, at_most=1000
    )
    num_critics: int = setting(2, "Critics that are trained together.", at_least=1, at_most=100)
    dropout: float | None = setting(
        None, "The share of the critics' units that each call drops.", at_least=0, at_most=0.99
    )
    layer_norm: bool = setting(False, "Put a layer norm before each of the critics' activations.")
    critic_obs: nn.Entries = None
    hidden_sizes: tuple[int, ...] | None = setting(
        None,
        "Widths of the actor and, except in simba, of each critic; null is [256,256], or in TD3 "
        "[400,300].",
        above=0,
    )
    critic_hidden_sizes: tuple[int, ...] | None = setting(
        None, "Other widths for the critics.", above=0
    )
    activation: nn.Activation | None = setting(
        None, "The hidden layers' nonlinearity; null is relu."
    )
    network: nn.Backbone | Callable = "mlp"  # pyright: ignore[reportIncompatibleVariableOverride]

    def __check_init__(self) -> None:
        nn.check_actor_and_critic_settings(self)

    def step(
        self, state: State, iteration: Int[Array, ""], key: PRNGKeyArray
    ) -> tuple[State, Report]:
        # The state may come from a run with another rate, as it does in a population.
        if self.dropout is not None:
            state = with_dropout_rate(state, self.dropout)
        return super().step(state, iteration, key)
