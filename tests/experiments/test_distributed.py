"""Real processes on loopback, of which one is killed."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import time

import psutil
import pytest

import eqxrl
from tests.helpers import ROOT, assert_same_runs

# The wait for a silent process is cut short only once it is dead, so a slow machine loses none.
SCRIPT = """
import signal, eqxrl
from eqxrl.experiments import distributed
signal.signal(signal.SIGUSR1, lambda *_: setattr(distributed, "PATIENCE", 2))
eqxrl.main()
"""
WORDS = "dqn recipe=none seeds=2 block_width=1 total_timesteps=1e9 hidden_sizes=[] buffer_size=100"


@contextlib.contextmanager
def started(*words, common=WORDS, env=None):
    command = [sys.executable, "-c", SCRIPT, *common.split(), *words]
    pipes = {"stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, cwd=ROOT, env=env, **pipes) as process:
        try:
            yield process
        finally:
            process.kill()


def free_port():
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        return free.getsockname()[1]


@pytest.mark.slow
@pytest.mark.parametrize("victim", [0, 1])
def test_the_other_ends_with_a_message_and_a_checkpoint(victim, tmp_path):
    address = f"127.0.0.1:{free_port()}"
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


SHARED = "dqn recipe=none total_timesteps=2e4 hidden_sizes=[8] buffer_size=1000 normalize_obs=true"
SHARED += " prioritized=true devices_per_run=2 eval_episodes=2 eval_points=2 checkpoint_seconds=0"


@contextlib.contextmanager
def slurm_job(words):
    """Two tasks, and the port that the first listens on."""
    port = free_port()
    job = {"JOB_ID": "1", "STEP_NODELIST": "127.0.0.1", "NTASKS": "2", "LOCALID": "0"}
    variables = os.environ | {f"SLURM_{name}": value for name, value in job.items()}
    variables |= {"JAX_COORDINATOR_PORT": str(port), "JAX_PLATFORMS": "cpu"}
    with contextlib.ExitStack() as stack:
        tasks = [
            started("cluster=slurm", common=words, env=variables | {"SLURM_PROCID": task})
            for task in "01"
        ]
        yield list(map(stack.enter_context, tasks)), port


def ended(tasks):
    errors = [task.communicate(timeout=600)[1] for task in tasks]
    return [task.returncode for task in tasks], "".join(errors)


def wait_for_checkpoint(tasks, folder, after=0):
    def latest():
        paths = folder.glob("checkpoint/block0-iteration*.safetensors")
        return max((int(path.stem.partition("iteration")[2]) for path in paths), default=0)

    while latest() <= after:
        assert all(task.poll() is None for task in tasks), ended(tasks)
        time.sleep(0.01)
    return latest()


@pytest.mark.slow
def test_a_run_that_spans_two_processes_resumes_bit_for_bit(tmp_path):
    with slurm_job(f"{SHARED} out={tmp_path / 'unbroken'} tensorboard=true") as (tasks, port):
        wait_for_checkpoint(tasks, tmp_path / "unbroken")
        sockets = psutil.Process(tasks[0].pid).net_connections()
        listening = {x.laddr.ip for x in sockets if x.status == "LISTEN" and x.laddr.port == port}
        codes, errors = ended(tasks)
    assert codes == [0, 0], errors
    assert {address.removeprefix("::ffff:") for address in listening} == {"127.0.0.1"}
    assert len(list(tmp_path.glob("unbroken/**/events.*"))) == 1

    folder = tmp_path / "broken"
    with slurm_job(f"{SHARED} out={folder}") as (tasks, _):
        reached = wait_for_checkpoint(tasks, folder)
        tasks[1].kill()
        assert any(f"resume {folder}" in line for line in tasks[0].stderr)
    with slurm_job(f"resume {folder}") as (tasks, _):
        wait_for_checkpoint(tasks, folder, after=reached)
        tasks[1].terminate()  # one hears of it, and both stop
        codes, errors = ended(tasks)
    assert all(codes), errors
    assert "Traceback" not in errors
    with slurm_job(f"resume {folder}") as (tasks, _):
        codes, errors = ended(tasks)
    assert codes == [0, 0], errors
    assert_same_runs(eqxrl.load_runs(folder), eqxrl.load_runs(tmp_path / "unbroken"))
