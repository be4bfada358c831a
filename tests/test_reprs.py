"""Envs and results print in a line."""

import jax
import numpy as np

import eqxrl
from tests.helpers import KEY, SMALL_AGENTS
from tests.toy_envs import Match


def test_an_env_shows_its_name_and_what_was_changed():
    heavy = eqxrl.make_env("cartpole-v1", gravity=20)
    assert repr(eqxrl.make_env("CartPole-v1")) == "make_env('CartPole-v1')"
    assert repr(heavy) == "make_env('CartPole-v1', gravity=20.0)"
    assert repr(eqxrl.make_env(heavy.raw)) == "<CartPole>"
    assert (repr(Match()), repr(Match(prize=2))) == ("<Match>", "<Match prize=2.0>")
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
