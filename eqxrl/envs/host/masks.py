"""Move a mask that an env gives on the side into its observation, where it binds."""

import logging
import math
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from jaxtyping import Int8, PyTree

from eqxrl.envs.foreign_spaces import kind_of, read_actions, unpacked
from eqxrl.envs.masks import all_legal, discrete_parts, whole_mask
from eqxrl.envs.spaces import MASK, Box, Discrete, MultiDiscrete, Space, logits_shape
from eqxrl.errors import InputError


def is_maskable(observations: Any, actions: Any) -> bool:
    """Whether a mask that is given on the side would join the observation."""
    return not (isinstance(read_actions(actions).space, Box) or _has_own(observations))


def joins_mask(env: str, observations: Any, actions: Any) -> bool:
    """`is_maskable`, for an env that gives a mask."""
    if _has_own(observations):
        return False
    if not is_maskable(observations, actions):
        logging.getLogger("eqxrl").warning(
            f"env={env}: its mask is ignored, since its actions are continuous."
        )
        return False
    paths = [path for path, _ in jax.tree.leaves_with_path(unpacked(actions))]
    has_names = any(isinstance(key, jax.tree_util.DictKey) for path in paths for key in path)
    if has_names and isinstance(read_actions(actions).space, Space):
        raise InputError(
            "it gives a mask for a Dict of actions, whose flags could be in any order. Make the "
            "actions a Tuple or a MultiDiscrete."
        )
    return True


def joint_choices(observations: Any, actions: Any) -> MultiDiscrete | None:
    """The entries of an action, if the observation's mask has a flag for each combination."""
    space = read_actions(actions).space
    if not (_has_own(observations) and isinstance(space, MultiDiscrete)):
        return None
    return space if observations[MASK].shape == space.nvec != logits_shape(space) else None


def with_flat_mask(observations: Any) -> Any:
    from gymnasium import spaces

    flags = spaces.MultiBinary(math.prod(observations[MASK].shape))
    return spaces.Dict(with_mask(observations.spaces, flags))


def masked_space(observations: Any, actions: Any) -> Any:
    from gymnasium import spaces

    entries = observations.spaces if kind_of(observations) == "Dict" else observations
    legal = read_mask(None, read_actions(actions).space)
    flags = jax.tree.map(lambda part: spaces.MultiBinary(part.shape), legal)
    return spaces.Dict(with_mask(entries, spaces.Dict(flags) if isinstance(flags, dict) else flags))


def with_mask(obs: Any, mask: Any) -> dict[Any, Any]:
    return {**(obs if isinstance(obs, Mapping) else {"obs": obs}), MASK: mask}


def read_mask(given: Any, actions: PyTree[Space]) -> PyTree[Int8[np.ndarray, "*entry action"]]:
    """The mask in the shape of the logits. `None` allows everything.

    For an action of several entries, the env gives the entries' flags one after another, or a
    padded row for each. A bit of a `MultiBinary` has two flags. For mixed actions, the result is a
    dict with an entry for each discrete part.
    """
    if not isinstance(actions, Discrete | MultiDiscrete):
        masks = whole_mask(given, actions)
        return {path: read_mask(masks[path], x) for path, x in discrete_parts(actions).items()}
    legal = all_legal(actions)
    if given is None:
        return legal
    flags = np.hstack(given) if legal.ndim > 1 else np.ravel(given)
    if flags.size == legal.size:
        return legal * flags.astype(bool).reshape(legal.shape)
    if flags.size != legal.sum():
        raise InputError(
            f"A mask must have a flag for each of the {legal.sum()} actions, and has {flags.size}."
        )
    mask = legal.copy()
    mask[legal > 0] = flags.astype(bool)
    return mask


def _has_own(observations: Any) -> bool:
    return kind_of(observations) == "Dict" and MASK in observations.spaces
