"""Join the other processes of a job. It must come before JAX's first computation."""

import os
from typing import Literal

import jax

from eqxrl.cli import slurm
from eqxrl.errors import InputError
from eqxrl.experiments import heartbeats
from eqxrl.settings import AbstractOptions, setting


class HostOptions(AbstractOptions):
    cluster: Literal["slurm"] | None = setting(
        None, "slurm finds the job's other processes by Slurm."
    )
    coordinator_address: str | None = setting(
        None, "With no cluster, the first process, as HOST:PORT."
    )
    num_processes: int | None = setting(
        None, "With that address, how many processes there are.", at_least=1
    )
    process_id: int | None = setting(
        None, "With that address, which process this is, from 0.", at_least=0
    )
    coordinator_bind_address: str | None = setting(
        None, "Where the first listens; null is coordinator_address, or with Slurm everywhere."
    )


def join(options: HostOptions) -> None:
    address, count, index = options.coordinator_address, options.num_processes, options.process_id
    if not options.cluster and (address, count, index) == (None, None, None):
        return
    if options.cluster and "SLURM_STEP_NODELIST" not in os.environ:
        raise InputError("cluster=slurm: this is no step of a Slurm job. Start it with srun.")
    if not options.cluster and None in (address, count, index):
        raise InputError("coordinator_address, num_processes and process_id must all be given.")
    if count is not None and index is not None and index >= count:
        raise InputError(f"process_id={index}: must be below num_processes={count}.")
    for name in ("coordinator_address", "coordinator_bind_address"):
        host, _, port = (getattr(options, name) or "any:1").rpartition(":")
        if not (host and port.isdecimal() and 0 < int(port) < 2**16):
            raise InputError(f"{name}={getattr(options, name)}: must be HOST:PORT.")
    if options.cluster:
        os.environ.update(slurm.memory_share(os.environ))
    # The first would swallow SIGTERM. The second would open a port, and no run talks to another.
    jax.config.update("jax_enable_preemption_service", False)
    jax.config.update("jax_cpu_collectives_implementation", None)
    jax.distributed.initialize(
        address,
        count,
        index,
        local_device_ids=slurm.own_cards(os.environ) if options.cluster else None,
        cluster_detection_method=options.cluster or "deactivate",
        coordinator_bind_address=options.coordinator_bind_address or address,
        heartbeat_timeout_seconds=heartbeats.PATIENCE,
    )
    if jax.process_count() > 1:
        heartbeats.take_over()
