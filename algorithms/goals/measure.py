"""Train each task with and without help. The settings were chosen on seeds from 100 up."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

import eqxrl
from algorithms.benchmark import whole_runs
from algorithms.goals.envs import BitFlip, Reach

SEEDS = 5
BITS: dict[str, Any] = {
    "total_timesteps": 500_000,
    "num_envs": 32,
    "buffer_size": 100_000,
    "learning_starts": 2000,
    "training_interval": 32,
    "target_update_interval": 2000,
    "epsilon_anneal_time": 20_000,
    "lr": 1e-3,
    "gamma": 0.9,
    "hidden_sizes": (256,),
    "double": True,
    "dueling": True,
}
REACH: dict[str, Any] = {
    "total_timesteps": 20_000,
    "buffer_size": 50_000,
    "batch_size": 128,
    "lr": 1e-3,
    "gamma": 0.95,
    "hidden_sizes": (64, 64),
    "normalize_obs": True,
}
_TASKS = {
    "15-bits": lambda: eqxrl.DQN(BitFlip(bits=15), **BITS),
    "30-bits": lambda: eqxrl.DQN(BitFlip(bits=30), **BITS),
    "reach": lambda: eqxrl.SAC(Reach(), **REACH),
}
_SOLVED = -120
ENTRIES = [*_TASKS, "15-bits-time", "reach-time", "mountaincar"]


def rows(entry: str, rounds: int) -> list[list[str]]:
    if entry == "mountaincar":
        return [_demonstrations_row()]
    agent = _TASKS[entry.removesuffix("-time")]()
    task = f"{type(agent).__name__} on {agent.env!r}"
    if entry.endswith("-time"):
        return [[task, "steps/s of one seed", *_speeds(agent, rounds)]]
    runs = eqxrl.run(agent, sweep={"hindsight": [False, True]}, seeds=SEEDS, eval_episodes=256)
    success = [[run.eval_info["success"] for run in runs[config, :]] for config in (0, 1)]
    measure = f"greedy success after {agent.total_timesteps:,} steps"
    return [[task, measure, *(_spread(each, ".2f") for each in success), ""]]


def _speeds(agent: eqxrl.AbstractOffPolicyAgent, rounds: int) -> list[str]:
    """The steps/s without and with hindsight, and their ratio. A tenth of a run is timed."""
    steps, programs = agent.total_timesteps // 10, {}
    for hindsight in (True, False):
        short = dataclasses.replace(
            agent, total_timesteps=steps, learning_starts=0, hindsight=hindsight
        )
        programs[str(hindsight)] = whole_runs.traced(short, 1).lower().compile()
    with_it, without = whole_runs.compared(programs, 1, steps, rounds)
    return [without[1], with_it[1], f"{without[2]} times as long"]


def _demonstrations_row() -> list[str]:
    env = eqxrl.make_env("MountainCar-v0")
    recipe, steps = eqxrl.load_recipe(eqxrl.DQN, env.name), []
    for demonstrations in (None, demonstrate(env, 10)):
        agent = eqxrl.DQN(env, **recipe, demonstrations=demonstrations)
        runs = eqxrl.run(agent, seeds=SEEDS, eval_points=100, eval_episodes=32)
        steps.append(np.array([_steps_to_solve(run) for run in runs]))
    share = f"{np.median(steps[1]) / np.median(steps[0]):.2f} times as many"
    measure = f"steps until the greedy return is {_SOLVED}"
    return [f"DQN on {env.name}", measure, *(_spread(each, ",.0f") for each in steps), share]


def demonstrate(env: eqxrl.AbstractEnv, episodes: int) -> dict[str, np.ndarray]:
    """Episodes of MountainCar, by a rule."""
    steps, step_env = [], jax.jit(lambda *arguments: env.step(*arguments))
    for key in jax.random.split(jax.random.key(0), episodes):
        (obs, state), ended = env.reset(key), False
        while not ended:
            step = step_env(state, action := _swing(obs), key)
            steps.append((obs, action, step.reward, step.obs, step.terminated))
            obs, state, ended = step.obs, step.state, step.terminated or step.truncated
    names = ("obs", "action", "reward", "next_obs", "terminated")
    return dict(zip(names, map(np.array, zip(*steps, strict=True)), strict=True))


def _swing(obs: Float[Array, " 2"]) -> Int[Array, ""]:
    """Push the way that the car moves, or from rest, downhill."""
    position, velocity = obs
    return 2 * jnp.where(velocity == 0, position < -0.49, velocity > 0)


def _steps_to_solve(run: eqxrl.Run) -> float:
    solved = run.steps[run.metrics["eval_return"] >= _SOLVED]
    return solved[0] if len(solved) else np.inf


def _spread(values: Any, style: str) -> str:
    lowest, median, highest = np.sort(values)[[0, len(values) // 2, -1]]
    return f"**{median:{style}}** ({lowest:{style}} to {highest:{style}})"
