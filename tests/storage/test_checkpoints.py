"""A checkpoint's file, and the memory that it takes to write and to read."""

import tracemalloc
import zlib

import jax
import numpy as np
import safetensors

from eqxrl.storage.checkpoints import Checkpoints
from eqxrl.storage.files import FORMAT, remove_drafts
from tests.helpers import assert_identical

PLAN = {"format": FORMAT, "id": "0123abcd"}


def most_allocated(work):
    tracemalloc.start()
    try:
        work()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_a_checkpoint_is_saved_checked_and_read_with_no_second_copy(tmp_path):
    size, runs, store = 2**24, [(0, 0)], Checkpoints(tmp_path, PLAN)
    (tmp_path / "checkpoint").mkdir()
    state = {name: np.full(size, index, np.uint8) for index, name in enumerate("abcd")}
    tree = {"state": state, "curves": {}}
    assert most_allocated(lambda: store.save("0", runs, 1, tree)) < size / 2
    assert most_allocated(lambda: store.check("0", runs)) < 1.5 * size
    assert most_allocated(lambda: store.latest("0", runs, tree, 1)) < 4.5 * size
    assert_identical(store.latest("0", runs, tree, 1), (1, tree))


def test_a_checkpoint_is_plain_safetensors_with_the_checksum_of_format_2(tmp_path):
    (tmp_path / "checkpoint").mkdir()
    state = {
        "turned": np.arange(6, dtype=np.float32).reshape(2, 3).T,
        "scalar": np.bool_(True),
        "empty": np.zeros((2, 0), np.int32),
        "half": jax.numpy.arange(3, dtype=jax.numpy.bfloat16),
    }
    tree, store = {"state": state, "curves": {}}, Checkpoints(tmp_path, PLAN)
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
    assert_identical(store.latest("0", [(0, 0)], tree, 1), (1, tree))


def test_a_killed_write_s_draft_is_removed(tmp_path):
    (tmp_path / ".old.0123abcd.tmp").touch()
    (tmp_path / ".new.0123abcd.tmp").mkdir()
    (tmp_path / ".new.0123abcd.tmp/draft").touch()
    remove_drafts(tmp_path)
    assert not list(tmp_path.iterdir())
