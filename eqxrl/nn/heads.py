"""What follows a torso, where a plain `MLP` will not do."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.nn.initializers import Initializer
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray

from eqxrl.blocks.frozen import Frozen
from eqxrl.errors import InputError
from eqxrl.nn.initializers import orthogonal
from eqxrl.nn.layers import MLP, Activation, Dense, LayerNorm, activation_function
from eqxrl.nn.regularizers import BatchRenorm, KeyedDropout
from eqxrl.settings import show


class _Residual(eqx.Module):
    norm: LayerNorm
    mlp: MLP

    def __call__(self, x: Float[Array, " size"]) -> Float[Array, " size"]:
        return x + self.mlp(self.norm(x))


def simba(sizes: Sequence[int], activation: Activation, key: PRNGKeyArray) -> eqx.nn.Sequential:
    """SimBa (Lee et al. 2025): a dense layer, a residual block per hidden size, a layer norm."""
    inputs, *widths, outputs = sizes
    if len(set(widths)) != 1:
        raise InputError(f"network=simba: needs hidden sizes that are equal, not {show(widths)}.")
    width, (first, last, *keys) = widths[0], jax.random.split(key, len(sizes))
    layers: list[Callable] = [Dense(inputs, width, key=first, init=orthogonal(1.0))]
    he: Any = dict.fromkeys(("hidden_init", "final_init"), jax.nn.initializers.he_normal())
    for each in keys:
        mlp = MLP([width, 4 * width, width], activation, key=each, **he)
        layers.append(_Residual(LayerNorm(width), mlp))
    layers += [LayerNorm(width), Dense(width, outputs, key=last, init=orthogonal(1.0))]
    return eqx.nn.Sequential([eqx.nn.Lambda(layer) for layer in layers])


def regularised(
    sizes: Sequence[int],
    activation: Activation,
    key: PRNGKeyArray,
    init: Initializer,
    *,
    dropout: Float[ArrayLike, ""] | None = None,
    layer_norm: bool = False,
    batch_renorm: bool = False,
) -> eqx.nn.Sequential:
    """Hidden layers of dense, dropout, layer norm and activation, as in DroQ.

    Batch renorm comes on the input and after each activation, as in CrossQ.
    """
    layers: list[Callable] = []
    shapes, keys = list(itertools.pairwise(sizes)), jax.random.split(key, len(sizes) - 1)
    for place, (inputs, outputs) in enumerate(shapes):
        if place and dropout is not None:
            layers.append(Frozen(KeyedDropout(jnp.asarray(dropout, jnp.float32))))
        if place and layer_norm:
            layers.append(eqx.nn.Lambda(LayerNorm(inputs)))
        if place:
            layers.append(eqx.nn.Lambda(activation_function(activation)))
        if batch_renorm:
            layers.append(BatchRenorm(inputs))
        layers.append(eqx.nn.Lambda(Dense(inputs, outputs, key=keys[place], init=init)))
    return eqx.nn.Sequential(layers)
