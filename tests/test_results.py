"""What runs make of their curves, their frame, and how results and envs print."""

import jax
import numpy as np
import pytest

import eqxrl
from eqxrl.report.tables import summarise
from tests.helpers import KEY, SMALL_AGENTS
from tests.made_up_runs import POINTS, changed, made_up, stopped
from tests.toy_envs import Match


def test_an_env_shows_its_name_and_what_was_changed():
    heavy = eqxrl.make_env("cartpole-v1", gravity=20)
    assert repr(eqxrl.make_env("CartPole-v1")) == "make_env('CartPole-v1')"
    assert repr(heavy) == "make_env('CartPole-v1', gravity=20.0)"
    assert repr(eqxrl.make_env(heavy.raw)) == "CartPole()"
    assert (repr(Match()), repr(Match(prize=2))) == ("Match()", "Match(prize=2.0)")
    assert len(repr(jax.vmap(lambda prize: Match(prize=prize))(np.arange(1000.0)))) < 100


def test_results_are_short_however_many_runs_they_hold():
    def train(key):
        return eqxrl.train(SMALL_AGENTS["ppo"](Match()), key)

    batch = jax.eval_shape(jax.vmap(train), jax.random.split(KEY, 3))
    assert repr(batch).startswith("TrainResult(steps=12800, batch=(3,), metrics=['")
    assert len(repr(batch)) < 300

    configs = [{"lr": lr} for lr in range(1000)]
    runs = [eqxrl.Run(at, 0, {}, "finished", 1.0, np.ones(1), {}, None) for at in range(1000)]
    assert len(repr(eqxrl.Runs("ppo", configs, runs))) < 200


def test_a_metric_that_is_not_of_episodes_is_pooled_over_the_points_that_have_it():
    metrics = {"episodes": np.array([1, 2, 0, 5]), "eval_return": np.array([np.nan, 7, 1, 4])}
    run = eqxrl.Run(0, 0, {}, "finished", None, np.arange(4), metrics, None)
    assert list(run.pooled(2, "eval_return")[1]) == [7, 2.5]


def test_a_seed_with_no_late_episode_keeps_its_latest_return():
    metrics = {"episodes": np.array([1, 2, 0]), "episode_return": np.array([3, 7, np.nan])}
    assert eqxrl.Run(0, 0, {}, "finished", None, np.arange(3), metrics, None).last_tenth() == 7
    assert summarise([1, np.nan, 3]) == "2 (2 of 3)"


@pytest.mark.parametrize("padded", [False, True])
def test_a_frame_has_a_row_per_run_and_point_that_it_reached(padded):
    configs = [{"lr": 0.1, "sizes": [8, 8]}, {"loss": "huber", "env_params.size": 2, "sizes": []}]
    runs = made_up([[1, 2], [3, 19]], configs)
    runs = changed(runs, lambda x: stopped(x, 3, padded=padded) if x.eval_return == 19 else None)
    frame = runs.to_frame()
    assert list(frame) == [
        *("config", "seed", "status", "lr", "sizes", "setting/loss", "env_params.size", "step"),
        *("episodes", "episode_return", "loss"),
    ]
    assert dict(frame.groupby("sizes").size()) == {(8, 8): 2 * POINTS, (): POINTS + 3}
    assert list(frame.iloc[-1]) == [1, 1, "unfinished", 0.5, (), "huber", 2, 300, 1, 2, 0.05]
    own = frame.query("config == 0 and seed == 1")
    assert list(own.episode_return) == list(runs[0, 1].metrics["episode_return"])
    assert (frame.lr.dtype, frame.step.dtype) == (float, int)
