"""One side of a race, in a process of its own, so that its peak memory is its own.

It may run under another library's interpreter, so it imports nothing from this project.
"""

import resource
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax


def serve(label: str, work: Callable[[], Any]) -> None:
    """Warm up, then answer each line of standard input with a run's seconds and the peak MiB."""
    jax.block_until_ready(work())
    print(f"= {label}", flush=True)
    for _ in sys.stdin:
        began = time.perf_counter()
        jax.block_until_ready(work())
        print("=", time.perf_counter() - began, peak_mebibytes(), flush=True)


def peak_mebibytes() -> float:
    """The most memory held so far: the accelerator's if there is one, or else the process's."""
    if statistics := jax.local_devices()[0].memory_stats():
        return statistics["peak_bytes_in_use"] / 2**20
    if sys.platform == "darwin":
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    # On Linux, `ru_maxrss` starts at the peak of the parent.
    status = Path("/proc/self/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) / 2**10
