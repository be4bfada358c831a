"""Read an action mask in any of the forms that an env may give it in."""

import itertools
from collections.abc import Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import ArrayLike, PyTree, Shaped

from eqxrl.envs.spaces import (
    MASK,
    Box,
    Discrete,
    MultiDiscrete,
    Space,
    is_among,
    logits_shape,
    sizes_of,
    spaces_by_path,
    unpadded,
)
from eqxrl.errors import InputError
from eqxrl.trees import leaves_by_path

Flags = Shaped[ArrayLike, "*entry action"]


def like_logits(given: Any, space: Discrete | MultiDiscrete) -> Flags:
    """An env may give its flags in any shape, and leave out the padding of short rows."""
    xp, shape = module_for(given), logits_shape(space)
    is_rows = isinstance(space, MultiDiscrete) and isinstance(given, Sequence)
    flags = xp.hstack(given) if is_rows else xp.asarray(given)
    if flags.size == np.prod(shape):
        return flags.reshape(shape)
    if isinstance(space, MultiDiscrete) and flags.size == sum(space.nvec):
        legal = unpadded(space)
        return flags.ravel()[legal.cumsum().reshape(shape) - 1] * legal
    return flags


def discrete_parts(actions: PyTree[Space]) -> dict[str, Discrete | MultiDiscrete]:
    return {path: x for path, x in spaces_by_path(actions).items() if not isinstance(x, Box)}


def masks_by_part(mask: Any, actions: PyTree[Space]) -> dict[str, Flags]:
    """For a dict or tuple of actions: the flags of each part that the mask restricts, by path.

    The mask has the actions' structure, or is one vector of the discrete parts' flags.
    """
    parts = discrete_parts(actions)
    is_vector = eqx.is_array(mask) or (isinstance(mask, Sequence) and all(map(np.isscalar, mask)))
    given = _split(module_for(mask).asarray(mask), actions) if is_vector else leaves_by_path(mask)
    for path in given:
        if not is_among(path, list(parts)):
            raise InputError(
                f"{MASK} has an entry {path}, and the discrete actions are {list(parts)}."
            )

    masks = {}
    for part, space in parts.items():
        if rows := [row for path, row in given.items() if is_among(path, [part])]:
            flags: Any = like_logits(rows[0] if len(rows) == 1 else rows, space)
            if flags.shape != logits_shape(space):
                raise InputError(
                    f"{MASK} has shape {flags.shape} for the action {part}, which needs "
                    f"{logits_shape(space)}."
                )
            masks[part] = flags
    return masks


def whole_mask(mask: Any, actions: PyTree[Space]) -> dict[str, Flags]:
    """`masks_by_part`, with everything legal in the other discrete parts."""
    free = {path: all_legal(space) for path, space in discrete_parts(actions).items()}
    return free | masks_by_part(mask, actions)


def all_legal(space: Discrete | MultiDiscrete) -> Shaped[np.ndarray, "*entry action"]:
    """For actions of several entries, a row for each, padded with zeros to the longest."""
    return (np.ones(space.n) if isinstance(space, Discrete) else unpadded(space)).astype(np.int8)


def module_for(values: Any) -> Any:
    """NumPy where it can be, so that reading an observation runs no program."""
    return jnp if any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(values)) else np


def _split(flags: Any, actions: PyTree[Space]) -> dict[str, Flags]:
    parts = discrete_parts(actions)
    if len(parts) == 1:
        return {next(iter(parts)): flags}
    ends = list(itertools.accumulate(int(sizes_of(x).sum()) for x in parts.values()))
    is_ordered = all(name.isdigit() for path in parts for name in path.split("/"))
    if not (parts and is_ordered and flags.shape == (ends[-1],)):
        raise InputError(
            f"{MASK} is one array of shape {flags.shape}, and the discrete actions are "
            f"{list(parts)}. Make the mask a dict or tuple like the actions, with an entry for "
            "each action that it restricts."
        )
    return dict(zip(parts, module_for(flags).split(flags, ends[:-1]), strict=True))
