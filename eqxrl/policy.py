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
from eqxrl.blocks.normalizers import ObservationNormalizer
from eqxrl.envs.spaces import Discrete, Space, spaces_by_path
from eqxrl.errors import InputError
from eqxrl.trees import Packed, leaves_by_path, shape_mismatch


class Policy(eqx.Module):
    """Maps one raw observation to one action that the env accepts.

    Args:
        network: Maps an observation to a distrax distribution or to Q-values, alone or as the
            first entry of a tuple.
        observation_space: The env's observation space.
        action_space: The env's action space. Continuous actions are offsets from its midpoint.
        normalizer: The statistics that observations were standardised by, if any.
        epsilon: How often a policy of Q-values acts at random when it is given a key.
    """

    packed_network: Packed
    observation_paths: tuple[str, ...] = eqx.field(static=True)
    observation_spaces: tuple[Space, ...]
    action_space: Space
    normalizer: ObservationNormalizer
    epsilon: Float[Array, "..."]

    def __init__(
        self,
        network: Any,
        observation_space: PyTree[Space],
        action_space: Space,
        *,
        normalizer: ObservationNormalizer | None = None,
        epsilon: Float[ArrayLike, ""] = 0.0,
    ) -> None:
        spaces = spaces_by_path(observation_space)
        self.packed_network = network if isinstance(network, Packed) else Packed(network)
        self.observation_paths = tuple(spaces)
        self.observation_spaces = tuple(spaces.values())
        self.action_space = action_space
        self.normalizer = normalizer or ObservationNormalizer(observation_space, enabled=False)
        self.epsilon = jnp.asarray(epsilon, jnp.float32)

    @property
    def network(self) -> Any:
        return self.packed_network.unpack()

    @property
    def observation_space(self) -> OrderedDict[str, Space]:
        """The space of each leaf of an observation, by its path."""
        return OrderedDict(zip(self.observation_paths, self.observation_spaces, strict=True))

    def __call__(
        self, obs: PyTree[ArrayLike], memory: PyTree = None, *, key: PRNGKeyArray | None = None
    ) -> tuple[Shaped[Array, "..."], PyTree]:
        """The action and the next memory. Greedy without a key, exploring with one."""
        if self.observation_paths == ("",) and isinstance(obs, list | tuple):
            obs = jnp.asarray(obs)
        return _act(self, obs, key), memory

    def initial_memory(self) -> PyTree:
        """The memory at an episode's start: `None`, unless the network is recurrent."""
        return getattr(self.network, "initial_memory", lambda: None)()

    def check_single(self) -> None:
        """Refuse the batch of policies that a vmapped `train` returns."""
        if self.epsilon.ndim:
            raise InputError(
                f"This is a batch of policies, of shape {self.epsilon.shape}. Use it under "
                "jax.vmap, or take one with jax.tree.map(lambda leaf: leaf[0], policy)."
            )

    def check_observation(self, obs: PyTree) -> None:
        """Refuse an observation, or observation space, that this policy was not trained on."""
        self.check_single()
        found = leaves_by_path(obs, lambda node: isinstance(node, Space))
        expected = self.observation_space
        mismatch = shape_mismatch(found, expected)
        if mismatch is None and list(found) != list(expected):
            mismatch = f"its entries come in the order {list(found)}, not {list(expected)}"
        if mismatch:
            raise InputError(
                f"The observation does not suit the policy: {mismatch}. A policy takes one "
                "observation of the env it was trained on; use jax.vmap for a batch."
            )


@jax.jit
def _act(policy: Policy, obs: PyTree[Array], key: PRNGKeyArray | None) -> Shaped[Array, "..."]:
    policy.check_observation(obs)
    space = policy.action_space
    output = policy.packed_network(policy.normalizer(obs))
    output = output[0] if isinstance(output, tuple) else output
    if isinstance(output, distrax.Distribution):
        distribution = mask_distribution(output, obs, space)
        action = distribution.mode() if key is None else distribution.sample(seed=key)
    elif key is not None and isinstance(space, Discrete):
        action = epsilon_greedy(output, obs, policy.epsilon, draw_exploration(key, ()))
    else:
        action = greedy(output, obs) if isinstance(space, Discrete) else output
    return to_env_action(space, jnp.asarray(action))
