"""One library's training on a Python env, to be raced. Its arguments are SIDE RACE STEPS.

The settings are Stable-Baselines3's defaults, on Atari those of its Zoo, and for TQC and CrossQ
SBX's, with 256-256 networks. Hindsight replay has 64-64 ones, which solve its task. Every round
builds its envs anew. The other libraries keep their model, so that SBX too compiles only once.
"""
# pyright: reportMissingImports=false

import contextlib
import importlib
import importlib.metadata
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from algorithms.benchmark.serving import serve


class Race(NamedTuple):
    agent: str
    env: str
    steps: int
    ours: dict[str, Any]
    theirs: dict[str, Any]
    rivals: tuple[str, ...] = ("stable_baselines3", "sbx")


# Their value loss is neither halved nor clipped.
_PPO = {"vf_coef": 1.0, "clip_value": False, "anneal_lr": False}
_DQN = {"buffer_size": 100_000, "batch_size": 32, "learning_starts": 100}
_SAC = {"buffer_size": 100_000, "batch_size": 256, "learning_starts": 100}

RACES = {
    "ppo-cartpole": Race(
        "PPO",
        "gymnasium/CartPole-v1",
        10_240,
        {"num_envs": 1, "num_steps": 2048, "num_minibatches": 32, "update_epochs": 10}
        | {"lr": 3e-4, "ent_coef": 0.0, "hidden_sizes": (64, 64), **_PPO},
        {"n_steps": 2048, "batch_size": 64, "n_epochs": 10, "learning_rate": 3e-4}
        | {"policy_kwargs": {"net_arch": [64, 64]}},
    ),
    "dqn-cartpole": Race(
        "DQN",
        "gymnasium/CartPole-v1",
        10_000,
        {"num_envs": 1, "training_interval": 4, "target_update_interval": 10_000, "lr": 1e-4}
        | {"epsilon_anneal_time": 1000, "max_grad_norm": 10.0, "loss": "huber"}
        | {"hidden_sizes": (64, 64), **_DQN},
        {"train_freq": 4, "target_update_interval": 10_000, "learning_rate": 1e-4}
        | {"exploration_fraction": 0.1, "policy_kwargs": {"net_arch": [64, 64]}, **_DQN},
    ),
    "sac-pendulum": Race(
        "SAC",
        "gymnasium/Pendulum-v1",
        1000,
        {"num_envs": 1, "training_interval": 1, "lr": 3e-4, "hidden_sizes": (256, 256), **_SAC},
        {"train_freq": 1, "learning_rate": 3e-4, "policy_kwargs": {"net_arch": [256, 256]}, **_SAC},
    ),
    "tqc-pendulum": Race(
        "TQC",
        "gymnasium/Pendulum-v1",
        400,
        {"num_envs": 1, "hidden_sizes": (256, 256), **_SAC},
        {"policy_kwargs": {"net_arch": [256, 256]}, **_SAC},
        ("sbx",),
    ),
    "crossq-pendulum": Race(
        "CrossQ",
        "gymnasium/Pendulum-v1",
        400,
        {"num_envs": 1, "hidden_sizes": (256, 256), "critic_hidden_sizes": (256, 256), **_SAC},
        {"policy_kwargs": {"net_arch": [256, 256]}, **_SAC},
        ("sbx",),
    ),
    "sac-hindsight": Race(
        "SAC",
        "gymnasium/algorithms.goals.python_reach:Reach-v0",
        1000,
        {"num_envs": 1, "hindsight": True, "hidden_sizes": (64, 64), **_SAC},
        {"policy_kwargs": {"net_arch": [64, 64]}, **_SAC},
        ("stable_baselines3",),
    ),
    "ppo-atari": Race(
        "PPO",
        "atari/Breakout",
        4096,
        {"num_envs": 8, "num_steps": 128, "num_minibatches": 4, "update_epochs": 4}
        | {"lr": 2.5e-4, "clip_eps": 0.1, "ent_coef": 0.01, "network": "nature", **_PPO},
        {"n_steps": 128, "batch_size": 256, "n_epochs": 4, "learning_rate": 2.5e-4}
        | {"clip_range": 0.1, "ent_coef": 0.01},
        ("stable_baselines3",),
    ),
}


def eqxrl(race: Race, steps: int) -> Callable[[], Any]:
    import eqxrl

    agent = getattr(eqxrl, race.agent)(race.env, total_timesteps=steps, **race.ours)
    return lambda: eqxrl.train(agent, jax.random.key(0)).policy


def envs_alone(race: Race, steps: int) -> Callable[[], Any]:
    """The library's own vector env, as eqxrl builds it, with random actions and no agent."""
    import gymnasium

    import eqxrl

    suite, _, name = race.env.partition("/")
    count, env = race.ours["num_envs"], eqxrl.make_env(race.env)

    def build() -> Any:
        if suite == "atari":
            return env.vector_env(count)  # pyright: ignore[reportAttributeAccessIssue]
        return gymnasium.make_vec(name, count, "sync", disable_env_checker=True)

    with contextlib.closing(build()) as envs:
        envs.action_space.seed(0)
        actions = np.array([envs.action_space.sample() for _ in range(steps // count)])

    def play() -> None:
        with contextlib.closing(build()) as envs:
            envs.reset(seed=0)
            for action in actions:
                envs.step(action)

    return play


def rival(library: str, race: Race, steps: int) -> Callable[[], Any]:
    from stable_baselines3.common.env_util import make_atari_env, make_vec_env
    from stable_baselines3.common.vec_env import VecFrameStack

    (suite, _, name), count = race.env.partition("/"), race.ours["num_envs"]

    def build() -> Any:
        if suite != "atari":
            return make_vec_env(name, count, seed=0, env_kwargs={"disable_env_checker": True})
        importlib.import_module("ale_py")
        return VecFrameStack(make_atari_env(f"{name}NoFrameskip-v4", count, seed=0), 4)

    module, settings = importlib.import_module(library), race.theirs
    policy = "CnnPolicy" if suite == "atari" else "MlpPolicy"
    if race.ours.get("hindsight"):
        policy, settings = (
            "MultiInputPolicy",
            settings | {"replay_buffer_class": module.HerReplayBuffer},
        )
    model = getattr(module, race.agent)(policy, build(), seed=0, **settings)

    def train() -> Any:
        model.set_env(build())
        model.learn(steps).get_env().close()
        if model.num_timesteps != steps:
            raise SystemExit(f"{library} took {model.num_timesteps} steps, not {steps}.")
        return [x for x in jax.tree.leaves(list(vars(model.policy).values())) if _is_jax(x)]

    return train


def _is_jax(leaf: Any) -> bool:
    """SBX returns before its last update has ended."""
    return isinstance(leaf, jax.Array)


def main(side: str, name: str, steps: int) -> None:
    race, version = RACES[name], importlib.metadata.version
    if side == "envs":
        return serve("the envs alone", envs_alone(race, steps))
    work = eqxrl(race, steps) if side == "eqxrl" else rival(side, race, steps)
    engine = "torch" if side == "stable_baselines3" else "jax"
    library = "sbx-rl" if side == "sbx" else side.replace("_", "-")
    return serve(f"{library} {version(library)}, {engine} {version(engine)}", work)


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], int(sys.argv[3]))
