"""Optimistic resets (Matthews et al. 2024): the usual way to run Craftax fast.

A plain auto-reset makes a new world for every env at every step, and throws nearly all away. This
makes a few and hands them to the envs that need one. If more need one, some get the same.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, PRNGKeyArray, PyTree

ENVS_PER_RESET = 16  # as in Craftax's own baselines


def restart_ended(
    reset: Any, reached: PyTree[Array], ended: Bool[Array, " env"], key: PRNGKeyArray
) -> PyTree[Array]:
    """`reached`, with a new start from `reset(key)` in each env that has `ended`."""
    count = max(1, len(ended) // ENVS_PER_RESET)
    starts = jax.vmap(reset)(jax.random.split(key, count))
    turn = (jnp.cumsum(ended) - 1) % count

    def choose(start: Array, old: Array) -> Array:
        return jax.vmap(jnp.where)(ended, start[turn], old)

    return jax.tree.map(choose, starts, reached)
