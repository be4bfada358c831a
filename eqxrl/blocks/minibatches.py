"""Shuffled minibatches, as indices, so that no shuffled copy of a batch is made."""

import math
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float, Int, PRNGKeyArray, Shaped

from eqxrl.blocks.collectives import device_count, pooled_moments, sum_over_devices
from eqxrl.blocks.derivatives import safe_sqrt
from eqxrl.envs.teams import num_agents_of
from eqxrl.errors import InputError

Batch = TypeVar("Batch")

# Up to here, 18 or more random bits are left beside an index, and ties are too rare to matter.
_LARGEST_PACKED_SIZE = 2**14


def rows_to_shuffle(agent: Any, *, recurrent: bool, whole_teams: bool = False) -> int:
    """The samples in an agent's rollout or, with a memory, its envs. Minibatches must divide it.

    Each agent of a team counts, unless minibatches are to hold `whole_teams`.
    """
    sizes = {"num_envs": agent.num_envs} | ({} if recurrent else {"num_steps": agent.num_steps})
    if (num_agents := num_agents_of(agent.env)) and not whole_teams:
        sizes["num_agents"] = num_agents
    if (rows := math.prod(sizes.values())) % agent.num_minibatches:
        batch = ("with a memory, " if recurrent else "") + " * ".join(sizes)
        whose = "the batch" if device_count() == 1 else "each device's batch"
        raise InputError(
            f"num_minibatches={agent.num_minibatches}: must divide {whose}, which is "
            f"{batch} = {rows}."
        )
    return rows


def minibatch_indices(
    key: PRNGKeyArray, size: int, num_minibatches: int, epochs: int
) -> Int[Array, "update sample"]:
    """A row of indices per update, for one flat scan. Each epoch is a fresh permutation."""
    if size > _LARGEST_PACKED_SIZE:
        orders = jax.vmap(lambda key: jax.random.permutation(key, size))(
            jax.random.split(key, epochs)
        )
    else:
        # Sorting plain integers, each an index below random bits, is several times faster on a
        # CPU than the key-value sorts of `jax.random.permutation`.
        index_bits = jnp.uint32(2 ** (size - 1).bit_length() - 1)
        noise = jax.random.bits(key, (epochs, size), jnp.uint32) & ~index_bits
        orders = jnp.sort(noise | jnp.arange(size, dtype=jnp.uint32), stable=False) & index_bits
    return orders.astype(jnp.int32).reshape(epochs * num_minibatches, size // num_minibatches)


def flatten(rollout: Batch) -> Batch:
    """Every leaf with its first two axes, such as step and env, joined into one of samples."""
    return jax.tree.map(lambda x: x.reshape(len(x) * x.shape[1], *x.shape[2:]), rollout)


def take(batch: Batch, indices: Int[Array, " sample"]) -> Batch:
    """The rows of every leaf at `indices`, which must be in bounds."""

    def rows(leaf: Array) -> Array:
        return leaf.at[indices].get(mode="promise_in_bounds", wrap_negative_indices=False)

    return jax.tree.map(rows, batch)


def with_stand_ins(
    indices: Int[Array, " sample"], invalid: Bool[Array, " sample"]
) -> Int[Array, " sample"]:
    """`indices`, with the first valid one, if there is any, in place of each that is invalid."""
    first = jax.lax.dynamic_index_in_dim(indices, invalid.argmin(), allow_negative_indices=False)
    return jnp.where(invalid, first, indices)


def valid_mean(
    values: Shaped[Array, "*sample"], invalid: Bool[ArrayLike, "..."]
) -> Float[Array, ""]:
    """The mean over the samples that are not `invalid`, or 0 if all are."""
    valid = jnp.broadcast_to(jnp.logical_not(invalid), values.shape)
    total, count = sum_over_devices(
        (jnp.where(valid, values, 0).sum(), valid.sum(dtype=jnp.float32))
    )
    return total / jnp.maximum(count, 1)


def normalize_weights(weight: Float[Array, "*sample"]) -> Float[Array, "*sample"]:
    """A minibatch's weights, scaled to a mean of 1 to make up for those that are 0."""
    size = weight.size * device_count()
    return weight * size / jnp.maximum(sum_over_devices(weight.sum()), 1)


def moments_over_devices(
    values: Float[Array, "*sample"], weight: Float[Array, "*sample"]
) -> tuple[Float[Array, ""], Float[Array, ""]]:
    """The weighted mean and variance of every device's samples, in a single collective."""
    count = weight.sum()
    shares = weight / jnp.where(count > 0, count, 1)
    origin = values.ravel()[weight.argmax()]  # so that equal values have a variance of exactly 0
    offset = (shares * (values - origin)).sum()
    variance = (shares * (values - origin - offset) ** 2).sum()
    _, origin, offset, variance = pooled_moments(count, origin, offset, variance)
    return origin + offset, variance


def standardized(
    values: Float[Array, "*sample"], weight: Float[Array, "*sample"]
) -> Float[Array, "*sample"]:
    """`(x − mean) / std`, with weights whose mean is 1. A single value is left unchanged."""
    if device_count() > 1:
        mean, variance = moments_over_devices(values, weight)
        return (values - mean) / (safe_sqrt(variance) + 1e-8)
    if values.size == 1:
        return values
    centred = values - jnp.mean(weight * values)
    return centred / (safe_sqrt(jnp.mean(weight * centred**2)) + 1e-8)
