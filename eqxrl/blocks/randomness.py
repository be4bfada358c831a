"""Random numbers in bulk."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray


def draw(
    sampler: Callable[..., Array], key: PRNGKeyArray, shape: tuple[int, ...], *args: Any
) -> Array:
    """`sampler(key, shape, *args)`, drawn as one vector and then reshaped.

    The CPU compiler unrolls the generator along short trailing axes, which can take it seconds.
    """
    return sampler(key, (math.prod(shape),), *args).reshape(shape)


def spare_keys(key: PRNGKeyArray, shape: tuple[int, ...]) -> Array:
    """Keys that are independent of whatever is drawn or split from `key` itself."""
    return draw(jax.random.split, jax.random.fold_in(key, jnp.uint32(2**32 - 1)), shape)
