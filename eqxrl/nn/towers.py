"""A torso with an MLP after it, which is what most default networks are made of."""

from collections.abc import Sequence
from typing import Any

import jax
from jax.nn.initializers import Initializer
from jaxtyping import PRNGKeyArray, PyTree

from eqxrl.envs.spaces import Space
from eqxrl.nn.layers import LECUN_NORMAL, MLP, Activation, Architecture, record
from eqxrl.nn.torsos import AnyTorso, FlatTorso, Torso, make_torso


def tower(
    observation_space: PyTree[Space],
    entries: Sequence[str] | None,
    out_size: int,
    *,
    key: PRNGKeyArray,
    torso: Torso,
    hidden_sizes: Sequence[int],
    activation: Activation,
    init: Initializer = LECUN_NORMAL,
    final_init: Initializer = LECUN_NORMAL,
    layer_norm: bool = False,
    noisy: bool = False,
    channels_first: bool | None = None,
) -> tuple[AnyTorso, MLP]:
    """The torso reads `entries`."""
    torso_key, mlp_key = jax.random.split(key)
    options: Any = {"activation": activation, "init": init, "layer_norm": layer_norm}
    options |= {"key": torso_key, "channels_first": channels_first}
    features = make_torso(torso, observation_space, entries, **options)
    sizes = [features.out_size, *hidden_sizes, out_size]
    return features, MLP(
        sizes,
        activation,
        key=mlp_key,
        hidden_init=init,
        final_init=final_init,
        layer_norm=layer_norm,
        noisy=noisy,
    )


def tower_sizes(
    torso: str,
    hidden_sizes: Sequence[int],
    activation: Activation,
    channels_first: bool | None,
    layer_norm: bool = False,
) -> dict[str, Any]:
    """What every default network hands on to `tower`."""
    sizes = {"torso": torso, "hidden_sizes": hidden_sizes, "activation": activation}
    return sizes | {"channels_first": channels_first} | ({"layer_norm": True} if layer_norm else {})


def described(torsos: Sequence[AnyTorso], sizes: dict[str, Any], **others: Any) -> Architecture:
    """A network's arguments, with the image's layout as it was read, so that no file guesses it."""
    layouts = [torso.channels_first for torso in torsos if not isinstance(torso, FlatTorso)]
    return record(**sizes | {"channels_first": layouts[0] if layouts else None}, **others)
