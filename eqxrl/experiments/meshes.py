"""Deal a job's devices into meshes of `devices_per_run`, each of which trains a block at a time.

Processes that share a mesh make the same calls in the same order, and the first of them writes.
"""

import collections
import functools

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array, Int

from eqxrl.blocks.collectives import DEVICES
from eqxrl.errors import InputError
from eqxrl.report.formatting import counted
from eqxrl.training.data_parallel import mesh_of


def processes_per_run(devices_per_run: int) -> int:
    """How many processes share each mesh. Refuses a number that the job's devices do not suit."""
    own = collections.Counter(device.process_index for device in jax.devices())
    fewest, most, total = min(own.values()), max(own.values()), own.total()
    if devices_per_run <= fewest:
        return 1
    if devices_per_run > total:
        advice = " Set JAX_NUM_CPU_DEVICES to get more." * (jax.default_backend() == "cpu")
        raise InputError(
            f"devices_per_run={devices_per_run}: JAX has only {counted(total, 'device')}.{advice}"
        )
    if fewest < most or devices_per_run % most or total % devices_per_run:
        raise InputError(
            f"devices_per_run={devices_per_run}: a run that spans processes must use all the "
            "devices of each, and leave no process over. The processes have these numbers of "
            f"devices: {', '.join(map(str, own.values()))}."
        )
    return devices_per_run // most


def own_meshes(devices_per_run: int) -> list[Mesh]:
    """Those that this process has a device in."""
    processes = processes_per_run(devices_per_run)
    together = jax.process_index() // processes
    devices = sorted(jax.devices(), key=lambda device: device.process_index)
    devices = [device for device in devices if device.process_index // processes == together]
    starts = range(0, len(devices) - devices_per_run + 1, devices_per_run)
    return [mesh_of(devices[start : start + devices_per_run]) for start in starts]


def agreed(mesh: Mesh | None, number: int) -> int:
    """The largest that any process of the mesh gives, since their clocks and signals differ."""
    if mesh is None or not mesh.is_multi_process:
        return number
    own, sharding = np.array([number], np.int32), NamedSharding(mesh, PartitionSpec(DEVICES))
    return int(_largest(jax.make_array_from_callback((mesh.size,), sharding, lambda _: own), mesh))


def check_same(mesh: Mesh | None, number: int, what: str) -> None:
    """Each process reads the run folder itself, and a network file system may lag for one."""
    most, fewest = agreed(mesh, number), -agreed(mesh, -number)
    if fewest != most:
        raise OSError(f"The processes of one run see {fewest} and {most} {what}")


@functools.partial(jax.jit, static_argnames="mesh")
def _largest(numbers: Int[Array, " device"], mesh: Mesh) -> Int[Array, ""]:
    return jax.lax.with_sharding_constraint(numbers.max(), NamedSharding(mesh, PartitionSpec()))
