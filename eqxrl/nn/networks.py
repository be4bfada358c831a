"""The default networks. Their field names are part of the policy file format."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import distrax
import equinox as eqx
import jax
import jax.numpy as jnp
from jax.nn.initializers import orthogonal
from jaxtyping import Array, Float, PRNGKeyArray, PyTree

from eqxrl.blocks.categorical import categorical
from eqxrl.envs.spaces import Box, Discrete, MultiDiscrete, Space
from eqxrl.nn.layers import LECUN_NORMAL, MLP, Activation
from eqxrl.nn.torsos import ConvTorso, FlatTorso, Torso, make_torso


class Architecture(NamedTuple):
    """The arguments that rebuild a default network when a policy is loaded."""

    torso: Torso
    hidden_sizes: tuple[int, ...]
    activation: Activation


class ActorCritic(eqx.Module):
    """Separate actor and critic towers, orthogonally initialised: `obs -> (distribution, value)`.

    Continuous actions get a diagonal Gaussian whose log-std is learned and starts at 0.
    Multi-discrete ones get a row of logits per entry, whose padding `mask_distribution` bars.
    """

    actor_torso: FlatTorso | ConvTorso
    actor: MLP
    critic_torso: FlatTorso | ConvTorso
    critic: MLP
    log_std: Float[Array, "..."] | None
    choices: Discrete | MultiDiscrete | None = eqx.field(static=True)
    architecture: Architecture = eqx.field(static=True)

    def __init__(
        self,
        obs_space: PyTree[Space],
        action_space: Space,
        *,
        key: PRNGKeyArray,
        torso: Torso = "mlp",
        hidden_sizes: Sequence[int] = (64, 64),
        activation: Activation = "tanh",
    ) -> None:
        def tower(
            key: PRNGKeyArray, outputs: int, gain: float
        ) -> tuple[FlatTorso | ConvTorso, MLP]:
            torso_key, mlp_key = jax.random.split(key)
            hidden = orthogonal(math.sqrt(2))
            features = make_torso(torso, obs_space, activation, hidden, torso_key)
            sizes = [features.out_size, *hidden_sizes, outputs]
            mlp = MLP(
                sizes, activation, key=mlp_key, hidden_init=hidden, final_init=orthogonal(gain)
            )
            return features, mlp

        if isinstance(action_space, Box):
            self.choices, self.log_std = None, jnp.zeros(action_space.shape, jnp.float32)
            outputs = math.prod(action_space.shape)
        else:
            self.choices, self.log_std = action_space, None
            outputs = math.prod(logits_shape(action_space))
        actor_key, critic_key = jax.random.split(key)
        self.actor_torso, self.actor = tower(actor_key, outputs, gain=0.01)
        self.critic_torso, self.critic = tower(critic_key, 1, gain=1.0)
        self.architecture = Architecture(torso, tuple(hidden_sizes), activation)

    def __call__(self, obs: PyTree[Array]) -> tuple[distrax.Distribution, Float[Array, ""]]:
        [value] = self.critic(self.critic_torso(obs))
        return self._distribution(self.actor(self.actor_torso(obs))), value

    def _distribution(self, outputs: Float[Array, " output"]) -> distrax.Distribution:
        if self.log_std is not None:
            normal = distrax.Normal(outputs.reshape(self.log_std.shape), jnp.exp(self.log_std))
            return distrax.Independent(normal, self.log_std.ndim)
        if not isinstance(self.choices, MultiDiscrete):
            return categorical(outputs)
        return distrax.Independent(categorical(outputs.reshape(logits_shape(self.choices))), 1)


def logits_shape(space: Discrete | MultiDiscrete) -> tuple[int, ...]:
    return (space.n,) if isinstance(space, Discrete) else (len(space.nvec), max(space.nvec))


class QNetwork(eqx.Module):
    """An MLP with LeCun-normal weights: `obs -> q_values`."""

    torso: FlatTorso | ConvTorso
    head: MLP
    architecture: Architecture = eqx.field(static=True)

    def __init__(
        self,
        obs_space: PyTree[Space],
        action_space: Discrete,
        *,
        key: PRNGKeyArray,
        torso: Torso = "mlp",
        hidden_sizes: Sequence[int] = (120, 84),
        activation: Activation = "relu",
    ) -> None:
        torso_key, head_key = jax.random.split(key)
        self.torso = make_torso(torso, obs_space, activation, LECUN_NORMAL, torso_key)
        sizes = [self.torso.out_size, *hidden_sizes, action_space.n]
        self.head = MLP(sizes, activation, key=head_key)
        self.architecture = Architecture(torso, tuple(hidden_sizes), activation)

    def __call__(self, obs: PyTree[Array]) -> Float[Array, " action"]:
        return self.head(self.torso(obs))
