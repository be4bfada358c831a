"""Random steps of an env, through eqxrl or its suite's own wrapper. Its arguments are SIDE ENV."""

import importlib.metadata
import sys
from collections.abc import Callable
from typing import Any

import jax

from algorithms.benchmark.serving import serve

NUM_ENVS = 64
# Enough steps for about a second, and for episodes to end.
STEPS = {
    "brax/hopper": 100,
    "playground/CartpoleBalance": 1000,
    "navix/Navix-DoorKey-5x5-v0": 2000,
    "craftax/Craftax-Classic-Symbolic-v1": 100,
    "jumanji/Snake-v1": 2000,
}

# `reset(key) -> state`, and `step(state, action, key) -> (state, what an agent would read)`.
Batched = tuple[Callable[..., Any], Callable[..., Any]]


def _keys(key: Any) -> Any:
    return jax.random.key_data(jax.random.split(key, NUM_ENVS))


def _physics(env: Any) -> Batched:
    def step(state: Any, action: Any, _: Any) -> Any:
        state = env.step(state, action)
        return state, (state.obs, state.reward, state.done)

    return lambda key: env.reset(_keys(key)), step


def brax(raw: Any) -> Batched:
    from brax.envs.wrappers import training

    return _physics(training.wrap(raw))


def playground(raw: Any) -> Batched:
    from mujoco_playground import wrapper

    return _physics(wrapper.wrap_for_brax_training(raw))


def navix(raw: Any) -> Batched:
    def step(timestep: Any, action: Any, _: Any) -> Any:
        timestep = jax.vmap(raw.step)(timestep, action)
        return timestep, (timestep.observation, timestep.reward, timestep.is_done())

    return lambda key: jax.vmap(raw.reset)(_keys(key)), step


def craftax(_: Any) -> Batched:
    from craftax.craftax_env import make_craftax_env_from_name

    env: Any = make_craftax_env_from_name("Craftax-Classic-Symbolic-v1", auto_reset=True)

    def step(state: Any, action: Any, key: Any) -> Any:
        obs, state, *rest = jax.vmap(env.step)(_keys(key), state, action)
        return state, (obs, rest)

    return lambda key: jax.vmap(env.reset)(_keys(key))[1], step


def jumanji(raw: Any) -> Batched:
    from jumanji.wrappers import VmapAutoResetWrapper

    env = VmapAutoResetWrapper(raw)

    def step(state: Any, action: Any, _: Any) -> Any:
        state, timestep = env.step(state, action)
        return state, (timestep.observation, timestep.reward, timestep.last())

    return lambda key: env.reset(_keys(key))[0], step


def main(side: str, name: str) -> None:
    import eqxrl
    from eqxrl.blocks.actions import random_action

    env: Any = eqxrl.make_env(name)
    if side == "eqxrl":

        def reset(key: Any) -> Any:
            return eqxrl.blocks.EnvBatch.reset(env, key, NUM_ENVS)

        def step(envs: Any, action: Any, key: Any) -> Any:
            chance = jax.tree.map(lambda leaf: leaf[0], envs.draw_chance(env, key, 1))
            envs, transition, episodes = envs.step(env, action, chance)
            return envs, (envs.obs, transition.reward, episodes)
    else:
        reset, step = globals()[side](env.raw)

    def random_step(state: Any, key: Any) -> Any:
        action_key, step_key = jax.random.split(key)
        choose = jax.vmap(lambda key: random_action(env.action_space, None, key))
        state, seen = step(state, choose(jax.random.split(action_key, NUM_ENVS)), step_key)
        return state, [leaf.sum() for leaf in jax.tree.leaves(seen)]

    @jax.jit
    def play(state: Any, key: Any) -> Any:
        key, play_key = jax.random.split(key)
        return *jax.lax.scan(random_step, state, jax.random.split(play_key, STEPS[name])), key

    key = jax.random.key(0)
    now = {"state": jax.jit(reset)(key), "key": key}

    def work() -> Any:
        now["state"], sums, now["key"] = play(**now)
        return sums

    work()  # a state's weak types settle in its first steps, which compiles once more
    serve(f"{side} {importlib.metadata.version(side)}", work)


if __name__ == "__main__":
    main(*sys.argv[1:])
