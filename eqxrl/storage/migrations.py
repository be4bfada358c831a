"""Give the arrays of a file in an earlier format what the present one has beside them."""

import re

import numpy as np
from jaxtyping import PyTree

from eqxrl.blocks.replay import AbstractReplay, Replay
from eqxrl.trees import nodes_by_path


def migrated(arrays: dict[str, np.ndarray], file_format: int) -> dict[str, np.ndarray]:
    """Before format 3 nothing clipped observations, so those networks must go on without."""
    if file_format >= 3:
        return arrays
    added = {}
    for name, mean in arrays.items():
        found = re.fullmatch(r"((?:.*/)?moments(?:/\d+)?)/mean", name)
        if found and (count := arrays.get(f"{found[1]}/count")) is not None:
            added[f"{found[1]}/mean_error"] = np.zeros_like(mean)
            added[f"{found[1]}/limit"] = np.full_like(count, np.finfo(np.float32).max)
    return arrays | added


def with_replay_positions(
    arrays: dict[str, np.ndarray], like: PyTree, env_steps: int
) -> dict[str, np.ndarray]:
    """Before format 3, a buffer's position followed from the `env_steps` of its run."""
    arrays = dict(arrays)
    for path, ring in nodes_by_path(like, Replay).items():
        added = env_steps // ring.num_envs
        added = min(added, ring.rows + added % ring.rows)
        arrays.setdefault(f"{path}/added", np.full(ring.added.shape, added, np.uint32))
    for path in nodes_by_path(like, AbstractReplay):
        for name in ("filled", "position", "steps/position"):
            arrays.pop(f"{path}/{name}", None)
    return arrays
