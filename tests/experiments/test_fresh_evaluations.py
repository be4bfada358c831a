"""What was chosen by its score is reported by other episodes than those that chose it."""

import dataclasses
import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import eqxrl
from eqxrl.ranking import best_of_each_seed
from eqxrl.report.tables import print_results
from tests.toy_envs import Match

SMALL = functools.partial(
    eqxrl.PPO, num_envs=1, num_steps=2, num_minibatches=1, update_epochs=1, hidden_sizes=(2,)
)
SEEDS = 40
NOISE = 3 / np.sqrt(SEEDS)  # three standard errors of a mean of one episode for each seed


class Lottery(eqxrl.AbstractEnv):
    """Pays a standard normal number, which any change of the action draws anew."""

    action_space = eqxrl.Box(-100, 100, ())

    def reset(self, key):
        return jnp.ones(1), ()

    def step(self, state, action, key):
        ticket = jax.random.fold_in(key, action.astype(jnp.float32).view(jnp.uint32))
        return eqxrl.EnvStep(jnp.ones(1), (), jax.random.normal(ticket), True, False)


AGENT = SMALL(Lottery(), total_timesteps=20)


@pytest.mark.parametrize("evaluation", [{}, {"eval_points": 2}, {"eval_episodes": 0}], ids=str)
def test_the_best_member_gains_nothing_from_luck(evaluation, tmp_path):
    options = {"seeds": SEEDS, "block_width": 8 * SEEDS, "eval_episodes": 1} | evaluation
    sweep = {"lr": np.linspace(0.01, 0.02, 8).tolist()}
    runs = eqxrl.run(AGENT, sweep=sweep, pbt_rounds=2, out=tmp_path, **options)
    best = best_of_each_seed(runs)
    assert abs(np.mean([run.last_tenth() for run in best])) < NOISE
    [scores] = eqxrl.compare({"a": tmp_path}).scores["a best member"].values()
    assert abs(np.mean(scores)) < NOISE
    if options["eval_episodes"]:
        assert scores == [run.eval_return for run in best]
        assert np.mean([run.metrics["pbt_selection_return"][-1] for run in best]) > 1
    if "eval_points" in options:
        assert abs(np.mean([run.last_tenth("eval_return") for run in best])) < NOISE


def test_the_best_snapshot_gains_nothing_from_luck(capsys):
    runs = eqxrl.run(AGENT, seeds=SEEDS, block_width=SEEDS, eval_points=10, eval_episodes=1)
    assert np.mean([np.max(run.metrics["eval_return"]) for run in runs]) > 1
    fresh = [run.best_eval_return for run in runs]
    assert abs(np.mean(fresh)) < NOISE
    print_results("PPO", runs)
    out = capsys.readouterr().out
    shown = re.search(r"best snapshot, on new episodes.*\] +(\S+) \[", out, re.S)
    assert float(shown[1]) == pytest.approx(eqxrl.stats.iqm(fresh), abs=1e-3)


class Dial(Lottery):
    """Pays the action, with no luck in it."""

    def step(self, state, action, key):
        return eqxrl.EnvStep(jnp.ones(1), (), action, True, False)


class Contrary(Dial):
    def step(self, state, action, key):
        return super().step(state, -action, key)


def test_it_is_the_best_snapshot_that_plays_anew_and_an_extension_keeps_its_score(tmp_path):
    """Training makes these policies worse on the `eval_env`, so the best is an early one."""
    agent = SMALL(Dial(), total_timesteps=256, num_steps=32, lr=0.05, anneal_lr=False)
    options = {"eval_env": Contrary(), "eval_points": 4, "eval_episodes": 1, "out": tmp_path}
    [first] = eqxrl.run(agent, keep_state=True, **options)
    highest = np.nanmax(first.metrics["eval_return"])
    assert first.best_eval_return == pytest.approx(highest)
    assert highest > first.eval_return + 0.1
    [later] = eqxrl.run(dataclasses.replace(agent, total_timesteps=512), resume=True, **options)
    assert later.best_eval_return == first.best_eval_return


class Scaled(eqxrl.PPO):
    first_scale: float = 1.0

    def init(self, key):
        state = super().init(key)
        network = jax.tree.map(lambda leaf: leaf * self.first_scale, state.learner.network)
        return state._replace(learner=state.learner.with_network(network))


@pytest.mark.parametrize(
    ("agent", "name"),
    [
        (AGENT, "initial_std"),
        (eqxrl.SAC(Dial(), total_timesteps=20_000, hidden_sizes=(2,)), "initial_temperature"),
        (Scaled(Match(), total_timesteps=20, **SMALL.keywords), "first_scale"),
    ],
    ids=["ppo", "sac", "own"],
)
def test_a_population_cannot_tune_what_only_the_start_reads(agent, name, tmp_path):
    sweep = {"lr": [1e-3, 1e-2], name: [0.5, 2.0]}
    with pytest.raises(eqxrl.InputError, match=f"{name} is read only at the start"):
        eqxrl.run(agent, sweep=sweep, pbt_rounds=2, out=tmp_path / "new")
    assert not (tmp_path / "new").exists()
