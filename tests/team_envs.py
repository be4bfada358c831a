"""Envs of several agents whose answers are known."""

import jax
import jax.numpy as jnp

import eqxrl


class Roles(eqxrl.AbstractEnv):
    """All see the same, and each earns 1 for the action that is its index."""

    num_agents: int = 3
    action_space = eqxrl.Discrete(3)

    def reset(self, key):
        return jnp.ones((self.num_agents, 2)), ()

    def step(self, state, action, key):
        reward = action == jnp.arange(self.num_agents)
        return eqxrl.EnvStep(jnp.ones((self.num_agents, 2)), state, reward, True, False)


class TwoStepGame(eqxrl.AbstractEnv):
    """From the paper on QMIX. The first agent chooses a sure 7, or a game that is worth 8."""

    num_agents = 2
    shared_reward = True
    action_space = eqxrl.Discrete(2)

    def reset(self, key):
        return self.observe(0), 0

    def step(self, state, action, key):
        payoffs = jnp.array([[[0, 0], [0, 0]], [[7, 7], [7, 7]], [[0, 1], [1, 8]]])
        after = jnp.where(state == 0, 1 + action[0], state)
        reward = payoffs[state, action[0], action[1]]
        return eqxrl.EnvStep(self.observe(after), after, reward, state > 0, False)

    def observe(self, state):
        world = jax.nn.one_hot(state, 3)
        return {"obs": jnp.stack([world, world]), "privileged_state": world}


class Sacrifice(eqxrl.AbstractEnv):
    """The first agent takes 0.3 for the team, or dies so that the team gets 1 two steps later."""

    num_agents = 2
    shared_reward = True
    action_space = eqxrl.Discrete(2)

    def reset(self, key):
        return self.observe(0, False), (0, False)

    def step(self, state, action, key):
        time, dead = state[0] + 1, state[1] | ((state[0] == 0) & (action[0] == 1))
        reward = jnp.where(dead, 1.0 * (time == 3), 0.3 * (time == 1))
        return eqxrl.EnvStep(self.observe(time, dead), (time, dead), reward, time == 3, False)

    def observe(self, time, dead):
        alive = jnp.array([jnp.logical_not(dead), True])
        return {"obs": jnp.tile(jax.nn.one_hot(time, 4), (2, 1)), "alive": alive}


class Endless(eqxrl.AbstractEnv):
    """The agents earn 1 and 2 at every step, until a time limit that they cannot see."""

    num_agents = 2
    action_space = eqxrl.Discrete(2)

    def reset(self, key):
        return jnp.ones((2, 1)), 0

    def step(self, time, action, key):
        return eqxrl.EnvStep(jnp.ones((2, 1)), time + 1, jnp.array([1, 2]), False, time == 2)


class Recall(eqxrl.AbstractEnv):
    """Each agent is shown a bit, and earns 1 for telling it two steps later.

    Action 2 is legal only before then, and no other is. `info` counts illegal actions.
    """

    num_agents = 2
    action_space = eqxrl.Discrete(3)

    def reset(self, key):
        bits = jax.random.randint(key, (2,), 0, 2)
        return self.observe(0, bits), (0, bits, 0)

    def step(self, state, action, key):
        time, bits, illegal = state
        illegal += jnp.sum((action == 2) == (time == 2))
        obs, state = self.observe(time + 1, bits), (time + 1, bits, illegal)
        return eqxrl.EnvStep(obs, state, action == bits, time == 2, False, {"illegal": illegal})

    def observe(self, time, bits):
        mask = (jnp.arange(3) == 2) != (time == 2)
        return {
            "obs": jax.nn.one_hot(bits, 2) * (time == 0),
            "action_mask": jnp.stack([mask, mask]),
            "privileged_state": jnp.tile(bits, (2, 1)) * 1.0,
        }
