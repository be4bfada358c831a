"""One run on several devices: its collectives, its memory, its returns and its speed.

`python -m algorithms.benchmark.devices` writes a page. Each part runs in processes of its own,
since JAX fixes its devices when it starts.
"""

import argparse
import contextlib
import functools
import json
import math
import os
import re
import socket
import subprocess
import sys
import time
from typing import Any

import jax
import numpy as np
import scipy.stats
from jax.sharding import NamedSharding, PartitionSpec

import eqxrl
from algorithms import machine
from algorithms.benchmark import brax_ppo
from algorithms.rounds import alternate, median_interval, show_ratio
from eqxrl.experiments.program import BlockInputs, Program
from eqxrl.report.tables import summarise
from eqxrl.training.data_parallel import mesh_of
from eqxrl.trees import for_jit

WIDE: dict[str, Any] = {"num_envs": 1024, "num_steps": 16, "hidden_sizes": (256, 256)}
SEEDS = 10
_COLLECTIVE = re.compile(r"= \(?(\w+)\[([\d,]*)\].* (?:all-\w+|collective-\w+)(?:-start)?\(")
_BRAX_ENV = "brax/reacher"
_BRAX = brax_ppo.CONFIGS[_BRAX_ENV] | {"num_timesteps": 131_072, "num_envs": 1024}
_BRAX |= {"unroll_length": 16, "batch_size": 256, "num_minibatches": 4, "num_updates_per_batch": 4}
_BRAX["network_factory"] = {f"{x}_hidden_layer_sizes": (256, 256) for x in ("policy", "value")}


def compiled(agent: eqxrl.AbstractAgent, devices: int) -> Any:
    """The program that `eqxrl.run` trains one seed with."""
    mesh = mesh_of(jax.devices()[:devices]) if devices > 1 else None
    swept, first = (False,) * len(jax.tree.leaves(for_jit(agent))), np.zeros(1, int)
    inputs = BlockInputs.of([agent], first, first, None, swept, mesh)
    if mesh:
        inputs = jax.device_put(inputs, NamedSharding(mesh, PartitionSpec()))
    return Program.trace(inputs, 200, 0, True).advance.lower().compile()


def collectives_per_update(agent: eqxrl.AbstractAgent, devices: int) -> list[int]:
    """The bytes that each gives, in the compiled loop that holds the largest: the gradients'."""
    loops = []
    for computation in compiled(agent, devices).as_text().split("\n\n"):
        shapes = [shape for _, shape in _COLLECTIVE.findall(computation)]
        loops.append([4 * math.prod(map(int, filter(None, x.split(",")))) for x in shapes])
    return max(loops, key=lambda sizes: max(sizes, default=0))


def memory_per_device(agent: eqxrl.AbstractAgent, devices: int) -> int:
    """The bytes of the state and of all temporary arrays, by XLA's own account."""
    analysis = compiled(agent, devices).memory_analysis()
    return analysis.argument_size_in_bytes + analysis.temp_size_in_bytes


def costs() -> dict[str, Any]:
    agents = {
        "PPO on CartPole, 1,024 envs, 256-256": eqxrl.PPO("CartPole-v1", **WIDE),
        "PPO on Breakout, 1,024 envs": eqxrl.PPO("Breakout-MinAtar", num_envs=1024),
        "DQN on Breakout, a million slots": eqxrl.DQN(
            "Breakout-MinAtar", num_envs=32, buffer_size=10**6
        ),
    }
    memory = {x: [memory_per_device(agents[x], n) for n in (1, 2, 4)] for x in agents}
    return {"memory": memory, "collectives": collectives_per_update(next(iter(agents.values())), 2)}


def returns() -> dict[str, Any]:
    """Runs that are cut short, since at the ceiling any two would match."""
    sac = eqxrl.load_recipe(eqxrl.SAC, "Pendulum-v1", general=True)
    sac["total_timesteps"] = 6000
    agents = {
        "PPO on CartPole, 50k steps": eqxrl.PPO("CartPole-v1", total_timesteps=50_000),
        "DQN on CartPole, 100k steps": eqxrl.DQN("CartPole-v1", total_timesteps=100_000),
        "SAC on Pendulum, 6k steps": eqxrl.SAC("Pendulum-v1", **sac),
    }

    def mean_returns(agent: eqxrl.AbstractAgent, devices: int) -> list[float]:
        runs = eqxrl.run(agent, seeds=SEEDS, devices_per_run=devices, block_width=5)
        return [float(np.nanmean(run.metrics["episode_return"])) for run in runs]

    return {name: [mean_returns(agents[name], n) for n in (1, 2)] for name in agents}


def wide_ppo() -> float:
    """Steps per second on all of the job's devices."""
    agent = eqxrl.PPO("CartPole-v1", **WIDE, total_timesteps=8 * 16 * 1024)
    return _rate(agent)


def against_brax() -> dict[str, list[float]]:
    env = eqxrl.make_env(_BRAX_ENV)
    ours, theirs = eqxrl.PPO(env, **brax_ppo.translated(_BRAX)), brax_ppo.theirs(env, _BRAX)
    rates = alternate({"eqxrl": lambda: _rate(ours), "brax": lambda: theirs(0)[0]}, 3)
    return {side: each.tolist() for side, each in rates.items()}


