"""Which of the cards that a Slurm task sees are its own.

JAX gives each task the one card of its rank on the node. That leaves cards idle where there are
fewer tasks, and names a card that is not there where Slurm shows each task only its own.
"""

import re
from collections.abc import Mapping


def own_cards(variables: Mapping[str, str]) -> list[int] | None:
    """The `local_device_ids` of `jax.distributed`: empty for all, or `None` to leave it to JAX."""
    if variables.get("JAX_LOCAL_DEVICE_IDS"):
        return None
    tasks = _tasks_on_this_node(variables)
    if tasks == 1:
        return []
    visible = variables.get("CUDA_VISIBLE_DEVICES")
    if not visible:
        return None
    seen, rank = len(visible.split(",")), int(variables.get("SLURM_LOCALID", 0))
    if seen <= _cards_per_task(variables) or seen < int(variables.get("SLURM_GPUS_ON_NODE", 0)):
        return []
    if tasks is None or tasks > seen:
        return [rank % seen]
    return list(range(rank * seen // tasks, (rank + 1) * seen // tasks))


def _tasks_on_this_node(variables: Mapping[str, str]) -> int | None:
    """Slurm writes `2(x3),1` for two tasks on each of three nodes, and one on the fourth."""
    layout = re.findall(r"(\d+)(?:\(x(\d+)\))?", variables.get("SLURM_STEP_TASKS_PER_NODE", ""))
    counts = [int(tasks) for tasks, nodes in layout for _ in range(int(nodes or 1))]
    node = int(variables.get("SLURM_NODEID", 0))
    return counts[node] if node < len(counts) else None


def _cards_per_task(variables: Mapping[str, str]) -> int:
    """`--gpus-per-task` is a count, or a list of counts by type such as `h100:2`."""
    entries = variables.get("SLURM_GPUS_PER_TASK", "").split(",")
    counts = (entry.rpartition(":")[2] for entry in entries)
    return sum(int(count) for count in counts if count.isdecimal())
