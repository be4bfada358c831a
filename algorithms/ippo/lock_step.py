"""Train eqxrl's IPPO and Linen's from the same weights on the same draws, and print their gap."""

import functools
from collections.abc import Callable
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Float, Int, PRNGKeyArray, PyTree

import eqxrl
from algorithms.ippo import linen
from algorithms.linen_envs import EnvKeys, Start
from algorithms.parity.weights import change, linen_params
from algorithms.ppo.linen import Draws
from eqxrl import blocks

ITERATIONS, STEPS, ENVS, AGENTS, EPISODE = 4, 20, 4, 3, 26
_CONFIG = {"NUM_ENVS": ENVS, "NUM_STEPS": STEPS, "TOTAL_TIMESTEPS": ITERATIONS * STEPS * ENVS}
_CONFIG |= {"LR": 3e-3}


class Numbered(eqxrl.AbstractEnv):
    """An env whose starts follow from its first key and the episode's number."""

    inner: eqxrl.AbstractEnv
    num_agents = AGENTS

    @property
    def action_space(self) -> Any:
        return self.inner.action_space

    def reset(self, key: PRNGKeyArray) -> tuple[PyTree, PyTree]:
        return self._start(jax.random.key_data(key), jnp.int32(0))

    def step(self, state: PyTree, action: Array, key: PRNGKeyArray) -> eqxrl.EnvStep:
        step = self.inner.step(state[2], action, key)
        return step._replace(state=(*state[:2], step.state))

    def restart(self, state: PyTree, fresh: PyTree) -> tuple[PyTree, PyTree]:
        return self._start(state[0], state[1] + 1)

    def _start(self, first_key: Array, episode: Int[Array, ""]) -> tuple[PyTree, PyTree]:
        obs, state = self.inner.reset(_start_key(first_key, episode))
        return obs, (first_key, episode, state)


def _start_key(first_key: Array, episode: Int[Array, ""]) -> PRNGKeyArray:
    return jax.random.fold_in(jax.random.wrap_key_data(first_key), episode)


def errors(key: PRNGKeyArray, agent_class: type[eqxrl.PPO] = eqxrl.PPO) -> dict[str, Array]:
    """The relative errors of the changes in weights, and of the returns summed over agents."""
    env = Numbered(eqxrl.make_env(f"jaxmarl/{linen.DEFAULTS['ENV_NAME']}"))
    settings: Any = {name.lower(): value for name, value in _CONFIG.items()}
    agent = agent_class(env, bootstrap_truncation=False, **settings)  # as in the reference
    first = agent.init(key)
    inputs = (jnp.arange(ITERATIONS), jax.random.split(key, ITERATIONS))
    last, (episodes, noise, rows) = jax.lax.scan(functools.partial(_tapped, agent), first, inputs)

    # Spread's steps are not random, and all its episodes are equally long.
    keys_at = jax.vmap(_start_key, (0, None))
    first_keys, times = first.collector.envs.state[0], jnp.arange(1, ITERATIONS * STEPS + 1)
    keys = jax.vmap(keys_at, (None, 0))(first_keys, times // EPISODE).reshape(-1, STEPS, ENVS)

    # eqxrl orders its rows by env and then by agent, and the reference the other way round.
    noise = noise.reshape(-1, STEPS, ENVS, AGENTS, noise.shape[-1]).swapaxes(2, 3)
    step, env_index, agent_index = jnp.unravel_index(rows, (STEPS, ENVS, AGENTS))
    orders = (step * AGENTS + agent_index) * ENVS + env_index
    draws = Draws(
        noise.reshape(ITERATIONS, STEPS, AGENTS * ENVS, -1),
        EnvKeys(keys, keys),
        orders.reshape(ITERATIONS, agent.update_epochs, -1),
    )
    before, after = (linen_params(x.learner.network.unpack()) for x in (first, last))
    start = Start(before, EnvKeys(keys_at(first_keys, jnp.int32(0))))
    theirs = linen.make_train(_CONFIG)(key, start, draws)

    whole = ITERATIONS * STEPS // EPISODE * EPISODE
    rewards = theirs["metrics"]["reward"].reshape(-1, AGENTS, ENVS)[:whole]
    their_returns = rewards.reshape(-1, EPISODE * AGENTS, ENVS).sum(axis=1)
    their_weights = theirs["runner_state"][0].params
    return {
        "weight changes": _error(change(after, before), change(their_weights, before)),
        "returns": _error(blocks.flatten(episodes.returns)[EPISODE - 1 :: EPISODE], their_returns),
    }


def _tapped(agent: eqxrl.PPO, state: Any, inputs: tuple[Array, PRNGKeyArray]) -> Any:
    """An iteration, with the action noise and the minibatches that it drew."""
    drawn = {}

    def tap(draw: Callable[..., Array]) -> Callable[..., Array]:
        return lambda *arguments: drawn.setdefault(draw.__name__, draw(*arguments))

    names = ("draw_action_noise", "minibatch_indices")
    with mock.patch.multiple(blocks, **{x: tap(getattr(blocks, x)) for x in names}):  # pyright: ignore
        state, report = agent.step(state, *inputs)
    return state, (report.episodes, *(drawn[name] for name in names))


def _error(ours: PyTree, theirs: PyTree) -> Float[Array, ""]:
    ours, theirs = ravel_pytree(ours)[0], ravel_pytree(theirs)[0]
    return jnp.linalg.norm(ours - theirs) / jnp.linalg.norm(theirs)


if __name__ == "__main__":
    compiled = jax.jit(errors)
    for seed in range(8):
        print(seed, {name: f"{x:.1e}" for name, x in compiled(jax.random.key(seed)).items()})
