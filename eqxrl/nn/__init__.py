"""The default networks and their layers. All are unbatched."""

from eqxrl.blocks.frozen import Frozen
from eqxrl.envs.entries import Entries
from eqxrl.nn.actor_critics import ActorCritic, Memory, RecurrentActorCritic, SharedActorCritic
from eqxrl.nn.cells import GRU, LSTM
from eqxrl.nn.continuous import Backbone, QActorCritic
from eqxrl.nn.convolution import Conv
from eqxrl.nn.factory import build_actor_and_critics, build_network
from eqxrl.nn.layers import MLP, Activation, Dense
from eqxrl.nn.mingru import MinGRU
from eqxrl.nn.noisy import NoisyDense
from eqxrl.nn.normalised_q import LayerNormQNetwork, Norm, RecurrentQNetwork
from eqxrl.nn.q_networks import ImplicitQuantileNetwork, QNetwork
from eqxrl.nn.regularizers import BatchRenorm
from eqxrl.nn.s5 import S5
from eqxrl.nn.settings import (
    actor_and_critic_architecture,
    architecture,
    check_actor_and_critic_settings,
    check_continuous,
    check_factory,
    given,
)
from eqxrl.nn.torsos import ConvTorso, FlatTorso, PixelTorso, Torso

__all__ = [
    "GRU",
    "LSTM",
    "MLP",
    "S5",
    "Activation",
    "ActorCritic",
    "Backbone",
    "BatchRenorm",
    "Conv",
    "ConvTorso",
    "Dense",
    "Entries",
    "FlatTorso",
    "Frozen",
    "ImplicitQuantileNetwork",
    "LayerNormQNetwork",
    "Memory",
    "MinGRU",
    "NoisyDense",
    "Norm",
    "PixelTorso",
    "QActorCritic",
    "QNetwork",
    "RecurrentActorCritic",
    "RecurrentQNetwork",
    "SharedActorCritic",
    "Torso",
    "actor_and_critic_architecture",
    "architecture",
    "build_actor_and_critics",
    "build_network",
    "check_actor_and_critic_settings",
    "check_continuous",
    "check_factory",
    "given",
]
