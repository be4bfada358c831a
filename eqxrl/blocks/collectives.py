"""What passes between the devices that share one run. On one device, none of it does anything.

Each device runs the agent on its share of the envs. The blocks call these wherever a result must
be that of all the envs, so an agent that is made of blocks needs none of them.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray, PyTree, Shaped

from eqxrl.trees import equations

Tree = TypeVar("Tree")

DEVICES = "eqxrl_devices"
"""The name of their axis, in the mesh and in collectives."""


def device_count() -> int:
    """How many devices share the run whose `step` this is called in. Anywhere else it is 1."""
    try:
        return jax.lax.axis_size(DEVICES)
    except NameError:
        return 1


def sum_over_devices(tree: Tree) -> Tree:
    """Each leaf, summed over the run's devices in a single collective for each dtype."""
    if device_count() == 1:
        return tree
    leaves, structure = jax.tree.flatten(tree)
    for dtype in dict.fromkeys(map(jnp.result_type, leaves)):
        alike = {at: leaf for at, leaf in enumerate(leaves) if jnp.result_type(leaf) == dtype}
        joined, part = ravel_pytree(alike)
        for at, total in part(jax.lax.psum(joined, DEVICES)).items():
            leaves[at] = total
    return structure.unflatten(leaves)


def mean_over_devices(tree: Tree) -> Tree:
    """Each float leaf, averaged over the run's devices."""
    if (devices := device_count()) == 1:
        return tree
    return jax.tree.map(lambda total: total / devices, sum_over_devices(tree))


def max_over_devices(values: Shaped[Array, "*shape"]) -> Shaped[Array, "*shape"]:
    """The largest that any device has of each entry. Unlike `pmax`, it has a derivative."""
    if device_count() == 1:
        return values
    return jax.lax.all_gather(values, DEVICES).max(axis=0)


def same_on_all_devices(key: PRNGKeyArray) -> PRNGKeyArray:
    """The first device's key, for noise that must not differ between them, such as on weights."""
    if device_count() == 1:
        return key
    data = jax.lax.all_gather(jax.random.key_data(key), DEVICES)[0]
    return jax.random.wrap_key_data(data, impl=jax.random.key_impl(key))


def of_all_envs(tree: Tree, axis: int) -> Tree:
    """Every device's arrays, joined along their `axis` of envs."""
    if device_count() == 1:
        return tree
    return jax.lax.all_gather(tree, DEVICES, axis=axis, tiled=True)


def own_part(count: Float[Array, ""]) -> Float[Array, ""]:
    """This device's part of a whole number, dealt out as evenly as can be."""
    if (devices := device_count()) == 1:
        return count
    return (count + jax.lax.axis_index(DEVICES)) // devices


def has_collective(jaxpr: Any) -> bool:
    """Whether a device that runs this waits for the others."""
    for equation in equations(jaxpr):
        axes = equation.params.get("axes", equation.params.get("axis_name"))
        if equation.primitive.name != "axis_index" and DEVICES in jax.tree.leaves(axes):
            return True
    return False


def draw_for_own_envs(
    sample: Callable[[PRNGKeyArray, tuple[int, ...]], PyTree[Array]],
    key: PRNGKeyArray,
    shape: tuple[int, ...],
) -> PyTree[Array]:
    """`sample(key, shape)`, where the last axis of `shape` is this device's envs.

    The draw is for all of the run's envs, so an env gets the same numbers wherever it lives.
    """
    if (devices := device_count()) == 1 or not shape:
        return sample(key, shape)
    *steps, envs = shape
    drawn = sample(same_on_all_devices(key), (*steps, envs * devices))
    first = jax.lax.axis_index(DEVICES) * envs
    return jax.tree.map(lambda x: jax.lax.dynamic_slice_in_dim(x, first, envs, len(steps)), drawn)


def pooled_moments(
    count: Float[ArrayLike, ""],
    origin: Float[Array, "*shape"],
    offset: Float[Array, "*shape"],
    variance: Float[Array, "*shape"],
) -> tuple[Array, Array, Array, Array]:
    """The same four of all devices' samples, from those of each one's, in a single collective.

    The mean is `origin + offset`, which keeps digits that their sum would lose.
    """
    own = jnp.stack([jnp.full_like(origin, count), origin, offset, variance])
    counts, origins, offsets, variances = jnp.unstack(jax.lax.all_gather(own, DEVICES), axis=1)
    count = counts.sum(axis=0)
    shares = counts / jnp.where(count > 0, count, 1)
    offsets += origins - origins[0]
    offset = (shares * offsets).sum(axis=0)
    variance = (shares * (variances + (offsets - offset) ** 2)).sum(axis=0)
    return count.ravel()[0], origins[0], offset, variance
