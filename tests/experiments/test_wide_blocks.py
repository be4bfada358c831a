"""A block as wide as a card takes. What it costs the host is counted, and never timed."""

import collections
import contextlib
import os
import re
import threading
import tracemalloc
import zlib

import jax
import numpy as np
import psutil
import pytest
import safetensors
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import eqxrl
from eqxrl.report import loggers
from eqxrl.report.loggers import _pooled
from eqxrl.results import BlockChunk
from eqxrl.storage.checkpoints import Checkpoints
from eqxrl.storage.files import remove_drafts
from eqxrl.storage.home import Home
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


def test_each_run_gets_its_own_lane(wide):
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
def test_wandb_s_run_for_a_block_has_its_mean_its_range_and_each_config_s_mean():
    nan = np.nan
    pooled = _pooled(chunks([(0, 0), (0, 1), (1, 0)], [[1, 4, nan], [2, nan, nan], [6, nan, nan]]))
    expected = {
        "episode_return": [3, 4, nan],
        "min/episode_return": [1, 4, nan],
        "max/episode_return": [6, 4, nan],
        "episode_return/config0": [1.5, 4, nan],
        "episode_return/config1": [6, nan, nan],
    }
    np.testing.assert_equal(pooled.curves, expected)
    assert pooled.config == {"gamma": 0.9, "configs": {"config0": "lr=1", "config1": "lr=2"}}


@pytest.mark.slow
def test_wandb_has_one_run_for_a_wide_block(tmp_path):
    # In a process of its own, because wandb leaves a service and exit hooks behind.
    script = "from tests.experiments.test_wide_blocks import run; run(1024, wandb_mode='offline')"
    homes = dict.fromkeys(["WANDB_DIR", "WANDB_CACHE_DIR", "WANDB_CONFIG_DIR"], str(tmp_path))
    done = python("-c", script, env=os.environ | homes)
    assert done.stderr.count("one run for each block") == 1
    [record] = [path.read_bytes() for path in tmp_path.glob("wandb/offline-run-*/*.wandb")]
    assert b"block 0, 1,024 runs" in record
    assert len(re.findall(rb"episode_return/config1", record)) >= 4


def test_progress_gives_the_mean_of_every_run_s_latest_return(capsys):
    runs = run(WIDE, progress=True)
    shown = re.search(r"100% +return +(\S+)", capsys.readouterr().err)[1]
    latest = [each.metrics["episode_return"][-1] for each in runs]
    assert float(shown) == pytest.approx(np.mean(latest), rel=1e-3)


def most_allocated(work):
    tracemalloc.start()
    try:
        work()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_a_checkpoint_is_saved_checked_and_read_with_no_second_copy(tmp_path):
    size, runs, store = 2**24, [(0, 0)], Checkpoints(Home(tmp_path))
    (tmp_path / "checkpoint").mkdir()
    state = {name: np.full(size, index, np.uint8) for index, name in enumerate("abcd")}
    tree = {"state": state, "curves": {}}
    assert most_allocated(lambda: store.save("0", runs, 1, tree)) < size / 2
    assert most_allocated(lambda: store.check("0", runs)) < 1.5 * size
    assert most_allocated(lambda: store.latest("0", runs, tree)) < 4.5 * size
    assert_identical(store.latest("0", runs, tree), (1, tree))


def test_a_checkpoint_is_plain_safetensors_with_the_checksum_of_format_2(tmp_path):
    (tmp_path / "checkpoint").mkdir()
    state = {
        "turned": np.arange(6, dtype=np.float32).reshape(2, 3).T,
        "scalar": np.bool_(True),
        "empty": np.zeros((2, 0), np.int32),
        "half": jax.numpy.arange(3, dtype=jax.numpy.bfloat16),
    }
    tree, store = {"state": state, "curves": {}}, Checkpoints(Home(tmp_path))
    store.save("0", [(0, 0)], 1, tree)
    [path] = (tmp_path / "checkpoint").iterdir()
    with safetensors.safe_open(path, framework="numpy") as file:
        metadata = file.metadata()
    layouts = {
        "empty": "int32 [2, 0]",
        "half": "bfloat16 [3]",
        "scalar": "bool []",
        "turned": "float32 [3, 2]",
    }
    parts = [f"state/{x} {y}".encode() + np.asarray(state[x]).tobytes() for x, y in layouts.items()]
    assert int(metadata["crc32"], 16) == zlib.crc32(b"".join([metadata["eqxrl"].encode(), *parts]))
    assert_identical(store.latest("0", [(0, 0)], tree), (1, tree))


def test_a_killed_write_s_draft_is_removed(tmp_path):
    (tmp_path / ".old.0123abcd.tmp").touch()
    (tmp_path / ".new.0123abcd.tmp").mkdir()
    (tmp_path / ".new.0123abcd.tmp/draft").touch()
    remove_drafts(tmp_path)
    assert not list(tmp_path.iterdir())
