"""One config that fails stops no other, and whoever listens hears how each run ended."""

import contextlib
import json
import os
import re

import equinox as eqx
import jax
import numpy as np
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import eqxrl
from tests.helpers import SMALL_AGENTS, assert_identical, assert_same_runs, python
from tests.toy_envs import Match

REPAIRED = []


class Brittle(eqxrl.DQN):
    """It fails at the stage that it is told to, or half way where `gamma` is 0.25."""

    fails: str = "never"

    def step(self, state, iteration, key):
        if self.fails == "tracing" and not REPAIRED:
            raise ZeroDivisionError("no trace")
        if self.fails == "input":
            raise eqxrl.InputError("fails=input: is refused.")
        if self.fails == "compiling":
            jax.ffi.ffi_call("no_such_kernel", [], has_side_effect=True)()

        def simulate(gamma, iteration):
            if (np.asarray(gamma) == 0.25).any() and iteration == 7 and not REPAIRED:
                raise FloatingPointError("the simulator gave up")

        jax.debug.callback(simulate, self.gamma, iteration)
        return super().step(state, iteration, key)


AGENT = Brittle(Match(), **SMALL_AGENTS["dqn"].keywords | {"total_timesteps": 4000})
MIXED = {"seeds": 2, "block_width": 6, "eval_points": 2, "sweep": {"gamma": [0.5, 0.25, 0.75]}}


@contextlib.contextmanager
def repaired():
    REPAIRED.append(True)
    try:
        yield
    finally:
        REPAIRED.clear()


def test_a_config_that_fails_as_it_runs_spares_those_in_its_block(command, caplog, tmp_path):
    out, chunks = tmp_path / "run", []
    with repaired():
        sound = eqxrl.run(AGENT, **MIXED)
    options = MIXED | {"out": out, "checkpoint_seconds": 0, "tensorboard": True}
    runs = eqxrl.run(AGENT, callback=chunks.append, **options)
    assert "Config 1 gamma=0.25 failed: FloatingPointError: the simulator gave up" in caplog.text
    for run, loaded, clean in zip(runs, eqxrl.load_runs(out), sound, strict=True):
        assert (run.status, run.error) == (loaded.status, loaded.error)
        assert_identical(run.metrics, loaded.metrics)
        own = [x for x in chunks if (x.config, x.seed) == (run.config, run.seed)]
        assert [x.status for x in own] == ["running"] * (len(own) - 1) + [run.status]
        if run.config == 1:
            assert (run.status, run.eval_return) == ("failed", None)
            assert np.isnan(run.last_tenth())
            with pytest.raises(eqxrl.InputError, match=r"no policy.*gave up"):
                loaded.policy  # noqa: B018
        else:
            assert_identical((loaded.policy, loaded.metrics), (clean.policy, clean.metrics))
            assert_identical(np.concatenate([x.steps for x in own]), run.steps)
    events = EventAccumulator(str(out / "tensorboard/config1_gamma=0.25/seed0")).Reload()
    assert [event.value for event in events.Scalars("failed")] == [1]
    assert "2 (2 failed)" in command(f"compare {out} out={tmp_path / 'a.png'}")[1]

    chunks.clear()
    with repaired():
        assert_same_runs(eqxrl.run(AGENT, resume=True, callback=chunks.append, **options), sound)
    assert chunks[0].step >= 2000  # from the checkpoint before the failure
    assert_same_runs(eqxrl.load_runs(out), sound)
    assert not (out / "checkpoint").exists()


@pytest.mark.slow
def test_the_command_reports_what_failed_and_a_resume_tries_it_again(command, tmp_path):
    small = "total_timesteps=1000 learning_starts=0 buffer_size=64 hidden_sizes=[] eval_episodes=2"
    line = f"{small} fails=tracing,never,compiling recipe=none out={tmp_path}"
    status, out, err = command(line, Brittle)
    assert status == 1
    assert re.findall(r"^fails=(\w+) +1 (\(1 failed\))?", out, re.MULTILINE) == [
        ("never", ""),
        ("tracing", "(1 failed)"),
        ("compiling", "(1 failed)"),
    ]
    assert "error: config 0 fails=tracing failed in 1 seed: ZeroDivisionError: no trace" in err
    assert re.search("error: config 2 .*no_such_kernel", err)
    status, out, _ = command(f"evaluate {tmp_path} episodes=2")
    assert (status, out.count("(1 failed)"), "fails=never seed 0" in out) == (0, 2, True)

    with repaired():
        assert command(f"resume {tmp_path}", Brittle)[0] == 1
    assert [run.status for run in eqxrl.load_runs(tmp_path)] == ["finished", "finished", "failed"]


