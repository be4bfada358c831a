"""The default networks and their layers. Each takes one observation, not a batch."""

from eqxrl.blocks.apply import AbstractRecurrent, Frozen
from eqxrl.envs.spaces import Entries
from eqxrl.nn.actor_critic import ActorCritic, RecurrentActorCritic, SharedActorCritic
from eqxrl.nn.continuous import Backbone, QActorCritic
from eqxrl.nn.convolution import Conv
from eqxrl.nn.layers import MLP, Activation, BatchRenorm, Dense, NoisyDense
from eqxrl.nn.mixers import QMixer
from eqxrl.nn.q_networks import (
    ImplicitQuantileNetwork,
    LayerNormQNetwork,
    Norm,
    QNetwork,
    RecurrentQNetwork,
)
from eqxrl.nn.recurrent import GRU, LSTM, S5, Memory, MinGRU
from eqxrl.nn.spec import Spec, architecture, build_network
from eqxrl.nn.torsos import ConvTorso, FlatTorso, PixelTorso, Torso

__all__ = [
    "GRU",
    "LSTM",
    "MLP",
    "S5",
    "AbstractRecurrent",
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
    "QMixer",
    "QNetwork",
    "RecurrentActorCritic",
    "RecurrentQNetwork",
    "SharedActorCritic",
    "Spec",
    "Torso",
    "architecture",
    "build_network",
]
