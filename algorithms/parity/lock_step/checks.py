"""From a case to its rows: how far the two sides end apart, and how sound the draws were."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Float, PyTree

from algorithms.parity.digests import digest
from algorithms.parity.lock_step.cases import CASES, SEEDS, Case
from algorithms.parity.lock_step.draws import (
    GAIN_TOLERANCE,
    LARGEST_SURPRISE,
    Statistic,
    draw_statistics,
    weight_statistics,
)
from algorithms.parity.lock_step.following import follow, lower_reference, own_initial_params
from algorithms.parity.lock_step.large_draws import large_replay, large_shuffles, lower_large_draws
from algorithms.parity.lock_step.recording import Record, lower_recorded, record
from eqxrl import Discrete

TOLERANCE = 1e-4
# Rounding can flip an action, a clip or a relu, and part one seed's runs. A fault parts them all.
SEEDS_THAT_MAY_PART = 2


class Check(NamedTuple):
    case: str
    quantity: str
    error: float
    limit: float
    passed: bool


def check_case(name: str) -> list[Check]:
    with jax.default_matmul_precision("highest"):  # a GPU multiplies in TF32 otherwise
        return check_record(name, record(CASES[name]))


def digest_case(name: str) -> str:
    case = CASES[name]
    with jax.default_matmul_precision("highest"):
        programs = [lower_recorded(case), *lower_reference(name), lower_large_draws(case.agent)]
    return digest(programs, case, TOLERANCE, SEEDS_THAT_MAY_PART, LARGEST_SURPRISE, GAIN_TOLERANCE)


def check_record(name: str, runs: Record) -> list[Check]:
    return [
        Check(name, quantity, float(value), float(limit), bool(value <= limit))
        for quantity, value, limit in _statistics(name, runs)
    ]


def seed_errors(
    ours: PyTree[np.ndarray], reference: PyTree[np.ndarray]
) -> Float[np.ndarray, " seed"]:
    """`‖ours − reference‖ / ‖reference‖` over all leaves, for each seed."""
    ours, reference = (
        np.concatenate([x.reshape(SEEDS, -1) for x in jax.tree.leaves(side)], axis=1, dtype=float)
        for side in (ours, reference)
    )
    return np.linalg.norm(ours - reference, axis=1) / np.linalg.norm(reference, axis=1)


def _statistics(name: str, runs: Record) -> Iterator[Statistic]:
    case = CASES[name]
    wrong = _miscounted_draws(case, runs)
    yield Statistic("draws in the wrong number", wrong)
    if wrong:  # the reference cannot follow these
        return
    yield Statistic("events that a run missed", _missed_events(case, runs))
    for quantity, pair in follow(name, runs).items():
        errors = np.sort(seed_errors(*pair))
        # Rounding excuses no seed that diverged.
        error = errors[-1 - SEEDS_THAT_MAY_PART] if np.isfinite(errors).all() else math.inf
        yield Statistic(quantity, error, TOLERANCE)
    yield from weight_statistics(runs.initial_params, own_initial_params(name))
    yield from draw_statistics(case, runs)
    yield from large_shuffles() if case.agent == "ppo" else large_replay()


def _miscounted_draws(case: Case, runs: Record) -> int:
    config = case.config
    steps = config["TOTAL_TIMESTEPS"]
    if case.agent == "ppo":
        space = runs.result.policy.action_space
        shape = (space.n,) if isinstance(space, Discrete) else space.shape
        sizes = {
            "action noise": steps * math.prod(shape),
            "shuffles": steps * config["UPDATE_EPOCHS"],
        }
    else:
        updates = (
            steps
            // config["NUM_ENVS"]
            * math.ceil(config["NUM_ENVS"] / config["TRAINING_INTERVAL"])
        )
        sizes = {"exploration": steps * 2, "replay indices": updates * config["BUFFER_BATCH_SIZE"]}
    return sum(np.size(runs.drawn.get(name, ())) != SEEDS * size for name, size in sizes.items())


def _missed_events(case: Case, runs: Record) -> int:
    pooled = runs.result.state.collector.envs.pool is not None
    happened = {
        "termination": runs.terminated.any(axis=(1, 2)),
        "time limit": (runs.ended & ~runs.terminated).any(axis=(1, 2)),
        # A pool holds a start per env.
        "refill": pooled & (runs.ended.sum(axis=(1, 2)) > 2 * case.config["NUM_ENVS"]),
    }
    return sum(not happened[event].all() for event in case.events)
