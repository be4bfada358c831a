"""How runs are cut into blocks, and where the blocks train."""

import collections
import math
import os
from collections.abc import Sequence
from typing import NamedTuple

import jax
from jax.sharding import SingleDeviceSharding

from eqxrl.experiments.footprint import Footprint, device_bytes

# A wider block gains nothing on a CPU, and its matrix products must stay near a core's cache.
_WIDEST_CPU_BLOCK = 4
_CPU_CACHE_BYTES = 2**21


class RunBlock(NamedTuple):
    """Runs that one call of a compiled program trains side by side, each as (config, seed).

    Attributes:
        name: Its number, and for a half of a block, that block's name with `a` or `b`.
    """

    name: str
    runs: list[tuple[int, int]]
    half_of: "RunBlock | None" = None

    def halves(self) -> list["RunBlock"]:
        """Each with half of its configs. A block of one config has none."""
        configs = list(dict.fromkeys(config for config, _ in self.runs))
        if len(configs) == 1:
            return []
        cut = [config for config, _ in self.runs].index(configs[len(configs) // 2])
        parts = {"a": self.runs[:cut], "b": self.runs[cut:]}
        return [RunBlock(self.name + letter, runs, self) for letter, runs in parts.items()]

    def lineage(self) -> list["RunBlock"]:
        """This block, and then each that it was split from."""
        return [self, *(self.half_of.lineage() if self.half_of else [])]


def workers(footprints: Sequence[Footprint], widths: Sequence[int]) -> list[SingleDeviceSharding]:
    """A place for each thread that trains blocks.

    Runs never communicate, so each device takes whole blocks as it becomes free. On a CPU each
    core does, because XLA's own threads do little for products this small.
    """
    devices = jax.local_devices()
    if jax.default_backend() == "cpu":
        largest = max(each.at_most * width for each, width in zip(footprints, widths, strict=True))
        count = max(1, min(_slots(), device_bytes() // largest))
        devices = [devices[index % len(devices)] for index in range(count)]
    return [SingleDeviceSharding(device) for device in devices]


def block_width(runs: int, footprint: Footprint) -> int:
    """The width that keeps every worker busy, fits in memory, and leaves few lanes idle."""
    slots = _slots() * jax.process_count()
    if jax.default_backend() == "cpu":
        widest = min(_WIDEST_CPU_BLOCK, _CPU_CACHE_BYTES // max(footprint.largest_product, 1))
        widest = min(widest, device_bytes() // (_slots() * footprint.at_most))
    else:
        widest = device_bytes() // footprint.at_most
    rounds = math.ceil(runs / (slots * max(widest, 1)))
    return math.ceil(runs / (slots * rounds))


def describe_devices() -> str:
    """What the whole job trains on, such as `the CPU` or `4 x NVIDIA H100`."""
    processes = jax.process_count()
    if jax.default_backend() == "cpu":
        described = "the CPU"
    else:
        kinds = collections.Counter(device.device_kind for device in jax.devices())
        described = " and ".join(f"{count} x {kind}" for kind, count in kinds.items())
    return f"{described} in {processes} processes" if processes > 1 else described


def _slots() -> int:
    if jax.default_backend() != "cpu":
        return jax.local_device_count()
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return max(cores or 1, jax.local_device_count())
