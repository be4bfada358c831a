"""IPPO in Flax/Linen, the JaxMARL way: PPO's reference, with an actor for each agent of each env.

It shares no code with eqxrl. Actors are ordered by agent, and the suite's own `step` resets envs.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import jaxmarl
from jaxmarl.wrappers.baselines import LogWrapper
from jaxtyping import Array, Float, PRNGKeyArray, Shaped

from algorithms.linen_envs import EnvKeys, Start
from algorithms.ppo import linen as ppo

DEFAULTS: ppo.Config = ppo.DEFAULTS | {"ENV_NAME": "MPE_simple_spread_v3", "NUM_ENVS": 16}


class TeamEnv:
    """Each actor observes its agent's index, one-hot, and then its own observation."""

    def __init__(self, config: ppo.Config) -> None:
        with jax.ensure_compile_time_eval():  # its constructor checks arrays
            self.raw: Any = jaxmarl.make(config["ENV_NAME"])
        self.logged: Any = LogWrapper(self.raw)
        self.agents, self.num_envs = self.raw.agents, config["NUM_ENVS"]
        self.action_space = self.raw.action_space(self.agents[0])

    def reset(self, key: PRNGKeyArray | EnvKeys) -> tuple[Float[Array, "actor feature"], Any]:
        if isinstance(key, EnvKeys):
            obs, state = jax.vmap(self.raw.reset)(key.reset)
        else:
            obs, state = jax.vmap(self.logged.reset)(jax.random.split(key, self.num_envs))
        return self._observe(obs), state

    def step(self, key: PRNGKeyArray | EnvKeys, state: Any, action: Array) -> tuple[Any, ...]:
        actions = dict(zip(self.agents, action.reshape(-1, self.num_envs), strict=True))
        if isinstance(key, EnvKeys):
            _, starts = jax.vmap(self.raw.reset)(key.reset)
            stepped = jax.vmap(self.raw.step)(key.step, state, actions, starts)
        else:
            keys = jax.random.split(key, self.num_envs)
            stepped = jax.vmap(self.logged.step)(keys, state, actions)
        obs, state, reward, done, info = stepped
        reward = self._by_actor(reward)
        return self._observe(obs), state, reward, self._by_actor(done), info | {"reward": reward}

    def _observe(self, obs: dict[str, Array]) -> Float[Array, "actor feature"]:
        indices = jnp.repeat(jnp.eye(len(self.agents)), self.num_envs, axis=0)
        return jnp.concatenate([indices, self._by_actor(obs)], axis=1)

    def _by_actor(self, by_agent: dict[str, Array]) -> Shaped[Array, "actor ..."]:
        return jnp.concatenate([by_agent[name] for name in self.agents])


def make_train(
    config: ppo.Config, summarise: Callable[[Any], Any] = lambda metrics: metrics
) -> Callable[..., dict[str, Any]]:
    """`summarise` reduces each iteration's metrics before they are stored."""
    config = DEFAULTS | config
    env: Any = TeamEnv(config)
    counted_by_actor = ("NUM_ENVS", "TOTAL_TIMESTEPS")
    config |= {name: config[name] * len(env.agents) for name in counted_by_actor}

    def iterate(runner: Any, draws: ppo.Draws | None) -> Any:
        runner, metrics = ppo.update_step(config, env, runner, draws)
        return runner, summarise(metrics)

    def train(
        key: PRNGKeyArray, start: Start | None = None, draws: ppo.Draws | None = None
    ) -> dict[str, Any]:
        runner = ppo.create_runner(config, env, key, start)
        runner, metrics = jax.lax.scan(iterate, runner, draws, ppo.num_updates(config))
        return {"runner_state": runner, "metrics": metrics}

    return train
