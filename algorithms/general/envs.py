"""The envs that the general recipes are tuned on, and those that they are only scored on."""

import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

import distrax
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray, PyTree

import eqxrl


class Rescaled(eqxrl.AbstractEnv):
    """An env in other units. A box of actions is stretched and moved too."""

    inner: eqxrl.AbstractEnv
    obs_scale: float = 1.0
    obs_shift: float = 0.0
    reward_scale: float = 1.0
    action_scale: float = 1.0
    action_shift: float = 0.0

    @property
    def action_space(self) -> Any:
        if not isinstance(space := self.inner.action_space, eqxrl.Box):
            return space
        low, high = (self.action_scale * x + self.action_shift for x in (space.low, space.high))
        return eqxrl.Box(low, high, space.shape)

    def reset(self, key: PRNGKeyArray) -> tuple[PyTree, PyTree]:
        obs, state = self.inner.reset(key)
        return self.obs_scale * obs + self.obs_shift, state

    def step(self, state: PyTree, action: Array, key: PRNGKeyArray) -> eqxrl.EnvStep:
        if isinstance(self.inner.action_space, eqxrl.Box):
            action = (action - self.action_shift) / self.action_scale
        step = self.inner.step(state, action, key)
        obs, reward = self.obs_scale * step.obs + self.obs_shift, self.reward_scale * step.reward
        return step._replace(obs=obs, reward=reward)


class Task(NamedTuple):
    """An env to learn.

    Attributes:
        best: About the best return in docs/results.md, or the most there is, in the plain units.
        units: The arguments of `Rescaled`, if it is not the plain env.
    """

    name: str
    best: float
    continuous: bool = False
    units: Mapping[str, float] = {}

    def env(self) -> eqxrl.AbstractEnv:
        env = eqxrl.make_env(self.name)
        return Rescaled(env, **self.units) if self.units else env


def suits(agent: str, task: Task) -> bool:
    return agent == "PPO" or task.continuous == (agent == "SAC")


@functools.cache
def random_return(name: str) -> float:
    env: Any = eqxrl.make_env(name)
    space, spaces = env.action_space, (env.observation_space, env.action_space)
    if isinstance(space, eqxrl.Discrete):
        policy = eqxrl.Policy(lambda _: jnp.zeros(space.n), *spaces, exploration=1)
    else:
        reach = jnp.broadcast_to(space.high - space.midpoint, space.shape)
        policy = eqxrl.Policy(lambda _: distrax.Uniform(-reach, reach), *spaces)
    return float(eqxrl.evaluate(policy, env, jax.random.key(0), greedy=False).mean())


TUNING = {
    "cartpole": Task("CartPole-v1", 500),
    "mountaincar": Task("MountainCar-v0", -99),
    "catch": Task("Catch-bsuite", 1),
    "fourrooms": Task("FourRooms-misc", 1),
    "breakout": Task("Breakout-MinAtar", 52),
    "asterix": Task("Asterix-MinAtar", 71),
    "lavagap": Task("navix/Navix-LavaGapS6-v0", 1),
    "pendulum": Task("Pendulum-v1", -140, continuous=True),
    "mountaincar-continuous": Task("MountainCarContinuous-v0", 95, continuous=True),
    "double-pendulum": Task("gymnasium/InvertedDoublePendulum-v5", 9360, continuous=True),
}

_LARGE = {"obs_scale": 1000.0, "obs_shift": 5000.0, "reward_scale": 1000.0}
_SMALL = {"obs_scale": 0.01, "obs_shift": 1.0, "reward_scale": 0.001}
HELD_OUT = {
    "acrobot": Task("Acrobot-v1", -67),
    "acrobot-small-units": Task("Acrobot-v1", -67, units=_SMALL),
    "spaceinvaders": Task("SpaceInvaders-MinAtar", 188.7),
    "doorkey": Task("navix/Navix-DoorKey-5x5-v0", 1),
    "lunarlander": Task("gymnasium/LunarLander-v3", 284),
    "inverted-pendulum": Task("brax/inverted_pendulum", 1000, continuous=True),
    "reacher-large-units": Task(
        "Reacher-misc",
        np.nan,
        continuous=True,
        units=_LARGE | {"action_scale": 10.0, "action_shift": 100.0},
    ),
    "swimmer-small-units": Task(
        "Swimmer-misc",
        np.nan,
        continuous=True,
        units=_SMALL | {"action_scale": 0.1, "action_shift": -5.0},
    ),
}
