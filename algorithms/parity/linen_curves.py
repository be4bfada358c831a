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
from algorithms.ppo import linen as ppo

# Apart from eqxrl's seeds, so that the two samples are independent.
FIRST_SEED = 1000
_CPU_BLOCK = 4


def linen_train(case: Case) -> Callable[[Array], dict[str, Any]]:
    return {"ppo": ppo, "dqn": dqn}[case.agent].make_train(case.config)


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

    sums, counts = (np.concatenate(part, dtype=float) for part in zip(*results, strict=True))
    starts = np.arange(10) * sums.shape[1] // 10
    sums, counts = (np.add.reduceat(part, starts, axis=1) for part in (sums, counts))
    return (sums / np.where(counts > 0, counts, np.nan))[: case.seeds]
