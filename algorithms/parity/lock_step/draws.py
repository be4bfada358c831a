"""Test what eqxrl drew. The reference is handed these draws, so it would share their faults."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Bool, Float, Int, PyTree, UInt32
from scipy import stats

from algorithms.parity.lock_step.cases import SEEDS, Case
from algorithms.parity.lock_step.recording import Record
from algorithms.parity.lock_step.significance import (
    duplicates,
    p_independent,
    p_of_extremes,
    p_of_many,
    p_uniform,
    repeats,
)
from eqxrl import Discrete

# A sound stream fails a test once in 10⁹ times.
LARGEST_SURPRISE = 9.0
GAIN_TOLERANCE = 1e-4
# Runs of this many values hold over 64 bits, so they never recur by chance.
_FLOAT_RUN, _INDEX_RUN = 3, 12


class Statistic(NamedTuple):
    quantity: str
    value: float
    limit: float = 0


def draw_statistics(case: Case, record: Record) -> Iterator[Statistic]:
    if case.agent == "ppo":
        noise = record.drawn["action noise"]
        discrete = isinstance(record.result.policy.action_space, Discrete)
        uniform = (stats.gumbel_r if discrete else stats.norm).cdf(noise)
        yield from _stream("action noise", uniform, repeats(noise, _FLOAT_RUN))
        yield from _shuffles(case.config, record.drawn["shuffles"])
    else:
        noise = record.drawn["exploration"]
        yield from _stream("exploration", noise, repeats(noise, _FLOAT_RUN))
        yield from _replay(case.config, record.drawn["replay indices"])
    yield from _keys(record)


def weight_statistics(ours: PyTree[np.ndarray], theirs: PyTree[np.ndarray]) -> Iterator[Statistic]:
    """Initial weights against those of the reference's own initialisers, array by array."""
    pairs = list(zip(jax.tree.leaves(ours), jax.tree.leaves(theirs), strict=True))
    yield surprise("initial weights: distribution", _p_alike(pairs))
    # Entries alone cannot tell an orthogonal matrix from a normal one, or see a biased diagonal.
    matrices = [pair for pair in pairs if pair[0].ndim == 3]
    diagonals = [np.diagonal(pair, axis1=-2, axis2=-1) for pair in matrices]
    yield surprise("initial weights: diagonals", _p_alike(diagonals))
    yield from _singular_values([np.linalg.svd(pair, compute_uv=False) for pair in matrices])
    # An array may be too small for that test, so a constant one is compared exactly.
    wrong = sum(not np.array_equal(our, their) for our, their in pairs if np.ptp(their) == 0)
    yield Statistic("initial weights: wrong constants", wrong)
    random = np.concatenate([our.ravel() for our, their in pairs if np.ptp(their) > 0])
    yield Statistic("initial weights: repeats", repeats(random, _FLOAT_RUN))


def _singular_values(pairs: list[Float[np.ndarray, "side seed value"]]) -> Iterator[Statistic]:
    """Those of an orthogonal matrix all equal its gain, so they are compared exactly."""
    if all(np.ptp(their) < GAIN_TOLERANCE * their.max() for _, their in pairs):
        error = max(np.abs(our / their - 1).max() for our, their in pairs)
        yield Statistic("initial weights: orthogonality and gain", error, GAIN_TOLERANCE)
    else:
        yield surprise("initial weights: singular values", _p_alike(pairs))


def _p_alike(pairs: list[Any]) -> float:
    tests: list[Any] = [stats.ks_2samp(our.ravel(), their.ravel()) for our, their in pairs]
    return p_of_many([test.pvalue for test in tests])


def surprise(quantity: str, p: float) -> Statistic:
    return Statistic(f"{quantity}, −log10 p", abs(math.log10(max(p, 1e-300))), LARGEST_SURPRISE)


def _stream(name: str, uniform: Float[np.ndarray, "..."], repeated: int) -> Iterator[Statistic]:
    yield surprise(f"{name}: distribution", p_uniform(uniform))
    yield surprise(f"{name}: independence", p_independent(uniform))
    yield Statistic(f"{name}: repeats", repeated)


