"""The default networks of DQN and PQN. Their field names are part of the policy file format."""

from collections.abc import Sequence
from typing import Any

import equinox as eqx
import jax
from jaxtyping import Array, Float, PRNGKeyArray, PyTree

from eqxrl.envs.spaces import Discrete, Space
from eqxrl.nn.layers import LECUN_NORMAL, MLP, Activation, Architecture
from eqxrl.nn.torsos import AnyTorso, Torso
from eqxrl.nn.towers import described, tower, tower_sizes


class QNetwork(eqx.Module):
    """An MLP with LeCun-normal weights: `obs -> q_values`.

    With `dueling`, its last layer gives a value and advantages, and `Q = V + A − mean(A)`.
    """

    torso: AnyTorso
    head: MLP
    dueling: bool = eqx.field(static=True)
    architecture: Architecture = eqx.field(static=True)

    def __init__(
        self,
        observation_space: PyTree[Space],
        action_space: Discrete,
        *,
        key: PRNGKeyArray,
        torso: Torso = "mlp",
        hidden_sizes: Sequence[int] = (120, 84),
        activation: Activation = "relu",
        dueling: bool = False,
        actor_obs: Sequence[str] | None = None,
        channels_first: bool | None = None,
    ) -> None:
        sizes = tower_sizes(torso, hidden_sizes, activation, channels_first)
        outputs, self.dueling = action_space.n + dueling, dueling
        self.torso, self.head = tower(observation_space, actor_obs, outputs, key=key, **sizes)
        self.architecture = described([self.torso], sizes, dueling=dueling, actor_obs=actor_obs)

    def __call__(self, obs: PyTree[Array]) -> Float[Array, " action"]:
        outputs = self.head(self.torso(obs))
        if not self.dueling:
            return outputs
        value, advantages = outputs[0], outputs[1:]
        return value + advantages - advantages.mean()


class LayerNormQNetwork(eqx.Module):
    """PQN's network, with a layer norm before each activation: `obs -> q_values`.

    The convolutional ones have He-normal weights, and `conv` divides any image by 255.
    """

    torso: AnyTorso
    head: MLP
    architecture: Architecture = eqx.field(static=True)

    def __init__(
        self,
        observation_space: PyTree[Space],
        action_space: Discrete,
        *,
        key: PRNGKeyArray,
        torso: Torso = "mlp",
        hidden_sizes: Sequence[int] = (256, 256),
        activation: Activation = "relu",
        actor_obs: Sequence[str] | None = None,
        channels_first: bool | None = None,
    ) -> None:
        sizes = tower_sizes(torso, hidden_sizes, activation, channels_first)
        init = jax.nn.initializers.he_normal() if torso != "mlp" else LECUN_NORMAL
        options: Any = {"init": init, "layer_norm": True, "conv_scale": 1 / 255}
        self.torso, self.head = tower(
            observation_space, actor_obs, action_space.n, key=key, **sizes, **options
        )
        self.architecture = described([self.torso], sizes, actor_obs=actor_obs)

    def __call__(self, obs: PyTree[Array]) -> Float[Array, " action"]:
        return self.head(self.torso(obs))