@pytest.mark.slow
def test_a_config_that_was_tried_again_may_take_the_winner_s_place(tmp_path):
    sweep = [{"env_params.prize": 1, "gamma": 0.5}, {"env_params.prize": 2, "gamma": 0.25}]
    options = {"sweep": sweep, "winner_seeds": 1, "block_width": 1, "out": tmp_path}
    options["eval_env"] = Match()  # both solve it, and the higher return in training breaks the tie
    assert eqxrl.run(AGENT, **options).winner.configs == sweep[:1]
    with repaired():
        eqxrl.run(AGENT, resume=True, **options)
    assert eqxrl.load_runs(tmp_path).winner.configs == sweep[1:]
    assert [eqxrl.load_runs(x).configs for x in tmp_path.glob("winner-earlier-*")] == [sweep[:1]]


def test_bad_input_or_the_failure_of_every_run_is_raised(tmp_path):
    with pytest.raises(eqxrl.InputError, match="fails=input"):
        eqxrl.run(AGENT, sweep={"fails": ["never", "input"]}, out=tmp_path)
    with pytest.raises(ZeroDivisionError):
        eqxrl.run(AGENT, sweep={"fails": ["tracing"], "num_envs": [4, 8]}, out=tmp_path)
    assert not list(tmp_path.iterdir())
    agent = eqx.tree_at(lambda agent: agent.gamma, AGENT, np.float32(0.25))
    with pytest.raises(Exception, match="the simulator gave up"):
        eqxrl.run(agent, out=tmp_path, checkpoint_seconds=0)
    assert list(tmp_path.glob("checkpoint/block0-*"))
    assert not (tmp_path / "summary.json").exists()


PLAIN = SMALL_AGENTS["dqn"](Match(), total_timesteps=4000)
ONE_DIVERGES = {"sweep": {"lr": [0.01, 1e30]}, "block_width": 2}


def test_a_callback_s_error_is_no_config_s_fault(tmp_path):
    with pytest.raises(ZeroDivisionError):
        eqxrl.run(PLAIN, out=tmp_path, callback=lambda chunk: 1 / chunk.config, **ONE_DIVERGES)
    assert [path.name[:16] for path in tmp_path.glob("checkpoint/block*")] == ["block0-iteration"]


def test_a_callback_learns_of_divergence_and_can_change_nothing(tmp_path):
    ends = {}

    def meddle(chunk):
        ends[chunk.config] = chunk.last, chunk.status
        chunk.settings["env_params"]["prize"] = chunk.settings["lr"] = 7
        chunk.settings["hidden_sizes"].append(7)
        for curve in (chunk.steps, *chunk.metrics.values()):
            curve[:] = 7

    eqxrl.run(PLAIN, out=tmp_path / "a", callback=meddle, tensorboard=True, **ONE_DIVERGES)
    eqxrl.run(PLAIN, out=tmp_path / "b", **ONE_DIVERGES)
    assert ends == {0: (True, "finished"), 1: (True, "diverged")}
    assert_same_runs(eqxrl.load_runs(tmp_path / "a"), eqxrl.load_runs(tmp_path / "b"))
    first, second = (json.loads((tmp_path / x / "summary.json").read_text()) for x in "ab")
    assert first["settings"] == second["settings"]
    folders = sorted(tmp_path.glob("a/tensorboard/*/seed0"))
    tags = [EventAccumulator(str(folder)).Reload().Tags()["scalars"] for folder in folders]
    assert ["diverged" in each for each in tags] == [False, True]


@pytest.mark.slow
def test_wandb_learns_of_divergence(tmp_path):
    # In a process of its own, because wandb leaves a service and exit hooks behind.
    script = """
import eqxrl, wandb
from tests.experiments.test_failures import ONE_DIVERGES, PLAIN
finish = wandb.sdk.wandb_run.Run.finish
def watch(run, exit_code):
    print(run.name, run.summary["diverged"], run.tags, exit_code)
    finish(run, exit_code)
wandb.sdk.wandb_run.Run.finish = watch
eqxrl.run(PLAIN, wandb_mode="offline", **ONE_DIVERGES)
"""
    homes = dict.fromkeys(["WANDB_DIR", "WANDB_CACHE_DIR", "WANDB_CONFIG_DIR"], str(tmp_path))
    lines = python("-c", script, env=os.environ | homes).stdout.splitlines()
    assert lines == ["lr=0.01 seed=0 0 () 0", "lr=1e+30 seed=0 1 ('diverged',) 1"]
