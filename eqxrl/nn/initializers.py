"""Initial weights."""

from typing import Any

import jax
from jax.custom_batching import sequential_vmap
from jax.nn.initializers import Initializer
from jaxtyping import Array, PRNGKeyArray


def orthogonal(gain: float = 1.0) -> Initializer:
    """JAX's, with one QR decomposition at a time where a batch of them could deadlock.

    On a CPU, the threads of jaxlib 0.10 wait for one another. Python 3.11 gets no later jax.
    """
    draw = jax.nn.initializers.orthogonal(gain)
    if jax.__version_info__ >= (0, 11, 2):
        return draw

    def one_at_a_time(key: PRNGKeyArray, *args: Any, **options: Any) -> Array:
        if jax.default_backend() != "cpu":
            return draw(key, *args, **options)
        return sequential_vmap(lambda key: draw(key, *args, **options))(key)

    return one_at_a_time  # pyright: ignore[reportReturnType]
