"""Level 3: steps per second, compile time and peak memory, as ratios from alternating runs."""

import contextlib
import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Float

from algorithms.benchmark.serving import peak_mebibytes
from algorithms.parity import contenders
from algorithms.parity.cases import CASES, QUICK_CASES, Case

ROOT = Path(__file__).parents[2]
ROUNDS = 5


class Race(NamedTuple):
    name: str
    case: Case
    floors: dict[contenders.Side, float | None]
    """The least ratio to Linen that passes, for each side that takes part."""


def _sized(name: str, seeds: int, steps: int) -> Case:
    """A shorter run, with DQN's warm-up and exploration shrunk in proportion."""
    case = CASES[name]
    share = steps / case.config["TOTAL_TIMESTEPS"]
    keys = {"TOTAL_TIMESTEPS", "LEARNING_STARTS", "EPSILON_ANNEAL_TIME"} & case.config.keys()
    return Case(
        case.agent, case.config | {key: round(case.config[key] * share) for key in keys}, seeds
    )


def races(quick: bool) -> list[Race]:
    if quick:
        case = QUICK_CASES["ppo-Catch-bsuite"]
        return [Race("ppo-Catch-bsuite", case._replace(seeds=1), {"eqxrl": None})]
    table: list[tuple[str, int, int, dict[contenders.Side, float | None]]] = [
        ("ppo-CartPole-v1", 1, 204_800, {"eqxrl": 1.1}),
        ("ppo-CartPole-v1", 16, 25_600, {"eqxrl": 1.2, "eqxrl.run": 1.8}),
        ("dqn-CartPole-v1", 1, 50_000, {"eqxrl": 1.1}),
        ("dqn-CartPole-v1", 16, 12_500, {"eqxrl": 1.1, "eqxrl.run": 1.6}),
        ("ppo-Breakout-MinAtar", 1, 163_840, {"eqxrl": 1.15}),
        ("ppo-Breakout-MinAtar", 8, 40_960, {"eqxrl": None, "eqxrl.run": 1.4}),
    ]
    if jax.default_backend() != "cpu":
        sizes = {
            "ppo-CartPole-v1": 102_400,
            "dqn-CartPole-v1": 50_000,
            "ppo-Breakout-MinAtar": 163_840,
        }
        table = [
            (name, seeds, steps, {"eqxrl": 1.0, "eqxrl.run": 1.0} if seeds > 1 else {"eqxrl": 1.0})
            for name, steps in sizes.items()
            for seeds in ((1, 16, 128) if "MinAtar" in name else (1, 16, 128, 1024))
        ]
    return [Race(name, _sized(name, seeds, steps), floors) for name, seeds, steps, floors in table]


def run_race(race: Race) -> list[dict[str, Any]]:
    """A row for each of eqxrl's sides. Only one process works at a time."""
    sides: list[contenders.Side] = ["Linen", *race.floors]
    spawn = multiprocessing.get_context("spawn")
    with contextlib.ExitStack() as stack:
        pools = [stack.enter_context(ProcessPoolExecutor(1, spawn)) for _ in sides]
        compile_seconds = [
            pool.submit(contenders.prepare, side, race.case).result()
            for side, pool in zip(sides, pools, strict=True)
        ]
        seconds = np.array(
            [[pool.submit(contenders.race).result() for pool in pools] for _ in range(ROUNDS)]
        )
        peaks = [pool.submit(peak_mebibytes).result() for pool in pools]
    return judge_race(race, seconds, compile_seconds, peaks)


def judge_race(
    race: Race,
    seconds: Float[np.ndarray, "round side"],
    compile_seconds: list[float],
    peaks: list[float],
) -> list[dict[str, Any]]:
    """Linen is the first side."""
    steps = race.case.config["TOTAL_TIMESTEPS"]
    rates = steps * race.case.seeds / np.median(seconds, axis=0)
    rows = []
    for index, (side, floor) in enumerate(race.floors.items(), start=1):
        ratio = spread(seconds[:, 0] / seconds[:, index])
        rows.append(
            {
                "case": race.name,
                "mode": "run" if side == "eqxrl.run" else "vmap" if race.case.seeds > 1 else "jit",
                "seeds": race.case.seeds,
                "steps": steps,
                "steps_per_second": {"eqxrl": rates[index], "Linen": rates[0]},
                "compile_seconds": {"eqxrl": compile_seconds[index], "Linen": compile_seconds[0]},
                "peak_mebibytes": {"eqxrl": peaks[index], "Linen": peaks[0]},
                "ratio": ratio,
                "floor": floor,
                "passed": floor is None or (ratio["median"] >= floor and peaks[index] <= peaks[0]),
            }
        )
    return rows


def spread(values: Any) -> dict[str, float]:
    return {
        "median": float(np.median(values)),
        "min": float(min(values)),
        "max": float(max(values)),
    }


_BARE_SCRIPT = """
import jax
from algorithms.ppo.linen import make_train
jax.block_until_ready(jax.jit(make_train({}))(jax.random.key(0)))
"""


def time_whole_command() -> list[dict[str, Any]]:
    """The default PPO command against a Linen script that only trains: no evaluation, no files."""

    def timed(*words: str, **environment: str) -> float:
        began = time.perf_counter()
        command = [sys.executable, *words]
        subprocess.run(
            command, cwd=ROOT, env=os.environ | environment, check=True, capture_output=True
        )
        return time.perf_counter() - began

    def one_round() -> list[float]:
        with tempfile.TemporaryDirectory() as folder:
            switch = "JAX_ENABLE_COMPILATION_CACHE"
            cache = {switch: "true", "JAX_COMPILATION_CACHE_DIR": f"{folder}/cache"}
            ours = ("scripts/ppo.py", "recipe=none")
            return [
                timed("-c", _BARE_SCRIPT, **{switch: "false"}),
                timed(*ours, f"out={folder}/first", **cache),
                timed(*ours, f"out={folder}/later", "seed=1", "lr=3e-4", **cache),
            ]

    seconds = np.array([one_round() for _ in range(ROUNDS)])
    medians, rows = np.median(seconds, axis=0), []
    for index, (name, ceiling) in enumerate({"first run": 1.25, "later run": 0.7}.items(), start=1):
        ratio = spread(seconds[:, index] / seconds[:, 0])
        times = {"eqxrl": medians[index], "Linen": medians[0]}
        passed = ratio["median"] <= ceiling
        rows.append(
            {"case": name, "seconds": times, "ratio": ratio, "ceiling": ceiling, "passed": passed}
        )
    return rows
