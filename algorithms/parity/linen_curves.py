"""Learning curves of the Linen references."""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Float, Int

from algorithms.dqn import linen as dqn
from algorithms.parity.cases import Case
from algorithms.parity.tenths import mean_by_tenth
from algorithms.ppo import linen as ppo

# Apart from eqxrl's seeds, so that the two samples are independent.
FIRST_SEED = 1000
_CPU_BLOCK = 4
_REFERENCES = {"ppo": ppo, "dqn": dqn}


def linen_train(case: Case, *summarise: Any) -> Callable[[Array], dict[str, Any]]:
    return _REFERENCES[case.agent].make_train(case.config, *summarise)


def check_config(case: Case) -> None:
    """Raise now, and not after training, if the reference cannot follow this config."""
    read = {*_REFERENCES[case.agent].DEFAULTS, "HIDDEN_SIZES", "ENV_PARAMS", "SEED", "NUM_SEEDS"}
    if unread := sorted(set(case.config) - read):
        raise ValueError(f"the reference does not read {unread}; it reads {sorted(read)}")
    jax.eval_shape(linen_train(case), jax.random.key(0))


def linen_curves(case: Case, steps: Int[np.ndarray, " tenth"]) -> Float[np.ndarray, "seed tenth"]:
    """The mean return in the tenths that end at `steps`. A diverged seed's is NaN throughout."""
    train = linen_train(case)

    def totals(seed: Int[Array, ""]) -> tuple[Array, Array]:
        result = train(jax.random.key(seed))
        metrics, weights = result["metrics"], result["runner_state"][0].params
        if case.agent == "dqn":
            sums, episodes = metrics["return_sum"], metrics["episodes"]
        else:
            ended = metrics["returned_episode"]
            sums = (metrics["returned_episode_returns"] * ended).sum((1, 2))
            episodes = ended.sum((1, 2))
        return jnp.where(jnp.isfinite(ravel_pytree(weights)[0]).all(), sums, jnp.nan), episodes

    on_cpu = jax.default_backend() == "cpu"
    width = min(_CPU_BLOCK, case.seeds) if on_cpu else case.seeds
    blocks = FIRST_SEED + np.arange(-(-case.seeds // width) * width).reshape(-1, width)
    program = jax.jit(jax.vmap(totals)).lower(blocks[0]).compile()
    with ThreadPoolExecutor(os.cpu_count() if on_cpu else 1) as pool:
        results = list(pool.map(lambda block: jax.device_get(program(block)), blocks))

    sums, episodes = (np.concatenate(part) for part in zip(*results, strict=True))
    config = {**_REFERENCES[case.agent].DEFAULTS, **case.config}
    steps_per_iteration = config["NUM_ENVS"] * config.get("NUM_STEPS", 1)
    return mean_by_tenth(sums, episodes, steps // steps_per_iteration)[: case.seeds]
