import json

import pytest

import eqxrl
from eqxrl import recipes
from eqxrl.agent import describe_agent
from eqxrl.cli.main import AGENTS
from eqxrl.report.progress import describe_networks
from tests.helpers import request

ENV = "Acrobot-v1"
EVERY_RECIPE = [(agent, env) for agent in AGENTS for env in recipes.recipes_of(agent)]


def settings(*words):
    """Each config's settings, as the command line would train them."""
    return [variant.settings for variant in request(eqxrl.PPO, *words).variants]


def recipe_names(*words):
    return [variant.recipe for variant in request(eqxrl.PPO, *words).variants]


@pytest.mark.parametrize(("agent", "env"), [x for x in EVERY_RECIPE if "/" not in x[1]])
def test_python_and_the_command_line_get_the_same_recipe(agent, env, capsys):
    typed = request(agent, f"env={env.upper()}").agent
    asked_for = agent(env, **eqxrl.load_recipe(agent, env.lower()))
    assert describe_agent(typed) == describe_agent(asked_for) != describe_agent(agent(env))
    assert f"Recipe for {env}" in capsys.readouterr().err


@pytest.mark.parametrize("agent", [eqxrl.PPO, eqxrl.DQN, eqxrl.PQN])
def test_one_recipe_covers_a_suite(agent):
    assert eqxrl.load_recipe(agent, "Atari/Pong")["network"] == "nature"
    assert recipes.recipe_name_for(agent, "atari/Breakout") == "atari/*"
    assert recipes.recipe_name_for(agent, "Pong-misc") is None


def test_a_recipe_s_switch_gives_way_to_a_setting_that_it_would_leave_idle():
    agent = request(eqxrl.TQC, "anneal_lr=false").agent
    assert (agent.lr_schedule, agent.num_quantiles) == (None, 10)


@pytest.mark.parametrize(
    ("agent", "switch", "others"),
    [
        (eqxrl.DQN, "noisy", []),
        (eqxrl.DQN, "noisy", ["env=CartPole-v1,Acrobot-v1"]),
        (eqxrl.Rainbow, "noisy", []),
        (eqxrl.Rainbow, "distributional", []),
        (eqxrl.C51, "anneal_lr", []),
    ],
)
@pytest.mark.parametrize("values", [("true", "false"), ("false", "true")])
def test_each_arm_of_an_ablation_is_what_it_would_be_alone(agent, switch, others, values):
    def arms(*values):
        variants = request(agent, f"{switch}={','.join(values)}", *others).variants
        return [variant.settings for variant in variants]

    assert arms(*values) == [*arms(values[0]), *arms(values[1])]


def test_a_given_setting_goes_to_the_arms_that_use_it_and_comes_back_from_the_record(tmp_path):
    file, parts = tmp_path / "ablation.json", ["noisy", "distributional", "double"]
    file.write_text(json.dumps({"recipe": "auto", "sweep": [{x: False} for x in parts]}))
    asked = request(eqxrl.Rainbow, f"config={file}", "epsilon_start=0.5", "v_max=20")
    found = [
        (x.agent.epsilon_start, x.agent.epsilon_anneal_time, x.agent.v_max) for x in asked.variants
    ]
    assert found == [(0.5, 10_000, 20), (1, 250_000, None), (1, 250_000, 20)]
    assert [x.config for x in asked.variants] == [{x: False} for x in parts]

    file.write_text(json.dumps(asked.settings()))
    again = request(eqxrl.Rainbow, f"config={file}")
    assert again.settings() == asked.settings()
    assert [x.settings for x in again.variants] == [x.settings for x in asked.variants]
    with pytest.raises(eqxrl.InputError, match="no effect with noisy=true"):
        request(eqxrl.Rainbow, "epsilon_start=0.5", "double=true,false")


def test_no_shipped_recipe_is_dropped_as_unfit():
    for agent in AGENTS:
        assert recipes.recipes_of(agent).keys() == recipes.read_recipes(agent).keys()


def test_what_is_given_wins_and_a_config_takes_the_recipe_s_place(tmp_path, capsys):
    [tuned], defaults = settings(f"env={ENV}"), describe_agent(eqxrl.PPO(ENV))
    assert settings(f"env={ENV}", "lr=0.5") == [tuned | {"lr": 0.5}]
    assert settings(f"env={ENV}", "lr=0.5,0.25") == [tuned | {"lr": x} for x in (0.5, 0.25)]
    file = tmp_path / "mine.yaml"
    file.write_text(f"env: {ENV}\nlr: 0.5")
    assert settings(f"config={file}", f"recipe={ENV}") == [tuned | {"lr": 0.5}]
    capsys.readouterr()
    assert settings(f"config={file}") == [defaults | {"lr": 0.5}]
    assert "add recipe=auto" in capsys.readouterr().err
    file.write_text(json.dumps(tuned))
    assert settings(f"config={file}") == [tuned]
    assert settings(f"env={ENV}", "recipe=None") == [defaults]
    assert capsys.readouterr().err == ""


