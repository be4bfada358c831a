"""Compile whole training runs in this process, and time them in alternating rounds."""

import functools
import time
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from jaxtyping import PRNGKeyArray

import eqxrl
from algorithms.rounds import alternate, median_interval, show_ratio
from eqxrl.report.formatting import compact


def _keys(seeds: int) -> PRNGKeyArray:
    key = jax.random.key(0)
    return key if seeds == 1 else jax.random.split(key, seeds)


def traced(agent: eqxrl.AbstractAgent, seeds: int) -> jax.stages.Traced:
    """`jit` of one seed, or `vmap` over several. It gives the trained weights and the curves."""

    def train(key: PRNGKeyArray) -> Any:
        result = eqxrl.train(agent, key)
        return jax.tree.leaves(result.policy), result.metrics

    return jax.jit(train if seeds == 1 else jax.vmap(train)).trace(_keys(seeds))


def compared(
    programs: Mapping[str, jax.stages.Compiled], seeds: int, steps: int, rounds: int
) -> list[list[str]]:
    """For each program of `steps` a seed: its name, its steps/s, and its speed over the first's."""
    keys = _keys(seeds)

    def rate(program: jax.stages.Compiled) -> float:
        began = time.perf_counter()
        jax.block_until_ready(program(keys))
        return seeds * steps / (time.perf_counter() - began)

    sides = {name: functools.partial(rate, program) for name, program in programs.items()}
    alternate(sides, 1)  # a first call loads kernels, and on a GPU records graphs
    rates = alternate(sides, rounds)
    first, rows = next(iter(rates)), []
    for name, each in rates.items():
        speed = "" if name == first else show_ratio(median_interval(each / rates[first]))
        rows.append([name, compact(np.median(each)), speed])
    return rows
