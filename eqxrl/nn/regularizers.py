"""Layers that let a critic take many updates, or do without a target network."""

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray, PyTree

from eqxrl.blocks.derivatives import held_constant


class BatchRenorm(eqx.nn.StatefulLayer):
    """Batch renormalisation of a vector (Ioffe 2017), and plain batch norm during its `warm_up`.

    In training it gives `r·(x − batch mean)/batch std + d`, then a learned scale and shift. `r` and
    `d` carry no gradient, and within their limits make that equal to what inference gives. Given
    the vectors of several steps at once, it counts them all in the batch.
    """

    scale: Float[Array, "*seed size"]
    shift: Float[Array, "*seed size"]
    running: eqx.nn.StateIndex
    inference: bool
    momentum: float = eqx.field(static=True)
    warm_up: int = eqx.field(static=True)

    def __init__(self, size: int, *, momentum: float = 0.99, warm_up: int = 100_000) -> None:
        self.scale, self.shift = jnp.ones(size, jnp.float32), jnp.zeros(size, jnp.float32)
        mean, variance = jnp.zeros(size, jnp.float32), jnp.ones(size, jnp.float32)
        self.running = eqx.nn.StateIndex((mean, variance, jnp.int32(0)))
        self.inference, self.momentum, self.warm_up = False, momentum, warm_up

    def __call__(
        self, x: Float[Array, "*step size"], state: eqx.nn.State, *, key: PRNGKeyArray | None = None
    ) -> tuple[Float[Array, "*step size"], eqx.nn.State]:
        mean, variance, updates = state.get(self.running)
        if self.inference:
            return (x - mean) / _std(variance) * self.scale + self.shift, state

        batch_mean = _batch_mean(x)
        batch_variance = _batch_mean((x - batch_mean) ** 2)
        is_warm = updates >= self.warm_up
        r = jnp.where(is_warm, jnp.clip(_std(batch_variance) / _std(variance), 1 / 3, 3), 1)
        d = jnp.where(is_warm, jnp.clip((batch_mean - mean) / _std(variance), -5, 5), 0)
        r, d, _ = held_constant((r, d, self.scale))  # on the input, the loss reaches only the scale
        x = r * (x - batch_mean) / _std(batch_variance) + d

        mean += (1 - self.momentum) * (batch_mean - mean)
        variance += (1 - self.momentum) * (batch_variance - variance)
        state = state.set(self.running, (mean, variance, jnp.minimum(updates + 1, self.warm_up)))
        return x * self.scale + self.shift, state


def _batch_mean(x: Float[Array, "*step size"]) -> Float[Array, " size"]:
    return jax.lax.pmean(x.mean(axis=range(x.ndim - 1)) if x.ndim > 1 else x, "batch")


def _std(variance: Float[Array, " size"]) -> Float[Array, " size"]:
    return jnp.sqrt(variance + 1e-3)


class KeyedDropout(eqx.Module):
    """Dropout that is on whenever it has a key, as DroQ's is in targets too.

    Its rate is an array, so that it can be swept. Keep it `Frozen`.
    """

    rate: Float[Array, "*seed"]

    def __call__(
        self, x: Float[Array, " size"], *, key: PRNGKeyArray | None = None
    ) -> Float[Array, " size"]:
        if key is None:
            return x
        return jnp.where(jax.random.uniform(key, x.shape) < self.rate, 0, x / (1 - self.rate))


def with_dropout_rate(tree: PyTree, rate: Float[ArrayLike, ""]) -> PyTree:
    """`tree`, with this rate in each `KeyedDropout` that it holds."""

    def is_dropout(node: object) -> bool:
        return isinstance(node, KeyedDropout)

    def change(node: object) -> object:
        return KeyedDropout(jnp.asarray(rate, jnp.float32)) if is_dropout(node) else node

    return jax.tree.map(change, tree, is_leaf=is_dropout)
