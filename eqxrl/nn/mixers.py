"""The network that mixes the Q-values of several agents into the team's."""

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray, PyTree

from eqxrl.envs.spaces import PRIVILEGED, Space, is_among, is_mask, spaces_by_path
from eqxrl.envs.teams import AGENT_INDEX
from eqxrl.nn.layers import MLP
from eqxrl.nn.torsos import FlatTorso


class QMixer(eqx.Module):
    """QMIX's mixer (Rashid et al. 2018): two layers, whose weights depend on the world's state.

    No weight is negative, so the team's best action is each agent's own best. The state is every
    agent's `privileged_state` or, if there is none, every agent's observation.
    """

    torso: FlatTorso
    first_weights: MLP
    first_bias: MLP
    second_weights: MLP
    second_bias: MLP

    def __init__(
        self,
        observation_space: PyTree[Space],
        num_agents: int,
        *,
        key: PRNGKeyArray,
        mixer_size: int = 32,
        hypernetwork_size: int = 128,
    ) -> None:
        paths = spaces_by_path(observation_space)
        state = [path for path in paths if is_among(path, [PRIVILEGED])]
        observed = [path for path in paths if path != AGENT_INDEX and not is_mask(path)]
        self.torso = FlatTorso(observation_space, state or observed)
        state_size, keys = num_agents * self.torso.out_size, jax.random.split(key, 4)

        def hypernetwork(hidden: int, out_size: int, key: PRNGKeyArray) -> MLP:
            # With small first outputs, the first targets are little more than the rewards.
            small = jax.nn.initializers.variance_scaling(0.01, "fan_in", "truncated_normal")
            sizes = (state_size, hidden, out_size)
            return MLP(sizes, "relu", key=key, final_init=small, layer_norm=True)

        self.first_weights = hypernetwork(hypernetwork_size, num_agents * mixer_size, keys[0])
        self.first_bias = hypernetwork(mixer_size, mixer_size, keys[1])
        self.second_weights = hypernetwork(hypernetwork_size, mixer_size, keys[2])
        self.second_bias = hypernetwork(mixer_size, 1, keys[3])

    def __call__(self, q_values: Float[Array, " agent"], obs: PyTree[Array]) -> Float[Array, ""]:
        """`obs` has a leading axis of agents."""
        state = jax.vmap(self.torso)(obs).ravel()
        weights = jnp.abs(self.first_weights(state)).reshape(len(q_values), -1)
        hidden = jax.nn.elu((q_values[:, None] * weights).sum(axis=0) + self.first_bias(state))
        return (hidden * jnp.abs(self.second_weights(state))).sum() + self.second_bias(state)[0]
