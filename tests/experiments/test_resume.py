"""Nothing is lost: real processes are killed, and files are really damaged."""

import contextlib
import dataclasses
import functools
import json
import os
import resource
import shlex
import signal
import socket
import subprocess
import sys
import time

import numpy as np
import optax
import pytest

import eqxrl
from tests.helpers import ROOT, SMALL_AGENTS, assert_identical, assert_same_runs, python
from tests.toy_envs import Match

# Replay, every schedule, statistics and evaluation, in three blocks that take a second or so each.
WORDS = shlex.split(
    "dqn seeds=3 lr=1e-3,3e-3 block_width=2 total_timesteps=1e5 hidden_sizes=[8] batch_size=16 "
    "buffer_size=1000 learning_starts=500 anneal_lr=true normalize_obs=true eval_points=4 "
    "eval_episodes=2 checkpoint_seconds=0 epsilon_anneal_time=5e4 recipe=none"
)
# A write is too brief to hit from outside, so the process kills itself before it renames a draft.
KILLED_IN_A_WRITE = """
import signal, sys, eqxrl
def kill(event, arguments):
    if event == "os.rename" and "block2-iteration100" in str(arguments[0]):
        signal.raise_signal(signal.SIGKILL)
sys.addaudithook(kill)
eqxrl.main()
"""


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    folder = tmp_path_factory.mktemp("unbroken")
    python("-m", "eqxrl", *WORDS, f"out={folder}")
    return folder


def assert_same_folders(first, second):
    assert (first / "metrics.csv").read_bytes() == (second / "metrics.csv").read_bytes()
    assert_same_runs(eqxrl.load_runs(first), eqxrl.load_runs(second))


@contextlib.contextmanager
def started(*words, **variables):
    command = [sys.executable, "-m", "eqxrl", *map(str, words)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, cwd=ROOT, env=os.environ | variables, **pipes) as process:
        try:
            yield process
        finally:
            process.kill()


def wait_for(process, folder, pattern):
    """Until a file of this pattern appears that was not there before."""
    before = set(folder.glob(pattern))
    while not set(folder.glob(pattern)) - before:
        assert process.poll() is None, process.stderr.read()
        time.sleep(0.001)


@pytest.mark.slow
def test_kills_and_signals_at_any_moment_change_no_bit(unbroken, command, tmp_path):
    with started(*WORDS, f"out={tmp_path}", JAX_ENABLE_COMPILATION_CACHE="false") as process:
        assert process.stderr.readline().startswith("Network")
        assert process.stderr.readline().startswith("Compiling")
        status, _, err = command(f"resume {tmp_path}")
        assert (status, "another process is using it" in err) == (2, True)
    for number in (signal.SIGTERM, signal.SIGINT):  # early on, so that the run cannot end first
        with started("resume", tmp_path, "checkpoint_seconds=inf") as process:
            before = set(tmp_path.glob("checkpoint/block*"))
            while "%" not in process.stderr.readline():
                assert process.poll() is None
            process.send_signal(number)
            assert process.wait() == 1
            assert f"resume {tmp_path}" in process.stderr.read()
            assert set(tmp_path.glob("checkpoint/block*")) - before
    words = ["resume", tmp_path, "checkpoint_seconds=0"]
    killed = python("-c", KILLED_IN_A_WRITE, *words, check=False)
    assert killed.returncode == -signal.SIGKILL
    assert list(tmp_path.glob("checkpoint/.*.tmp"))
    python("-m", "eqxrl", *WORDS, f"out={tmp_path}", "resume=true")
    assert_same_folders(tmp_path, unbroken)
    assert not [*tmp_path.rglob("*.tmp"), *tmp_path.glob("checkpoint")]
    assert command(f"resume {tmp_path}")[0] == 0


@pytest.mark.slow
def test_six_runs_spread_over_four_devices(unbroken, tmp_path):
    script = f"""
import jax, eqxrl
from eqxrl.experiments.plan import Plan
places, inputs = set(), Plan.inputs
Plan.inputs = lambda plan, runs, place: places.add(place) or inputs(plan, runs, place)
eqxrl.main(argv={[*WORDS, f"out={tmp_path}"]})
print(len(places))
"""
    forced = os.environ | {"JAX_NUM_CPU_DEVICES": "4", "JAX_PLATFORMS": "cpu"}
    assert python("-c", script, env=forced).stdout.endswith("\n3\n")  # a device for each block
    assert len(json.loads((tmp_path / "summary.json").read_text())["devices"]) == 4
    assert_same_folders(tmp_path, unbroken)


@pytest.mark.slow
def test_two_processes_share_a_folder_and_survive_the_loss_of_one(unbroken, tmp_path):
    @contextlib.contextmanager
    def job(*words):
        with socket.socket() as free:
            free.bind(("127.0.0.1", 0))
            address = f"127.0.0.1:{free.getsockname()[1]}"
        words = [*words, f"coordinator_address={address}", "num_processes=2"]
        with contextlib.ExitStack() as stack:
            yield [stack.enter_context(started(*words, f"process_id={i}")) for i in "01"]

    with job(*WORDS, f"out={tmp_path}") as (_, second):
        wait_for(second, tmp_path, "checkpoint/block1-iteration*")
        second.kill()
    assert not (tmp_path / "summary.json").exists()
    with job("resume", tmp_path) as processes:
        (first, errors), (second, _) = (process.communicate() for process in processes)
        assert [process.returncode for process in processes] == [0, 0], errors
    assert (first.endswith(f"Saved in {tmp_path}\n"), second) == (True, "")
    assert_same_folders(tmp_path, unbroken)

    one_block = tmp_path / "one"
    small = ["total_timesteps=500", "hidden_sizes=[]", "buffer_size=100", "eval_episodes=0"]
    with job("dqn", "recipe=none", *small, f"out={one_block}") as processes:
        outputs = [process.communicate() for process in processes]
    summary = json.loads((one_block / "summary.json").read_bytes())
    assert summary["timing"]["steps"] == 500, outputs


