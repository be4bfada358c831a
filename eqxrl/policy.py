"""A trained network with all that it needs in order to act."""

from collections import OrderedDict
from typing import Any

import distrax
import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray, PyTree, Shaped

from eqxrl.blocks.actions import (
    draw_exploration,
    epsilon_greedy,
    greedy,
    mask_distribution,
    to_env_action,
)
from eqxrl.blocks.memory import forward, initial_memory
from eqxrl.blocks.normalizers import ObservationNormalizer
from eqxrl.envs.spaces import Discrete, Space, spaces_by_path
from eqxrl.errors import InputError
from eqxrl.trees import Packed, leaves_by_path, shape_mismatch


class Policy(eqx.Module):
    """Maps one raw observation to one action that the env accepts.

    Args:
        network: Maps an observation to a distrax distribution, to Q-values or to a continuous
            action, alone or as the first entry of a tuple. It may be recurrent.
        observation_space: The env's observation space.
        action_space: The env's action space. Continuous actions are offsets from its midpoint.
        normalizer: The statistics that observations were standardised by, if any.
        exploration: With a key: how often a policy of Q-values acts at random, or the standard
            deviation of the noise on a continuous action.
        squashed: Continuous actions are instead in [-1, 1], which spans the box. Those from a
            distribution get there through `tanh`.
    """

    _network: Packed
    _observation_paths: tuple[str, ...] = eqx.field(static=True)
    _observation_spaces: tuple[Space, ...]
    action_space: Space
    normalizer: ObservationNormalizer
    exploration: Float[Array, "..."]
    squashed: bool = eqx.field(static=True)

    def __init__(
        self,
        network: Any,
        observation_space: PyTree[Space],
        action_space: Space,
        *,
        normalizer: ObservationNormalizer | None = None,
        exploration: Float[ArrayLike, ""] = 0.0,
        squashed: bool = False,
    ) -> None:
        spaces = spaces_by_path(observation_space)
        self._network = network if isinstance(network, Packed) else Packed(network)
        self._observation_paths = tuple(spaces)
        self._observation_spaces = tuple(spaces.values())
        self.action_space = action_space
        self.normalizer = normalizer or ObservationNormalizer(observation_space, enabled=False)
        self.exploration, self.squashed = jnp.asarray(exploration, jnp.float32), squashed

    @property
    def network(self) -> Any:
        return self._network.unpack()

    @property
    def observation_space(self) -> PyTree[Space]:
        """An observation's space or, where it has several leaves, the space of each by its path."""
        spaces = OrderedDict(zip(self._observation_paths, self._observation_spaces, strict=True))
        return spaces[""] if self._observation_paths == ("",) else spaces

    def __call__(
        self, obs: PyTree[ArrayLike], memory: PyTree = None, *, key: PRNGKeyArray | None = None
    ) -> tuple[Shaped[Array, "..."], PyTree]:
        """The action and the next memory. Greedy without a key, exploring with one.

        Give no memory at an episode's start, and after that the one that came back last.
        """
        if self._observation_paths == ("",) and isinstance(obs, list | tuple):
            obs = jnp.asarray(obs)
        return _act(self, obs, memory, key)

    def initial_memory(self) -> PyTree:
        """The memory at an episode's start: `None`, unless the network is recurrent."""
        return initial_memory(self.network)


def check_single(policy: Policy) -> None:
    """Refuse the batch of policies that a vmapped `train` returns."""
    if policy.exploration.ndim:
        raise InputError(
            f"This is a batch of policies, of shape {policy.exploration.shape}. Use it under "
            "jax.vmap, or take one with jax.tree.map(lambda leaf: leaf[0], policy)."
        )


def check_observation(policy: Policy, obs: PyTree) -> None:
    """Refuse an observation, or observation space, that this policy was not trained on."""
    check_single(policy)
    found = leaves_by_path(obs, lambda node: isinstance(node, Space))
    expected = spaces_by_path(policy.observation_space)
    mismatch = shape_mismatch(found, expected)
    if mismatch is None and list(found) != list(expected):
        mismatch = f"its entries come in the order {list(found)}, not {list(expected)}"
    if mismatch:
        raise InputError(
            f"The observation does not suit the policy: {mismatch}. A policy takes one "
            "observation of the env it was trained on; use jax.vmap for a batch."
        )


@jax.jit
def _act(
    policy: Policy, obs: PyTree[Array], memory: PyTree, key: PRNGKeyArray | None
) -> tuple[Shaped[Array, "..."], PyTree]:
    check_observation(policy, obs)
    space, initial = policy.action_space, policy.initial_memory()
    if memory is None:
        memory = initial
    elif mismatch := shape_mismatch(leaves_by_path(memory), leaves_by_path(initial)):
        raise InputError(f"The memory does not suit the policy: {mismatch}. A key goes in as key=.")
    output, memory = forward(policy._network, policy.normalizer(obs), memory)
    output = output[0] if isinstance(output, tuple) else output
    if isinstance(output, distrax.Distribution):
        distribution = mask_distribution(output, obs, space)
        action = jnp.asarray(distribution.mode() if key is None else distribution.sample(seed=key))
        action = jnp.tanh(action) if policy.squashed else action
    elif key is None:
        action = greedy(output, obs) if isinstance(space, Discrete) else output
    elif isinstance(space, Discrete):
        action = epsilon_greedy(output, obs, policy.exploration, draw_exploration(key, ()))
    else:
        action = output + policy.exploration * jax.random.normal(key, space.shape)
    return to_env_action(space, jnp.asarray(action), squashed=policy.squashed), memory
