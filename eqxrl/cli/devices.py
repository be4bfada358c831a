"""Set JAX up for a command: a job's processes and their GPUs, and the compilation cache.

All of this is global state, so only the command line touches it.
"""

import contextlib
import logging
import math
import os
import re
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Literal

import jax
import platformdirs

from eqxrl._compat import reset_compilation_cache, slurm_coordinator
from eqxrl.errors import InputError
from eqxrl.experiments import distributed
from eqxrl.settings import AbstractOptions, setting

_USUAL_FRACTION = 0.75  # of a GPU's memory, which JAX takes at its start
_FRACTIONS = ("XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION")

_QUERY = ["nvidia-smi", "--query-gpu=name,driver_version,compute_cap", "--format=csv,noheader"]
_QUERY_SECONDS = 3
# Each extra, with the oldest driver and compute capability that JAX supports in it.
_EXTRAS = {"cuda": (580, 7.5), "cuda12": (525, 5.2)}

LARGEST_CACHE = 2**30
_PRIVATE = 0o700
_WRITABLE_BY_OTHERS = 0o022


class HostOptions(AbstractOptions):
    cluster: Literal["slurm"] | None = setting(
        None, "Set to slurm to train on several machines under srun."
    )
    coordinator_address: str | None = setting(
        None, "HOST:PORT of process 0, to train on several machines without Slurm."
    )
    num_processes: int | None = setting(
        None, "Number of processes in the job, with coordinator_address.", at_least=1
    )
    process_id: int | None = setting(
        None, "This process's index, from 0, with coordinator_address.", at_least=0
    )
    coordinator_bind_address: str | None = setting(
        None, "HOST:PORT that process 0 listens on; null is the coordinator's address."
    )


def join(options: HostOptions, devices_per_run: int = 1) -> None:
    """Join the other processes of a job. This must come before JAX's first computation.

    Process 0 listens only on the coordinator's address, which under Slurm is that of the job's
    first node. On CPUs, processes that share a run also open a port each, at their host's name.
    """
    address, count, index = options.coordinator_address, options.num_processes, options.process_id
    if not options.cluster and (address, count, index) == (None, None, None):
        return
    if options.cluster and "SLURM_STEP_NODELIST" not in os.environ:
        raise InputError("cluster=slurm: this process is not a Slurm job step. Start it with srun.")
    if not options.cluster and None in (address, count, index):
        raise InputError("coordinator_address, num_processes and process_id must all be given.")
    if count is not None and index is not None and index >= count:
        raise InputError(f"process_id={index}: must be below num_processes={count}.")
    for name in ("coordinator_address", "coordinator_bind_address"):
        host, _, port = (getattr(options, name) or "any:1").rpartition(":")
        if not (host and port.isdecimal() and 0 < int(port) < 2**16):
            raise InputError(f"{name}={getattr(options, name)}: must be HOST:PORT.")
    if options.cluster:
        os.environ.update(memory_share(os.environ))
        # Left to find it, JAX would listen on every interface.
        address = address or os.environ.get("JAX_COORDINATOR_ADDRESS") or slurm_coordinator()
    jax.config.update("jax_enable_preemption_service", False)  # which would swallow SIGTERM
    if devices_per_run == 1:  # no run talks to another, so no port is opened for them
        jax.config.update("jax_cpu_collectives_implementation", None)
    jax.distributed.initialize(
        address,
        count,
        index,
        local_device_ids=own_gpus(os.environ) if options.cluster else None,
        cluster_detection_method=options.cluster or "deactivate",
        coordinator_bind_address=options.coordinator_bind_address or address,
        heartbeat_timeout_seconds=distributed.PATIENCE,
    )
    # Collectives between processes need the client that `take_over` would end.
    if jax.process_count() > 1 and devices_per_run <= jax.local_device_count():
        distributed.take_over()


