"""A convolution that is as fast inside a compiled loop as outside it.

XLA's CPU compiler gives a convolution a fast kernel only in one layout, and within a loop it
converts no other. Both gradients of a convolution have other layouts, and are many times slower
there. So the derivative is written here in forms whose transposes are fast.
"""

import functools
from typing import Any, ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero
from jax.nn.initializers import Initializer
from jaxtyping import Array, Float, PRNGKeyArray, Shaped

from eqxrl.nn.layers import LECUN_NORMAL


class Conv(eqx.Module):
    """A square convolution over one `[height, width, channel]` image, with zeros as `padding`."""

    weight: Float[Array, "*seed size size in_channels out_channels"]
    bias: Float[Array, "*seed out_channels"]
    stride: int = eqx.field(static=True)
    padding: int = eqx.field(static=True)
    _uses_key: ClassVar[bool] = False  # it takes one only to fit `eqx.nn.Sequential`

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        size: int,
        stride: int = 1,
        padding: int = 0,
        *,
        key: PRNGKeyArray,
        init: Initializer = LECUN_NORMAL,
    ) -> None:
        weight = init(key, (size * size * in_channels, out_channels), jnp.float32)
        self.weight = weight.reshape(size, size, in_channels, out_channels)
        self.bias = jnp.zeros(out_channels, jnp.float32)
        self.stride, self.padding = stride, padding

    def __call__(
        self, image: Shaped[Array, "height width channel"], *, key: PRNGKeyArray | None = None
    ) -> Float[Array, "_ _ _"]:
        image = jnp.pad(image.astype(self.weight.dtype), [(self.padding,) * 2] * 2 + [(0, 0)])
        convolve: Any = _convolve_in_loops if jax.default_backend() == "cpu" else _convolve
        return convolve(image, self.weight, self.stride) + self.bias


def windows(image: Array, size: int, stride: int) -> list[Array]:
    """For each place in a window, row by row, the map of what all windows hold there."""
    height, width = ((side - size) // stride * stride + 1 for side in image.shape[:2])
    maps = []
    for y in range(size):
        for x in range(size):
            ends = (y + height, x + width, image.shape[2])
            maps.append(jax.lax.slice(image, (y, x, 0), ends, (stride, stride, 1)))
    return maps


def _convolve(image: Array, weight: Array, stride: int, layout: str = "HWIO") -> Array:
    layouts = ("NHWC", layout, "NHWC")
    return jax.lax.conv_general_dilated(
        image[None], weight, (stride, stride), "VALID", dimension_numbers=layouts
    )[0]


@functools.partial(jax.custom_jvp, nondiff_argnums=(2,))
def _convolve_in_loops(image: Array, weight: Array, stride: int) -> Array:
    return _convolve(image, weight, stride)


@functools.partial(_convolve_in_loops.defjvp, symbolic_zeros=True)
def _tangent(stride: int, primals: Any, tangents: Any) -> tuple[Array, Array]:
    (image, weight), (of_image, of_weight) = primals, tangents
    maps: Any = _convolve_in_loops(image, weight, stride)
    tangent = jnp.zeros_like(maps)
    if not isinstance(of_image, SymbolicZero):
        # Reverse mode swaps the two channel axes again, which leaves the fast layout.
        swapped = jax.lax.optimization_barrier(weight.swapaxes(2, 3))
        tangent += _convolve(of_image, swapped, stride, "HWOI")
    if not isinstance(of_weight, SymbolicZero):
        patches = jnp.concatenate(windows(image, len(weight), stride), axis=-1)
        tangent += patches @ of_weight.reshape(-1, weight.shape[-1])
    return maps, tangent
