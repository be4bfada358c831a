"""Playground's published settings, the race against Brax's PPO, and the page that ties them in."""

import importlib
import re

import av
import numpy as np
import pytest

import eqxrl
from algorithms.benchmark import brax_ppo
from algorithms.machine import ROOT
from tests.helpers import request, suites_may_warn

pytestmark = suites_may_warn


@pytest.mark.parametrize("group", ["dm_control_suite", "locomotion", "manipulation"])
def test_each_recipe_is_playground_s_own_config(group):
    params = importlib.import_module(f"mujoco_playground.config.{group}_params")
    for name in set(getattr(params, group).ALL_ENVS) - {"CartpoleBalance"}:
        wanted = brax_ppo.translated(params.brax_ppo_config(name).to_dict())
        recipe = eqxrl.load_recipe(eqxrl.PPO, f"playground/{name}")
        recipe.pop("critic_obs", None)
        ours, theirs = (eqxrl.PPO("Pendulum-v1", **each) for each in (recipe, wanted))
        assert ours == theirs, name


@pytest.mark.slow
def test_steps_count_decisions_and_each_race_is_whole_iterations():
    recipe = eqxrl.load_recipe(eqxrl.PPO, "playground/PandaRobotiqPushCube")
    assert int(float(recipe["total_timesteps"])) == 1_800_000_000 // 4  # each action repeats
    for config in brax_ppo.CONFIGS.values():
        agent = eqxrl.PPO("Pendulum-v1", **brax_ppo.translated(config))
        assert agent.total_timesteps % (brax_ppo._EPOCHS * agent.steps_per_iteration) == 0


def test_a_published_recipe_says_that_it_has_not_been_run(capsys):
    for recipe, is_marked in {"playground/walkerwalk": True, "Pendulum-v1": False}.items():
        request(eqxrl.PPO, "env=Pendulum-v1", f"recipe={recipe}")
        assert ("has not run" in capsys.readouterr().err) == is_marked


@pytest.mark.slow
def test_the_race_trains_and_scores_both_sides(monkeypatch):
    small = {"num_timesteps": 20_480, "num_envs": 16, "unroll_length": 8, "batch_size": 8}
    small |= {"num_minibatches": 2, "network_factory": {"value_hidden_layer_sizes": (8,)}}
    small |= {"learning_rate": 0.01, "num_updates_per_batch": 2, "reward_scaling": 1.0}
    monkeypatch.setitem(brax_ppo.CONFIGS, "brax/fast", brax_ppo._SMALL | small)
    ours, theirs = brax_ppo.rows("brax/fast", 3)
    assert (ours[3].split()[0], theirs[3].split()[0]) == ("eqxrl", "brax")
    assert all(float(row[4].split()[0]) > 100 for row in (ours, theirs))  # standing still earns 0


@pytest.mark.slow
def test_the_race_wraps_a_playground_env_as_playground_does():
    env = eqxrl.make_env("playground/CartpoleBalance")
    assert brax_ppo.wrapper_for(env)(env.raw, episode_length=5).episode_length == 5


@pytest.mark.slow
def test_the_page_goes_from_an_env_to_a_file(command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    page = (ROOT / "docs/robots.md").read_text(encoding="utf-8")
    [lines], [program] = (re.findall(rf"```{x}\n(.*?)```", page, re.DOTALL) for x in ("sh", "py"))
    shorter = ["total_timesteps=2048 eval_episodes=2", "episodes=2", "max_steps=3", ""]
    for line, words in zip(lines.splitlines(), shorter, strict=True):
        status, _, err = command(f"{line.removeprefix('eqxrl ')} {words}")
        assert status == 0, err
    with av.open("robot.mp4") as film:
        assert film.streams.video[0].frames == 4
    exec(program, robot := {})
    best = max(eqxrl.load_runs("runs/robot"), key=lambda run: run.eval_return)
    action, _ = best.policy(np.zeros(5, np.float32))
    np.testing.assert_allclose(robot["action"][0], action, atol=1e-4)