def own_gpus(variables: Mapping[str, str]) -> list[int] | None:
    """The `local_device_ids` of `jax.distributed`: empty for all, or `None` to leave it to JAX.

    JAX gives a Slurm task the one GPU of its rank on the node. That leaves GPUs idle where there
    are fewer tasks, and names one that is not there where Slurm shows each task only its own.
    """
    if variables.get("JAX_LOCAL_DEVICE_IDS"):
        return None
    tasks = _tasks_on_this_node(variables)
    if tasks == 1:
        return []
    visible = variables.get("CUDA_VISIBLE_DEVICES")
    if not visible:
        return None
    seen, rank = len(visible.split(",")), int(variables.get("SLURM_LOCALID", 0))
    if seen <= _gpus_per_task(variables) or seen < int(variables.get("SLURM_GPUS_ON_NODE", 0)):
        return []
    if tasks is None or tasks > seen:
        return [rank % seen]
    return list(range(rank * seen // tasks, (rank + 1) * seen // tasks))


def memory_share(variables: Mapping[str, str]) -> dict[str, str]:
    """The variable to set where tasks share a GPU, since each would take most of its memory."""
    tasks, visible = _tasks_on_this_node(variables), variables.get("CUDA_VISIBLE_DEVICES")
    if not (tasks and visible) or _gpus_per_task(variables) or any(map(variables.get, _FRACTIONS)):
        return {}
    gpus = max(len(visible.split(",")), int(variables.get("SLURM_GPUS_ON_NODE", 0)))
    sharers = math.ceil(tasks / gpus)
    return {_FRACTIONS[1]: str(_USUAL_FRACTION / sharers)} if sharers > 1 else {}


def _tasks_on_this_node(variables: Mapping[str, str]) -> int | None:
    """Slurm writes `2(x3),1` for two tasks on each of three nodes, and one on the fourth."""
    layout = re.findall(r"(\d+)(?:\(x(\d+)\))?", variables.get("SLURM_STEP_TASKS_PER_NODE", ""))
    counts = [int(tasks) for tasks, nodes in layout for _ in range(int(nodes or 1))]
    node = int(variables.get("SLURM_NODEID", 0))
    return counts[node] if node < len(counts) else None


def _gpus_per_task(variables: Mapping[str, str]) -> int:
    """`--gpus-per-task` is a count, or a list of counts by type such as `h100:2`."""
    entries = variables.get("SLURM_GPUS_PER_TASK", "").split(",")
    counts = (entry.rpartition(":")[2] for entry in entries)
    return sum(int(count) for count in counts if count.isdecimal())


def unused_gpu_notice() -> str | None:
    """What to tell the user, if JAX has fallen back to the CPU although there is an NVIDIA GPU.

    There is no notice if `JAX_PLATFORMS` or an empty `CUDA_VISIBLE_DEVICES` chose the CPU.
    """
    if jax.default_backend() != "cpu" or _chose_the_cpu():
        return None
    try:  # the driver's own tool sees a GPU under WSL too, and heeds a job's limits
        answer = subprocess.run(_QUERY, capture_output=True, text=True, timeout=_QUERY_SECONDS)
    except (OSError, subprocess.TimeoutExpired):
        return None
    if not (found := re.match(r"(.+), (\d+)[\d.]*, (\d+\.\d+)", answer.stdout)):
        return None
    name, remedy = found[1], _remedy(driver=int(found[2]), capability=float(found[3]))
    return (
        f"JAX cannot use this machine's {name}, so this trains on the CPU. {remedy}\n"
        "JAX_PLATFORMS=cuda shows JAX's own reason, and JAX_PLATFORMS=cpu drops this notice."
    )


def _chose_the_cpu() -> bool:
    platforms = jax.config.values["jax_platforms"] or jax.config.values["jax_platform_name"]
    hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1", "NoDevFiles")
    return bool(platforms) or hidden


def _remedy(driver: int, capability: float) -> str:
    if sys.platform == "win32":
        return "On Windows, JAX uses a GPU only under WSL 2."
    for extra, (least_driver, least_capability) in _EXTRAS.items():
        if driver >= least_driver and capability >= least_capability:
            return f'In a clone of eqxrl, run: pip install ".[{extra}]"'
    least_driver, least_capability = _EXTRAS["cuda12"]
    return (
        f"JAX needs driver {least_driver} and compute capability {least_capability} or later, and "
        f"this GPU has {driver} and {capability}."
    )


def use_compilation_cache(enabled: bool) -> None:
    """Keep compiled programs between runs. JAX's own environment variables take precedence.

    eqxrl's cache folder is private, since the programs in it are run. It is emptied if others could
    write to it, and not used if it belongs to another user. A `JAX_COMPILATION_CACHE_DIR` is
    neither checked nor trimmed.
    """
    reset_compilation_cache()  # JAX settled the matter when the env was built
    if not enabled:
        jax.config.update("jax_enable_compilation_cache", False)
    if not jax.config.values["jax_enable_compilation_cache"]:
        return
    if "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS" not in os.environ:
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    # A folder that the user chose may be shared on purpose, and hold other programs' entries.
    if "JAX_COMPILATION_CACHE_DIR" in os.environ:
        return
    folder = Path(platformdirs.user_cache_dir("eqxrl"))
    largest = int(os.environ.get("JAX_COMPILATION_CACHE_MAX_SIZE", LARGEST_CACHE))
    try:
        _make_private(folder)
        if largest >= 0:
            _trim(folder, largest)
    except OSError as error:
        logging.getLogger("eqxrl").warning(f"Compiled programs are not kept: {error}")
        return
    jax.config.update("jax_compilation_cache_dir", str(folder))
    # Under a limit of its own, JAX would read every entry at each write.
    jax.config.update("jax_compilation_cache_max_size", -1)


def _make_private(folder: Path) -> None:
    """Its programs are run, so nobody else may have been able to write one."""
    folder.parent.mkdir(_PRIVATE, parents=True, exist_ok=True)
    folder.mkdir(_PRIVATE, exist_ok=True)
    if os.name != "posix":  # on Windows it inherits the privacy of the user's profile
        return
    status = folder.stat()
    if status.st_uid != os.geteuid():
        raise PermissionError(f"{folder} belongs to another user.")
    folder.chmod(_PRIVATE)
    if folder.stat().st_mode & _WRITABLE_BY_OTHERS:
        raise PermissionError(f"{folder} is on a file system that lets others write to it.")
    if status.st_mode & _WRITABLE_BY_OTHERS:
        for entry in folder.glob("*-cache"):
            entry.unlink(missing_ok=True)


def _trim(folder: Path, largest: int) -> None:
    """Drop the programs that were used longest ago. Other commands may be doing so too."""
    entries = []
    for entry in os.scandir(folder):
        if entry.name.endswith(("-cache", "-atime")):
            with contextlib.suppress(FileNotFoundError):
                status = entry.stat(follow_symlinks=False)
                entries.append((max(status.st_atime, status.st_mtime), status.st_size, entry.path))
    total = 0
    for _, size, path in sorted(entries, reverse=True):
        total += size
        if total > largest:
            Path(path).unlink(missing_ok=True)
