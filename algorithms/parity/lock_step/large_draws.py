"""Draws for a large batch or ring. They take other branches than a short run can reach."""

import itertools
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int, PRNGKeyArray
from scipy import stats

from algorithms.parity.lock_step.draws import Statistic, surprise
from algorithms.parity.lock_step.significance import (
    p_independent,
    p_of_extremes,
    p_of_many,
    p_uniform,
)
from eqxrl import blocks

_SIZE = 2**17
# MinAtar's batch, whose sort keys hold the fewest random bits of any case's, and a larger one.
_BATCHES = (8192, _SIZE)
_EPOCHS, _MINIBATCHES = 4, 8


def lower_large_draws(agent: str) -> jax.stages.Lowered:
    draw = _draw_shuffles if agent == "ppo" else _draw_replay
    # A new function each time, so that `jit` never reuses an earlier trace.
    return jax.jit(lambda key: draw(key)).lower(jax.random.key(0))


def _draw_shuffles(key: PRNGKeyArray) -> list[Int[Array, "update sample"]]:
    return [blocks.minibatch_indices(key, size, _MINIBATCHES, _EPOCHS) for size in _BATCHES]


def _draw_replay(key: PRNGKeyArray) -> Int[Array, "step update sample"]:
    full = blocks.Replay.init(jnp.zeros(8), _SIZE).add(jnp.zeros(_SIZE))
    return full.draw_ahead(key, 50, (2, 256))


def large_shuffles() -> Iterator[Statistic]:
    batches = [
        np.reshape(x, (_EPOCHS, -1)) for x in jax.device_get(_draw_shuffles(jax.random.key(0)))
    ]
    missing = sum(np.any(np.sort(x) != np.arange(x.size)) for orders in batches for x in orders)
    yield Statistic("large shuffles: epochs that miss a sample", int(missing))
    yield surprise("large shuffles: independence", p_of_many([_p_overlaps(x) for x in batches]))


def _p_overlaps(orders: Int[np.ndarray, "epoch sample"]) -> float:
    """What each minibatch shares with those of other epochs, and of an unshuffled batch."""
    size = orders.shape[1]
    rows = size // _MINIBATCHES
    homes = np.argsort([np.arange(size), *orders]) // rows  # the minibatch of each sample
    shared = [
        np.bincount(x * _MINIBATCHES + y, minlength=_MINIBATCHES**2)
        for x, y in itertools.combinations(homes, 2)
    ]
    return p_of_extremes(np.array(shared), stats.hypergeom(size, rows, rows))


def large_replay() -> Iterator[Statistic]:
    uniform = (np.asarray(_draw_replay(jax.random.key(0))) + 0.5) / _SIZE
    yield surprise("large ring: distribution", p_uniform(uniform))
    yield surprise("large ring: independence", p_independent(uniform))