@pytest.mark.parametrize("envs", [[ENV], [ENV, "Catch-bsuite", "Pendulum-v1"]])
def test_each_listed_config_is_the_recipe_with_its_own_changes(envs, tmp_path):
    changes = [{"lr": 0.5}, {"gamma": 0.5}, {"normalize_reward": False}]
    file = tmp_path / "ablation.json"
    file.write_text(json.dumps({"recipe": "auto", "sweep": changes}))
    tuned = [each for env in envs for each in settings(f"env={env}")]
    expected = [each | change for change in changes for each in tuned]
    assert settings(f"config={file}", f"env={','.join(envs)}") == expected


def test_a_variant_is_tuned_as_its_baseline_is_and_recipes_are_plain_data():
    class Variant(eqxrl.PPO):
        pass

    recipe = eqxrl.load_recipe(eqxrl.PPO, "Pendulum-v1")
    assert eqxrl.load_recipe(Variant, "Pendulum-v1") == recipe == json.loads(json.dumps(recipe))


def test_each_env_of_a_sweep_gets_its_own(capsys):
    envs = [ENV, "Catch-bsuite", "Pendulum-v1"]
    alone = [each for env in envs for each in settings(f"env={env}", "gamma=0.5")]
    assert settings(f"env={','.join(envs)}", "gamma=0.5") == alone
    assert "General recipe for Catch-bsuite" in capsys.readouterr().err
    search = request(eqxrl.PPO, f"env={','.join(envs)}", "lr=uniform(0.1,1)", "trials=2")
    assert (len(search.variants), search.options.winner_seeds) == (6, 5)


def test_a_missing_recipe_is_named():
    with pytest.raises(eqxrl.InputError, match=f"recipe of PPO 'acrobot'. Did you mean '{ENV}'"):
        request(eqxrl.PPO, "recipe=acrobot")
    with pytest.raises(eqxrl.InputError, match="takes an agent's class and an env"):
        eqxrl.load_recipe("ppo", ENV)


@pytest.mark.slow
def test_a_run_records_its_recipe_through_a_resume(command, tmp_path):
    small = "total_timesteps=64 num_envs=2 num_steps=16 hidden_sizes=[] eval_episodes=0"
    (tmp_path / "snapshots").touch()  # so that it stops short of finishing
    small += " snapshots=1"
    status, _, err = command(f"ppo env=cartpole-v1,Catch-bsuite {small} out={tmp_path}")
    assert (status, "Network: mlp, no memory, hidden sizes [], tanh\n" in err) == (1, True)
    (tmp_path / "snapshots").unlink()
    assert command(f"resume {tmp_path}")[0] == 0
    assert json.loads((tmp_path / "summary.json").read_text())["recipe"] == [
        "CartPole-v1",
        "general",
    ]
    assert [run.recipe for run in eqxrl.load_runs(tmp_path)] == ["CartPole-v1", "general"]
    for words, name in {"recipe=none": None, f"recipe={ENV.lower()}": ENV}.items():
        assert recipe_names(words) == [name]


def test_the_network_is_described_with_what_its_settings_imply():
    def described(*words):
        return describe_networks(settings("recipe=none", *words))

    assert described() == "Network: mlp, no memory, hidden sizes [64,64], tanh"
    assert described("memory=gru").startswith("Network: mlp, gru memory of 128, hidden sizes")
    assert described("hidden_sizes=[1],[2],[3],[4],[5]").endswith("[3], tanh; and 2 more")
    assert describe_networks([{"network": "<mine>"}]) == "Network: <mine>"


def test_each_trial_has_a_recipe_s_name_though_rounding_merges_some():
    words = ["env_params.max_steps_in_episode=uniform(5,7)", "trials=16"]
    assert recipe_names(*words) == ["CartPole-v1"] * 3
    assert len(settings(*words)) == 3


def test_a_recipe_that_does_not_fit_gives_way_unless_it_was_asked_for(capsys):
    short = [f"env={ENV}", "total_timesteps=512"]
    assert settings(*short) == settings(*short, "recipe=none")
    assert "The recipe does not fit your settings" in capsys.readouterr().err
    assert recipe_names(*short) == [None]
    for words in (["recipe=auto"], ["lr=-1"]):
        with pytest.raises(eqxrl.InputError):
            settings(*short, *words)


def test_the_list_shows_the_recipe_of_a_family(command):
    assert "recipe of pqn: " in command("list atari/Pong")[1]
