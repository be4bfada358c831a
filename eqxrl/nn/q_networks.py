"""The default networks of DQN and PQN. Their field names are part of the policy file format."""

from collections.abc import Sequence
from typing import Any

import equinox as eqx
import jax
from jaxtyping import Array, Float, PRNGKeyArray, PyTree

from eqxrl.envs.spaces import Discrete, Space
from eqxrl.nn.layers import LECUN_NORMAL, MLP, Activation, Architecture, record
from eqxrl.nn.torsos import ConvTorso, FlatTorso, Torso
from eqxrl.nn.towers import tower


class QNetwork(eqx.Module):
    """An MLP with LeCun-normal weights: `obs -> q_values`.

    With `dueling`, its last layer gives a value and advantages, and `Q = V + A − mean(A)`.
    """

    torso: FlatTorso | ConvTorso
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
    ) -> None:
        sizes: Any = {"torso": torso, "hidden_sizes": hidden_sizes, "activation": activation}
        outputs, self.dueling = action_space.n + dueling, dueling
        self.torso, self.head = tower(observation_space, actor_obs, outputs, key=key, **sizes)
        self.architecture = record(**sizes, dueling=dueling, actor_obs=actor_obs)

    def __call__(self, obs: PyTree[Array]) -> Float[Array, " action"]:
        outputs = self.head(self.torso(obs))
        if not self.dueling:
            return outputs
        value, advantages = outputs[0], outputs[1:]
        return value + advantages - advantages.mean()


class LayerNormQNetwork(eqx.Module):
    """PQN's network, with a layer norm before each activation: `obs -> q_values`.

    The convolutional one has He-normal weights, and divides its image by 255.
    """

    torso: FlatTorso | ConvTorso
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
    ) -> None:
        sizes: Any = {"torso": torso, "hidden_sizes": hidden_sizes, "activation": activation}
        init = jax.nn.initializers.he_normal() if torso == "conv" else LECUN_NORMAL
        options: Any = {"init": init, "layer_norm": True, "scale": 1 / 255}
        self.torso, self.head = tower(
            observation_space, actor_obs, action_space.n, key=key, **sizes, **options
        )
        self.architecture = record(**sizes, actor_obs=actor_obs)

    def __call__(self, obs: PyTree[Array]) -> Float[Array, " action"]:
        return self.head(self.torso(obs))
