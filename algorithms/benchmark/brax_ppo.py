"""Race Brax's PPO, in returns and in speed."""

import functools
import importlib.metadata
import math
import time
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PyTree

import eqxrl
from algorithms.rounds import alternate, median_interval, show_ratio
from eqxrl.cli.devices import use_compilation_cache
from eqxrl.report.formatting import compact
from eqxrl.report.tables import summarise

Config = Mapping[str, Any]
# From a seed to the steps per second of its training, and its return.
Trainer = Callable[[int], tuple[float, float]]

# Playground's settings for DM-control, cut down for two cores: a smaller batch and critic, half the
# epochs, a discount of 0.97 for 0.995, and none of the ten extra resets per evaluation.
_SMALL = {
    "num_timesteps": 245_760,
    "num_envs": 128,
    "unroll_length": 30,
    "batch_size": 16,
    "num_minibatches": 8,
    "num_updates_per_batch": 8,
    "learning_rate": 1e-3,
    "discounting": 0.97,
    "entropy_cost": 1e-2,
    "reward_scaling": 10.0,
    "normalize_observations": True,
    "network_factory": {"value_hidden_layer_sizes": (128, 128)},
}
# The published settings, in a whole number of iterations per epoch. These need a GPU.
_CHEETAH = _SMALL | {"num_timesteps": 62_914_560, "num_envs": 2048, "network_factory": {}}
_CHEETAH |= {"batch_size": 1024, "num_minibatches": 32, "num_updates_per_batch": 16}
_CHEETAH |= {"discounting": 0.995}
_ANT = _CHEETAH | {"num_timesteps": 49_807_360, "num_envs": 4096, "unroll_length": 5}
_ANT |= {"batch_size": 2048, "num_updates_per_batch": 4, "learning_rate": 3e-4, "discounting": 0.97}
# Its episodes have 1,000 steps, and in fewer than two of them Brax learns nothing.
_CARTPOLE = _SMALL | {"num_timesteps": 983_040}
ON_A_CPU = {"brax/reacher": _SMALL, "playground/CartpoleBalance": _CARTPOLE}
CONFIGS = ON_A_CPU | {"playground/CheetahRun": _CHEETAH, "brax/ant": _ANT}
_EPOCHS = 4  # Brax compiles in its first, so the others are timed


def translated(config: Config) -> dict[str, Any]:
    """The settings of eqxrl's PPO for these arguments of Brax's."""
    networks = config.get("network_factory", {})
    sequences = config["batch_size"] * config["num_minibatches"]
    return {
        "total_timesteps": config["num_timesteps"] // config.get("action_repeat", 1),
        "num_envs": config["num_envs"],
        "num_steps": config["unroll_length"] * sequences // config["num_envs"],
        "num_minibatches": config["num_minibatches"],
        "update_epochs": config["num_updates_per_batch"],
        "lr": config["learning_rate"],
        "anneal_lr": False,
        "gamma": config["discounting"],
        "ent_coef": config["entropy_cost"],
        "reward_scale": config["reward_scaling"],
        "clip_eps": config.get("clipping_epsilon", 0.3),
        "clip_value": False,
        "max_grad_norm": config.get("max_grad_norm", math.inf),
        "normalize_obs": config["normalize_observations"],
        "squash": True,
        "state_dependent_std": True,
        "initial_std": 0.69,  # softplus(0)
        "activation": "silu",
        "hidden_sizes": tuple(networks.get("policy_hidden_layer_sizes", (32,) * 4)),
        "critic_hidden_sizes": tuple(networks.get("value_hidden_layer_sizes", (256,) * 5)),
    }


def rows(name: str, rounds: int) -> list[list[str]]:
    env, config = eqxrl.make_env(name), CONFIGS[name]
    use_compilation_cache(True)  # or Brax would compile anew for every seed
    trainers = {"eqxrl": _ours(env, config), "brax": theirs(env, config)}
    returns: dict[str, list[float]] = {side: [] for side in trainers}

    def next_seed(side: str) -> float:
        rate, score = trainers[side](len(returns[side]))
        returns[side].append(score)
        return rate

    rates = alternate({side: functools.partial(next_seed, side) for side in trainers}, rounds)
    multiples = {"eqxrl": "", "brax": show_ratio(median_interval(rates["eqxrl"] / rates["brax"]))}
    table = []
    for side in trainers:
        label = f"{side} {importlib.metadata.version(side)}"
        figures = [summarise(returns[side]), compact(np.median(rates[side])), multiples[side]]
        table.append([name, str(rounds), compact(config["num_timesteps"]), label, *figures])
    return table


def _ours(env: Any, config: Config) -> Trainer:
    agent = eqxrl.PPO(env, **translated(config))
    train = jax.jit(functools.partial(eqxrl.train, agent)).lower(jax.random.key(0)).compile()
    score = _scorer(env, lambda policy: lambda obs, _: (jax.vmap(policy)(obs)[0], {}))

    def run(seed: int) -> tuple[float, float]:
        began = time.perf_counter()
        result = jax.block_until_ready(train(jax.random.key(seed)))
        return agent.total_timesteps / (time.perf_counter() - began), score(result.policy)

    return run


def theirs(env: Any, config: Config) -> Trainer:
    from brax.training.acme import running_statistics
    from brax.training.agents.ppo import networks, train

    jax.__dict__.setdefault("device_put_replicated", _replicated)  # Brax calls what JAX has dropped
    factory = functools.partial(networks.make_ppo_networks, **config["network_factory"])
    arguments: Any = {**config, "network_factory": factory, "wrap_env_fn": wrapper_for(env)}
    arguments |= {"episode_length": env.params["episode_length"]}
    arguments |= {"num_evals": _EPOCHS + 1, "run_evals": False}
    sizes = (env.observation_space.shape, env.raw.action_size)
    make_policy = networks.make_inference_fn(factory(*sizes, running_statistics.normalize))
    score = _scorer(env, functools.partial(make_policy, deterministic=True))

    def run(seed: int) -> tuple[float, float]:
        clock = {}

        def note(steps: int, metrics: Config) -> None:
            clock[steps] = metrics["training/walltime"]

        _, params, _ = train.train(env.raw, seed=seed, progress_fn=note, **arguments)
        first, last = min(clock), max(clock)
        if last != config["num_timesteps"]:
            raise SystemExit(f"Brax took {last} steps, not {config['num_timesteps']}.")
        return (last - first) / (clock[last] - clock[first]), score(params)

    return run


def wrapper_for(env: Any) -> Callable[..., Any]:
    if env.suite == "playground":
        from mujoco_playground import wrapper

        return wrapper.wrap_for_brax_training
    from brax.envs.wrappers import training

    return training.wrap


def _scorer(env: Any, make_policy: Callable[..., Any]) -> Callable[[PyTree], float]:
    from brax.training.acting import Evaluator

    length = env.params["episode_length"]
    wrapped = wrapper_for(env)(env.raw, episode_length=length)
    evaluator = Evaluator(wrapped, make_policy, 64, length, 1, jax.random.PRNGKey(0))
    return lambda params: float(evaluator.run_evaluation(params, {})["eval/episode_reward"])


def _replicated(tree: PyTree, devices: list[Any]) -> PyTree:
    mesh = jax.sharding.Mesh(np.array(devices), ("i",))
    stacked = jax.tree.map(lambda leaf: jnp.stack([leaf] * len(devices)), tree)
    return jax.device_put(stacked, jax.NamedSharding(mesh, jax.P("i")))
