"""The default PPO command against a Linen script that only trains: no evaluation, no files."""

import itertools
import os
import subprocess
import sys
import tempfile
import time
from typing import Any

import jax
import numpy as np

from algorithms.machine import ROOT
from algorithms.rounds import alternate, median_interval

GOALS = {"first run": 1.0, "later run": 0.6}
"""The most time that each is hoped to take, as a multiple of the Linen script's."""
# Six is the fewest that give an interval. On a GPU, that many would not fit in the suite's time.
_CPU_ROUNDS, _GPU_ROUNDS = 6, 3

_BARE_SCRIPT = """
import jax
from algorithms.ppo.linen import make_train
jax.block_until_ready(jax.jit(make_train({}))(jax.random.key(0)))
"""


def time_whole_command() -> list[dict[str, Any]]:
    with tempfile.TemporaryDirectory() as folder:
        numbers, caches = itertools.count(), []

        def ours(*words: str) -> float:
            out = f"out={folder}/run-{next(numbers)}"
            return _timed(["scripts/ppo.py", "recipe=none", out, *words], caches[-1])

        def first_run() -> float:
            caches.append(f"{folder}/cache-{len(caches)}")
            return ours()

        def later_run() -> float:
            # A seed and a rate that this cache has not seen, in whichever order the round runs.
            seed = next(numbers)
            return ours(f"seed={seed}", f"lr={3e-4 + 1e-6 * seed:.6f}")

        sides = {
            "first run": first_run,
            "Linen": lambda: _timed(["-c", _BARE_SCRIPT], None),
            "later run": later_run,
        }
        seconds = alternate(sides, _CPU_ROUNDS if jax.default_backend() == "cpu" else _GPU_ROUNDS)
    return [
        {
            "case": name,
            "seconds": {"eqxrl": np.median(seconds[name]), "Linen": np.median(seconds["Linen"])},
            "ratio": median_interval(seconds[name] / seconds["Linen"]),
            "goal": goal,
        }
        for name, goal in GOALS.items()
    ]


def _timed(words: list[str], cache: str | None) -> float:
    environment = os.environ | {"JAX_ENABLE_COMPILATION_CACHE": "true" if cache else "false"}
    if cache:
        environment["JAX_COMPILATION_CACHE_DIR"] = cache
    began = time.perf_counter()
    done = subprocess.run(
        [sys.executable, *words], cwd=ROOT, env=environment, capture_output=True, text=True
    )
    if done.returncode:
        raise SystemExit(f"{done.args} failed:\n{done.stderr}")
    return time.perf_counter() - began
