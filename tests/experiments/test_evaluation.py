"""What the evaluations of `run` report, how they act, and what a folder keeps of them."""

import dataclasses
import json
import re
import shutil

import jax.numpy as jnp
import numpy as np
import pytest

import eqxrl
from eqxrl.training.evaluate import EvaluationOptions, checked_play
from tests.helpers import KEY, ROOT, SMALL_AGENTS, assert_identical, assert_same_runs, request
from tests.python_envs import Cue
from tests.toy_envs import Match, Plateau


class Scored(Match):
    def step(self, state, action, key):
        info = {"success": action == state, "goal": {"side": state}, "never": jnp.nan}
        return super().step(state, action, key)._replace(info=info)


# It learns so slowly that its best actions and its sampled ones score far apart.
AGENT = SMALL_AGENTS["ppo"](Scored(), total_timesteps=512, lr=1e-3, hidden_sizes=())
OPTIONS = {"seeds": 2, "block_width": 2, "eval_episodes": 64, "eval_points": 2}
SAMPLED = OPTIONS | {"eval_greedy": False, "keep_state": True, "checkpoint_seconds": 0}


def stop_at(step):
    def callback(chunk):
        if chunk.step >= step:
            raise KeyboardInterrupt

    return callback


@pytest.fixture(scope="module")
def sampled(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sampled")
    return eqxrl.run(AGENT, out=folder, **SAMPLED), folder


def test_the_info_is_that_of_the_episodes_which_gave_the_return(sampled):
    runs, folder = sampled
    for run, loaded in zip(runs, eqxrl.load_runs(folder), strict=True):
        assert list(run.eval_info) == ["goal/side", "success"]
        assert run.eval_info["success"] == run.eval_return
        assert loaded.eval_info == run.eval_info
        for metrics in (run.metrics, loaded.metrics):
            np.testing.assert_array_equal(metrics["eval_info/success"], metrics["eval_return"])
            assert list(np.isnan(metrics["eval_info/goal/side"])) == [True, False, True, False]


def test_sampled_actions_score_apart_from_the_best_and_the_folder_says_which(sampled):
    runs, folder = sampled
    greedy = eqxrl.run(AGENT, **OPTIONS)
    assert [x.eval_greedy for x in (greedy, runs, eqxrl.load_runs(folder))] == [True, False, False]
    assert [(run.eval_return, run.best_eval_return) for run in greedy] == [(1, 1)] * 2
    assert all(0.3 < x < 0.8 for run in runs for x in (run.eval_return, run.best_eval_return))
    with pytest.raises(eqxrl.InputError, match="begun with eval_greedy=false, not true"):
        eqxrl.run(AGENT, out=folder, resume=True, **OPTIONS)


def test_the_info_survives_a_resume_and_an_extension(sampled, tmp_path):
    with pytest.raises(KeyboardInterrupt):
        eqxrl.run(AGENT, out=tmp_path, callback=stop_at(256), **SAMPLED)
    for run in eqxrl.load_runs(tmp_path):
        assert run.metrics["eval_info/success"][1] == run.metrics["eval_return"][1]
    resumed = eqxrl.run(AGENT, out=tmp_path, resume=True, **SAMPLED)
    assert_same_runs(resumed, sampled[0])
    assert [run.eval_info for run in resumed] == [run.eval_info for run in sampled[0]]
    longer = dataclasses.replace(AGENT, total_timesteps=1024)
    for run in eqxrl.run(longer, out=tmp_path, resume=True, **SAMPLED):
        np.testing.assert_array_equal(run.metrics["eval_info/success"], run.metrics["eval_return"])
        assert np.isfinite(run.metrics["eval_info/success"]).sum() == 3
        assert run.eval_info["success"] == run.eval_return


def test_with_no_folder_it_evaluates_when_it_is_asked_to():
    def score(**options):
        return eqxrl.run(AGENT, seeds=2, block_width=2, **options)[0, 0].eval_return

    assert (score(), score(eval_episodes=0), score(eval_episodes=64)) == (None, None, 1)


@pytest.mark.slow
def test_a_python_env_s_info_is_read_at_the_last_step():
    agent = SMALL_AGENTS["ppo"](lambda: Cue(prize=2.0), total_timesteps=2048)
    [run] = eqxrl.run(agent, eval_episodes=11, eval_points=1)
    assert (run.eval_return, run.eval_info) == (8, {"last": 2})
    assert run.metrics["eval_info/last"][-1] == 2

    # A mean over the episodes that were not cut off would favour the short ones.
    cut = checked_play(
        run.policy, agent.env, KEY, EvaluationOptions(2, 3), greedy=True, with_info=True
    )
    assert np.isnan(cut.info["last"])


class Clock(Plateau):
    def step(self, state, action, key):
        return super().step(state, action, key)._replace(info={"time": state + 1})


@pytest.mark.parametrize(("max_steps", "time"), [(9, 3), (2, 2)])
def test_the_info_is_read_where_an_episode_ends_or_is_cut_off(max_steps, time):
    policy = eqxrl.Policy(lambda obs: jnp.zeros(2), Clock().observation_space, eqxrl.Discrete(2))
    options = EvaluationOptions(2, max_steps)
    played = checked_play(policy, Clock(), KEY, options, greedy=True, with_info=True)
    assert played.info == {"time": time}


def test_an_unfinished_run_gives_the_policy_of_its_last_checkpoint(tmp_path):
    options = SAMPLED | {"snapshots": 2, "out": tmp_path}
    with pytest.raises(KeyboardInterrupt):
        eqxrl.run(AGENT, callback=stop_at(256), **options)
    unread = eqxrl.load_runs(tmp_path)
    for run in eqxrl.load_runs(tmp_path):
        assert run.status == "unfinished"
        assert_identical(run.policy, run.snapshots[256])
    # By the time that these are read, the checkpoints have gone.
    for run, final in zip(unread, eqxrl.run(AGENT, resume=True, **options), strict=True):
        assert_identical(run.policy, final.policy)


def test_a_checkpoint_of_an_earlier_format_holds_no_policy(command):
    folder = ROOT / "tests/fixtures/format-2/unfinished/ppo"
    [run] = eqxrl.load_runs(folder)
    assert (run.eval_greedy, run.eval_info) == (True, {})
    with pytest.raises(eqxrl.InputError, match="no checkpoint holds one yet"):
        _ = run.policy
    status, _, err = command(f"evaluate {folder}")
    assert (status, "every seed is unfinished" in err) == (2, True)


@pytest.mark.slow
def test_the_commands_play_a_checkpoint_as_its_run_was_evaluated(command, tmp_path):
    agent = SMALL_AGENTS["ppo"]("gymnasium/FrozenLake-v1", total_timesteps=512, hidden_sizes=())
    with pytest.raises(KeyboardInterrupt):
        eqxrl.run(agent, out=tmp_path, callback=stop_at(128), eval_greedy=False, eval_episodes=2)
    status, out, _ = command(f"evaluate {tmp_path} episodes=4")
    assert (status, "Actions were sampled" in out) == (0, True)
    assert re.search(r"max +eval_info/prob\s.*seed 0, last checkpoint .* 0\.3333", out, re.DOTALL)
    assert "sampled" not in command(f"evaluate {tmp_path} episodes=4 greedy=true")[1]
    status, out, _ = command(f"render {tmp_path} max_steps=2")
    assert (status, "Playing config 0, seed 0, last checkpoint." in out) == (0, True)


def test_a_recipe_samples_actions_unless_it_is_told_or_resumes_a_greedy_run(tmp_path, capsys):
    def is_greedy(*words):
        return request(eqxrl.PPO, "recipe=jumanji/Snake-v1", *words).options.eval_greedy

    assert not is_greedy()
    assert "Evaluation samples actions" in capsys.readouterr().err
    assert is_greedy("eval_greedy=true")
    assert request(eqxrl.PPO, "env=CartPole-v1").options.eval_greedy
    assert not request(eqxrl.PPO, "recipe=craftax/Craftax-Classic-Symbolic-v1").options.eval_greedy
    assert eqxrl.PPO("CartPole-v1", **eqxrl.load_recipe(eqxrl.PPO, "jumanji/Snake-v1")).lr == 2e-3

    folder = shutil.copytree(ROOT / "tests/fixtures/format-2/unfinished/ppo", tmp_path / "run")
    assert is_greedy(f"out={folder}", "resume=true")
    plan = json.loads((file := folder / "checkpoint/plan.json").read_text())
    file.write_text(json.dumps(plan | {"settings": plan["settings"] | {"eval_greedy": False}}))
    assert not is_greedy(f"out={folder}", "resume=true")
