"""Pad the unequal spaces of a suite's named agents, so that one network can serve them all."""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from jaxtyping import ArrayLike, Bool, PyTree, Shaped

from eqxrl.envs.foreign_spaces import read_actions
from eqxrl.envs.masks import module_for
from eqxrl.envs.spaces import Box, Discrete, Space, describe_space, map_spaces, spaces_by_path
from eqxrl.errors import InputError


def common_observations(by_agent: Mapping[Any, PyTree[Space]]) -> PyTree[Space]:
    """A space that holds every agent's observations, once its vectors are padded with zeros."""
    if len({tuple(spaces_by_path(space)) for space in by_agent.values()}) > 1:
        raise _unequal("observations", by_agent, "They must have the same entries.")

    def common(*spaces: Any) -> Space:
        if len({describe_space(space) for space in spaces}) == 1:
            return spaces[0]
        if all(isinstance(x, Discrete) and x.start == 0 for x in spaces):
            return Discrete(max(space.n for space in spaces))
        shapes = {space.shape for space in spaces}
        can_pad = len(shapes) == 1 or all(len(shape) == 1 for shape in shapes)
        if not (can_pad and all(isinstance(space, Box) for space in spaces)):
            raise _unequal("observations", by_agent, "Only vectors can be padded.")
        low, high = min(x.low.min() for x in spaces), max(x.high.max() for x in spaces)
        dtype = jax.dtypes.canonicalize_dtype(np.result_type(*(x.dtype for x in spaces)))
        return Box(min(low, 0), max(high, 0), max(shapes), dtype)

    return map_spaces(common, *by_agent.values())


def padded(space: Space, value: Any) -> Shaped[ArrayLike, "..."]:
    """One array of one agent's observation, in the shape that `common_observations` gives it."""
    xp = module_for(value)
    value = xp.asarray(value)
    if value.ndim != 1 or len(space.shape) != 1 or len(value) >= space.shape[0]:
        return value
    return xp.pad(value, (0, space.shape[0] - len(value)))


def common_actions(by_agent: Mapping[Any, Any]) -> tuple[Any, Bool[np.ndarray, "agent n"] | None]:
    """The largest of the suite's own spaces and, if they differ, which actions each agent has."""
    spaces: dict[Any, Any] = {name: read_actions(x).space for name, x in by_agent.items()}
    if len({describe_space(space) for space in spaces.values()}) == 1:
        return next(iter(by_agent.values())), None
    if not all(isinstance(x, Discrete) and x.start == 0 for x in spaces.values()):
        raise _unequal("actions", spaces, "Only Discrete actions can be padded and masked.")
    sizes = np.array([space.n for space in spaces.values()])
    return list(by_agent.values())[sizes.argmax()], np.arange(sizes.max()) < sizes[:, None]


def _unequal(what: str, by_agent: Mapping[Any, PyTree[Space]], rule: str) -> InputError:
    first_with = {}
    for name, space in by_agent.items():
        first_with.setdefault(describe_space(space, bounds=what == "actions"), name)
    found = ", and ".join(f"{name} has {space}" for space, name in first_with.items())
    return InputError(f"Its agents share one network, but their {what} differ: {found}. {rule}")
