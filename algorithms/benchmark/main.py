"""Time Equinox against Linen on small pieces of training, and eqxrl against other libraries.

A page keeps the workloads, agents and envs that a command does not measure.
"""

import argparse
import shutil
import sys
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from algorithms import machine
from algorithms.benchmark import (
    adapter,
    brax_ppo,
    convolution,
    gpu_tricks,
    memories,
    peer,
    priorities,
    python_envs,
    scaling,
    teams,
)
from algorithms.benchmark.overhead import MODES, WORKLOADS, time_rounds
from algorithms.benchmark.pages import Page, update_page
from algorithms.benchmark.races import HEADER, Entrant, race
from algorithms.benchmark.stacks import STACKS
from algorithms.goals import measure as goals
from algorithms.rounds import median_interval, show_ratio

PEER_STEPS = {  # by agent, then by seeds
    "ppo": {1: 102_400, 16: 12_800},
    "pqn": {1: 102_400, 16: 10_240},
    "sac": {1: 1000, 16: 100},
    "td3": {1: 3000, 16: 300},
    "iqn": {1: 1500, 16: 500},
    "discrete-sac": {1: 10_000, 16: 1000},
}

_ROUNDS = "the median ratio of alternating rounds, with its 95% interval"
_RIVALS = [stack for stack in STACKS if stack != "Linen"]
OVERHEAD = Page(
    "overhead",
    "Equinox against Linen",
    f"Times are medians per call. Speed is a multiple of Linen's: {_ROUNDS}.",
    ["workload", "mode", "rounds", *(f"{x} µs" for x in STACKS), *(f"{x} speed" for x in _RIVALS)],
    list(WORKLOADS),
)
PEERS = Page(
    "peers",
    "Other libraries",
    "Whole runs under `jit` and `vmap` with [the same settings](../../benchmark/peer.py): "
    f"{_ROUNDS}. Memory is each process's peak. Rejax samples replay without replacement, which "
    "ranks the whole buffer for each batch, so the like-for-like rows of agents with replay are "
    "those where it is made to sample with replacement.",
    ["agent", "seeds", "rounds", *HEADER],
    list(PEER_STEPS),
)
ADAPTERS = Page(
    "adapters",
    "Adapters",
    f"Random actions in {adapter.NUM_ENVS} envs, through eqxrl and through [each suite's own "
    f"wrapper](../../benchmark/adapter.py): {_ROUNDS}. Memory is each process's peak. Craftax's "
    "own wrapper makes a new world for every env at every step, so its like-for-like row is the "
    "one with [optimistic resets](../../benchmark/optimistic.py), which its baselines use.",
    ["env", "rounds", *HEADER],
    list(adapter.STEPS),
)
CONVOLUTIONS = Page(
    "convolutions",
    "Convolutions in a loop",
    "One update of the Nature network on stacks of 84×84 frames. Speed is a multiple of that of "
    f"JAX's own convolution outside a loop: {_ROUNDS}.",
    ["batch", "rounds", "form", "ms", "speed"],
    ["32", "256"],
)
PRIORITIES = Page(
    "priorities",
    "Prioritised replay",
    "A vector step of DQN on CartPole, with one update on 128 transitions from a full buffer. "
    f"Times are medians, and each multiple is {_ROUNDS}.",
    ["buffer", "rounds", "uniform µs", "prioritised µs", "times uniform", "times the smallest"],
    ["dqn"],
)
GOALS = Page(
    "goals",
    "Hindsight replay and demonstrations",
    "Each [task](../../goals/envs.py) with [the same settings](../../goals/measure.py), without "
    "and with `hindsight=true`, or on MountainCar ten demonstrations that score −106. A score is "
    f"the median of {goals.SEEDS} seeds, with the lowest and highest. A time is {_ROUNDS}.",
    ["task", "measure", "without", "with", "with, against without"],
    goals.ENTRIES,
)
PYTHON_ENVS = Page(
    "python-envs",
    "Python envs",
    "Whole runs with [the same settings](../../benchmark/python_envs.py), building the envs "
    f"included: {_ROUNDS}. In the row of the envs alone, eqxrl's speed as a multiple is the share "
    "of its time that they take. On Atari, eqxrl steps ale-py's vector env, and Stable-Baselines3 "
    "its own wrappers. Memory is each process's peak, and every side imports JAX.",
    ["race", "rounds", *HEADER],
    list(python_envs.RACES),
)
BRAX_PPO = Page(
    "brax-ppo",
    "Brax's PPO",
    "Both train with [the same settings](../../benchmark/brax_ppo.py), and so the same numbers of "
    "steps and updates, on a new seed in each round. Brax's evaluator scores both greedily, and "
    "a return is the interquartile mean over seeds, with its 95% bootstrap interval. Neither "
    f"compiling nor evaluating is timed. The multiple is {_ROUNDS}.",
    ["env", "seeds", "steps", "side", "return", "steps/s", "eqxrl's speed as a multiple"],
    list(brax_ppo.CONFIGS),
)
TEAMS = Page(
    "teams",
    "IPPO against Linen",
    "Whole runs on simple_spread with [JaxMARL's settings](../../benchmark/teams.py), against [an "
    "IPPO in Linen](../../ippo/linen.py). One seed is under `jit` on both sides. Several are under "
    f"`vmap` in Linen, and in `eqxrl.run`. The multiple is {_ROUNDS}.",
    ["seeds", "rounds", *HEADER],
    list(map(str, teams.STEPS)),
)
MEMORIES = Page(
    "memories",
    "MinGRU against the GRU",
    "Whole runs of one seed on CartPole, with each agent's defaults: a memory of 128 in PPO, and "
    f"of 256 in PQN. Speed is a multiple of that with a GRU: {_ROUNDS}.",
    ["agent", "rounds", "memory", "steps/s", "speed"],
    list(memories.AGENTS),
)
GPU_TRICKS = Page(
    "gpu-tricks",
    "Tricks for a GPU",
    "Whole runs on CartPole under `jit` and `vmap`, each with [one change]"
    f"(../../benchmark/gpu_tricks.py). Speed is a multiple of that with none: {_ROUNDS}. On a CPU "
    "the runs are a tiny rehearsal, whose figures say nothing of a GPU.",
    ["agent", "seeds", "rounds", "form", "steps/s", "speed"],
    list(gpu_tricks.WORKLOADS),
)
SCALING = Page(
    "scaling",
    "Many seeds",
    "One run of each, on CartPole. Training includes evaluating and saving each policy.",
    scaling.HEADER,
    scaling.COMMANDS,
)


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--runs", type=int, default=15, help="timed rounds (default: 15); an interval needs 6")
    add("--workloads", nargs="*", choices=WORKLOADS, default=list(WORKLOADS), help="default: all")
    add("--rejax", metavar="PYTHON", help="an interpreter with rejax and gymnax==0.0.9")
    add("--jaxnasium", metavar="PYTHON", help="an interpreter with jaxnasium[algs]")
    add("--agents", nargs="+", choices=peer.ENVS, help="race only these against other libraries")
    add("--sb3", metavar="PYTHON", help="one with stable-baselines3, sbx-rl, ale-py and OpenCV")
    add("--races", nargs="+", choices=python_envs.RACES, help="only these against --sb3")
    add("--adapters", nargs="*", choices=adapter.STEPS, help="race these envs; with none, all")
    add(
        "--brax",
        nargs="*",
        choices=brax_ppo.CONFIGS,
        help="race Brax's PPO; default: small envs",
    )
    add("--convolutions", action="store_true", help="time updates of the Nature network")
    add("--priorities", action="store_true", help="time prioritised replay by its size")
    add(
        "--goals",
        nargs="*",
        choices=goals.ENTRIES,
        help="score and time hindsight replay and demonstrations; default: all",
    )
    add("--teams", action="store_true", help="race IPPO against one in Linen")
    add("--memories", action="store_true", help="time MinGRU against the GRU")
    add(
        "--gpu-tricks",
        nargs="*",
        choices=gpu_tricks.WORKLOADS,
        help="time XLA's options for CUDA graphs, and eqxrl's loops against plain ones; default: "
        "all agents. A CPU only rehearses",
    )
    add("--scaling", action="store_true", help="time commands of up to 1,024 seeds")
    add("--out", type=Path, help="default: algorithms/results/DEVICE")
    arguments = parser.parse_args(argv)
    peers = {name: path for name in ("rejax", "jaxnasium") if (path := getattr(arguments, name))}
    if arguments.runs < 1:
        parser.error(f"--runs {arguments.runs}: must be at least 1")
    for name, path in (peers | {"sb3": arguments.sb3}).items():
        if path and not shutil.which(path):
            parser.error(f"--{name} {path}: there is no such interpreter")
    if arguments.races and not arguments.sb3:
        parser.error("--races: needs --sb3 PYTHON")
    raced = [
        agent
        for agent in PEER_STEPS
        if any(x.library in peers and agent in x.agents for x in peer.PEERS.values())
    ]
    for agent in arguments.agents or []:
        if agent not in raced:
            parser.error(f"--agents {agent}: needs a library that has it, such as --rejax PYTHON")

    folder, rounds = arguments.out or machine.results_folder(), arguments.runs
    if folder.is_file():
        parser.error(f"--out {folder}: is a file, not a folder")
    folder.mkdir(parents=True, exist_ok=True)
    if arguments.workloads:
        update_page(OVERHEAD, folder, arguments.workloads, lambda x: _overhead_rows(x, rounds))
    if peers:
        interpreters, agents = {"eqxrl": sys.executable, **peers}, arguments.agents or raced
        update_page(PEERS, folder, agents, lambda x: _peer_rows(x, interpreters, rounds))
    if arguments.sb3:
        names = arguments.races or PYTHON_ENVS.entries
        update_page(PYTHON_ENVS, folder, names, lambda x: _python_rows(x, arguments.sb3, rounds))
    if arguments.adapters is not None:
        envs = arguments.adapters or ADAPTERS.entries
        update_page(ADAPTERS, folder, envs, lambda env: _adapter_rows(env, rounds))
    if arguments.brax is not None:
        envs = arguments.brax or list(brax_ppo.ON_A_CPU)
        update_page(BRAX_PPO, folder, envs, lambda env: brax_ppo.rows(env, rounds))
    if arguments.convolutions:
        batches = CONVOLUTIONS.entries
        update_page(CONVOLUTIONS, folder, batches, lambda x: convolution.rows(int(x), rounds))
    if arguments.priorities:
        update_page(PRIORITIES, folder, PRIORITIES.entries, lambda _: priorities.rows(rounds))
    if arguments.goals is not None:
        update_page(
            GOALS, folder, arguments.goals or GOALS.entries, lambda x: goals.rows(x, rounds)
        )
    if arguments.teams:
        update_page(TEAMS, folder, TEAMS.entries, lambda x: _team_rows(int(x), rounds))
    if arguments.memories:
        update_page(MEMORIES, folder, MEMORIES.entries, lambda x: memories.rows(x, rounds))
    if arguments.gpu_tricks is not None:
        names = arguments.gpu_tricks or GPU_TRICKS.entries
        update_page(GPU_TRICKS, folder, names, lambda x: gpu_tricks.rows(x, rounds))
    if arguments.scaling:
        update_page(SCALING, folder, SCALING.entries, lambda words: [scaling.measure(words)])


