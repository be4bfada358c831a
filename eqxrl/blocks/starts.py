"""Where new episodes come from, without a reset computed for every env at every step."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int, PRNGKeyArray, PyTree

from eqxrl.blocks.loops import when
from eqxrl.blocks.minibatches import take
from eqxrl.envs.guard import call_with_doubts, is_sound
from eqxrl.envs.interface import AbstractEnv
from eqxrl.trees import select


def marked_starts(reset: Callable[[PRNGKeyArray], Any], keys: Array) -> PyTree[Array]:
    """A start for each key. Where its observation is not sound, all of that one's floats are NaN.

    A step then tells a bad start by a single number, where reading them all would cost a kernel.
    """
    (obs, state), pick_doubtful = call_with_doubts(lambda keys: jax.vmap(reset)(keys), keys)
    if not pick_doubtful(obs):
        return obs, state

    def mark(obs: PyTree[Array]) -> PyTree[Array]:
        nans = jax.tree.map(lambda x: jnp.full_like(x, jnp.nan) if _has_floats(x) else x, obs)
        return select(is_sound(pick_doubtful(obs)), obs, nans)

    return jax.vmap(mark)(obs), state


def is_marked(obs: PyTree[Array]) -> Bool[Array, ""]:
    """Whether one observation from `marked_starts` is that of a bad start."""
    floats = list(filter(_has_floats, jax.tree.leaves(obs)))
    return jnp.isnan(floats[0].ravel()[0]) if floats else jnp.bool(False)


def _has_floats(leaf: Array) -> bool:
    return jnp.issubdtype(leaf.dtype, jnp.inexact) and leaf.size > 0


class StartPool(NamedTuple):
    """A start for each env, handed out in turn and made anew when too few are left.

    Each is used once, so episodes begin independently. Fewer than half go to waste.
    """

    starts: PyTree[Array]
    used: Int[Array, "*batch"]

    @staticmethod
    def empty(like: PyTree[Array]) -> "StartPool":
        size = len(jax.tree.leaves(like)[0])
        return StartPool(jax.tree.map(jnp.zeros_like, like), jnp.int32(size))

    def hand_out(
        self, env: AbstractEnv, needed: Bool[Array, " env"], key: PRNGKeyArray
    ) -> tuple["StartPool", PyTree[Array]]:
        """A start for each env. Those of the envs that have not `needed` one mean nothing."""
        size, rank = len(needed), jnp.cumsum(needed, dtype=jnp.int32)

        def refill(pool: StartPool) -> Any:
            # Tied to the pool's own state, or XLA could hoist the resets out and always run them.
            keys = jax.random.split(jax.random.fold_in(key, pool.used), size)
            return StartPool(marked_starts(env.reset, keys), jnp.int32(0))

        pool = when(self.used + rank[-1] > size, refill, self)
        starts = take(pool.starts, jnp.maximum(pool.used + rank - 1, 0))
        return StartPool(pool.starts, pool.used + rank[-1]), starts
