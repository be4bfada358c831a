"""Random steps of an env, through eqxrl or its suite's own wrapper. Its arguments are SIDE ENV."""

import importlib.metadata
import sys
from collections.abc import Callable
from typing import Any

import jax

from algorithms.benchmark.optimistic import restart_ended
from algorithms.benchmark.serving import serve

NUM_ENVS = 64
# Enough steps for about a second, and for episodes to end.
STEPS = {
    "brax/hopper": 100,
    "playground/CartpoleBalance": 1000,
    "navix/Navix-DoorKey-5x5-v0": 2000,
    # Several refills of eqxrl's pool of starts, or the median round would be one without any.
    "craftax/Craftax-Classic-Symbolic-v1": 800,
    "jumanji/Snake-v1": 2000,
}
_CRAFTAX_AUTO_RESET_STEPS = 40  # it is many times slower, and every step costs it the same

# `reset(key) -> state`, and `step(state, action, key) -> (state, what an agent would read)`.
Batched = tuple[Callable[..., Any], Callable[..., Any]]


def sides(name: str) -> dict[str, int]:
    """Who is raced on this env, and for how many vector steps."""
    suite, steps = name.partition("/")[0], STEPS[name]
    if suite == "craftax":
        return {"eqxrl": steps, "craftax-optimistic": steps, "craftax": _CRAFTAX_AUTO_RESET_STEPS}
    return {"eqxrl": steps, suite: steps}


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


def craftax_optimistic(raw: Any) -> Batched:
    params = raw.default_params

    def reset(key: Any) -> Any:
        return raw.reset(key, params)

    def step(state: Any, action: Any, key: Any) -> Any:
        step_key, reset_key = jax.random.split(key)
        advance = jax.vmap(raw.step, (0, 0, 0, None))
        obs, state, reward, done, info = advance(_keys(step_key), state, action, params)
        obs, state = restart_ended(reset, (obs, state), done, jax.random.key_data(reset_key))
        return state, (obs, reward, done, info)

    return lambda key: jax.vmap(reset)(_keys(key))[1], step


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
    steps = sides(name)[side]
    if side == "eqxrl":

        def reset(key: Any) -> Any:
            return eqxrl.blocks.EnvBatch.reset(env, key, NUM_ENVS)

        def step(envs: Any, action: Any, key: Any) -> Any:
            randomness = jax.tree.map(lambda leaf: leaf[0], envs.draw_randomness(env, key, 1))
            envs, transition, episodes = envs.step(env, action, randomness)
            return envs, (envs.obs, transition.reward, episodes)
    else:
        reset, step = globals()[side.replace("-", "_")](env.raw)

    def random_step(state: Any, key: Any) -> Any:
        action_key, step_key = jax.random.split(key)
        choose = jax.vmap(lambda key: random_action(env.action_space, None, key))
        state, seen = step(state, choose(jax.random.split(action_key, NUM_ENVS)), step_key)
        return state, [leaf.sum() for leaf in jax.tree.leaves(seen)]

    @jax.jit
    def play(state: Any, key: Any) -> Any:
        key, play_key = jax.random.split(key)
        return *jax.lax.scan(random_step, state, jax.random.split(play_key, steps)), key

    key = jax.random.key(0)
    now = {"state": jax.jit(reset)(key), "key": key}

    def work() -> Any:
        now["state"], sums, now["key"] = play(**now)
        return sums

    work()  # a state's weak types settle in its first steps, which compiles once more
    package, _, variant = side.partition("-")
    label = f"{package} {importlib.metadata.version(package)}"
    serve(f"{label}, with {variant} resets" if variant else label, work)


if __name__ == "__main__":
    main(*sys.argv[1:])
