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

import eqxrl
from algorithms.machine import ROOT
from algorithms.parity.digests import digest
from algorithms.parity.run_digest import request_digest
from algorithms.ppo.linen import make_train
from algorithms.rounds import alternate, median_interval
from eqxrl.cli.arguments import parse_words
from eqxrl.cli.configure import configure, known_settings
from eqxrl.cli.gather import gather

# Six is the fewest that give an interval. On a GPU, that many would not fit in the suite's time.
_CPU_ROUNDS, _GPU_ROUNDS = 6, 3

_WORDS = ["recipe=none"]
_BARE_SCRIPT = """
import jax
from algorithms.ppo.linen import make_train
jax.block_until_ready(jax.jit(make_train({}))(jax.random.key(0)))
"""


def digest_command() -> str:
    values = gather("ppo", known_settings(eqxrl.PPO), parse_words(_WORDS))
    bare = jax.jit(make_train({})).lower(jax.random.key(0))
    return digest(request_digest(configure(eqxrl.PPO, values)), bare, _CPU_ROUNDS, _GPU_ROUNDS)


def time_whole_command() -> list[dict[str, Any]]:
    with tempfile.TemporaryDirectory() as folder:
        numbers, caches = itertools.count(), []

        def ours(*words: str) -> float:
            out = f"out={folder}/run-{next(numbers)}"
            return _timed(["scripts/ppo.py", *_WORDS, out, *words], caches[-1])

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
        }
        for name in ("first run", "later run")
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
