"""A folder from before a setting existed resumes as it began."""

import json
import shutil

import pytest

import eqxrl
from eqxrl.storage.migrations import FORMERLY
from tests.helpers import assert_same_runs
from tests.toy_envs import Match

SETTINGS = {"total_timesteps": 400, "num_envs": 2, "num_steps": 20, "hidden_sizes": ()}
OPTIONS = {"log_points": 2, "eval_episodes": 2, "eval_env": "CartPole-v1"}
NEW = ("reward_scale", "eval_points", "env_params.gravity", "eval_env_params.gravity")


def run(out, env="CartPole-v1", settings=None, **options):
    return eqxrl.run(eqxrl.PPO(env, **SETTINGS, **settings or {}), out=out, **OPTIONS | options)


def interrupt(chunk):
    raise KeyboardInterrupt


def forget(folder, *names):
    """Make the folder's plan that of a version which lacked these settings."""
    path = folder / "checkpoint/plan.json"
    plan = json.loads(path.read_bytes())
    for name in names:
        group, _, last = name.rpartition(".")
        del (plan["settings"][group] if group else plan["settings"])[last]
    path.write_text(json.dumps(plan))


@pytest.fixture(scope="module")
def begun(tmp_path_factory):
    folder = tmp_path_factory.mktemp("begun")
    with pytest.raises(KeyboardInterrupt):
        run(folder, callback=interrupt)
    forget(folder, *NEW)
    return folder


@pytest.fixture
def folder(begun, tmp_path):
    return shutil.copytree(begun, tmp_path / "run")


def test_another_value_of_any_kind_of_setting_is_refused(folder, command):
    heavy = eqxrl.make_env("CartPole-v1", gravity=20)
    others = [
        {"settings": {"reward_scale": 2}},
        {"eval_points": 1},
        {"env": heavy},
        {"eval_env": heavy},
    ]
    for name, other in zip(NEW, others, strict=True):
        with pytest.raises(eqxrl.InputError, match=f"begun before {name} was a setting"):
            run(folder, resume=True, **other)
        words = f"config={folder / 'config.yaml'} out={folder} resume=true {name}=2"
        status, _, err = command(f"ppo {words}")
        assert (status, f"begun before {name} was a setting" in err) == (2, True)
    with pytest.raises(eqxrl.InputError, match="begun with sweep=null"):
        run(folder, resume=True, sweep={"reward_scale": [1, 2]})


def test_the_command_resumes_it_with_what_it_formerly_did(folder, command, monkeypatch, tmp_path):
    monkeypatch.setitem(FORMERLY, "reward_scale", 3)
    monkeypatch.setitem(FORMERLY, "eval_points", 1)
    for path in folder.glob("checkpoint/block*"):  # they were trained with today's defaults
        path.unlink()
    status, _, err = command(f"resume {folder}")
    assert status == 0, err
    former = run(tmp_path / "former", settings={"reward_scale": 3}, eval_points=1)
    assert_same_runs(eqxrl.load_runs(folder), former)
    assert "eval_return" in former[0, 0].metrics


def test_your_own_env_may_gain_a_parameter(tmp_path):
    def go(env, **options):
        return run(tmp_path, env, eval_env=None, **options)

    with pytest.raises(KeyboardInterrupt):
        go(Match(), callback=interrupt)
    forget(tmp_path, "env_params.prize")
    with pytest.raises(eqxrl.InputError, match=r"trained with env_params.prize=1.0, not 2.0"):
        go(Match(prize=2), resume=True)
    assert go(Match(), resume=True)[0, 0].status == "finished"
