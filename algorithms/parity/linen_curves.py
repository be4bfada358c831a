"""Learning curves of the Linen references, which are kept until their program changes."""

import json
import os
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Int

from algorithms import machine
from algorithms.dqn import linen as dqn
from algorithms.parity.cases import Case
from algorithms.parity.digests import digest
from algorithms.parity.equivalence import Curves
from algorithms.parity.tenths import mean_by_tenth
from algorithms.ppo import linen as ppo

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


def linen_digest(case: Case, steps: Int[np.ndarray, " tenth"]) -> str:
    """Of the program, its seeds and the tenths. Nothing else of eqxrl's enters it."""
    blocks = _blocks(case)
    return digest(_lower(case, blocks[0]), case.config, blocks, case.seeds, steps)


def linen_curves(case: Case, steps: Int[np.ndarray, " tenth"], path: Path) -> Curves:
    """The mean return in the tenths that end at `steps`. A diverged seed's is NaN throughout.

    They are read from `path` if the same program left them there, on the same kind of machine.
    """
    label = {"origin": machine.describe_process(), "digest": linen_digest(case, steps)}
    record = json.loads(path.read_bytes()) if path.exists() else {}
    if not label.items() <= record.items():
        began = time.perf_counter()
        curves = np.round(_train(case, steps), 4).tolist()
        record = {**label, "seconds": round(time.perf_counter() - began, 1), "curves": curves}
        machine.write_json(path, record)
    return np.array(record["curves"])


def _blocks(case: Case) -> Int[np.ndarray, "block seed"]:
    width = min(_CPU_BLOCK, case.seeds) if jax.default_backend() == "cpu" else case.seeds
    return case.first_linen_seed + np.arange(-(-case.seeds // width) * width).reshape(-1, width)


def _lower(case: Case, seeds: Int[np.ndarray, " seed"]) -> jax.stages.Lowered:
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

    return jax.jit(jax.vmap(totals)).lower(seeds)


def _train(case: Case, steps: Int[np.ndarray, " tenth"]) -> Curves:
    blocks = _blocks(case)
    program = _lower(case, blocks[0]).compile()
    with ThreadPoolExecutor(os.cpu_count() if jax.default_backend() == "cpu" else 1) as pool:
        results = list(pool.map(lambda block: jax.device_get(program(block)), blocks))

    sums, episodes = (np.concatenate(part) for part in zip(*results, strict=True))
    config = {**_REFERENCES[case.agent].DEFAULTS, **case.config}
    steps_per_iteration = config["NUM_ENVS"] * config.get("NUM_STEPS", 1)
    return mean_by_tenth(sums, episodes, steps // steps_per_iteration)[: case.seeds]
