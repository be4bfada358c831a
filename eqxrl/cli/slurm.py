"""Which of the cards that a Slurm task sees are its own.

JAX gives each task the one card of its rank on the node. That leaves cards idle where there are
fewer tasks, and names a card that is not there where Slurm shows each task only its own.
"""

import math
import re
from collections.abc import Mapping

_USUAL_FRACTION = 0.75  # of a card's memory, which JAX takes at its start
_FRACTIONS = ("XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION")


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


def memory_share(variables: Mapping[str, str]) -> dict[str, str]:
    """The variable to set where tasks share a card, since each would take most of its memory."""
    tasks, visible = _tasks_on_this_node(variables), variables.get("CUDA_VISIBLE_DEVICES")
    if not (tasks and visible) or _cards_per_task(variables) or any(map(variables.get, _FRACTIONS)):
        return {}
    cards = max(len(visible.split(",")), int(variables.get("SLURM_GPUS_ON_NODE", 0)))
    sharers = math.ceil(tasks / cards)
    return {_FRACTIONS[1]: str(_USUAL_FRACTION / sharers)} if sharers > 1 else {}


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
