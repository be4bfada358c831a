"""Time DQN's vector steps on a full replay, with and without priorities."""

import functools
import time
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jaxtyping import Array, Int

import eqxrl
from algorithms.rounds import alternate, median_interval, show_ratio

SIZES = (10_000, 100_000, 1_000_000)
_ITERATIONS = 40  # in a round


def _timer(size: int, prioritized: bool) -> Callable[[], float]:
    """Each call trains on, and gives the microseconds of a vector step with its one update."""
    filled_first: Any = {"buffer_size": size, "learning_starts": size, "total_timesteps": 10**9}
    agent = eqxrl.DQN("CartPole-v1", hidden_sizes=(64, 64), prioritized=prioritized, **filled_first)

    @functools.partial(jax.jit, donate_argnums=0)
    def advance(state: Any, first: Int[Array, ""], last: Int[Array, ""]) -> Any:
        def step(iteration: Int[Array, ""], state: Any) -> Any:
            return agent.step(state, iteration, jax.random.key(iteration))[0]

        return jax.lax.fori_loop(first, last, step, state)

    done = size // agent.steps_per_iteration
    state = advance(jax.jit(agent.init)(jax.random.key(0)), 0, done)
    updates = _ITERATIONS * agent.steps_per_iteration / agent.training_interval

    def microseconds() -> float:
        nonlocal state, done
        began = time.perf_counter()
        state = jax.block_until_ready(advance(state, done, done + _ITERATIONS))
        done += _ITERATIONS
        return 1e6 * (time.perf_counter() - began) / updates

    return microseconds


def rows(rounds: int) -> list[list[str]]:
    sides = {(size, each): _timer(size, each) for size in SIZES for each in (False, True)}
    alternate(sides, 1)  # so that nothing is left to compile or to fill
    times, table = alternate(sides, rounds), []
    for size in SIZES:
        uniform, prioritized = times[size, False], times[size, True]
        growth = show_ratio(median_interval(prioritized / times[SIZES[0], True]))
        cost = show_ratio(median_interval(prioritized / uniform))
        medians = [f"{np.median(each):.0f}" for each in (uniform, prioritized)]
        table.append([f"{size:,}", str(rounds), *medians, cost, "" if size == SIZES[0] else growth])
    return table
