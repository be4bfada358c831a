"""Convert between a state as it is stored, and as it is laid out for speed.

A small network's optimiser keeps each of its moments as one vector, in the order of the network's
fields, and only an env with large reset states has a pool of them. A file must depend on neither
choice, so it holds an array for each weight, by name, and a pool is taken or left.
"""

import math
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PyTree

from eqxrl.blocks.learner import Learner
from eqxrl.blocks.rollout import EnvBatch
from eqxrl.trees import is_key, leaves_by_path, nodes_by_path

Arrays = dict[str, Any]
"""The leaves of a tree by their paths."""


def to_stored(tree: PyTree) -> Arrays:
    arrays = raw_arrays(tree)
    for path, learner in nodes_by_path(tree, Learner).items():
        arrays = split_moments(arrays, path, leaves_by_path(learner.weights()))
    unstored = _env_marks(tree)
    return {name: array for name, array in arrays.items() if name not in unstored}


def from_stored(arrays: Arrays, like: PyTree) -> Arrays:
    """The arrays in the layout of `like`, a fresh state. What does not fit is left as it is."""
    wanted = leaves_by_path(like)
    for path, learner in nodes_by_path(like, Learner).items():
        weights = leaves_by_path(learner.weights())
        for name in _vectors(wanted, path, weights):
            arrays = _join_moment(arrays, name, wanted[name].shape[:-1], weights)
    for path, envs in nodes_by_path(like, EnvBatch).items():
        pool = f"{path}/pool/"
        if envs.pool is None:
            arrays = {name: x for name, x in arrays.items() if not name.startswith(pool)}
        elif not any(name.startswith(pool) for name in arrays):
            arrays = arrays | {pool + name: x for name, x in raw_arrays(envs.pool).items()}
    return arrays | _env_marks(like)


def raw_arrays(tree: PyTree) -> Arrays:
    """With each PRNG key as its data."""
    leaves = leaves_by_path(tree)
    return {name: jax.random.key_data(x) if is_key(x) else x for name, x in leaves.items()}


def from_raw(arrays: Arrays, like: PyTree) -> PyTree:
    """Undo `raw_arrays`. `like` may hold only shapes."""
    leaves = []
    for name, leaf in leaves_by_path(like).items():
        if jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key):
            impl = jax.random.key_impl(jnp.zeros((), leaf.dtype))
            leaves.append(jax.random.wrap_key_data(jnp.asarray(arrays[name]), impl=impl))
        else:
            leaves.append(arrays[name])
    return jax.tree.unflatten(jax.tree.structure(like), leaves)


def split_moments(arrays: Arrays, learner: str, weights: Arrays) -> Arrays:
    """Cut each vector of the optimiser at the path `learner` into `weights`, in their order."""
    split = dict(arrays)
    for name in _vectors(arrays, learner, weights):
        vector, start = np.asarray(split.pop(name)), 0
        for path, weight in weights.items():
            end = start + math.prod(weight.shape[vector.ndim - 1 :])
            split[join_path(name, path)] = vector[..., start:end].reshape(weight.shape)
            start = end
    return split


def join_path(name: str, path: str) -> str:
    """Weights that are one bare array have no path."""
    return f"{name}/{path}".strip("/")


def _join_moment(arrays: Arrays, name: str, batch: tuple[int, ...], weights: Arrays) -> Arrays:
    shapes = {join_path(name, path): weight.shape for path, weight in weights.items()}
    if any(part not in arrays or arrays[part].shape != shapes[part] for part in shapes):
        return arrays
    vector = np.concatenate([arrays[part].reshape(*batch, -1) for part in shapes], axis=-1)
    return {other: x for other, x in arrays.items() if other not in shapes} | {name: vector}


def _vectors(arrays: Arrays, learner: str, weights: Arrays) -> Iterator[str]:
    """The names of the optimiser's arrays whose last axis runs through all of the weights."""
    endings = tuple(f"/{path}" for path in weights)
    total = sum(weight.size for weight in weights.values())
    for name, array in arrays.items():
        if not f"{name}/".startswith(f"{learner}/optimizer_state/") or name.endswith(endings):
            continue
        batch = array.shape[:-1]
        shares_batch = all(weight.shape[: len(batch)] == batch for weight in weights.values())
        if batch and shares_batch and array.size == total:
            yield name


def _env_marks(tree: PyTree) -> Arrays:
    """Only `train` sets them. A folder knows its env by its settings."""
    return {
        join_path(path, "_env_marks"): envs._env_marks
        for path, envs in nodes_by_path(tree, EnvBatch).items()
        if envs._env_marks is not None
    }
