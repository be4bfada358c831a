"""The subprocesses of a Python env end with their job, whatever they are doing."""

import contextlib
import os
import signal
import subprocess
import sys
import time

import jax
import psutil
import pytest

import eqxrl
from eqxrl.envs.host import subprocesses
from tests.envs.host.helpers import by_env, play
from tests.helpers import ROOT
from tests.python_envs import Stuck

pytestmark = pytest.mark.slow

SCRIPT = """
import os, pathlib, sys, time

folder, driver, method = sys.argv[1:]
if __name__ != "__main__" and method == "import":
    pathlib.Path(folder, f"import-{os.getpid()}").touch()
    time.sleep(600)

import jax
import eqxrl
from tests.python_envs import Stuck

if __name__ == "__main__":
    env = eqxrl.make_env(Stuck, folder=folder, method=method, subprocesses=True, info_keys=[])
    agent = eqxrl.PPO(env, num_envs=2, num_steps=8, total_timesteps=1e7, hidden_sizes=[])
    try:
        if driver == "train":
            eqxrl.train(agent, jax.random.key(0))
        else:
            eqxrl.run(agent, out=f"{folder}/run", eval_episodes=0, progress=False)
    except KeyboardInterrupt:
        print("interrupted")
"""


def wait_until(holds):
    deadline = time.monotonic() + 180
    while not holds():
        assert time.monotonic() < deadline
        time.sleep(0.1)


def has_ended(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    return True


@contextlib.contextmanager
def job(folder, driver, *, stuck_in, reached):
    """A script whose two copies have `reached` a method. All that it started must then end."""
    (script := folder / "job.py").write_text(SCRIPT)
    path = os.pathsep.join([str(ROOT), os.environ["PYTHONPATH"]])
    with subprocess.Popen(
        [sys.executable, script, folder, driver, stuck_in],
        env=os.environ | {"PYTHONPATH": path},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
    ) as parent:
        try:
            wait_until(lambda: len(list(folder.glob(f"{reached}-*"))) == 2)
            started = psutil.Process(parent.pid).children(recursive=True)
            yield parent
            wait_until(lambda: all(map(has_ended, started)))
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(parent.pid, signal.SIGKILL)


@pytest.mark.parametrize("method", ["import", "step"])
def test_stuck_subprocesses_die_with_a_parent_that_is_killed(method, tmp_path):
    with job(tmp_path, "train", stuck_in=method, reached=method) as parent:
        parent.kill()


def test_the_others_close_their_envs_first(tmp_path):
    with job(tmp_path, "train", stuck_in="none", reached="step") as parent:
        parent.kill()
    assert len(list(tmp_path.glob("close-*"))) == 2


@pytest.mark.parametrize("driver", ["train", "run"])
@pytest.mark.parametrize("method", ["import", "step"])
def test_ctrl_c_is_clean_while_they_start_or_hang(driver, method, tmp_path):
    with job(tmp_path, driver, stuck_in=method, reached=method) as parent:
        os.killpg(parent.pid, signal.SIGINT)  # as a terminal does
        assert parent.communicate(timeout=180)[0] == "interrupted\n"
    if (driver, method) == ("run", "step"):
        assert list(tmp_path.glob("run/checkpoint/*.safetensors"))


def test_one_that_hangs_in_close_is_killed(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(subprocesses, "_SECONDS_TO_CLOSE", 1)
    env = eqxrl.make_env(Stuck, folder=tmp_path, method="close", subprocesses=True, info_keys=[])
    jax.block_until_ready(play(env, by_env([0])))
    jax.effects_barrier()
    [mark] = tmp_path.glob("step-*")
    assert not psutil.pid_exists(int(mark.name.removeprefix("step-")))
    assert "had not closed" in caplog.text
