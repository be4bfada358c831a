"""Compile both sides of the case that the argument names, and print their counts as JSON.

With `--digests`, only lower every case, which needs no CUDA plugin, and print a hash of each.
"""

import json
import sys
import tempfile
from pathlib import Path
from typing import Any

import jax
from jax.experimental import topologies

from algorithms.parity.digests import digest
from algorithms.parity.gpu_counts.cases import CASES, Train
from algorithms.parity.gpu_counts.thunks import count_dump

# An H100 SXM, as XLA describes a device.
_H100 = """
platform_name: "CUDA"
device_description_str: "H100"
runtime_version { major: 13 }
gpu_device_info {
  cuda_compute_capability { major: 9 }
  driver_version: "13.0.0"
  runtime_version: "13.0.0"
  device_memory_size: 85045477376
  memory_bandwidth: 3352320000000
  l2_cache_size: 52428800
  clock_rate_ghz: 1.98
  core_count: 132
  fpus_per_core: 128
  registers_per_core_limit: 65536
  registers_per_block_limit: 65536
  shared_memory_per_core: 233472
  shared_memory_per_block: 49152
  shared_memory_per_block_optin: 232448
  threads_per_warp: 32
  threads_per_core_limit: 2048
  threads_per_block_limit: 1024
  block_dim_limit_x: 2147483647
  block_dim_limit_y: 65535
  block_dim_limit_z: 65535
}
"""


def count(train: Train, seeds: int) -> dict[str, float]:
    """The waits, kernels, launches and MiB of one whole call."""
    topology = topologies.get_topology_desc("h100", "cuda", target_config=_H100, topology="1x1x1")
    gpu = jax.sharding.SingleDeviceSharding(topology.devices[0])
    lowered = _trace(train, seeds, gpu).lower()
    with tempfile.TemporaryDirectory() as folder:
        # Autotuning would run kernels, which needs the GPU.
        compiled = lowered.compile({"xla_dump_to": folder, "xla_gpu_autotune_level": 0})
        counts = count_dump(Path(folder))
    memory: Any = compiled.memory_analysis()
    held = memory.temp_size_in_bytes + memory.argument_size_in_bytes + memory.output_size_in_bytes
    return {**counts._asdict(), "mebibytes": held / 2**20}


def digest_programs(name: str) -> str:
    program, seeds = CASES[name]
    traced = [_trace(train, seeds) for train in program.sides().values()]
    return digest([each.lower(lowering_platforms=("cuda",)) for each in traced], _H100)


def _trace(train: Train, seeds: int, gpu: Any = None) -> jax.stages.Traced:
    keys = jax.ShapeDtypeStruct(
        (seeds,) if seeds > 1 else (), jax.random.key(0).dtype, sharding=gpu
    )
    return jax.jit(jax.vmap(train) if seeds > 1 else train, out_shardings=gpu).trace(keys)


if __name__ == "__main__":
    jax.config.update("jax_enable_compilation_cache", False)  # a cached program leaves no dump
    jax.default_backend = lambda: "gpu"  # for code that has a form for each kind of device
    if sys.argv[1] == "--digests":
        print(json.dumps({name: digest_programs(name) for name in CASES}))
    else:
        program, seeds = CASES[sys.argv[1]]
        print(json.dumps({side: count(train, seeds) for side, train in program.sides().items()}))
