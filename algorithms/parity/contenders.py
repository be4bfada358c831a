"""One side of a race. Each lives in a process of its own, so that its peak memory is its own."""

import time
from collections.abc import Callable
from typing import Any, Literal

import jax
import numpy as np
from jaxtyping import Array, Key

from algorithms.parity.cases import Case

Side = Literal["Linen", "eqxrl", "eqxrl.run"]

_contender: dict[str, Any] = {}


def build(side: Side, case: Case) -> None:
    """Import this process's side and start JAX. None of that is timed."""
    jax.config.update("jax_enable_compilation_cache", False)
    _contender.update(side=side, train=trainer(side, case), keys=keys_of(case))


def keys_of(case: Case) -> Key[Array, "*seed"]:
    key = jax.random.key(0)
    return jax.random.split(key, case.seeds) if case.seeds > 1 else key


def lower(train: Callable[..., Any], keys: Key[Array, "*seed"]) -> jax.stages.Lowered:
    return jax.jit(jax.vmap(train) if keys.ndim else train).lower(keys)


def warm_up() -> float:
    """Compile and train once. Gives the seconds that tracing and compiling took."""
    train, keys = _contender["train"], _contender["keys"]
    if _contender["side"] == "eqxrl.run":
        # `run` compiles on its first call: that call's extra time.
        _contender["work"] = train
        first = race()
        return first - race()
    began = time.perf_counter()
    program = lower(train, keys).compile()
    seconds = time.perf_counter() - began
    _contender["work"] = lambda: program(keys)
    race()
    return seconds


def _mean_return(metrics: dict[str, Any]) -> Any:
    """One number per iteration: metrics for every env step would cost Linen time and memory."""
    return metrics["returns" if "returns" in metrics else "returned_episode_returns"].mean()


def timed_agent(case: Case) -> Any:
    """As users run it, although bootstrapping is work that the reference does not do."""
    return case.eqxrl_agent(BOOTSTRAP_TRUNCATION=True)


def trainer(side: Side, case: Case) -> Callable[..., Any]:
    """A function that trains, and gives the weights and the metrics so that neither is skipped."""
    if side == "Linen":
        from algorithms.parity.linen_curves import linen_train

        reference = linen_train(case, _mean_return)

        def train_linen(key: Any) -> Any:
            result = reference(key)
            return result["runner_state"][0].params, result["metrics"]

        return train_linen

    import eqxrl

    agent = timed_agent(case)

    def train(key: Any) -> Any:
        result = eqxrl.train(agent, key)
        return result.policy.network, result.metrics

    def run() -> Any:
        return [each.policy.network for each in eqxrl.run(agent, seeds=case.seeds)], None

    return run if side == "eqxrl.run" else train


def race() -> float:
    """The seconds of one whole training run."""
    began = time.perf_counter()
    weights, _ = jax.block_until_ready(_contender["work"]())
    seconds = time.perf_counter() - began
    if not all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(weights)):
        raise FloatingPointError("A timed run diverged, so its time means nothing.")
    return seconds
