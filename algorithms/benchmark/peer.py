"""Time PPO on CartPole in one library: `python peer.py LIBRARY SEEDS STEPS`.

It runs under that library's own interpreter, so it imports nothing from this project. It prints
its versions once compiled, then a run's seconds for each line of standard input.
"""
# pyright: reportMissingImports=false

import importlib.metadata
import sys
import time
from collections.abc import Callable
from typing import Any

import jax

SHARED: dict[str, Any] = {
    "num_envs": 4,
    "num_steps": 128,
    "num_minibatches": 4,
    "max_grad_norm": 0.5,
}


def eqxrl(steps: int) -> Callable[[Any], Any]:
    from eqxrl import PPO, train

    agent = PPO("CartPole-v1", total_timesteps=steps, anneal_lr=False, **SHARED)
    return lambda key: train(agent, key)


def rejax(steps: int) -> Callable[[Any], Any]:
    from rejax import PPO

    algorithm = PPO.create(
        env="CartPole-v1",
        agent_kwargs={"activation": "tanh", "hidden_layer_sizes": (64, 64)},
        total_timesteps=steps,
        num_epochs=4,
        learning_rate=2.5e-4,
        # One block and no evaluation, so that it takes the same steps as the others.
        eval_freq=steps,
        skip_initial_evaluation=True,
        **SHARED,
    ).replace(eval_callback=lambda *_: ())
    return lambda key: algorithm.train(key)[0]


def jaxnasium(steps: int) -> Callable[[Any], Any]:
    from jaxnasium import make
    from jaxnasium.algorithms import PPO
    from jaxnasium.algorithms.architectures import MLP

    tower = {"body": MLP.with_params(hidden_sizes=(64, 64), activation=jax.nn.tanh)}
    algorithm = PPO(
        total_timesteps=steps,
        num_epochs=4,
        ent_coef_start=0.01,
        vf_coef=0.5,
        normalize_observations=False,
        normalize_rewards=False,
        warmup_steps=0,
        log_function=None,
        actor_kwargs=tower,
        critic_kwargs=tower,
        **SHARED,
    )
    env = make("CartPole-v1")
    return lambda key: algorithm.train(key, env)


def serve(library: str, seeds: int, steps: int) -> None:
    train = {"eqxrl": eqxrl, "rejax": rejax, "jaxnasium": jaxnasium}[library](steps)

    def arrays(key: Any) -> list[Any]:
        return [leaf for leaf in jax.tree.leaves(train(key)) if isinstance(leaf, jax.Array)]

    keys = jax.random.split(jax.random.key(0), seeds) if seeds > 1 else jax.random.key(0)
    program = jax.jit(jax.vmap(arrays) if seeds > 1 else arrays).lower(keys).compile()
    jax.block_until_ready(program(keys))
    print(f"= {library} {importlib.metadata.version(library)}, jax {jax.__version__}", flush=True)
    for _ in sys.stdin:
        began = time.perf_counter()
        jax.block_until_ready(program(keys))
        print("=", time.perf_counter() - began, flush=True)


if __name__ == "__main__":
    serve(sys.argv[1], int(sys.argv[2]), int(sys.argv[3]))
