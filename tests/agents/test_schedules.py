"""A shorter run has a shorter warm-up and ε schedule, unless those were given."""

import dataclasses

import pytest

import eqxrl
from eqxrl.agent import built_in_agents
from eqxrl.experiments.sweep import with_schedules
from eqxrl.recipes import recipes_of
from tests.helpers import request
from tests.toy_envs import Match

TINY = {"hidden_sizes": (), "buffer_size": 100, "batch_size": 4}


def schedules(agent):
    return agent.learning_starts, agent.epsilon_anneal_time


def recorded(runs):
    return [(run.settings["learning_starts"], run.settings["epsilon_anneal_time"]) for run in runs]


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, (10_000, 250_000)),
        ({"total_timesteps": 5e6}, (10_000, 250_000)),
        ({"total_timesteps": 5e4}, (1000, 25_000)),
        ({"total_timesteps": 5e4, "learning_starts": 10_000}, (10_000, 25_000)),
        ({"total_timesteps": 5e4, "epsilon_anneal_time": 250_000}, (1000, 250_000)),
        ({"total_timesteps": 5e4, "noisy": True}, (1000, 250_000)),
    ],
)
def test_the_defaults_shrink_with_the_run(settings, expected):
    assert schedules(eqxrl.DQN(Match(), **settings)) == expected


def test_a_sweep_leaves_what_was_given_though_it_is_the_default():
    agent = eqxrl.DQN(Match(), learning_starts=10_000)
    configs = with_schedules(agent, [{"total_timesteps": 50_000}])
    assert configs == [{"total_timesteps": 50_000, "epsilon_anneal_time": 25_000}]


def test_a_fitted_schedule_does_not_stand_in_the_way_of_noisy_layers():
    agent = dataclasses.replace(eqxrl.DQN(Match(), total_timesteps=50_000), noisy=True)
    assert schedules(agent) == (1000, 250_000)


def test_a_subclass_s_own_constructor_decides_for_itself():
    class Eager(eqxrl.DQN):
        def __init__(self, env, **settings):
            super().__init__(env, learning_starts=5, **settings)

    assert Eager(Match(), total_timesteps=50_000).learning_starts == 5


def test_a_subclass_s_own_defaults_shrink_too():
    class Brief(eqxrl.SAC):
        total_timesteps: int = 2000
        learning_starts: int = 800

    assert [Brief(Match(), total_timesteps=x).learning_starts for x in (2000, 500)] == [800, 200]


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ("total_timesteps=1e4", [(200, 2000)]),
        ("total_timesteps=1e4 learning_starts=1000", [(1000, 2000)]),
        ("total_timesteps=1e4 recipe=none", [(200, 5000)]),
        ("total_timesteps=1e4,1e6", [(200, 2000), (1000, 10_000)]),
        ("total_timesteps=1e4 noisy=true,false", [(200, 250_000), (200, 2000)]),
        ("total_timesteps=1e4 env=CartPole-v1,Catch-bsuite", [(200, 2000), (100, 500)]),
    ],
)
def test_a_command_fits_its_recipe_to_each_config(words, expected):
    assert [schedules(x.agent) for x in request(eqxrl.DQN, *words.split()).variants] == expected


@pytest.mark.parametrize("agent", [x for x in built_in_agents() if x.shortened_with_run])
def test_a_recipe_means_the_same_in_python_and_in_a_command(agent):
    for env in recipes_of(agent):
        if "/" not in env:
            in_python = agent(env, **eqxrl.load_recipe(agent, env))
            assert repr(in_python) == repr(request(agent, f"env={env}").agent)


@pytest.mark.parametrize("given", [{"learning_starts": 1000}, {"training_interval": 1001}])
def test_a_run_with_no_update_is_refused(given):
    with pytest.raises(eqxrl.InputError, match=r"no update\. With learning_starts"):
        eqxrl.DQN(Match(), total_timesteps=1400, **given)
    eqxrl.DQN(Match(), total_timesteps=1500, **given)


@pytest.mark.slow
def test_a_sweep_over_the_length_fits_each_config_and_can_be_extended(tmp_path):
    def run(*lengths):
        agent, sweep = eqxrl.DQN(Match(), **TINY), {"total_timesteps": lengths}
        options = {"keep_state": True, "resume": True, "eval_episodes": 0}
        return eqxrl.run(agent, sweep=sweep, out=tmp_path / "run", **options)

    assert recorded(run(500, 1000)) == [(10, 250), (20, 500)]
    longer = run(1000, 1500)
    assert recorded(longer) == [(10, 250), (20, 500)]
    assert [each.steps[-1] for each in longer] == [1000, 1500]


def test_an_extension_keeps_the_schedules_that_the_run_began_with(tmp_path):
    def run(agent):
        return eqxrl.run(agent, out=tmp_path / "run", keep_state=True, resume=True, eval_episodes=0)

    longer = eqxrl.DQN(Match(), total_timesteps=1000, **TINY)
    assert recorded(run(eqxrl.DQN(Match(), total_timesteps=500, **TINY))) == [(10, 250)]
    with pytest.raises(eqxrl.InputError, match="learning_starts"):
        run(dataclasses.replace(longer, learning_starts=30))
    extended = run(longer)
    assert (recorded(extended), extended[0, 0].steps[-1]) == ([(10, 250)], 1000)
