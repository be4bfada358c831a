"""Vectorised gymnax envs for the Linen references, with PureJaxRL's conventions.

Observations are flattened, and every end of an episode counts as terminal.
"""

import copy
from typing import Any, NamedTuple

import gymnax
import jax
import jax.numpy as jnp
from gymnax.wrappers.purerl import FlattenObservationWrapper, GymnaxWrapper, LogWrapper
from jaxtyping import Array, Float, Key, PRNGKeyArray

LOGGED = ("returned_episode_returns", "returned_episode_lengths", "returned_episode")


class EnvKeys(NamedTuple):
    """A key for each env's next start and for its step, in place of one key to derive them from."""

    reset: Key[Array, "*step env"]
    step: Key[Array, "*step env"] | None = None


class Start(NamedTuple):
    """What a run would otherwise draw from its key before the first step."""

    params: Any
    env_keys: EnvKeys


class _WithEnvKeys(GymnaxWrapper):
    """gymnax's own `step`, in which `EnvKeys` replace the two keys that it splits off."""

    def step(self, keys: EnvKeys, *args: Any) -> tuple[Any, ...]:
        env = copy.copy(self._env)
        env.step_env = lambda _, *args: self._env.step_env(keys.step, *args)
        env.reset_env = lambda _, *args: self._env.reset_env(keys.reset, *args)
        return env.step(keys.step, *args)


class VectorEnv:
    def __init__(self, config: dict[str, Any]) -> None:
        env, params = gymnax.make(config["ENV_NAME"])
        self.params = params.replace(**config.get("ENV_PARAMS", {}))  # pyright: ignore[reportAttributeAccessIssue]
        self.env: Any = LogWrapper(FlattenObservationWrapper(env))
        self.keyed_env: Any = LogWrapper(FlattenObservationWrapper(_WithEnvKeys(env)))
        self.action_space = self.env.action_space(self.params)
        self.num_envs = config["NUM_ENVS"]

    def reset(self, key: PRNGKeyArray | EnvKeys) -> tuple[Float[Array, "env feature"], Any]:
        keys = key.reset if isinstance(key, EnvKeys) else jax.random.split(key, self.num_envs)
        return jax.vmap(self.env.reset, in_axes=(0, None))(keys, self.params)

    def step(self, key: PRNGKeyArray | EnvKeys, state: Any, action: Array) -> tuple[Any, ...]:
        if isinstance(key, EnvKeys):
            env, keys = self.keyed_env, key
        else:
            env, keys = self.env, jax.random.split(key, self.num_envs)
        step = jax.vmap(env.step, in_axes=(0, 0, 0, None))
        obs, state, reward, terminated, truncated, info = step(keys, state, action, self.params)
        return obs, state, reward, terminated | truncated, {name: info[name] for name in LOGGED}


class Moments(NamedTuple):
    mean: Float[Array, "..."]
    var: Float[Array, "..."]
    weight: Float[Array, ""]

    @staticmethod
    def create(shape: tuple[int, ...], prior: float) -> "Moments":
        return Moments(jnp.zeros(shape), jnp.ones(shape), jnp.asarray(prior))

    def update(self, batch: Float[Array, "env ..."]) -> "Moments":
        size = batch.shape[0]
        total = self.weight + size
        delta = batch.mean(0) - self.mean
        squares = (
            self.var * self.weight + batch.var(0) * size + delta**2 * self.weight * size / total
        )
        return Moments(self.mean + delta * size / total, squares / total, total)


class Normalized:
    """Standardises observations, and scales rewards by the spread of the discounted return.

    The moments start from a standard normal that weighs as much as `prior` samples.
    """

    def __init__(self, env: Any, gamma: float, prior: float) -> None:
        self.env, self.gamma, self.prior, self.action_space = env, gamma, prior, env.action_space

    def reset(self, key: PRNGKeyArray | EnvKeys) -> tuple[Float[Array, "env feature"], Any]:
        obs, inner = self.env.reset(key)
        seen = Moments.create(obs.shape[1:], self.prior).update(obs)
        state = (inner, seen, Moments.create((), self.prior), jnp.zeros(len(obs)))
        return (obs - seen.mean) / jnp.sqrt(seen.var + 1e-8), state

    def step(self, key: PRNGKeyArray | EnvKeys, state: Any, action: Array) -> tuple[Any, ...]:
        inner, seen, earned, discounted = state
        obs, inner, reward, done, info = self.env.step(key, inner, action)
        discounted = discounted * self.gamma + reward
        seen, earned = seen.update(obs), earned.update(discounted)
        obs = (obs - seen.mean) / jnp.sqrt(seen.var + 1e-8)
        reward = reward / jnp.sqrt(earned.var + 1e-8)
        # PureJaxRL resets the return a step early, and so carries a last reward into the next one.
        return obs, (inner, seen, earned, discounted * (1 - done)), reward, done, info
