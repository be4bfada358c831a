"""Move a mask that an env tells on the side into its observation, where it binds."""

import logging
from collections.abc import Mapping
from typing import Any

import numpy as np
from jaxtyping import Int8

from eqxrl.envs.entries import MASK
from eqxrl.envs.foreign_spaces import kind_of
from eqxrl.errors import InputError


def is_maskable(observations: Any, actions: Any) -> bool:
    """Whether a mask that is told on the side would join the observation."""
    return kind_of(actions) in ("Discrete", "MultiDiscrete") and not _has_own(observations)


def warn_unless_maskable(env: str, observations: Any, actions: Any) -> None:
    """For an env that tells a mask."""
    if not (is_maskable(observations, actions) or _has_own(observations)):
        logging.getLogger("eqxrl").warning(
            f"env={env}: its mask is ignored, since its actions are a {kind_of(actions)}. A mask "
            "binds Discrete and MultiDiscrete actions."
        )


def masked_space(observations: Any, actions: Any) -> Any:
    from gymnasium import spaces

    entries = observations.spaces if kind_of(observations) == "Dict" else observations
    return spaces.Dict(with_mask(entries, spaces.MultiBinary(all_legal(actions).shape)))


def with_mask(obs: Any, mask: Any) -> dict[Any, Any]:
    return {**(obs if isinstance(obs, Mapping) else {"obs": obs}), MASK: mask}


def all_legal(actions: Any) -> Int8[np.ndarray, "*entry action"]:
    """For a `MultiDiscrete`, a row for each entry, padded with zeros to the longest."""
    if not actions.shape:
        return np.ones(actions.n, np.int8)
    return (np.arange(actions.nvec.max()) < actions.nvec.reshape(-1, 1)).astype(np.int8)


def read_mask(
    told: Any, legal: Int8[np.ndarray, "*entry action"]
) -> Int8[np.ndarray, "*entry action"]:
    """In the shape of `all_legal`, from that shape or from its rows without their padding."""
    flags = np.hstack(told) if legal.ndim > 1 else np.ravel(told)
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
