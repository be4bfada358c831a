"""Torsos turn an observation, which may be any pytree, into a vector of `out_size` floats.

Their field names are part of the policy file format.
"""

import functools
import itertools
import math
import typing
from collections import OrderedDict
from collections.abc import Sequence
from typing import Any, ClassVar, Literal

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.nn.initializers import Initializer
from jaxtyping import Array, Float, PRNGKeyArray, PyTree, Shaped

from eqxrl.envs.spaces import (
    Box,
    Discrete,
    MultiDiscrete,
    Space,
    is_among,
    is_mask,
    spaces_by_path,
    start_of,
)
from eqxrl.errors import InputError, match_name
from eqxrl.nn.base import Architecture, record
from eqxrl.nn.convolution import Conv
from eqxrl.nn.layers import (
    LECUN_NORMAL,
    MLP,
    Activation,
    Dense,
    LayerNorm,
    activation_function,
)

Torso = Literal["mlp", "conv", "nature", "impala"]
"""Names `FlatTorso`, `ConvTorso`, or a `PixelTorso` with one of its two stacks."""

# The usual hidden layers after each stack of convolutions.
PIXEL_SIZES = {
    "nature": {"hidden_sizes": (512,), "activation": "relu"},
    "impala": {"hidden_sizes": (256,), "activation": "relu"},
}

