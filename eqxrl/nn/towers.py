"""A torso with an MLP after it, which is what every default network is made of."""

from collections.abc import Sequence

import jax
from jax.nn.initializers import Initializer
from jaxtyping import PRNGKeyArray, PyTree

from eqxrl.envs.spaces import Space
from eqxrl.nn.layers import LECUN_NORMAL, MLP, Activation
from eqxrl.nn.torsos import ConvTorso, FlatTorso, Torso, make_torso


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
    more_inputs: int = 0,
    layer_norm: bool = False,
    scale: float = 1.0,
) -> tuple[FlatTorso | ConvTorso, MLP]:
    """The torso reads `entries`. The MLP takes its features and `more_inputs`, as an action."""
    torso_key, mlp_key = jax.random.split(key)
    features = make_torso(
        torso,
        observation_space,
        activation,
        init,
        torso_key,
        entries,
        layer_norm=layer_norm,
        scale=scale,
    )
    sizes = [features.out_size + more_inputs, *hidden_sizes, out_size]
    return features, MLP(
        sizes,
        activation,
        key=mlp_key,
        hidden_init=init,
        final_init=final_init,
        layer_norm=layer_norm,
    )
