"""One side of a race. Each lives in a process of its own, so that its peak memory is its own."""

import time
from collections.abc import Callable
from typing import Any, Literal

import jax
import numpy as np

from algorithms.parity.cases import Case

Side = Literal["Linen", "eqxrl", "eqxrl.run"]

_contender: list[Callable[[], Any]] = []


def prepare(side: Side, case: Case) -> float:
    """Build this process's contender, and give the seconds that tracing and compiling took."""
    jax.config.update("jax_enable_compilation_cache", False)
    train = _builder(side, case)
    began = time.perf_counter()
    if side == "eqxrl.run":
        # `run` compiles on its first call: that call's extra time.
        _contender.append(train)
        first = race()
        return first - race()
    keys = jax.random.split(jax.random.key(0), case.seeds) if case.seeds > 1 else jax.random.key(0)
    program = jax.jit(jax.vmap(train) if case.seeds > 1 else train).lower(keys).compile()
    seconds = time.perf_counter() - began
    _contender.append(lambda: program(keys))
    race()
    return seconds


def _mean_return(metrics: dict[str, Any]) -> Any:
    """One number per iteration: metrics for every env step would cost Linen time and memory."""
    return metrics["returns" if "returns" in metrics else "returned_episode_returns"].mean()


def _builder(side: Side, case: Case) -> Callable[..., Any]:
    """A function that trains, and gives the weights and the metrics so that neither is skipped."""
    if side == "Linen":
        from algorithms.parity.linen_curves import linen_train

        reference = linen_train(case, _mean_return)

        def train_linen(key: Any) -> Any:
            result = reference(key)
            return result["runner_state"][0].params, result["metrics"]

        return train_linen

    import eqxrl
    from eqxrl.purejaxrl.make_train import agent_from_config

    # Timed as users run it, although bootstrapping is work that the reference does not do.
    agent = agent_from_config({**case.config, "BOOTSTRAP_TRUNCATION": True})

    def train(key: Any) -> Any:
        result = eqxrl.train(agent, key)
        return result.policy.network, result.metrics

    def run() -> Any:
        return [each.policy.network for each in eqxrl.run(agent, seeds=case.seeds)], None

    return run if side == "eqxrl.run" else train


def race() -> float:
    """The seconds of one whole training run."""
    began = time.perf_counter()
    weights, _ = jax.block_until_ready(_contender[0]())
    seconds = time.perf_counter() - began
    if not all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(weights)):
        raise FloatingPointError("A timed run diverged, so its time means nothing.")
    return seconds
