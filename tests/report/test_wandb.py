"""Weights & Biases, offline. Each script has a process of its own, since wandb leaves hooks."""

import os
import re

import pytest

import eqxrl
from eqxrl.report.loggers import _group_of, _shortened
from tests.helpers import python
from tests.report.test_reports import AGENT

PREAMBLE = """
import contextlib, sys, eqxrl, wandb
from tests.report.test_reports import AGENT
options = {"seeds": 2, "block_width": 1, "wandb_mode": "offline", "eval_episodes": 0}
"""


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
from eqxrl.experiments import placement
workers = placement.workers
placement.workers = lambda *given: workers(*given)[:1]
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


def test_groups_stay_apart(tmp_path):
    groups = {_shortened("x" * 130 + end) for end in "ab"}
    assert [len(group) for group in groups] == [128, 128]
    assert _shortened("x" * 128) == "x" * 128
    assert _group_of(tmp_path / "a/extension/winner") == "a/extension/winner"
