"""A folder holds one run: nothing of another gets into it, and nothing of it into another."""

import dataclasses
import functools
import json
import os
import shutil
import stat

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy

import eqxrl
from eqxrl.storage.files import write_atomically
from eqxrl.storage.fingerprints import fingerprint
from tests.helpers import KEY, ROOT, SMALL_AGENTS, assert_same_runs, python
from tests.toy_envs import Match


class Paying(Match):
    bonus: jax.Array = eqx.field(default_factory=lambda: jnp.zeros(2))


class Holding(eqxrl.DQN):
    held: object = None


AGENT = SMALL_AGENTS["dqn"](Paying(), total_timesteps=4000)
OPTIONS = {"seeds": 3, "block_width": 1, "eval_points": 2, "eval_episodes": 2}


@pytest.fixture(autouse=True, scope="module")
def _one_block_at_a_time():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("eqxrl.experiments.plan._slots", lambda: 1)
        yield


def run(out, agent=AGENT, **options):
    return eqxrl.run(agent, out=out, checkpoint_seconds=0, **OPTIONS | options)


def stop_in_the_second_seed(out, agent=AGENT):
    def interrupt(chunk):
        if chunk.seed == 1:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        run(out, agent, callback=interrupt)
    return out


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    folder = tmp_path_factory.mktemp("whole")
    return folder, run(folder, eval_env=Paying())


@pytest.fixture(scope="module")
def other(tmp_path_factory):
    agent = dataclasses.replace(AGENT, lr=1e-5)
    return stop_in_the_second_seed(tmp_path_factory.mktemp("other"), agent)


@pytest.fixture
def halfway(tmp_path):
    return stop_in_the_second_seed(tmp_path / "run")


@pytest.mark.parametrize("pattern", ["checkpoint/block0-fin*", "checkpoint/block1-*", "policies/*"])
def test_a_file_of_another_run_is_refused_by_name(halfway, other, pattern):
    [path] = other.glob(pattern)
    shutil.copy(path, halfway / path.relative_to(other))
    with pytest.raises(eqxrl.InputError, match=f"{path.name} is .*(another run|this run wrote)"):
        run(halfway, resume=True)


def test_a_checkpoint_of_format_1_cannot_be_of_a_later_run(halfway):
    [old] = (ROOT / "tests/fixtures/format-1/unfinished/dqn").glob("checkpoint/block*")
    shutil.copy(old, halfway / "checkpoint/block1-iteration8.safetensors")
    with pytest.raises(eqxrl.InputError, match="checkpoint of another run"):
        run(halfway, resume=True)


def test_a_finished_block_s_damaged_policy_is_named_and_can_be_trained_again(halfway, whole):
    [path] = halfway.glob("policies/*")
    path.write_bytes(path.read_bytes()[:-1] + b"\x55")
    with pytest.raises(eqxrl.InputError, match=f"{path} is damaged.*Delete it"):
        run(halfway, resume=True)
    path.unlink()
    assert_same_runs(run(halfway, resume=True), whole[1])


def test_a_replaced_policy_is_warned_of(whole, other, tmp_path, caplog):
    folder = shutil.copytree(whole[0], tmp_path / "run")
    shutil.copytree(other / "policies", folder / "policies", dirs_exist_ok=True)
    assert [bool(each.policy) for each in eqxrl.load_runs(folder)] == [True] * 3
    assert caplog.text.count("is not the policy that this run wrote") == 1


def test_a_run_is_not_resumed_with_other_arrays(halfway, whole):
    richer = Paying(bonus=jnp.ones(2))
    agent = dataclasses.replace(AGENT, env=richer)
    with pytest.raises(eqxrl.InputError, match=r"another value of env\.bonus"):
        run(halfway, agent, resume=True)
    with pytest.raises(eqxrl.InputError, match=r"another value of env\.bonus"):
        run(whole[0], agent, eval_env=Paying(), resume=True)
    with pytest.raises(eqxrl.InputError, match=r"another value of eval_env\.bonus"):
        run(whole[0], eval_env=richer, resume=True)
    assert_same_runs(run(whole[0], eval_env=Paying(), resume=True), whole[1])


class Maze:
    def __init__(self, walls):
        self.walls, self.itself, self._cache = walls, self, None


def mlp(key=KEY, **options):
    return eqx.nn.MLP(1, 1, 2, 1, key=key, **options)