def _overhead_rows(workload: str, rounds: int) -> list[list[str]]:
    rows = []
    for mode in MODES:
        times = time_rounds(WORKLOADS[workload], mode, rounds)
        medians = [f"{np.median(each):,.1f}" for each in times.values()]
        ratios = [show_ratio(median_interval(times["Linen"] / times[x])) for x in _RIVALS]
        rows.append([workload, mode, str(rounds), *medians, *ratios])
    return rows


def _peer_rows(agent: str, interpreters: dict[str, str], rounds: int) -> list[list[str]]:
    programs = [
        [interpreters[each.library], "-m", "algorithms.benchmark.peer", name, agent]
        for name, each in peer.PEERS.items()
        if each.library in interpreters and agent in each.agents
    ]
    rows, label = [], agent.upper().replace("DISCRETE-", "discrete ")
    for seeds, steps in PEER_STEPS[agent].items():
        entrants = [Entrant([*program, seeds, steps], seeds * steps) for program in programs]
        rows += [[label, str(seeds), str(rounds), *x] for x in race(entrants, rounds)]
    return rows


def _python_rows(name: str, rivals: str, rounds: int) -> list[list[str]]:
    steps = python_envs.RACES[name].steps
    sides = {"eqxrl": sys.executable, "envs": sys.executable}
    sides |= dict.fromkeys(python_envs.RACES[name].rivals, rivals)
    entrants = [
        Entrant([python, "-m", "algorithms.benchmark.python_envs", side, name, steps], steps)
        for side, python in sides.items()
    ]
    return [[name, str(rounds), *row] for row in race(entrants, rounds)]


def _team_rows(seeds: int, rounds: int) -> list[list[str]]:
    program, steps = [sys.executable, "-m", "algorithms.benchmark.teams"], teams.STEPS[seeds]
    entrants = [Entrant([*program, side, seeds], seeds * steps) for side in ("eqxrl", "Linen")]
    return [[str(seeds), str(rounds), *row] for row in race(entrants, rounds)]


def _adapter_rows(env: str, rounds: int) -> list[list[str]]:
    program = [sys.executable, "-m", "algorithms.benchmark.adapter"]
    entrants = [
        Entrant([*program, side, env], adapter.NUM_ENVS * steps)
        for side, steps in adapter.sides(env).items()
    ]
    return [[env, str(rounds), *row] for row in race(entrants, rounds)]