_LEAST_SIDE = 3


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
    Each further image of the observation, or of its `entries`, has filters of its own in `rest`.
    Any other leaves are flattened and appended.
    """

    filters: Dense
    norm: LayerNorm | None
    rest: "ConvTorso | FlatTorso"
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
        (path, (height, width, channels), self.channels_first), *others = _find_images(
            "conv", observation_space, entries, channels_first, kernel_size
        )
        self._image_index = list(spaces).index(path)
        del spaces[path]
        if others:
            key, rest_key = jax.random.split(key)
            options: Any = {"activation": activation, "init": init, "layer_norm": layer_norm}
            options |= {"num_filters": num_filters, "kernel_size": kernel_size, "scale": scale}
            options |= {"entries": entries, "channels_first": channels_first}
            self.rest = ConvTorso(spaces, key=rest_key, **options)
        else:
            self.rest = FlatTorso(spaces, entries)
        self.filters = Dense(kernel_size**2 * channels, num_filters, key=key, init=init)
        self.kernel_size, self.activation = kernel_size, activation
        positions = (height - kernel_size + 1) * (width - kernel_size + 1)
        self.out_size = positions * num_filters + self.rest.out_size

    def __call__(self, obs: PyTree[Array]) -> Float[Array, " feature"]:
        leaves = jax.tree.leaves(obs)
        image = _channels_last(leaves.pop(self._image_index), self.channels_first)
        image = image.astype(jnp.float32) * self.scale
        # Patches times a matrix: under `vmap` over seeds a convolution becomes a grouped one,
        # which is slow on a CPU.
        height, width = (side - self.kernel_size + 1 for side in image.shape[:2])
        offsets = range(self.kernel_size)
        shifted = [image[y : y + height, x : x + width] for y in offsets for x in offsets]
        maps = self.filters(jnp.concatenate(shifted, axis=-1))
        maps = self.norm(maps) if self.norm else maps
        features = activation_function(self.activation)(maps).ravel()
        return jnp.concatenate([features, self.rest(leaves)]) if self.rest.out_size else features


class PixelTorso(eqx.Module):
    """A stack of convolutions over an image, whose integers are first divided by 255.

    Each further image of the observation, or of its `entries`, has a stack of its own in `rest`.
    Any other leaves are flattened and appended.
    """

    stack: "_NatureStack | _ImpalaStack"
    rest: "PixelTorso | FlatTorso"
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
        stacks = {"nature": _NatureStack, "impala": _ImpalaStack}
        stack_class = stacks[match_name("stack", stack, stacks)]
        spaces = OrderedDict(spaces_by_path(observation_space))
        (path, shape, self.channels_first), *others = _find_images(
            stack, observation_space, entries, channels_first, stack_class.least_side
        )
        self._image_index = list(spaces).index(path)
        del spaces[path]
        if others:
            key, rest_key = jax.random.split(key)
            options: Any = {"activation": activation, "init": init, "layer_norm": layer_norm}
            options |= {"entries": entries, "channels_first": channels_first}
            self.rest = PixelTorso(spaces, stack, key=rest_key, **options)
        else:
            self.rest = FlatTorso(spaces, entries)
        self.stack = layers = stack_class(shape[-1], activation, init, layer_norm, key)
        maps = jax.eval_shape(lambda: layers(jnp.zeros(shape, jnp.float32)))
        self.out_size = maps.size + self.rest.out_size

    def __call__(self, obs: PyTree[Array]) -> Float[Array, " feature"]:
        leaves = jax.tree.leaves(obs)
        image = _channels_last(leaves.pop(self._image_index), self.channels_first)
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
    """A torso that reads `entries`, and an MLP after it. Most default networks have these."""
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
    """A network's arguments, with the images' layout as it was read, if they all have the same."""
    layouts = set()
    for torso in torsos:
        while not isinstance(torso, FlatTorso):
            layouts.add(torso.channels_first)
            torso = torso.rest
    layout = layouts.pop() if len(layouts) == 1 else None
    return record(**sizes | {"channels_first": layout}, **others)


class _NatureStack(eqx.Module):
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


class _ImpalaStack(eqx.Module):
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


def images_in(
    observation_space: PyTree[Space], entries: Sequence[str] | None
) -> dict[str, tuple[int, ...]]:
    """The shapes of the leaves that could be images: of those that fit, with the most axes."""
    shapes = {}
    for path, space in spaces_by_path(observation_space).items():
        sides = [side for side in space.shape[-3:] if side >= _LEAST_SIDE]
        if is_among(path, entries) and len(space.shape) <= 4 and len(sides) >= 2:
            shapes[path] = space.shape
    most = max(map(len, shapes.values()), default=0)
    return {path: shape for path, shape in shapes.items() if len(shape) == most}


def _find_images(
    torso: str,
    observation_space: PyTree[Space],
    entries: Sequence[str] | None,
    channels_first: bool | None,
    least_side: int,
) -> list[tuple[str, tuple[int, int, int], bool]]:
    """Each image's path, its height, width and channels, and whether its channels come first."""
    images = []
    for path, shape in images_in(observation_space, entries).items():
        likely = has_channels_first(shape)
        for first in (likely, not likely) if channels_first is None else (channels_first,):
            height, width = shape[-2:] if first or len(shape) == 2 else shape[-3:-1]
            if min(height, width) >= least_side:
                images.append((path, (height, width, math.prod(shape) // (height * width)), first))
                break
    if images:
        return [image for image in images if not is_mask(image[0])] or images
    spaces = spaces_by_path(observation_space)
    shapes = [space.shape for path, space in spaces.items() if is_among(path, entries)]
    raise InputError(
        f"network={torso}: needs an image of at least {least_side}x{least_side} in the "
        f"observation, whose shapes are {shapes}."
    )


def has_channels_first(shape: tuple[int, ...]) -> bool:
    """Whether the first of the last three axes is the shortest, and is clearly not a side."""
    if len(shape) < 3:
        return False
    first, *others = shape[-3:]
    return first < min(others) and (others[0] == others[1] or 4 * first <= min(others))


def _channels_last(
    image: Shaped[Array, "..."], channels_first: bool
) -> Shaped[Array, "height width channel"]:
    """A grey image gains an axis of one channel, and a stack's frames become more channels."""
    if image.ndim == 2:
        return image[..., None]
    if channels_first:
        image = jnp.moveaxis(image, -3, -1)
    if image.ndim == 4:
        image = jnp.concatenate(jnp.unstack(image), axis=-1)
    return image