def _shuffles(
    config: dict[str, Any], indices: Int[np.ndarray, "seed iteration update sample"]
) -> Iterator[Statistic]:
    """Only which samples share a minibatch matters, not their order within it."""
    size, parts = config["NUM_ENVS"] * config["NUM_STEPS"], config["NUM_MINIBATCHES"]
    orders = indices.reshape(-1, size)
    covers = (np.sort(orders) == np.arange(size)).all(axis=1)
    yield Statistic("shuffles: epochs that miss a sample", np.sum(~covers))

    minibatches = orders.reshape(-1, size // parts)
    holds = (minibatches[..., None] == np.arange(size)).any(axis=1).astype(float)
    placed = holds.reshape(-1, parts, size).sum(axis=0)
    together = (holds.T @ holds)[np.triu_indices(size, 1)]
    chances = [
        p_of_extremes(placed, stats.binom(len(orders), 1 / parts)),
        p_of_extremes(together, stats.binom(len(orders), (size / parts - 1) / (size - 1))),
    ]
    yield surprise("shuffles: distribution", p_of_many(chances))

    epoch = np.arange(len(minibatches)) // parts
    shared = (holds @ holds.T)[epoch[:, None] < epoch]
    by_chance = stats.hypergeom(size, size // parts, size // parts)
    yield surprise("shuffles: independence", p_of_extremes(shared, by_chance))


def _replay(
    config: dict[str, Any], planned: Int[np.ndarray, "seed iteration step update sample"]
) -> Iterator[Statistic]:
    num_envs = config["NUM_ENVS"]
    capacity = config["BUFFER_SIZE"] // num_envs * num_envs
    planned = planned.reshape(SEEDS, -1, *planned.shape[3:]).astype(int)
    steps = np.arange(planned.shape[1] + 1) * num_envs
    updates = np.diff(np.maximum(steps, config["LEARNING_STARTS"]) // config["TRAINING_INTERVAL"])
    slots = planned[:, np.arange(planned.shape[2]) < updates[:, None]]  # those that are used
    written = np.repeat(steps[1:], updates)[:, None]
    filled = np.minimum(written, capacity)
    unwritten = (slots < 0) | (slots >= filled)
    yield Statistic("replay indices: unwritten slots", int(unwritten.sum()))

    # A place at random within each slot makes the indices continuous.
    uniform = (slots + np.random.default_rng(0).random(slots.shape)) / filled
    yield from _stream("replay indices", uniform, repeats(slots, _INDEX_RUN))

    # By age too: the newest or the oldest transition is in another slot at every step.
    ages, chances = (written - 1 - slots) % capacity, []
    for phase in (filled[:, 0] < capacity, filled[:, 0] == capacity):
        share = (np.arange(capacity) < filled[phase]) / filled[phase]
        expected = stats.poisson(share.sum(axis=0) * slots[:, 0].size)
        for places in (slots % capacity, ages):
            counts = np.bincount(places[:, phase].ravel(), minlength=capacity)
            chances.append(p_of_extremes(counts, expected))
    yield surprise("replay indices: coverage", p_of_many(chances))


def _keys(record: Record) -> Iterator[Statistic]:
    steps = record.step_keys.reshape(-1, 2)
    yield from _stream("step keys", _first_draw(record.step_keys), duplicates(steps))

    began = np.concatenate([np.ones_like(record.ended[:, :1]), record.ended], axis=1)
    starts = record.start_keys[began]
    uniform = _by_episode(_first_draw(record.start_keys), began)
    yield from _stream("starts", uniform, duplicates(starts))

    purposes = [steps, starts, *record.draw_keys.reshape(-1, 1, 2)]
    keys = np.concatenate([np.unique(each, axis=0) for each in purposes])
    yield Statistic("keys: used for two draws", duplicates(keys))


def _first_draw(keys: UInt32[np.ndarray, "*batch 2"]) -> Float[np.ndarray, "*batch"]:
    """What an env would make of each key. A key's own bits need not look random."""
    uniform = _uniform(keys.reshape(-1, 2))
    return np.asarray(uniform).reshape(keys.shape[:-1])


_uniform = jax.jit(jax.vmap(lambda data: jax.random.uniform(jax.random.wrap_key_data(data))))


def _by_episode(
    values: Float[np.ndarray, "seed time env"], began: Bool[np.ndarray, "seed time env"]
) -> Float[np.ndarray, "seed episode env"]:
    """The values at each env's starts, for as many episodes as every env has."""
    times = np.argsort(~began, axis=1, kind="stable")[:, : began.sum(axis=1).min()]
    return np.take_along_axis(values, times, axis=1)
