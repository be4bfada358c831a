"""Find the image in an observation, and lay it out as `[height, width, channel]`."""

import math
from collections.abc import Sequence

import jax.numpy as jnp
from jaxtyping import Array, PyTree, Shaped

from eqxrl.envs.entries import is_among
from eqxrl.envs.spaces import Space, spaces_by_path
from eqxrl.errors import InputError

_LEAST_SIDE = 3


def images_in(
    observation_space: PyTree[Space], entries: Sequence[str] | None
) -> dict[str, tuple[int, ...]]:
    """The shapes of the leaves that could be the image: of those that fit, with the most axes."""
    shapes = {}
    for path, space in spaces_by_path(observation_space).items():
        sides = [side for side in space.shape[-3:] if side >= _LEAST_SIDE]
        if is_among(path, entries) and len(space.shape) <= 4 and len(sides) >= 2:
            shapes[path] = space.shape
    most = max(map(len, shapes.values()), default=0)
    return {path: shape for path, shape in shapes.items() if len(shape) == most}


def find_image(
    torso: str,
    observation_space: PyTree[Space],
    entries: Sequence[str] | None,
    channels_first: bool | None,
    least_side: int,
) -> tuple[str, tuple[int, int, int], bool]:
    """The one image's path, its height, width and channels, and whether its channels come first."""
    images = images_in(observation_space, entries)
    if len(images) == 1:
        [(path, shape)] = images.items()
        first = has_channels_first(shape) if channels_first is None else channels_first
        height, width = shape[-2:] if first or len(shape) == 2 else shape[-3:-1]
        if min(height, width) >= least_side:
            return path, (height, width, math.prod(shape) // (height * width)), first
    spaces = spaces_by_path(observation_space)
    shapes = [space.shape for path, space in spaces.items() if is_among(path, entries)]
    raise InputError(
        f"network={torso}: needs one image of at least {least_side}x{least_side} in the "
        f"observation, whose shapes are {shapes}."
    )


def has_channels_first(shape: tuple[int, ...]) -> bool:
    """Whether the first of the last three axes is the shortest, and is clearly not a side."""
    if len(shape) < 3:
        return False
    first, *others = shape[-3:]
    return first < min(others) and (others[0] == others[1] or 4 * first <= min(others))


def channels_last(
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
