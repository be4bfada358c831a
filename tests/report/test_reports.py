"""Comparisons and loggers."""

import contextlib
import dataclasses
import os
import re

import numpy as np
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import eqxrl
from eqxrl.report.tables import summarise
from tests.helpers import SMALL_AGENTS, python
from tests.toy_envs import Match

AGENT = SMALL_AGENTS["dqn"](Match(), total_timesteps=4000, epsilon_anneal_time=1000)


def test_compare_gives_each_env_their_aggregate_and_the_chance_of_improvement(command, tmp_path):
    for name, lr in {"slow": 1e-9, "fast": 0.01}.items():
        sweep = {"lr": [lr], "env_params.prize": [1, 100]}
        eqxrl.run(AGENT, seeds=5, sweep=sweep, out=tmp_path / name, block_width=1)
    folders = f"{tmp_path / 'slow'} {tmp_path / 'fast'}"
    status, out, _ = command(f"compare {folders} score=training out={tmp_path / 'a.pdf'}")
    assert status == 0
    assert re.findall(r"^<Match> prize=(\S+)", out, re.MULTILINE) == ["1.0", "100.0"]
    aggregate, chance = out.split("over 2 envs")[1].split("against slow")
    assert re.search(r"^fast +0\.9\d \[0\.\d\d, [01]\.\d\d\]", aggregate, re.MULTILINE)
    assert re.search(r"^fast +2 +(0\.[89]\d|1\.00) \[0\.[5-9]", chance, re.MULTILINE)
    assert (tmp_path / "a.pdf").read_bytes().startswith(b"%PDF")

    (reference := tmp_path / "known.csv").write_text("env;poor;good\n<Match>;0;2\n")
    words = f"{folders} metric=episode_length reference={reference}"
    assert command(f"compare {words} out={tmp_path / 'a.md'}")[0] == 0
    assert "| optimality gap | 0.50 [0.50, 0.50] |" in (tmp_path / "a.md").read_text()
    status, _, err = command(f"compare {words} out={reference}")
    assert (status, "known.csv was not written by" in err) == (2, True)
    for words, phrase in [("", "needs one"), (f"{folders} out=a.txt", ".png"), ("no", "not a run")]:
        status, _, err = command(f"compare {words}")
        assert (status, phrase in err) == (2, True)


def test_compare_joins_folders_under_a_name_and_says_what_it_leaves_out(command, tmp_path):
    for name, lr, prize in [("a", 1e-9, 1), ("b", 1e-9, 9), ("c", 0.01, 1), ("d", 0.01, 9)]:
        agent = dataclasses.replace(AGENT, lr=lr, env=Match(prize=prize))
        eqxrl.run(agent, out=tmp_path / name, block_width=1)
    with contextlib.chdir(tmp_path):
        apart, joined = command("compare a b c d")[1], command("compare slow=a,b fast=c,d")[1]
    assert "needs every env: a, c, b, d." in apart
    assert re.findall(r"^against (\w+).*\n.*\n(\w+)", apart, re.MULTILINE) == [
        ("a", "c"),
        ("b", "d"),
    ]
    assert re.search(r"^fast +2 ", joined.partition("against slow")[2], re.MULTILINE)


def test_compare_joins_batches_of_seeds_but_counts_none_twice(command, tmp_path):
    for name, seeds in {"a": [0, 1], "b": [2], "c": [1]}.items():
        eqxrl.run(AGENT, seeds=seeds, out=tmp_path / name, block_width=1)
    with contextlib.chdir(tmp_path):
        assert re.search(r"^all +3 ", command("compare all=a,b")[1], re.MULTILINE)
        assert "seed 1 in two folders" in command("compare all=a,c")[2]


def test_evaluate_gives_each_seed_episodes_of_its_own(command, tmp_path):
    agent = eqxrl.PPO("Pendulum-v1", total_timesteps=512, hidden_sizes=())
    eqxrl.run(agent, seeds=2, out=tmp_path, eval_episodes=0)
    first, second = tmp_path.glob("policies/*")
    second.write_bytes(first.read_bytes())
    means = re.findall(r"Pendulum-v1 +4 +(\S+)", command(f"evaluate {tmp_path} episodes=4")[1])
    assert len(set(means)) == 2


def test_a_metric_that_is_not_of_episodes_is_pooled_over_the_points_that_have_it():
    metrics = {"episodes": np.array([1, 2, 0, 5]), "eval_return": np.array([np.nan, 7, 1, 4])}
    run = eqxrl.Run(0, 0, {}, "finished", None, np.arange(4), metrics, None)
    assert list(run.pooled(2, "eval_return")[1]) == [7, 2.5]


def test_a_seed_with_no_late_episode_keeps_its_latest_return():
    metrics = {"episodes": np.array([1, 2, 0]), "episode_return": np.array([3, 7, np.nan])}
    assert eqxrl.Run(0, 0, {}, "finished", None, np.arange(3), metrics, None).last_tenth() == 7
    assert summarise([1, np.nan, 3]) == "2 (2 of 3)"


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
from tests.report.test_reports import AGENT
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