def held_values():
    """Pairs that differ, by the name of where they do."""
    return {
        "held": (None, mlp()),
        "held.layers.0.weight": (mlp(), mlp(jax.random.key(1))),
        "held.activation": (mlp(), mlp(activation=jnp.tanh)),
        "held.key": ({"key": KEY}, {"key": jax.random.key(1)}),
        "held.0": ([np.zeros(2, "i4")], [np.zeros(2, "f4")]),
        "held.1": ((1, np.zeros((2, 3))), (1, np.zeros((3, 2)))),
        "held.walls": (Maze(np.eye(2)), Maze(np.ones((2, 2)))),
        "held.args": (functools.partial(max, 1), functools.partial(max, 2)),
        "held.gravity": tuple(eqxrl.make_env("CartPole-v1", gravity=x) for x in (1, 2)),
    }


def digests(*values):
    return fingerprint([Holding(Match(), held=value) for value in values], None)


def test_whatever_a_field_holds_is_told_apart_in_any_config():
    for name, (one, another) in held_values().items():
        assert digests(one, one)[name] != digests(one, another)[name], name
    assert fingerprint([eqxrl.PPO("CartPole-v1")], eqxrl.make_env("CartPole-v1")) == {}


def all_digests():
    return digests(*held_values().values(), {"a", "b", "c"}, object())


def test_the_same_fields_are_the_same_in_another_process():
    script = "import json, tests.storage.test_own_run as t; print(json.dumps(t.all_digests()))"
    assert json.loads(python("-c", script).stdout) == all_digests()


def contents(folder):
    return {x.relative_to(folder): x.read_bytes() for x in folder.rglob("*") if x.is_file()}


def displacing(out, remove, other, seed):
    """A callback that takes the folder away, and puts another run at its path."""
    done = []

    def callback(chunk):
        if chunk.seed == seed and not done:
            done.append(remove(out))
            shutil.copytree(other, out)

    return callback


STOPPED = "has been moved or deleted, so its job has stopped"


def test_a_job_whose_folder_is_moved_stops_and_resumes_there(whole, other, tmp_path):
    out, moved = tmp_path / "run", tmp_path / "moved"
    move = displacing(out, lambda x: x.rename(moved), other, seed=1)
    with pytest.raises(eqxrl.InputError, match=f"{out} {STOPPED}"):
        run(out, tensorboard=True, callback=move)
    assert contents(out) == contents(other)
    assert_same_runs(run(moved, resume=True), whole[1])


def test_a_job_does_not_bring_back_a_deleted_folder(halfway):
    with pytest.raises(eqxrl.InputError, match=STOPPED):
        run(halfway, resume=True, callback=lambda _: shutil.rmtree(halfway, ignore_errors=True))
    assert not halfway.exists()


def test_a_folder_that_is_replaced_during_a_write_gets_none_of_it(other, tmp_path, monkeypatch):
    out, save = tmp_path / "run", safetensors.numpy.save_file

    def save_and_replace(*arguments):
        save(*arguments)
        out.rename(tmp_path / "moved")
        shutil.copytree(other, out)

    monkeypatch.setattr(safetensors.numpy, "save_file", save_and_replace)
    with pytest.raises(eqxrl.InputError, match=STOPPED):
        run(out)
    assert contents(out) == contents(other)


def test_a_winner_writes_nothing_into_another_run_s_folder(other, tmp_path):
    out = tmp_path / "run"
    with pytest.raises(eqxrl.InputError, match=STOPPED):
        run(out, seeds=1, winner_seeds=2, callback=displacing(out, shutil.rmtree, other, seed=2))
    assert contents(out) == contents(other)


def test_an_extension_writes_nothing_into_another_run_s_folder(whole, tmp_path):
    out, longer = tmp_path / "run", dataclasses.replace(AGENT, total_timesteps=4400)
    run(out, seeds=1, keep_state=True)
    replace = displacing(out, shutil.rmtree, whole[0], seed=0)
    with pytest.raises(eqxrl.InputError, match=STOPPED):
        run(out, longer, seeds=1, resume=True, callback=replace)
    assert contents(out) == contents(whole[0])


def test_a_folder_is_synced_once_it_has_the_new_name(tmp_path, monkeypatch):
    synced, fsync = [], os.fsync

    def watch(descriptor):
        synced.append((stat.S_ISDIR(os.fstat(descriptor).st_mode), (tmp_path / "a").exists()))
        fsync(descriptor)

    monkeypatch.setattr(os, "fsync", watch)
    write_atomically(tmp_path / "a", b"")
    assert synced == [(False, False), (True, True)]
