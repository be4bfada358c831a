"""The default networks of SAC and TD3. The actors' field names are part of the policy format."""

import functools
import math
from collections.abc import Sequence

import distrax
import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray, PyTree

from eqxrl.envs.spaces import Box, Space
from eqxrl.nn.layers import MLP, Activation, Architecture
from eqxrl.nn.torsos import AnyTorso, Torso
from eqxrl.nn.towers import described, tower, tower_sizes

# The papers' own frameworks draw weights with about this spread, which starts every output small.
_INIT = jax.nn.initializers.variance_scaling(1 / 3, "fan_in", "uniform")
_tower = functools.partial(tower, init=_INIT, final_init=_INIT)
_LOG_STD_RANGE = (-20, 2)


class Actor(eqx.Module):
    """`obs -> action` in [-1, 1], or if `gaussian`, `obs -> distribution` before any `tanh`."""

    torso: AnyTorso
    head: MLP
    shape: tuple[int, ...] = eqx.field(static=True)
    gaussian: bool = eqx.field(static=True)
    architecture: Architecture = eqx.field(static=True)

    def __init__(
        self,
        observation_space: PyTree[Space],
        action_space: Box,
        *,
        key: PRNGKeyArray,
        torso: Torso = "mlp",
        hidden_sizes: Sequence[int] = (256, 256),
        activation: Activation = "relu",
        gaussian: bool = False,
        actor_obs: Sequence[str] | None = None,
        channels_first: bool | None = None,
    ) -> None:
        sizes = tower_sizes(torso, hidden_sizes, activation, channels_first)
        self.shape, self.gaussian = action_space.shape, gaussian
        outputs = math.prod(self.shape) * (1 + gaussian)
        self.torso, self.head = _tower(observation_space, actor_obs, outputs, key=key, **sizes)
        self.architecture = described([self.torso], sizes, gaussian=gaussian, actor_obs=actor_obs)

    def __call__(self, obs: PyTree[Array]) -> distrax.Distribution | Float[Array, "..."]:
        outputs = self.head(self.torso(obs))
        if not self.gaussian:
            return jnp.tanh(outputs).reshape(self.shape)
        mean, log_std = outputs.reshape(2, *self.shape)
        normal = distrax.Normal(mean, jnp.exp(jnp.clip(log_std, *_LOG_STD_RANGE)))
        return distrax.Independent(normal, len(self.shape))


class Critic(eqx.Module):
    """`(obs, action) -> value`, for an action in [-1, 1]."""

    torso: AnyTorso
    head: MLP

    def __call__(self, obs: PyTree[Array], action: Float[Array, "..."]) -> Float[Array, ""]:
        return self.head(jnp.concatenate([self.torso(obs), action.ravel()]))[0]


class QActorCritic(eqx.Module):
    """What a factory gives SAC and TD3. They call it twice, for a second critic."""

    actor: Actor
    critic: Critic

    def __init__(
        self,
        observation_space: PyTree[Space],
        action_space: Box,
        *,
        key: PRNGKeyArray,
        torso: Torso = "mlp",
        hidden_sizes: Sequence[int] = (256, 256),
        activation: Activation = "relu",
        gaussian: bool = False,
        actor_obs: Sequence[str] | None = None,
        critic_obs: Sequence[str] | None = None,
        channels_first: bool | None = None,
    ) -> None:
        sizes = tower_sizes(torso, hidden_sizes, activation, channels_first)
        spaces, (actor_key, critic_key) = (observation_space, action_space), jax.random.split(key)
        self.actor = Actor(*spaces, key=actor_key, gaussian=gaussian, actor_obs=actor_obs, **sizes)
        sizes["more_inputs"] = math.prod(action_space.shape)
        self.critic = Critic(*_tower(observation_space, critic_obs, 1, key=critic_key, **sizes))
