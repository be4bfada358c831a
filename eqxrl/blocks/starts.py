"""Where new episodes come from, without a reset computed for every env at every step."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int, PRNGKeyArray, PyTree

from eqxrl.blocks.loops import when
from eqxrl.blocks.minibatches import take, with_stand_ins
from eqxrl.envs.guard import call_with_doubts
from eqxrl.envs.interface import AbstractEnv
from eqxrl.trees import all_finite


def finite_starts(reset: Callable[[PRNGKeyArray], Any], keys: Array) -> PyTree[Array]:
    """A start for each key, with a sound one in place of any whose observation is not finite."""
    starts, pick_doubtful = call_with_doubts(lambda keys: jax.vmap(reset)(keys), keys)
    doubtful = pick_doubtful(starts[0])
    if not doubtful:
        return starts
    return take(starts, with_stand_ins(jnp.arange(len(keys)), ~jax.vmap(all_finite)(doubtful)))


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
            return StartPool(finite_starts(env.reset, keys), jnp.int32(0))

        pool = when(self.used + rank[-1] > size, refill, self)
        starts = take(pool.starts, jnp.maximum(pool.used + rank - 1, 0))
        return StartPool(pool.starts, pool.used + rank[-1]), starts
