"""What the evaluations of `run` report, how they act, and what a folder keeps of them."""

import dataclasses

import jax.numpy as jnp
import numpy as np
import pytest

import eqxrl
from tests.helpers import SMALL_AGENTS, assert_same_runs
from tests.python_envs import Cue
from tests.toy_envs import Match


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
