"""Give the arrays of a file in an earlier format what the present one has beside them."""

import re

import numpy as np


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
