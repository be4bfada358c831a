"""TensorBoard, and Weights & Biases offline. wandb leaves hooks, so it runs in other processes."""

import os
import re
import sys
from unittest import mock

import numpy as np
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import eqxrl
from eqxrl.report.loggers import wandb_logger
from eqxrl.results import BlockChunk
from tests.helpers import SMALL_AGENTS, python
from tests.toy_envs import Match

AGENT = SMALL_AGENTS["dqn"](Match(), total_timesteps=4000, epsilon_anneal_time=1000)
PREAMBLE = """
import contextlib, sys, eqxrl, wandb
from tests.report.test_loggers import AGENT
options = {"seeds": 2, "block_width": 1, "wandb_mode": "offline", "eval_episodes": 0}
"""


def test_tensorboard_has_a_whole_series_per_seed_even_after_a_resume(tmp_path):
    def interrupt(chunk):
        if chunk.seed == 1:
            raise KeyboardInterrupt

    options = {"seeds": 3, "out": tmp_path, "tensorboard": True, "block_width": 1}
    with pytest.raises(KeyboardInterrupt):
        eqxrl.run(AGENT, callback=interrupt, **options)
    for run in eqxrl.run(AGENT, resume=True, **options):
        events = EventAccumulator(str(tmp_path / f"tensorboard/config0/seed{run.seed}")).Reload()
        series = [(event.step, event.value) for event in events.Scalars("episode_return")]
        assert series == list(zip(run.steps, run.metrics["episode_return"], strict=True))
        assert len(events.Scalars("loss")) == len(run.steps) - 1  # none during warm-up


def test_wandb_has_a_labelled_run_per_seed_and_is_off_unless_asked(tmp_path):
    # In a process of its own, because wandb leaves a service and exit hooks behind.
    script = """
import sys, eqxrl
from tests.report.test_loggers import AGENT
eqxrl.run(AGENT)
assert "wandb" not in sys.modules
eqxrl.run(AGENT, seeds=3, sweep={"lr": [0.01]}, block_width=1, wandb_mode="offline")
"""
    homes = dict.fromkeys(["WANDB_DIR", "WANDB_CACHE_DIR", "WANDB_CONFIG_DIR"], str(tmp_path))
    python("-c", script, env=os.environ | homes)
    records = [path.read_bytes() for path in tmp_path.glob("wandb/offline-run-*/*.wandb")]
    names = [set(re.findall(rb"lr=0.01 seed=(\d)", record)) for record in records]
    assert sorted(map(list, names)) == [[b"0"], [b"1"], [b"2"]]
    assert all(record.count(b"episode_length") >= 10 for record in records)


def logged(script, folder, **environment):
    """The record of each run that a script logs, with its id."""
    homes = dict.fromkeys(["WANDB_DIR", "WANDB_CACHE_DIR", "WANDB_CONFIG_DIR"], str(folder))
    environment = os.environ | homes | {"WANDB_MODE": "offline"} | environment
    python("-c", PREAMBLE + script, folder, env=environment)
    paths = folder.glob("**/offline-run-*/*.wandb")
    return [(path.stem.removeprefix("run-"), path.read_bytes()) for path in paths]


@pytest.mark.slow
@pytest.mark.parametrize("before", ["", "wandb.init()"])
def test_under_a_sweep_one_run_is_the_trial_s_and_the_others_join_the_sweep(before, tmp_path):
    script = f"{before}\neqxrl.run(AGENT, sweep={{'lr': [0.01]}}, winner_seeds=1, **options)"
    runs = logged(script, tmp_path, WANDB_SWEEP_ID="the-sweep", WANDB_RUN_ID="trial")
    assert len(dict(runs)) == len(runs) == 3 + bool(before)
    assert (b"episode_return" in dict(runs)["trial"]) == (not before)
    ours = [record for _, record in runs if b"episode_return" in record]
    assert sorted(re.search(rb"seed=(\d)", record)[1] for record in ours) == [b"0", b"1", b"2"]
    assert all(b"the-sweep" in record for record in ours)


@pytest.mark.slow
def test_an_offline_resume_replaces_no_run_and_repeats_none_that_had_finished(tmp_path):
    script = """
def stop(chunk):
    if chunk.seed == 1 and chunk.steps.size:
        raise KeyboardInterrupt
from eqxrl.experiments.plan import Plan
workers = Plan.workers
Plan.workers = lambda plan: workers(plan)[:1]  # so that seed 0 ends before seed 1 begins
out = sys.argv[1] + "/a"
with contextlib.suppress(KeyboardInterrupt):
    eqxrl.run(AGENT, out=out, callback=stop, **options)
eqxrl.run(AGENT, out=out, resume=True, **options)
"""
    runs = logged(script, tmp_path)
    assert len(dict(runs)) == len(runs)
    assert sorted(re.search(rb"seed=(\d)", record)[1] for _, record in runs) == [b"0", b"1", b"1"]


def test_a_project_that_wandb_would_refuse_is_named_before_anything_is_written(tmp_path):
    with pytest.raises(eqxrl.InputError, match=r"wandb_project=team/robots.*wandb_entity"):
        eqxrl.run(AGENT, wandb_mode="offline", wandb_project="team/robots", out=tmp_path / "new")
    assert not (tmp_path / "new").exists()


@pytest.fixture
def wandb(monkeypatch):
    """A stand-in for the module, outside any sweep."""
    module = mock.MagicMock()
    module.setup.return_value.settings = mock.Mock(sweep_id=None, launch=False)
    module.init.return_value.step = 0
    monkeypatch.setitem(sys.modules, "wandb", module)
    return module


def log_block(folder, runs, returns, width):
    settings = [{"lr": 1, "gamma": 0.9}, {"lr": 2, "gamma": 0.9}]
    steps, metrics = np.arange(len(returns[0])) + 1, {"episode_return": np.float32(returns)}
    with wandb_logger(lambda: folder, "id", mode="offline") as log:
        log(BlockChunk("0", width, runs, ["lr=1", "lr=2"], settings, 1, False, steps, metrics))


def test_wandb_s_groups_stay_apart(wandb, tmp_path):
    for name in ("a", "a/extension/winner", "x" * 123, "x" * 130 + "a", "x" * 130 + "b"):
        log_block(tmp_path / name, [(0, 0)], [[1]], width=1)
    groups = [call.kwargs["group"] for call in wandb.init.call_args_list]
    assert groups[:3] == ["a lr=1", "a/extension/winner lr=1", "x" * 123 + " lr=1"]
    assert [len(group) for group in set(groups[3:])] == [128, 128]


def test_wandb_s_run_for_a_wide_block_has_its_mean_its_range_and_each_config_s_mean(
    wandb, tmp_path
):
    nan = np.nan
    returns = [[1, 4, nan], [2, nan, nan], [6, nan, nan]]
    log_block(tmp_path, [(0, 0), (0, 1), (1, 0)], returns, width=1024)
    [started] = wandb.init.call_args_list
    configs = {"config0": "lr=1", "config1": "lr=2"}
    assert started.kwargs["config"] == {"gamma": 0.9, "configs": configs}
    first, second, third = (call.args[0] for call in wandb.init.return_value.log.call_args_list)
    assert first == {
        "episode_return": 3,
        "min/episode_return": 1,
        "max/episode_return": 6,
        "episode_return/config0": 1.5,
        "episode_return/config1": 6,
    }
    assert second == {name: 4 for name in first if name != "episode_return/config1"}
    assert third == {}
