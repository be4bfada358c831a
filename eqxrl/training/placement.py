"""How seeds are cut into blocks, and how many blocks run at once."""

import math
import os
from typing import NamedTuple

import jax

# The activations of a wider block fall out of a core's cache.
_WIDEST_CPU_BLOCK = 8


class Placement(NamedTuple):
    width: int
    workers: int


def place(runs: int) -> Placement:
    """On a CPU, a block per core: XLA's own threads do little for products this small."""
    if jax.default_backend() != "cpu":
        return Placement(runs, 1)
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    workers = min(runs, cores or 1)
    rounds = math.ceil(runs / (workers * _WIDEST_CPU_BLOCK))
    return Placement(math.ceil(runs / (workers * rounds)), workers)
