"""Torsos turn an observation, which may be any pytree, into a vector of `out_size` floats."""

import itertools
import math
import typing
from collections import OrderedDict
from collections.abc import Sequence
from typing import Any, Literal

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.nn.initializers import Initializer
from jaxtyping import Array, Float, PRNGKeyArray, PyTree

from eqxrl.envs.entries import is_among
from eqxrl.envs.spaces import Box, Discrete, MultiDiscrete, Space, spaces_by_path, start_of
from eqxrl.errors import match_name
from eqxrl.nn.images import channels_last, find_image, images_in
from eqxrl.nn.layers import LECUN_NORMAL, Activation, Dense, LayerNorm, activation_function
from eqxrl.nn.pixel_stacks import ImpalaStack, NatureStack

Torso = Literal["mlp", "conv", "nature", "impala"]
"""Names `FlatTorso`, `ConvTorso`, or a `PixelTorso` with one of its two stacks."""

PIXEL_STACKS = {"nature": NatureStack, "impala": ImpalaStack}


class FlatTorso(eqx.Module):
    """Flattens and joins the leaves of an observation, or those of its `entries`.

    Discrete ones are encoded one-hot.
    """

    _reads: tuple[bool, ...] = eqx.field(static=True)
    _discrete_spaces: tuple[Discrete | MultiDiscrete | None, ...] = eqx.field(static=True)
    out_size: int = eqx.field(static=True)

    def __init__(
        self, observation_space: PyTree[Space], entries: Sequence[str] | None = None
    ) -> None:
        by_path = spaces_by_path(observation_space)
        self._reads = tuple(is_among(path, entries) for path in by_path)
        spaces = list(itertools.compress(by_path.values(), self._reads))
        self._discrete_spaces = tuple(None if isinstance(x, Box) else x for x in spaces)
        self.out_size = sum(math.prod(space.shape) * _categories(space) for space in spaces)

    def __call__(self, obs: PyTree[Array]) -> Float[Array, " feature"]:
        leaves = zip(jax.tree.leaves(obs), self._reads, strict=True)
        read = [leaf for leaf, is_read in leaves if is_read]
        parts = []
        for leaf, space in zip(read, self._discrete_spaces, strict=True):
            if space is not None:
                leaf = jax.nn.one_hot(leaf - start_of(space), _categories(space))
            parts.append(jnp.ravel(leaf).astype(jnp.float32))
        return jnp.concatenate(parts)


def _categories(space: Space) -> int:
    if isinstance(space, Box):
        return 1
    return space.n if isinstance(space, Discrete) else max(space.nvec)


class ConvTorso(eqx.Module):
    """MinAtar's torso: one unpadded convolution over an image.

    The image is multiplied by `scale` first, and `layer_norm` normalises over the filters.
    Any other leaves of the observation, or of its `entries`, are flattened and appended.
    """

    filters: Dense
    norm: LayerNorm | None
    rest: FlatTorso
    scale: float = eqx.field(static=True)
    _image_index: int = eqx.field(static=True)
    channels_first: bool = eqx.field(static=True)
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
        entries: Sequence[str] | None = None,
        channels_first: bool | None = None,
    ) -> None:
        self.norm, self.scale = LayerNorm(num_filters) if layer_norm else None, scale
        spaces = OrderedDict(spaces_by_path(observation_space))
        path, (height, width, channels), self.channels_first = find_image(
            "conv", observation_space, entries, channels_first, kernel_size
        )
        self._image_index = list(spaces).index(path)
        del spaces[path]
        self.filters = Dense(kernel_size**2 * channels, num_filters, key=key, init=init)
        self.rest = FlatTorso(spaces, entries)
        self.kernel_size, self.activation = kernel_size, activation
        positions = (height - kernel_size + 1) * (width - kernel_size + 1)
        self.out_size = positions * num_filters + self.rest.out_size

    def __call__(self, obs: PyTree[Array]) -> Float[Array, " feature"]:
        leaves = jax.tree.leaves(obs)
        image = channels_last(leaves.pop(self._image_index), self.channels_first)
        image = image.astype(jnp.float32) * self.scale
        # Patches times a matrix: under `vmap` over seeds a convolution becomes a grouped one,
        # which is slow on a CPU.
        height, width = (side - self.kernel_size + 1 for side in image.shape[:2])
        offsets = range(self.kernel_size)
        shifted = [image[y : y + height, x : x + width] for y in offsets for x in offsets]
        maps = self.filters(jnp.concatenate(shifted, axis=-1))
        features = activation_function(self.activation)(
            self.norm(maps) if self.norm else maps
        ).ravel()
        return jnp.concatenate([features, self.rest(leaves)]) if self.rest.out_size else features


class PixelTorso(eqx.Module):
    """A stack of convolutions over a screen, whose integers are first divided by 255.

    Any other leaves of the observation, or of its `entries`, are flattened and appended.
    """

    stack: NatureStack | ImpalaStack
    rest: FlatTorso
    _image_index: int = eqx.field(static=True)
    channels_first: bool = eqx.field(static=True)
    out_size: int = eqx.field(static=True)

    def __init__(
        self,
        observation_space: PyTree[Space],
        stack: Literal["nature", "impala"] = "nature",
        *,
        key: PRNGKeyArray,
        activation: Activation = "relu",
        init: Initializer = LECUN_NORMAL,
        layer_norm: bool = False,
        entries: Sequence[str] | None = None,
        channels_first: bool | None = None,
    ) -> None:
        stack_class = PIXEL_STACKS[match_name("stack", stack, PIXEL_STACKS)]
        spaces = OrderedDict(spaces_by_path(observation_space))
        path, shape, self.channels_first = find_image(
            stack, observation_space, entries, channels_first, stack_class.least_side
        )
        self._image_index = list(spaces).index(path)
        del spaces[path]
        self.stack = layers = stack_class(shape[-1], activation, init, layer_norm, key)
        self.rest = FlatTorso(spaces, entries)
        maps = jax.eval_shape(lambda: layers(jnp.zeros(shape, jnp.float32)))
        self.out_size = maps.size + self.rest.out_size

    def __call__(self, obs: PyTree[Array]) -> Float[Array, " feature"]:
        leaves = jax.tree.leaves(obs)
        image = channels_last(leaves.pop(self._image_index), self.channels_first)
        scale = 1 / 255 if jnp.issubdtype(image.dtype, jnp.integer) else 1
        features = self.stack(image.astype(jnp.float32) * scale).ravel()
        return jnp.concatenate([features, self.rest(leaves)]) if self.rest.out_size else features


AnyTorso = FlatTorso | ConvTorso | PixelTorso


def make_torso(
    torso: Torso,
    observation_space: PyTree[Space],
    entries: Sequence[str] | None,
    *,
    conv_scale: float = 1.0,
    **options: Any,
) -> AnyTorso:
    """The `options` are those that `ConvTorso` and `PixelTorso` share."""
    name: Any = match_name("torso", torso, typing.get_args(Torso))
    # An actor may read pixels beside a critic that reads only the state.
    images, own = (images_in(observation_space, each) for each in (None, entries))
    is_flat = all(len(shape) == 2 for shape in own.values())  # as a stack of vectors is
    is_blind = images and is_flat and not images.keys() & own.keys()
    if name == "mlp" or is_blind:
        return FlatTorso(observation_space, entries)
    if name == "conv":
        return ConvTorso(observation_space, entries=entries, scale=conv_scale, **options)
    return PixelTorso(observation_space, name, entries=entries, **options)
