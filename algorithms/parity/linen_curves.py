"""Learning curves of the Linen references."""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np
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


def linen_curves(case: Case) -> Float[np.ndarray, "seed tenth"]:
    """For each seed, the mean return of the episodes that ended in each tenth of training."""
    train = linen_train(case)

    def totals(seed: Int[Array, ""]) -> tuple[Array, Array]:
        metrics = train(jax.random.key(seed))["metrics"]
        if case.agent == "dqn":
            return metrics["return_sum"], metrics["episodes"]
        ended = metrics["returned_episode"]
        return (metrics["returned_episode_returns"] * ended).sum((1, 2)), ended.sum((1, 2))

    on_cpu = jax.default_backend() == "cpu"
    width = min(_CPU_BLOCK, case.seeds) if on_cpu else case.seeds
    blocks = FIRST_SEED + np.arange(-(-case.seeds // width) * width).reshape(-1, width)
    program = jax.jit(jax.vmap(totals)).lower(blocks[0]).compile()
    with ThreadPoolExecutor(os.cpu_count() if on_cpu else 1) as pool:
        results = list(pool.map(lambda block: jax.device_get(program(block)), blocks))

    sums, episodes = (np.concatenate(part) for part in zip(*results, strict=True))
    return mean_by_tenth(sums, episodes)[: case.seeds]
