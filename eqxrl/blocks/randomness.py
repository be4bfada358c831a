"""Random numbers in bulk."""

import math
from collections.abc import Callable
from typing import Any

from jaxtyping import Array, PRNGKeyArray


def draw(
    sampler: Callable[..., Array], key: PRNGKeyArray, shape: tuple[int, ...], *args: Any
) -> Array:
    """`sampler(key, shape, *args)`, drawn as one vector and then reshaped.

    The CPU compiler unrolls the generator along short trailing axes, which can take it seconds.
    """
    return sampler(key, (math.prod(shape),), *args).reshape(shape)
