"""How the time and memory of a whole command grow with its seeds."""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from eqxrl.report.formatting import compact

HEADER = ["command", "seconds in all", "seconds of training", "steps/s", "peak MiB"]
# Memory does not grow with a run's steps, so short runs will do.
COMMANDS = [
    *(f"ppo recipe=none total_timesteps=25600 seeds={seeds}" for seeds in (16, 160, 1024)),
    "dqn recipe=none total_timesteps=15000 buffer_size=1e5 seeds=256",
]


def measure(words: str) -> list[str]:
    with tempfile.TemporaryDirectory() as out:
        command = [sys.executable, "-m", "eqxrl", *words.split(), "compilation_cache=false"]
        began = time.perf_counter()
        with subprocess.Popen([*command, f"out={out}"], stdout=subprocess.DEVNULL) as process:
            usage = os.wait4(process.pid, 0)[2]
        seconds = time.perf_counter() - began
        timing = json.loads((Path(out) / "summary.json").read_bytes())["timing"]
    peak = usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)
    training = [f"{timing['train_seconds']:.1f}", compact(timing["steps_per_second"])]
    return [f"`eqxrl {words}`", f"{seconds:.1f}", *training, f"{peak:.0f}"]
