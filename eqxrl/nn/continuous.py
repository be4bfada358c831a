"""The default networks of SAC and TD3. The actors' field names are part of the policy format."""

import math
from collections.abc import Sequence
from typing import Any

import distrax
import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray, PyTree

from eqxrl.envs.spaces import Box, Space
from eqxrl.nn.layers import MLP, Activation, Architecture, record
from eqxrl.nn.torsos import ConvTorso, FlatTorso, Torso, make_torso

# The papers' own frameworks draw weights with about this spread, which starts every output small.
_INIT = jax.nn.initializers.variance_scaling(1 / 3, "fan_in", "uniform")
_LOG_STD_RANGE = (-20, 2)


class Actor(eqx.Module):
    """`obs -> action` in [-1, 1], or if `gaussian`, `obs -> distribution` before any `tanh`."""

    torso: FlatTorso | ConvTorso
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
    ) -> None:
        torso_key, head_key = jax.random.split(key)
        self.shape, self.gaussian = action_space.shape, gaussian
        self.torso = make_torso(torso, observation_space, activation, _INIT, torso_key, actor_obs)
        sizes = [self.torso.out_size, *hidden_sizes, math.prod(self.shape) * (1 + gaussian)]
        self.head = MLP(sizes, activation, key=head_key, hidden_init=_INIT, final_init=_INIT)
        self.architecture = record(
            torso=torso,
            hidden_sizes=hidden_sizes,
            activation=activation,
            gaussian=gaussian,
            actor_obs=actor_obs,
        )

    def __call__(self, obs: PyTree[Array]) -> distrax.Distribution | Float[Array, "..."]:
        outputs = self.head(self.torso(obs))
        if not self.gaussian:
            return jnp.tanh(outputs).reshape(self.shape)
        mean, log_std = outputs.reshape(2, *self.shape)
        normal = distrax.Normal(mean, jnp.exp(jnp.clip(log_std, *_LOG_STD_RANGE)))
        return distrax.Independent(normal, len(self.shape))


class Critic(eqx.Module):
    """`(obs, action) -> value`, for an action in [-1, 1]."""

    torso: FlatTorso | ConvTorso
    head: MLP

    def __init__(
        self,
        observation_space: PyTree[Space],
        action_space: Box,
        *,
        key: PRNGKeyArray,
        torso: Torso = "mlp",
        hidden_sizes: Sequence[int] = (256, 256),
        activation: Activation = "relu",
        critic_obs: Sequence[str] | None = None,
    ) -> None:
        torso_key, head_key = jax.random.split(key)
        self.torso = make_torso(torso, observation_space, activation, _INIT, torso_key, critic_obs)
        sizes = [self.torso.out_size + math.prod(action_space.shape), *hidden_sizes, 1]
        self.head = MLP(sizes, activation, key=head_key, hidden_init=_INIT, final_init=_INIT)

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
    ) -> None:
        settings: Any = {"torso": torso, "hidden_sizes": hidden_sizes, "activation": activation}
        actor_key, critic_key = jax.random.split(key)
        self.actor = Actor(
            observation_space,
            action_space,
            key=actor_key,
            gaussian=gaussian,
            actor_obs=actor_obs,
            **settings,
        )
        self.critic = Critic(
            observation_space, action_space, key=critic_key, critic_obs=critic_obs, **settings
        )
