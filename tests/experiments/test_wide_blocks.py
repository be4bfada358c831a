"""A block as wide as a GPU takes. What it costs the host is counted, and never timed."""

import collections
import contextlib
import os
import re
import threading

import jax
import numpy as np
import psutil
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import eqxrl
from eqxrl.report import loggers
from eqxrl.results import BlockChunk
from tests.helpers import SMALL_AGENTS, assert_identical, python
from tests.toy_envs import Match

WIDE = 1024
AGENT = SMALL_AGENTS["ppo"](Match(), total_timesteps=512, hidden_sizes=(2,))


def run(width, **options):
    sweep = {"lr": [0.01, 0.02]}
    return eqxrl.run(
        AGENT, seeds=width // 2, sweep=sweep, block_width=width, eval_episodes=0, **options
    )


@contextlib.contextmanager
def calls():
    """How often arrays are moved, and trees are walked."""
    counts = collections.Counter()

    def counted(name, function):
        def call(*args, **options):
            counts[name] += 1
            return function(*args, **options)

        return call

    with pytest.MonkeyPatch.context() as patch:
        for name in ("device_put", "device_get"):
            patch.setattr(jax, name, counted(name, getattr(jax, name)))
        for name in ("map", "leaves", "flatten", "leaves_with_path"):
            patch.setattr(jax.tree, name, counted(name, getattr(jax.tree, name)))
        yield counts


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    """The folder, the runs, and the most threads and open files that training added."""

    def held():
        return threading.active_count(), psutil.Process().num_fds()

    folder, before, seen = tmp_path_factory.mktemp("wide"), held(), []

    def look(chunk):
        if chunk.seed == 0:
            seen.append(held())

    runs = run(WIDE, out=folder, tensorboard=True, callback=look)
    return folder, runs, np.max(seen, axis=0) - before


def test_nothing_is_moved_or_taken_apart_seed_by_seed(wide, tmp_path):
    with calls() as counts:
        run(WIDE, out=tmp_path)
    assert 0 < counts["device_put"] + counts["device_get"] < 10
    assert counts.total() < WIDE / 4


def test_each_run_gets_its_own_row(wide):
    folder, runs, _ = wide
    stored = eqxrl.load_runs(folder)
    for at in [(0, 0), (0, 511), (1, 0), (1, 511)]:
        assert_identical(
            (runs[at].policy, runs[at].metrics), (stored[at].policy, stored[at].metrics)
        )
    alone = eqxrl.run(AGENT, seeds=[511], sweep={"lr": [0.02]})[0, 0]
    pairs = zip(*map(jax.tree.leaves, (alone.policy, runs[1, 511].policy)), strict=True)
    for one, other in pairs:
        np.testing.assert_allclose(one, other, atol=1e-3)


def series(folder):
    events = EventAccumulator(str(folder)).Reload()
    return [(event.step, event.value) for event in events.Scalars("episode_return")]


def test_tensorboard_holds_no_thread_or_file_per_run(wide):
    folder, runs, (threads, files) = wide
    assert threads <= os.cpu_count()
    assert files < 10
    assert len(list(folder.glob("tensorboard/*/seed*/events.*"))) == WIDE
    last = runs[1, 511]
    expected = list(zip(last.steps, last.metrics["episode_return"], strict=True))
    assert series(folder / "tensorboard/config1_lr=0.02/seed511") == expected


def chunks(runs, returns):
    settings = [{"lr": 1, "gamma": 0.9}, {"lr": 2, "gamma": 0.9}]
    metrics = {"episode_return": np.float32(returns)}
    steps = np.arange(len(returns[0])) + 1
    return BlockChunk("0", WIDE, runs, ["lr=1", "lr=2"], settings, 1, False, steps, metrics)


def test_tensorboard_s_events_wait_only_so_long(tmp_path, monkeypatch):
    monkeypatch.setattr(loggers, "_FLUSH_SECONDS", np.inf)
    with loggers.tensorboard_logger(lambda: tmp_path) as log:
        log(chunks([(0, 0)], [[5]]))
        assert not list(tmp_path.rglob("events.*"))
        monkeypatch.setattr(loggers, "_FLUSH_SECONDS", 0)
        log(chunks([(0, 0)], [[]]))
        assert series(tmp_path / "tensorboard/config0_lr=1/seed0") == [(1, 5)]


@pytest.mark.slow
def test_wandb_has_one_run_for_a_wide_block(tmp_path):
    # In a process of its own, because wandb leaves a service and exit hooks behind.
    script = "from tests.experiments.test_wide_blocks import run; run(1024, wandb_mode='offline')"
    folders = dict.fromkeys(["WANDB_DIR", "WANDB_CACHE_DIR", "WANDB_CONFIG_DIR"], str(tmp_path))
    done = python("-c", script, env=os.environ | folders)
    assert done.stderr.count("one run for each block") == 1
    [record] = [path.read_bytes() for path in tmp_path.glob("wandb/offline-run-*/*.wandb")]
    assert b"block 0, 1,024 runs" in record
    assert len(re.findall(rb"episode_return/config1", record)) >= 4


def test_progress_gives_the_mean_of_every_run_s_latest_return(capsys):
    runs = run(WIDE, progress=True)
    shown = re.search(r"100% +return +(\S+)", capsys.readouterr().err)[1]
    latest = [each.metrics["episode_return"][-1] for each in runs]
    assert float(shown) == pytest.approx(np.mean(latest), rel=1e-3)
