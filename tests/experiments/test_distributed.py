"""Real processes on loopback, of which one is killed."""

import contextlib
import signal
import socket
import subprocess
import sys
import time

import pytest

from tests.helpers import ROOT

# The wait for a silent process is cut short only once it is dead, so a slow machine loses none.
SCRIPT = """
import signal, eqxrl
from eqxrl.experiments import distributed
signal.signal(signal.SIGUSR1, lambda *_: setattr(distributed, "PATIENCE", 2))
eqxrl.main()
"""
WORDS = "dqn recipe=none seeds=2 block_width=1 total_timesteps=1e9 hidden_sizes=[] buffer_size=100"


@contextlib.contextmanager
def started(*words):
    command = [sys.executable, "-c", SCRIPT, *WORDS.split(), *words]
    pipes = {"stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, cwd=ROOT, **pipes) as process:
        try:
            yield process
        finally:
            process.kill()


@pytest.mark.slow
@pytest.mark.parametrize("victim", [0, 1])
def test_the_other_ends_with_a_message_and_a_checkpoint(victim, tmp_path):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{free.getsockname()[1]}"
    words = [f"coordinator_address={address}", f"coordinator_bind_address={address}"]
    words += ["num_processes=2", f"out={tmp_path}", "eval_episodes=0"]
    other = 1 - victim
    with (
        started(*words, f"process_id={victim}", "checkpoint_seconds=0") as doomed,
        started(*words, f"process_id={other}", "checkpoint_seconds=inf") as survivor,
    ):
        while not list(tmp_path.glob(f"checkpoint/block{victim}-iteration*")):
            assert doomed.poll() is None, doomed.stderr.read()
            time.sleep(0.01)
        doomed.kill()
        survivor.send_signal(signal.SIGUSR1)
        _, errors = survivor.communicate(timeout=300)
    assert survivor.returncode == 1, errors
    assert f"error: Process {victim} was lost" in errors
    assert f"resume {tmp_path}" in errors
    assert list(tmp_path.glob(f"checkpoint/block{other}-iteration*"))