AGENT = SMALL_AGENTS["dqn"](Match(), buffer_size=1000)


def run(out, stop_at=None, agent=AGENT, **options):
    def interrupt(chunk):
        if stop_at and chunk.step >= stop_at:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt) if stop_at else contextlib.nullcontext():
        return eqxrl.run(agent, out=out, callback=interrupt, eval_points=8, **options)


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    return run(tmp_path_factory.mktemp("whole"))


@pytest.fixture
def halfway(tmp_path):
    run(tmp_path, stop_at=6400, checkpoint_seconds=0)
    return tmp_path


def checkpoints(folder):
    return {path.name: path.read_bytes() for path in folder.glob("checkpoint/*block*")}


def test_a_damaged_checkpoint_is_named_and_the_one_before_it_serves(halfway, whole):
    path = halfway / "checkpoint/block0-iteration16.safetensors"
    path.write_bytes(path.read_bytes()[:-100])
    before = checkpoints(halfway)
    with pytest.raises(eqxrl.InputError, match=f"{path} is damaged.*Delete it"):
        run(halfway, resume=True)
    assert checkpoints(halfway) == before
    path.unlink()
    chunks = []
    runs = eqxrl.run(AGENT, out=halfway, eval_points=8, resume=True, callback=chunks.append)
    assert chunks[0].step >= 4800
    assert_same_runs(runs, whole)


def test_an_agent_that_has_gained_a_metric_resumes(tmp_path):
    def agent(**more):
        class Extended(eqxrl.DQN):
            def step(self, state, iteration, key):
                state, report = super().step(state, iteration, key)
                return state, eqxrl.Report(report.episodes, report.metrics | more)

        return Extended(AGENT.env, **SMALL_AGENTS["dqn"].keywords)

    run(tmp_path, stop_at=6400, agent=agent(z=2.0))
    metrics = run(tmp_path, agent=agent(a=1.0, z=2.0), resume=True)[0, 0].metrics
    np.testing.assert_array_equal(metrics["a"][[0, -1]], [np.nan, 1])
    assert set(metrics["z"]) == {2}


def test_a_full_disk_is_named_and_keeps_the_last_checkpoint(halfway, whole):
    before, limits = checkpoints(halfway), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2**14, limits[1]))
    try:
        with pytest.raises(OSError, match=r"too large.*block0-iteration\d+.safetensors"):
            run(halfway, resume=True, checkpoint_seconds=0)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert checkpoints(halfway) == before
    assert_same_runs(run(halfway, resume=True), whole)


def test_only_the_same_run_is_resumed(halfway, command):
    with pytest.raises(eqxrl.InputError, match=r"already holds a run.*Resume it"):
        run(halfway)
    with pytest.raises(eqxrl.InputError, match=r"begun with env_params.prize=1.0, not 2.0"):
        run(halfway, agent=dataclasses.replace(AGENT, env=Match(prize=2)), resume=True)
    with pytest.raises(eqxrl.InputError, match="begun with sweep=null"):
        run(halfway, sweep={"lr": [1, 2]}, resume=True)
    assert "uses Match, which only Python can supply" in command(f"resume {halfway}")[2]

    plan = halfway / "checkpoint/plan.json"
    plan.write_text(plan.read_text().replace('"format": 3', '"format": 7'))
    status, _, err = command(f"resume {halfway}")
    assert (status, "plan.json is in format 7" in err) == (2, True)


def test_a_finished_run_is_not_passed_off_as_another(command, tmp_path):
    def decayed(rate):
        optimizer = functools.partial(optax.adamw, weight_decay=rate)
        return dataclasses.replace(AGENT, total_timesteps=800, buffer_size=64, optimizer=optimizer)

    (mine := tmp_path / ".notes.tmp").touch()
    eqxrl.run(decayed(0), out=tmp_path)
    assert mine.exists()
    with pytest.raises(eqxrl.InputError, match=r"begun with optimizer=<adamw\(weight_decay=0\)>"):
        eqxrl.run(decayed(1), out=tmp_path, resume=True)
    status, _, err = command(f"resume {tmp_path} lr=1")
    assert (status, "cannot change a setting that affects results" in err) == (2, True)


def test_a_lost_policy_is_trained_again(tmp_path):
    options = {"seeds": 3, "block_width": 1}

    def interrupt(chunk):
        if chunk.seed == 2:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        eqxrl.run(AGENT, out=tmp_path, callback=interrupt, **options)
    lost = next(tmp_path.glob("policies/*"))
    before = eqxrl.load_policy(lost)
    lost.unlink()
    eqxrl.run(AGENT, out=tmp_path, resume=True, **options)
    assert_identical(eqxrl.load_policy(lost), before)


def test_a_search_resumes_within_its_winner_s_runs(tmp_path):
    search = {"sweep": {"lr": "loguniform(1e-6,1e-2)"}, "trials": 2, "block_width": 1}

    def interrupt(chunk):
        if chunk.seed == 3:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        eqxrl.run(AGENT, out=tmp_path / "a", callback=interrupt, **search)
    resumed = eqxrl.run(AGENT, out=tmp_path / "a", resume=True, **search)
    assert_same_runs(resumed.winner, eqxrl.run(AGENT, out=tmp_path / "b", **search).winner)
