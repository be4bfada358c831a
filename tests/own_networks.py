"""Networks as a user would write them, for one observed number and two sides to name."""

import functools

import distrax
import equinox as eqx
import jax
import jax.numpy as jnp


class OwnQNetwork(eqx.Module):
    """Has function leaves and an integer array."""

    mlp: eqx.nn.MLP
    order: jax.Array

    def __init__(self, observation_space, action_space, *, key):
        self.mlp = eqx.nn.MLP(1, 3, 16, 1, activation=lambda x: jnp.tanh(x), key=key)
        self.order = jnp.array([1, 0])

    def __call__(self, obs):
        return self.mlp(obs)[self.order]


class OwnActorCritic(OwnQNetwork):
    """Its value has shape (1,)."""

    def __call__(self, obs):
        output = self.mlp(obs)
        return distrax.Categorical(logits=output[self.order]), output[2:]


class OwnRecurrent(eqx.Module):
    """Its memory is a tuple, and does not start at zero."""

    cell: eqx.nn.LSTMCell
    head: eqx.nn.Linear

    def __init__(self, observation_space, action_space, *, key):
        self.cell = eqx.nn.LSTMCell(observation_space.shape[0], 8, key=key)
        self.head = eqx.nn.Linear(8, 3, key=key)

    def initial_memory(self):
        return jnp.zeros(8), jnp.ones(8)

    def __call__(self, obs, memory):
        memory = self.cell(obs, memory)
        output = self.head(memory[0])
        return distrax.Categorical(logits=output[:2]), output[2], memory


class OwnActor(eqx.Module):
    mlp: eqx.nn.MLP
    gaussian: bool

    def __call__(self, obs):
        mean, spread = self.mlp(obs)
        return distrax.Normal(mean, jax.nn.softplus(spread)) if self.gaussian else jnp.tanh(mean)


class OwnCritic(eqx.Module):
    mlp: eqx.nn.MLP

    def __call__(self, obs, action):
        return self.mlp(jnp.append(obs, action))


class OwnActorAndCritic(eqx.Module):
    actor: OwnActor
    critic: OwnCritic

    def __init__(self, observation_space, action_space, *, key, gaussian):
        actor_key, critic_key = jax.random.split(key)
        self.actor = OwnActor(eqx.nn.MLP(1, 2, 16, 1, key=actor_key), gaussian)
        self.critic = OwnCritic(eqx.nn.MLP(2, 1, 64, 1, key=critic_key))


OWN_NETWORKS = {
    "ppo": OwnActorCritic,
    "dqn": OwnQNetwork,
    "pqn": OwnQNetwork,
    "sac": functools.partial(OwnActorAndCritic, gaussian=True),
    "td3": functools.partial(OwnActorAndCritic, gaussian=False),
    "recurrent_ppo": OwnRecurrent,
}
