"""Which runs began from the same weights, and so are no independent samples."""

import zlib
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from jaxtyping import Shaped

from eqxrl.errors import InputError
from eqxrl.storage.states import read_start

ORIGINS = "__origins__"
"""Among the leaves of a warm start whose sources were warm starts too: the origin of each."""


def origins_of(
    start: dict[str, Shaped[np.ndarray, "source ..."]], seeds: Sequence[int]
) -> dict[int, int]:
    """For each seed, a checksum of the weights that it goes back to. Sources take turns."""
    if ORIGINS in start:
        origins = start[ORIGINS].tolist()
    else:
        rows = zip(*(start[path] for path in sorted(start)), strict=True)
        origins = [zlib.crc32(b"".join(leaf.tobytes() for leaf in row)) for row in rows]
    return {seed: origins[place % len(origins)] for place, seed in enumerate(seeds)}


def read_origins(folder: Path, seeds: Sequence[int]) -> dict[int, int]:
    """Those of a warm start's folder. With its copy of the sources gone, they may all be one."""
    try:
        return origins_of(read_start(folder), seeds)
    except (InputError, IndexError, ValueError, ZeroDivisionError):
        return dict.fromkeys(seeds, 0)
