"""Run folders and policy files."""

import csv
import dataclasses
import json
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors
import safetensors.numpy

import eqxrl
from tests.helpers import KEY, SMALL_AGENTS, assert_identical, differ, python
from tests.toy_envs import Aim, Masked, Match


def make_agent(prize=1.0):
    return SMALL_AGENTS["dqn"](Match(offset=1000, prize=prize), normalize_obs=True)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs") / "match"
    return folder, eqxrl.run(make_agent(), seeds=5, seed=3, out=folder)


@pytest.fixture
def copy(saved, tmp_path):
    return shutil.copytree(saved[0], tmp_path / "copy")


def test_seeds_are_distinct_and_each_follows_its_own_key(saved):
    _, runs = saved
    assert (runs.configs, runs.seeds) == ([{}], [3, 4, 5, 6, 7])
    assert len({run.metrics["loss"].tobytes() for run in runs}) == 5
    shifted = eqxrl.run(make_agent(), seeds=5, seed=4)
    assert_identical(shifted[0, 2].policy, runs[0, 3].policy)
    assert differ(shifted[0, 2].policy, runs[0, 2].policy)


def test_a_folder_gives_back_what_was_trained(saved):
    folder, runs = saved
    for loaded, run in zip(eqxrl.load_runs(folder), runs, strict=True):
        assert (loaded.seed, loaded.status, loaded.eval_return) == (run.seed, "finished", 1)
        assert loaded.settings == run.settings
        assert_identical((loaded.steps, loaded.metrics), (run.steps, run.metrics))
        assert_identical(loaded.policy, run.policy)


def test_the_files_are_plain_and_strict(saved):
    folder, _ = saved
    names = {path.name for path in folder.glob("[!.]*")}
    assert names == {"config.yaml", "metrics.csv", "summary.json", "curves.png", "policies"}
    summary = json.loads((folder / "summary.json").read_text(), parse_constant=pytest.fail)
    assert summary["format"] == 3
    assert summary["runs"][0]["steps"] == 12_800
    assert (folder / summary["runs"][0]["policy"]).stat().st_mode == (
        folder / "config.yaml"
    ).stat().st_mode
    header, first, *rest = csv.reader((folder / "metrics.csv").read_text().splitlines())
    assert header[:6] == ["config", "seed", "step", "episodes", "episode_return", "episode_length"]
    assert first[:4] == ["0", "3", "400", "400"]
    assert first[header.index("loss")] == ""
    assert 1 + len(rest) == 5 * 32
    assert (folder / "curves.png").read_bytes().startswith(b"\x89PNG")


def test_a_run_is_never_overwritten(copy):
    before = {path: path.read_bytes() for path in copy.rglob("*.*")}
    with pytest.raises(eqxrl.InputError, match="already holds a run"):
        eqxrl.run(make_agent(), out=copy)
    with pytest.raises(eqxrl.InputError, match="not a folder"):
        eqxrl.run(make_agent(), out=copy / "metrics.csv" / "inside")
    assert {path: path.read_bytes() for path in copy.rglob("*.*")} == before


def test_a_run_that_overflows_is_marked_diverged(tmp_path):
    eqxrl.run(dataclasses.replace(make_agent(prize=2), reward_scale=3e38), seeds=5, out=tmp_path)
    runs = eqxrl.load_runs(tmp_path)
    assert {(run.status, run.eval_return) for run in runs} == {("diverged", None)}


def test_no_episode_means_no_return_rather_than_zero():
    agent = eqxrl.PPO("MountainCar-v0", total_timesteps=1024, hidden_sizes=[4])
    run = eqxrl.run(agent)[0, 0]
    assert list(run.metrics["episodes"]) == [0, 4]
    np.testing.assert_array_equal(run.metrics["episode_return"], [np.nan, -200])


