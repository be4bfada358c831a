"""Draws for a large batch or ring. They take other branches than a short run can reach."""

from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np
from scipy import stats

from algorithms.parity.lock_step.draws import Statistic, surprise
from algorithms.parity.lock_step.significance import p_independent, p_of_extremes, p_uniform
from eqxrl import blocks

_SIZE = 2**17


def large_shuffles() -> Iterator[Statistic]:
    epochs = 3
    indices = blocks.minibatch_indices(jax.random.key(0), _SIZE, 4, epochs)
    orders = np.asarray(indices).reshape(epochs, _SIZE)
    covers = (np.sort(orders) == np.arange(_SIZE)).all(axis=1)
    yield Statistic("large shuffles: epochs that miss a sample", int(np.sum(~covers)))

    # The first minibatch of an unshuffled batch, and then that of each epoch.
    quarter = _SIZE // 4
    firsts = [np.arange(quarter), *orders[:, :quarter]]
    shared = [len(np.intersect1d(x, y)) for at, x in enumerate(firsts) for y in firsts[:at]]
    by_chance = stats.hypergeom(_SIZE, quarter, quarter)
    yield surprise("large shuffles: independence", p_of_extremes(np.array(shared), by_chance))


def large_replay() -> Iterator[Statistic]:
    full = blocks.Clock(jnp.int32(_SIZE), num_steps=50, num_envs=8)
    replay = blocks.Replay.init(jnp.zeros(full.num_envs), _SIZE)
    plan = replay.plan(full, jax.random.key(0), 256, every=4, after=0, compact=True)
    uniform = (np.asarray(plan.indices) + 0.5) / _SIZE
    yield surprise("large ring: distribution", p_uniform(uniform))
    yield surprise("large ring: independence", p_independent(uniform))
