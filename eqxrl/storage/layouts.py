"""Convert between a state as it is stored, and as it is laid out for speed.

A small network's optimiser keeps each of its moments as one vector, in the order of the network's
fields, and only an env with large starts has a pool of them. A file must depend on neither choice,
so it holds an array for each weight, by name, and a pool is taken or left.
"""

import math
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from jaxtyping import PyTree

from eqxrl.blocks.learner import Learner
from eqxrl.blocks.rollout import EnvBatch
from eqxrl.trees import is_key, leaves_by_path, nodes_by_path

Arrays = dict[str, Any]

# Format 1 stored the vectors as they were. Its networks had their fields in this order.
_FORMAT_1_FIELDS = (
    *("actor_torso", "torso", "encoder", "cell", "actor", "critic_torso", "critic", "head"),
    *("actions", "filters", "norm", "rest", "layers", "norms", "from_input", "from_memory"),
    *("decay", "frequency", "log_step", "into_state", "from_state", "passthrough", "gate"),
    *("weight", "bias", "scale", "shift"),
)


def raw_arrays(tree: PyTree) -> Arrays:
    leaves = leaves_by_path(tree)
    return {name: jax.random.key_data(x) if is_key(x) else x for name, x in leaves.items()}


def to_stored(tree: PyTree) -> Arrays:
    arrays = raw_arrays(tree)
    for path, learner in nodes_by_path(tree, Learner).items():
        arrays = _parted(arrays, path, leaves_by_path(learner.weights()))
    unstored = _env_marks(tree)
    return {name: array for name, array in arrays.items() if name not in unstored}


def from_stored(arrays: Arrays, like: PyTree) -> Arrays:
    """The arrays in the layout of `like`, a fresh state. What does not fit is left as it is."""
    wanted = leaves_by_path(like)
    for path, learner in nodes_by_path(like, Learner).items():
        arrays = _parted(arrays, path, dict(_in_format_1_order(learner.weights())))
        weights = leaves_by_path(learner.weights())
        for name in _vectors(wanted, path, weights):
            arrays = _joined(arrays, name, wanted[name].shape[:-1], weights)
    for path, envs in nodes_by_path(like, EnvBatch).items():
        pool = f"{path}/pool/"
        if envs.pool is None:
            arrays = {name: x for name, x in arrays.items() if not name.startswith(pool)}
        elif not any(name.startswith(pool) for name in arrays):
            arrays = arrays | {pool + name: x for name, x in raw_arrays(envs.pool).items()}
    return arrays | _env_marks(like)


def _env_marks(tree: PyTree) -> Arrays:
    """Only `train` sets them. A folder knows its env by its settings."""
    return {
        _within(path, "_env_marks"): envs._env_marks
        for path, envs in nodes_by_path(tree, EnvBatch).items()
        if envs._env_marks is not None
    }


def _vectors(arrays: Arrays, learner: str, weights: Arrays) -> Iterator[str]:
    """The names of the optimiser's arrays whose last axis runs through all of the weights."""
    endings = tuple(f"/{path}" for path in weights)
    total = sum(weight.size for weight in weights.values())
    for name, array in arrays.items():
        if not f"{name}/".startswith(f"{learner}/optimizer_state/") or name.endswith(endings):
            continue
        lanes = array.shape[:-1]
        shares_lanes = all(weight.shape[: len(lanes)] == lanes for weight in weights.values())
        if lanes and shares_lanes and array.size == total:
            yield name


def _parted(arrays: Arrays, learner: str, weights: Arrays) -> Arrays:
    parted = dict(arrays)
    for name in _vectors(arrays, learner, weights):
        vector, start = np.asarray(parted.pop(name)), 0
        for path, weight in weights.items():
            end = start + math.prod(weight.shape[vector.ndim - 1 :])
            parted[_within(name, path)] = vector[..., start:end].reshape(weight.shape)
            start = end
    return parted


def _joined(arrays: Arrays, name: str, lanes: tuple[int, ...], weights: Arrays) -> Arrays:
    shapes = {_within(name, path): weight.shape for path, weight in weights.items()}
    if any(part not in arrays or arrays[part].shape != shapes[part] for part in shapes):
        return arrays
    vector = np.concatenate([arrays[part].reshape(*lanes, -1) for part in shapes], axis=-1)
    return {other: x for other, x in arrays.items() if other not in shapes} | {name: vector}


def _within(name: str, path: str) -> str:
    """Weights that are one bare array have no path."""
    return f"{name}/{path}".strip("/")


def _in_format_1_order(node: PyTree, path: str = "") -> Iterator[tuple[str, Any]]:
    """The leaves by path. Only today's order is known of a class that is not eqxrl's."""
    if jax.tree_util.all_leaves([node]):
        yield path, node
        return
    children = leaves_by_path(node, lambda child: child is not node)
    names = list(children)
    if type(node).__module__.startswith("eqxrl."):
        places = {field: place for place, field in enumerate(_FORMAT_1_FIELDS)}
        names.sort(key=lambda name: places.get(name, len(places)))
    for name in names:
        yield from _in_format_1_order(children[name], _within(path, name))
