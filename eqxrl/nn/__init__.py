"""The default networks and their layers. All are unbatched."""

from eqxrl.nn.factory import architecture, build_network, check_factory
from eqxrl.nn.layers import MLP, Activation, Dense
from eqxrl.nn.networks import ActorCritic, QNetwork
from eqxrl.nn.torsos import ConvTorso, FlatTorso, Torso

__all__ = [
    "MLP",
    "Activation",
    "ActorCritic",
    "ConvTorso",
    "Dense",
    "FlatTorso",
    "QNetwork",
    "Torso",
    "architecture",
    "build_network",
    "check_factory",
]
