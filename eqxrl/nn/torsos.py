"""Torsos turn an observation, which may be any pytree, into a vector of `out_size` floats."""

import math
from typing import Any, Literal

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.nn.initializers import Initializer
from jaxtyping import Array, Float, PRNGKeyArray, PyTree

from eqxrl.envs.spaces import Box, Discrete, Space, spaces_by_path
from eqxrl.errors import InputError, match_name
from eqxrl.nn.layers import LECUN_NORMAL, Activation, Dense, LayerNorm, activation_function

Torso = Literal["mlp", "conv"]
"""Names `FlatTorso` or `ConvTorso`."""


class FlatTorso(eqx.Module):
    """Flattens and joins the leaves of an observation. Discrete ones are encoded one-hot."""

    _one_hot_sizes: tuple[int | None, ...] = eqx.field(static=True)
    out_size: int = eqx.field(static=True)

    def __init__(self, observation_space: PyTree[Space]) -> None:
        spaces = spaces_by_path(observation_space).values()
        self._one_hot_sizes = tuple(map(_categories, spaces))
        self.out_size = sum(math.prod(space.shape) * (_categories(space) or 1) for space in spaces)

    def __call__(self, obs: PyTree[Array]) -> Float[Array, " feature"]:
        parts = [
            leaf if categories is None else jax.nn.one_hot(leaf, categories)
            for leaf, categories in zip(jax.tree.leaves(obs), self._one_hot_sizes, strict=True)
        ]
        return jnp.concatenate([jnp.ravel(part).astype(jnp.float32) for part in parts])


def _categories(space: Space) -> int | None:
    if isinstance(space, Box):
        return None
    return space.n if isinstance(space, Discrete) else max(space.nvec)


class ConvTorso(eqx.Module):
    """MinAtar's torso: one unpadded convolution over a `[height, width, channel]` image.

    The image is multiplied by `scale` first, and `layer_norm` normalises over the filters.
    Any other leaves of the observation are flattened and appended.
    """

    filters: Dense
    norm: LayerNorm | None
    rest: FlatTorso
    scale: float = eqx.field(static=True)
    _image_index: int = eqx.field(static=True)
    kernel_size: int = eqx.field(static=True)
    activation: Activation = eqx.field(static=True)
    out_size: int = eqx.field(static=True)

    def __init__(
        self,
        observation_space: PyTree[Space],
        *,
        key: PRNGKeyArray,
        num_filters: int = 16,
        kernel_size: int = 3,
        activation: Activation = "relu",
        init: Initializer = LECUN_NORMAL,
        layer_norm: bool = False,
        scale: float = 1.0,
    ) -> None:
        self.norm, self.scale = LayerNorm(num_filters) if layer_norm else None, scale
        spaces = list(spaces_by_path(observation_space).values())
        shapes = [space.shape for space in spaces]
        images = [i for i, s in enumerate(shapes) if len(s) == 3 and min(s[:2]) >= kernel_size]
        if len(images) != 1:
            raise InputError(
                "network=conv: needs one [height, width, channel] image of at least "
                f"{kernel_size}x{kernel_size} in the observation, whose shapes are {shapes}."
            )
        [self._image_index] = images
        height, width, channels = spaces.pop(self._image_index).shape
        self.filters = Dense(kernel_size**2 * channels, num_filters, key=key, init=init)
        self.rest = FlatTorso(spaces)
        self.kernel_size, self.activation = kernel_size, activation
        positions = (height - kernel_size + 1) * (width - kernel_size + 1)
        self.out_size = positions * num_filters + self.rest.out_size

    def __call__(self, obs: PyTree[Array]) -> Float[Array, " feature"]:
        leaves = jax.tree.leaves(obs)
        image = leaves.pop(self._image_index).astype(jnp.float32) * self.scale
        # Patches times a matrix: under `vmap` over seeds a convolution becomes a grouped one,
        # which is slow on a CPU.
        height, width = (side - self.kernel_size + 1 for side in image.shape[:2])
        offsets = range(self.kernel_size)
        shifted = [image[y : y + height, x : x + width] for y in offsets for x in offsets]
        maps = self.filters(jnp.concatenate(shifted, axis=-1))
        features = activation_function(self.activation)(
            self.norm(maps) if self.norm else maps
        ).ravel()
        return jnp.concatenate([features, self.rest(leaves)]) if leaves else features


def make_torso(
    torso: Torso,
    observation_space: PyTree[Space],
    activation: Activation,
    init: Initializer,
    key: PRNGKeyArray,
    **conv_options: Any,
) -> FlatTorso | ConvTorso:
    if match_name("torso", torso, ("mlp", "conv")) == "mlp":
        return FlatTorso(observation_space)
    return ConvTorso(observation_space, key=key, activation=activation, init=init, **conv_options)
