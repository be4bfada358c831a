"""Tiny envs whose true values and best actions are known."""

import jax
import jax.numpy as jnp

from eqxrl import AbstractEnv, Box, Discrete, EnvStep, MultiDiscrete


class Match(AbstractEnv):
    """One step: earn `prize` for naming the side shown. The observation is `offset` ± 1."""

    offset: float = 0.0
    prize: float = 1.0

    action_space = Discrete(2)

    def reset(self, key):
        side = jax.random.bernoulli(key).astype(int)
        return self.offset + jnp.array([2.0 * side - 1]), side

    def step(self, state, action, key):
        reward = self.prize * (action == state)
        return EnvStep(self.offset + jnp.zeros(1), state, reward[None], True, False)


class Plateau(AbstractEnv):
    """Start at 0, which pays nothing, then stay at 1, which pays 1, until cut off after 3 steps.

    At γ = 0.5, state 1 is worth 2 only if the cut is bootstrapped from the final observation.
    Bootstrapping from the reset state, or not at all, gives 1.5 or less.
    """

    action_space = Discrete(2)

    def reset(self, key):
        return jnp.zeros(1), 0

    def step(self, state, action, key):
        return EnvStep(jnp.ones(1), state + 1, state > 0, False, state + 1 >= 3)


class ContinuousMatch(Match):
    """The action's sign names the side."""

    action_space = Box(-1, 1, ())

    def step(self, state, action, key):
        return super().step(state, action > 0, key)


class ContinuousPlateau(Plateau):
    action_space = Box(-1, 1, ())


class Recall(AbstractEnv):
    """A side is shown once. Two steps later, pushing towards it pays 1, and away from it −1."""

    continuous: bool = False

    @property
    def action_space(self):
        return Box(-1, 1, ()) if self.continuous else Discrete(2)

    def reset(self, key):
        side = jax.random.rademacher(key, (), float)
        return jnp.array([side, 0.0]), (side, 0)

    def step(self, state, action, key):
        side, time = state
        reward = (time == 2) * side * jnp.where(action > 0, 1, -1)
        return EnvStep(jnp.array([0, time + 1.0]), (side, time + 1), reward, time == 2, False)


class Masked(AbstractEnv):
    """Four steps with alternating masks. The higher legal action pays 1, and an illegal one 100.

    The final observation allows nothing.
    """

    action_space = Discrete(4)

    def observe(self, time):
        legal = (jnp.arange(4) % 2 == time % 2) & (time < 4)
        return {"action_mask": legal, "board": {"time": jnp.asarray(time, jnp.uint8)}}

    def reset(self, key):
        return self.observe(0), 0

    def step(self, state, action, key):
        reward = jnp.where(self.observe(state)["action_mask"][action], action >= 2, 100)
        return EnvStep(self.observe(state + 1), state + 1, reward, False, state + 1 >= 4)


class Aim(AbstractEnv):
    """One step: get near 7 within [1, 9]. An action outside the bounds is fatal to training."""

    action_space = Box(1, 9, (1,))

    def reset(self, key):
        return jnp.zeros(1), ()

    def step(self, state, action, key):
        reward = jnp.where((action >= 1) & (action <= 9), -abs(action - 7), jnp.nan)
        return EnvStep(jnp.zeros(1), state, reward, True, False)


class Lock(AbstractEnv):
    """One step: each dial set to [1, 3] pays 1, unless the mask bars 3 and leaves 2 to pay."""

    masked: bool = False

    action_space = MultiDiscrete([2, 4])

    def reset(self, key):
        mask = jnp.array([[1, 1, 0, 0], [1, 1, 1, 0]], bool)
        return ({"action_mask": mask} if self.masked else jnp.zeros(1)), ()

    def step(self, state, action, key):
        best = jnp.array([1, 2 if self.masked else 3])
        reward = jnp.where((action <= best).all(), (action == best).sum(), 100)
        return EnvStep(self.reset(key)[0], state, reward, True, False)
