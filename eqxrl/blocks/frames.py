"""Stacks of the latest observations, oldest first.

Each leaf gains a first axis of frames. Discrete leaves become one longer vector instead, and an
`action_mask` stays that of the latest observation.
"""

import jax
import jax.numpy as jnp
from jaxtyping import Array, PyTree

from eqxrl.envs.spaces import Discrete, MultiDiscrete, Space, is_mask, spaces_by_path


def stacked_space(observation_space: PyTree[Space], depth: int) -> PyTree[Space]:
    def stacked(path: str, space: Space) -> Space:
        if is_mask(path):
            return space
        if isinstance(space, Discrete):
            return MultiDiscrete([space.n] * depth, space.start)
        if isinstance(space, MultiDiscrete):
            return MultiDiscrete(space.nvec * depth, space.start * depth)
        return space.stacked(depth)

    if depth == 1:
        return observation_space
    spaces = [stacked(path, space) for path, space in spaces_by_path(observation_space).items()]
    structure = jax.tree.structure(observation_space, lambda node: isinstance(node, Space))
    return jax.tree.unflatten(structure, spaces)


def pushed(stack: PyTree[Array], obs: PyTree[Array]) -> PyTree[Array]:
    """The stack without its oldest frame, and with `obs` as its latest."""

    def push(frames: Array, latest: Array) -> Array:
        latest = latest.reshape(-1, *frames.shape[1:]).astype(frames.dtype)
        return jnp.concatenate([frames[len(latest) :], latest])

    return jax.tree.map(push, stack, obs)


def restarted(stack: PyTree[Array], obs: PyTree[Array]) -> PyTree[Array]:
    """A stack of the same shapes, in which every frame is `obs`."""

    def fill(frames: Array, first: Array) -> Array:
        first = first.reshape(-1, *frames.shape[1:]).astype(frames.dtype)
        return jnp.concatenate([first] * (len(frames) // len(first)))

    return jax.tree.map(fill, stack, obs)