def test_a_fresh_process_takes_the_same_actions(saved, tmp_path):
    agent = eqxrl.PPO(Aim(), hidden_sizes=[4])
    policies = {"match": saved[1][0, 0].policy, "aim": agent.policy(jax.jit(agent.init)(KEY))}
    observations = np.linspace(998, 1002, 9, dtype=np.float32)[:, None]
    expected = []
    for name, policy in policies.items():
        eqxrl.save_policy(tmp_path / name, policy)
        expected += [jax.vmap(policy)(observations)[0], policy(observations[0], key=KEY)[0]]
    script = f"""
import eqxrl, jax, numpy as np
observations = np.float32({observations.tolist()})
for policy in map(eqxrl.load_policy, {list(policies)}):
    print(jax.vmap(policy)(observations)[0].tolist())
    print(policy(observations[0], key=jax.random.key(0))[0].tolist())
"""
    lines = python("-c", script, cwd=tmp_path).stdout.splitlines()
    assert lines == [str(actions.tolist()) for actions in expected]
    assert set(expected[0].tolist()) == {0, 1}


def test_a_policy_for_dict_observations_is_saved_with_its_layout(tmp_path):
    agent = eqxrl.PPO(Masked(), hidden_sizes=[4], normalize_obs=True)
    policy = agent.policy(jax.jit(agent.init)(KEY))
    eqxrl.save_policy(tmp_path / "policy", policy)
    loaded = eqxrl.load_policy(tmp_path / "policy")
    assert_identical(loaded, policy)
    assert loaded(Masked().observe(1))[0] in (1, 3)
    with pytest.raises(eqxrl.InputError, match="'board/time' is missing"):
        loaded({"action_mask": jnp.ones(4, bool)})


def test_a_policy_refuses_another_env(saved):
    policy = saved[1][0, 0].policy
    with pytest.raises(eqxrl.InputError, match=r"shape \(4,\), not \(1,\)"):
        eqxrl.evaluate(policy, "CartPole-v1", KEY)
    with pytest.raises(eqxrl.InputError, match=r"its actions are Box.*Discrete\(2\)"):
        eqxrl.evaluate(policy, Aim(), KEY)


def test_a_policy_refuses_a_larger_discrete_observation():
    policy = eqxrl.Policy(lambda obs: jnp.zeros(4), eqxrl.Discrete(16), eqxrl.Discrete(4))
    with pytest.raises(eqxrl.InputError, match=r"observations are Discrete\(64\)"):
        eqxrl.evaluate(policy, eqxrl.make_env("FrozenLake-misc", map_name="8x8"), KEY)


def flip_last_byte(content):
    return content[:-1] + bytes([content[-1] ^ 1])


POLICY = "policies/config0-seed3.safetensors"


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        (POLICY, None, "no such file"),
        (POLICY, lambda content: content[:-9], "is damaged"),
        (POLICY, flip_last_byte, "checksum"),
        (POLICY, lambda content: content.replace(b'"F32"', b'"I32"', 1), "checksum"),
        (POLICY, lambda content: content.replace(b"[16,2]", b"[2,16]", 1), "checksum"),
        (POLICY, lambda _: safetensors.numpy.save({"x": np.zeros(1)}), "not an eqxrl policy"),
        (POLICY, lambda content: content.replace(b'format\\": 3', b'format\\": 9'), "format 9"),
        ("summary.json", None, "neither summary.json"),
        ("summary.json", lambda content: content[:99], "summary.json is damaged"),
        ("summary.json", lambda _: b"[]", "summary.json is damaged"),
        (
            "summary.json",
            lambda content: content.replace(b'"format": 3', b'"format": 9'),
            "format 9",
        ),
        ("metrics.csv", None, "Cannot read .*metrics.csv"),
        ("metrics.csv", lambda _: b"", "metrics.csv is damaged"),
        ("metrics.csv", lambda content: content[:2000], "metrics.csv is damaged"),
        ("metrics.csv", lambda content: content.rsplit(b"\n", 2)[0], "seed 7 lacks step 12800"),
    ],
)
def test_damage_is_named(copy, name, damage, message):
    if damage is None:
        (copy / name).unlink()
    else:
        (copy / name).write_bytes(damage((copy / name).read_bytes()))
    with pytest.raises(eqxrl.InputError, match=message):
        eqxrl.load_runs(copy)[0, 0].policy  # noqa: B018
