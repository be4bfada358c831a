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
import numpy as np
from jax.custom_derivatives import SymbolicZero
from jax.nn.initializers import Initializer
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray, Shaped

from eqxrl.nn.layers import LECUN_NORMAL


class Conv(eqx.Module):
    """A square convolution over one `[height, width, channel]` image, with zeros as `padding`."""

    weight: Float[Array, "*seed size size in_channels out_channels"]
    bias: Float[Array, "*seed out_channels"]
    stride: int = eqx.field(static=True)
    padding: int = eqx.field(static=True)
    uses_key: ClassVar[bool] = False  # it takes one only to fit `eqx.nn.Sequential`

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
        # A stride would become a dilation in the gradient, which then multiplies mostly zeros.
        side = stride if len(weight) % stride == 0 else 1
        of_blocks, kernel = _in_blocks(of_image, side), _in_blocks(weight, side)
        # Reverse mode swaps the two channel axes again, which leaves the fast layout.
        swapped = jax.lax.optimization_barrier(kernel.swapaxes(2, 3))
        tangent += _convolve(of_blocks, swapped, stride // side, "HWOI")
    if not isinstance(of_weight, SymbolicZero):
        # Its gradient then comes out as `gᵀ·patches`, which is the faster product.
        by_output = jax.lax.optimization_barrier(of_weight.reshape(-1, weight.shape[-1]).T)
        patches = _patches(image, len(weight), stride)
        tangent += jnp.inner(patches, by_output).reshape(maps.shape)
    return maps, tangent


def _in_blocks(image: Array, side: int) -> Array:
    """With each square of `side` pixels as the channels of one. What is left over is dropped."""
    height, width, others = len(image) // side, image.shape[1] // side, image.shape[3:]
    squares = image[: height * side, : width * side].reshape(height, side, width, -1, *others)
    return squares.swapaxes(1, 2).reshape(height, width, -1, *others)


def _patches(image: Array, size: int, stride: int) -> Float[Array, "window pixel"]:
    """Each window as a row. A gather of whole runs is several times faster than joined slices."""
    height, width, channels = image.shape
    tops, lefts = np.mgrid[: height - size + 1 : stride, : width - size + 1 : stride]
    rows = image.reshape(height, width * channels)

    def cut(top: ArrayLike, left: ArrayLike) -> Array:
        return jax.lax.dynamic_slice(rows, (top, left * channels), (size, size * channels)).ravel()

    return jax.vmap(cut)(tops.ravel(), lefts.ravel())