def _rate(agent: eqxrl.AbstractAgent) -> float:
    train = _trainer(agent)
    began = time.perf_counter()
    jax.block_until_ready(train(np.int32(0)))
    return agent.total_timesteps / (time.perf_counter() - began)


@functools.cache
def _trainer(agent: eqxrl.AbstractAgent) -> Any:
    mesh = mesh_of(jax.devices()) if jax.device_count() > 1 else None
    train = jax.jit(lambda seed: eqxrl.train(agent, jax.random.key(seed), mesh=mesh).policy)
    jax.block_until_ready(train(np.int32(0)))
    return train


def _in_processes(part: str, *, processes: int = 1, devices: int = 1, pinned: bool = False) -> Any:
    """What the first of so many new processes, each with so many devices, makes of a part."""
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{free.getsockname()[1]}"
    variables = os.environ | {"JAX_NUM_CPU_DEVICES": str(devices), "JAX_PLATFORMS": "cpu"}
    with contextlib.ExitStack() as stack:
        started = []
        for index in range(processes):
            command = ["taskset", "-c", str(index)] * pinned
            command += [sys.executable, "-m", "algorithms.benchmark.devices", "--child", part]
            command += [address, str(processes), str(index)]
            child = subprocess.Popen(command, env=variables, stdout=subprocess.PIPE, text=True)
            started.append(stack.enter_context(child))
        return json.loads(started[0].communicate()[0].splitlines()[-1])


def speed() -> dict[str, list[float]]:
    job = functools.partial(_in_processes, "wide_ppo", pinned=True)
    rates = alternate({"one": job, "two": functools.partial(job, processes=2)}, 3)
    return {side: each.tolist() for side, each in rates.items()}


PARTS = {
    "costs": lambda: _in_processes("costs", devices=4),
    "returns": lambda: _in_processes("returns", devices=2),
    "speed": speed,
    "brax": lambda: _in_processes("against_brax", devices=2),
}


def page(record: dict[str, Any]) -> str:
    parts = ["# One run on several devices"]
    if found := record.get("costs"):
        rows = [
            [name, f"{one / 2**20:,.1f}", f"{2 * two / one:.3f}", f"{4 * four / one:.3f}"]
            for name, (one, two, four) in found["memory"].items()
        ]
        sizes = " and ".join(f"{size:,}" for size in found["collectives"])
        parts += [
            "## Memory and collectives",
            "Memory is XLA's account of the compiled program's state and temporary arrays, "
            "networks included. A share of 1 is exactly 1/N of one device's.",
            machine.markdown_table(["run", "MiB on one device", "share on 2", "share on 4"], rows),
            f"In the compiled program of the first, an update has {len(found['collectives'])} "
            f"collectives, of {sizes} bytes.",
        ]
    if found := record.get("returns"):
        rows = [
            [name, *map(summarise, sides), f"{scipy.stats.mannwhitneyu(*sides)[1]:.2f}"]
            for name, sides in found.items()
        ]
        parts += [
            "## Returns",
            f"A seed's score is the mean of its training curve. Cells are the interquartile mean "
            f"of {SEEDS} seeds with its 95% interval, and p is by Mann and Whitney's test.",
            machine.markdown_table(["run", "one device", "two devices", "p"], rows),
        ]
    races = {
        "speed": "PPO on CartPole: two processes, each pinned to a core, against one such process",
        "brax": f"PPO on {_BRAX_ENV}: eqxrl against Brax's PPO, both on two devices of one process",
    }
    rows = []
    for name in filter(record.get, races):
        sides = ("two", "one") if name == "speed" else ("eqxrl", "brax")
        first, second = (np.array(record[name][side]) for side in sides)
        rates = f"{np.median(first):,.0f} against {np.median(second):,.0f}"
        rows.append([races[name], rates, show_ratio(median_interval(first / second))])
    if rows:
        parts += [
            "## Speed",
            "Each has 1,024 envs, 16 steps, 4 epochs of 4 minibatches and hidden layers of "
            "256-256. The sides take turns for three rounds, and compiling is not timed.",
            machine.markdown_table(["race", "steps per second", "ratio"], rows),
        ]
    written = f"Written by `python -m algorithms.benchmark.devices` on {record['machine']}.\n"
    return "\n\n".join([*parts, written])


def _child(part: str, address: str, processes: str, index: str) -> None:
    if processes != "1":
        jax.distributed.initialize(
            address, int(processes), int(index), coordinator_bind_address=address
        )
    work = {each.__name__: each for each in (costs, returns, wide_ppo, against_brax)}[part]
    print(json.dumps(work()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--child", nargs=4, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.child:
        return _child(*arguments.child)
    path = machine.results_folder() / "devices.json"
    record = json.loads(path.read_bytes()) if path.exists() else {}
    for part in arguments.parts:
        record |= {part: PARTS[part](), "machine": machine.describe_machine()}
        machine.write_json(path, record)
    path.with_suffix(".md").write_text(page(record), "utf-8")
    return print(page(record))


if __name__ == "__main__":
    main()
