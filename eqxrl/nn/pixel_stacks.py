"""The stacks of convolutions that read screens. Their field names are part of the policy format."""

import functools
from typing import ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.nn.initializers import Initializer
from jaxtyping import Array, Float, PRNGKeyArray

from eqxrl.nn.convolution import Conv
from eqxrl.nn.layers import Activation, LayerNorm, activation_function


class NatureStack(eqx.Module):
    """The three unpadded convolutions of Mnih et al. 2015."""

    least_side: ClassVar[int] = 36

    layers: tuple[Conv, ...]
    norms: tuple[LayerNorm | None, ...]
    activation: Activation = eqx.field(static=True)

    def __init__(
        self,
        channels: int,
        activation: Activation,
        init: Initializer,
        layer_norm: bool,
        key: PRNGKeyArray,
    ) -> None:
        keys = jax.random.split(key, 3)
        self.layers = (
            Conv(channels, 32, size=8, stride=4, key=keys[0], init=init),
            Conv(32, 64, size=4, stride=2, key=keys[1], init=init),
            Conv(64, 64, size=3, key=keys[2], init=init),
        )
        self.norms = tuple(LayerNorm(len(x.bias)) if layer_norm else None for x in self.layers)
        self.activation = activation

    def __call__(self, maps: Float[Array, "height width channel"]) -> Float[Array, "_ _ 64"]:
        for layer, norm in zip(self.layers, self.norms, strict=True):
            maps = activation_function(self.activation)(norm(layer(maps)) if norm else layer(maps))
        return maps


class ImpalaStack(eqx.Module):
    """The stages of Espeholt et al. 2018: a convolution, a pooling and two residual blocks each."""

    least_side: ClassVar[int] = 3

    stages: tuple[tuple[Conv, ...], ...]
    norm: LayerNorm | None
    activation: Activation = eqx.field(static=True)

    def __init__(
        self,
        channels: int,
        activation: Activation,
        init: Initializer,
        layer_norm: bool,
        key: PRNGKeyArray,
    ) -> None:
        del init  # a gain of √2 would triple the variance in each of the six blocks
        conv, stages = functools.partial(Conv, size=3, padding=1), []
        for width, (first, *others) in zip(
            (16, 32, 32), jax.random.split(key, (3, 5)), strict=True
        ):
            blocks = [conv(width, width, key=each) for each in others]
            stages.append((conv(channels, width, key=first), *blocks))
            channels = width
        self.stages, self.activation = tuple(stages), activation
        self.norm = LayerNorm(channels) if layer_norm else None

    def __call__(self, maps: Float[Array, "height width channel"]) -> Float[Array, "_ _ 32"]:
        activate = activation_function(self.activation)
        for first, *layers in self.stages:
            maps = max_pool(first(maps))
            for inner, outer in (layers[:2], layers[2:]):
                maps += outer(activate(inner(activate(maps))))
        return activate(self.norm(maps) if self.norm else maps)


def max_pool(maps: Float[Array, "height width channel"]) -> Float[Array, "_ _ channel"]:
    """The largest of each 3×3 window, at a stride of 2. Written out, its gradient is no scatter."""
    padded = jnp.pad(maps, [(1, 1), (1, 1), (0, 0)], constant_values=-jnp.inf)
    return functools.reduce(jnp.maximum, _windows(padded, 3, 2))


def _windows(image: Array, size: int, stride: int) -> list[Array]:
    """For each place in a window, row by row, the map of what all windows hold there."""
    height, width = ((side - size) // stride * stride + 1 for side in image.shape[:2])
    maps = []
    for y in range(size):
        for x in range(size):
            ends = (y + height, x + width, image.shape[2])
            maps.append(jax.lax.slice(image, (y, x, 0), ends, (stride, stride, 1)))
    return maps
