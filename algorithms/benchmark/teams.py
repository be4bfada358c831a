"""One side of a race between IPPO in eqxrl and in Linen, with the settings of JaxMARL."""

import sys
from collections.abc import Callable
from typing import Any

import jax

from algorithms.benchmark.serving import serve

STEPS = {1: 81_920, 8: 40_960}  # of each seed in a round, by the number of seeds
ENV, NUM_ENVS = "MPE_simple_spread_v3", 16


def _linen(seeds: int) -> Callable[[], Any]:
    from algorithms.ippo.linen import make_train

    config = {"ENV_NAME": ENV, "NUM_ENVS": NUM_ENVS, "TOTAL_TIMESTEPS": STEPS[seeds]}
    reference = make_train(config, lambda metrics: metrics["returned_episode_returns"].mean())

    def train(key: Any) -> Any:
        result = reference(key)
        return result["runner_state"][0].params, result["metrics"]

    keys = jax.random.split(jax.random.key(0), seeds)
    program = jax.jit(train if seeds == 1 else jax.vmap(train))
    return lambda: program(keys[0] if seeds == 1 else keys)


def _eqxrl(seeds: int) -> Callable[[], Any]:
    """As users run it, although bootstrapping is work that the reference does not do."""
    import eqxrl

    agent = eqxrl.PPO(f"jaxmarl/{ENV}", num_envs=NUM_ENVS, total_timesteps=STEPS[seeds])
    if seeds > 1:
        return lambda: [run.policy.network for run in eqxrl.run(agent, seeds=seeds)]

    @jax.jit
    def train(key: Any) -> Any:
        result = eqxrl.train(agent, key)
        return result.policy.network, result.metrics

    return lambda: train(jax.random.key(0))


if __name__ == "__main__":
    side, seeds = sys.argv[1], int(sys.argv[2])
    serve(side, {"eqxrl": _eqxrl, "Linen": _linen}[side](seeds))
