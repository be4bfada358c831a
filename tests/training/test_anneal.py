"""`anneal`: the values of each iteration, of policies and of evaluations, and what is refused."""

import dataclasses
import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import eqxrl
from eqxrl import blocks
from eqxrl.experiments.sweep import describe_sweep, expand, make_variants
from eqxrl.ranking import rank
from eqxrl.report.methods import by_task
from eqxrl.storage.locks import write_config
from tests.helpers import (
    KEY,
    SMALL_AGENTS,
    assert_identical,
    assert_same_runs,
    compilations,
    differ,
    request,
)
from tests.toy_envs import Match


class Paid(Match):
    """Every step pays `prize`, so a return shows the value that the env had."""

    def step(self, state, action, key):
        return super().step(state, state, key)


class Probe(eqxrl.AbstractAgent):
    """An agent of a user's, with no word of `anneal`. It reports its `rate`, and sums it."""

    total_timesteps: int = 8
    rate: float = eqxrl.setting(1.0, "Any float.", above=0, at_most=10)
    first_sum: float = 0.0

    steps_per_iteration = 1

    def init(self, key):
        return blocks.EnvBatch.reset(self.env, key, 1), self.first_sum

    def step(self, state, iteration, key):
        envs, total = state
        randomness = jax.tree.map(lambda x: x[0], envs.draw_randomness(self.env, key, 1))
        envs, _, episodes = envs.step(self.env, jnp.zeros(1, int), randomness)
        episodes = jax.tree.map(lambda x: x[None], episodes)
        metrics = {"rate": self.rate, "sum": total + self.rate}
        return (envs, metrics["sum"]), eqxrl.Report(episodes, metrics)

    def policy(self, state):
        spaces = self.env.observation_space, self.env.action_space
        network = eqxrl.nn.QNetwork(*spaces, key=KEY, hidden_sizes=())
        return eqxrl.Policy(network, *spaces, exploration=self.rate / 10)


AGENT = Probe(Paid(), anneal={"rate": 5, "env_params.prize": 9})
RATES, PRIZES = 1 + np.arange(8) / 2, 1 + np.arange(8)
OPTIONS = {"eval_episodes": 2, "eval_points": 2, "snapshots": 2, "keep_state": True}


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    folder = tmp_path_factory.mktemp("whole")
    return eqxrl.run(AGENT, out=folder, **OPTIONS), folder


def test_each_iteration_gets_its_point_on_the_line(whole):
    trained, run = eqxrl.train(AGENT, KEY), whole[0][0, 0]
    for result in (trained, run):
        np.testing.assert_array_equal(result.metrics["rate"], RATES)
        np.testing.assert_array_equal(result.metrics["episode_return"], PRIZES)
        assert result.policy.exploration == 0.5


def test_a_policy_on_the_way_has_the_values_of_its_time_and_is_scored_at_the_end_s(whole):
    run = eqxrl.load_runs(whole[1])[0, 0]
    assert run.snapshots[4].exploration == run.best_policy.exploration == np.float32(0.3)
    assert list(run.metrics["eval_return"][[3, 7]]) == [9, 9]
    assert run.eval_return == run.best_eval_return == 9
    assert run.settings["anneal"] == {"env_params.prize": 9, "rate": 5}
    assert (run.settings["rate"], run.settings["env_params"]["prize"]) == (1, 1)


def test_pieces_continue_the_line():
    first = eqxrl.train(AGENT, KEY, piece=0, pieces=2)
    second = eqxrl.train(AGENT, KEY, piece=1, pieces=2, state=first)
    np.testing.assert_array_equal(second.metrics["episode_return"], PRIZES[4:])
    assert (first.policy.exploration, second.policy.exploration) == (np.float32(0.3), 0.5)


def test_other_end_values_compile_nothing_and_can_be_vmapped():
    eqxrl.train(AGENT, KEY)
    with compilations() as seen:
        other = Probe(Paid(), anneal={"env_params": {"PRIZE": 2}, "rate": "0"})
        rates = eqxrl.train(other, KEY).metrics["rate"]
    assert seen == []
    np.testing.assert_array_equal(rates, 1 - np.arange(8) / 8)  # never the 0 that is not allowed
    assert hash(other) == hash(dataclasses.replace(other))

    def last_return(end):
        agent = Probe(Paid(), anneal={"env_params.prize": end})
        return eqxrl.train(agent, KEY).metrics["episode_return"][-1]

    assert list(jax.jit(jax.vmap(last_return))(jnp.array([1.0, 9.0]))) == [1, 8]


def interrupt(chunk):
    raise KeyboardInterrupt


def test_it_resumes_bit_for_bit_and_only_with_its_own_end_values(whole, tmp_path):
    with pytest.raises(KeyboardInterrupt):
        eqxrl.run(AGENT, out=tmp_path, **OPTIONS, callback=interrupt)
    for ends in ({"rate": 4, "env_params.prize": 9}, {"rate": 5}, None):
        with pytest.raises(eqxrl.InputError, match="begun with anneal"):
            eqxrl.run(Probe(Paid(), anneal=ends), out=tmp_path, resume=True, **OPTIONS)
    assert_same_runs(eqxrl.run(AGENT, out=tmp_path, resume=True, **OPTIONS), whole[0])

    longer = dataclasses.replace(AGENT, total_timesteps=16)
    rates = eqxrl.run(longer, out=tmp_path, resume=True, **OPTIONS)[0, 0].metrics["rate"]
    np.testing.assert_array_equal(rates, [*RATES, *(3 + np.arange(8) / 4)])


def test_a_resume_cannot_add_an_end_value(tmp_path):
    eqxrl.run(Probe(Paid(), anneal={"rate": 5}), out=tmp_path, eval_episodes=0)
    options = {"out": tmp_path, "resume": True, "eval_episodes": 0}
    with pytest.raises(eqxrl.InputError, match="begun with anneal"):
        eqxrl.run(AGENT, **options)
    summary = json.loads((tmp_path / "summary.json").read_text())
    del summary["settings"]["anneal"]
    (tmp_path / "summary.json").write_text(json.dumps(summary))
    with pytest.raises(eqxrl.InputError, match="begun before anneal was a setting"):
        eqxrl.run(AGENT, **options)


def test_seeds_from_before_the_setting_join_those_that_leave_it_off(whole):
    run = whole[0][0, 0]
    earlier = {name: value for name, value in run.settings.items() if name != "anneal"}
    old = dataclasses.replace(run, settings=earlier)
    new = dataclasses.replace(run, settings=earlier | {"anneal": None}, seed=1)
    [methods] = by_task([("a", eqxrl.Runs("probe", [{}], [x])) for x in (old, new)]).values()
    assert [run.seed for run in methods["a"]] == [0, 1]


def test_a_sweep_compiles_once_and_tasks_are_told_apart_by_where_they_end():
    sweep = {"anneal.env_params.prize": [5, 9], "env_params.prize": [1, 2]}
    with compilations() as seen:
        runs = eqxrl.run(AGENT, sweep=sweep, eval_points=1, eval_episodes=2, block_width=4)
    assert sum("_advance" in str(name) for name in seen) == 1
    assert [run.eval_return for run in runs] == [5, 5, 9, 9]
    assert list(map(sorted, rank(runs))) == [[0, 1], [2, 3]]
    tasks = by_task([("", runs)])
    assert [task.split()[-1] for task in tasks] == ["prize=5.0", "prize=9.0"]
    assert {tuple(x) for x in tasks.values()} == {("env_params.prize=1.0", "env_params.prize=2.0")}
    assert set(runs.to_frame()["anneal.env_params.prize"]) == {5, 9}


@pytest.mark.slow
def test_a_population_tunes_where_the_line_starts():
    agent = Probe(Paid(), anneal={"rate": 5})
    runs = eqxrl.run(agent, sweep={"rate": [1, 3]}, pbt_rounds=2, block_width=2)
    np.testing.assert_array_equal(runs[1, 0].metrics["rate"], 3 + np.arange(8) / 4)
    with pytest.raises(eqxrl.InputError, match=r"these differ in anneal\.rate"):
        eqxrl.run(agent, sweep={"anneal.rate": [1, 3]}, pbt_rounds=2)


@pytest.mark.parametrize(
    "sweep",
    [
        {"anneal.ent_coef": [None, 0.5]},
        {"anneal.ENT_COEF": "null,0.5"},
        {"anneal": {"ent_coef": [None, 0.5]}},
        {"anneal": [{"lr": 0}, {"lr": 0, "ent_coef": 0.5}]},
        [{"anneal": {"ent_coef": None}}, {"anneal": {"ent_coef": 0.5}}],
    ],
)
def test_a_sweep_changes_or_drops_an_end_value(sweep):
    agent = eqxrl.PPO("CartPole-v1", anneal={"lr": 0, "ent_coef": 0})
    variants = make_variants(agent, expand(sweep, agent, None, 0, 1))
    assert [each.agent.anneal for each in variants] == [{"lr": 0}, {"lr": 0, "ent_coef": 0.5}]
    assert [each.config["anneal.ent_coef"] for each in variants] == [None, 0.5]


@pytest.mark.parametrize(
    "words",
    [
        "ppo anneal.ent_coef=0 ANNEAL.env_params.Gravity=12",
        "ppo anneal.ent_coef=null,0 anneal.gamma=0.9",
        "ppo anneal.ent_coef=0.1,0.2",
        "ppo anneal.env_params.gravity=uniform(5,15) trials=3",
        "ppo env=CartPole-v1,Pendulum-v1 anneal.lr=0",
        "dqn munchausen=false,true anneal.munchausen_alpha=0",
        "dqn munchausen=true,false anneal.munchausen_alpha=0",
    ],
)
def test_a_run_s_own_record_gives_its_end_values_back(words, tmp_path):
    name, *words = words.split()
    asked = request(getattr(eqxrl, name.upper()), *words)
    record = describe_sweep(asked.agent, asked.variants)
    write_config(tmp_path, record)
    again = request(type(asked.agent), f"config={tmp_path / 'config.yaml'}")
    assert [each.settings for each in again.variants] == [each.settings for each in asked.variants]
    assert describe_sweep(again.agent, again.variants) == record
    assert any(each.agent.anneal for each in again.variants)


def test_the_command_line_wins_over_a_file_s_end_values(tmp_path):
    path = tmp_path / "file"
    path.write_text("env: Pendulum-v1\nanneal:\n  ent_coef: 0\n  env_params:\n    g: 12")

    def ends(*words):
        return request(eqxrl.PPO, f"config={path}", *words).agent.anneal

    assert ends("anneal.gamma=1") == {"ent_coef": 0, "env_params.g": 12, "gamma": 1}
    assert ends("anneal.ent_coef=null", "anneal.env_params.g=5") == {"env_params.g": 5}
    assert ends("env=CartPole-v1") == {"ent_coef": 0}
    assert ends("anneal=null") is None
    eval_env = request(eqxrl.PPO, f"config={path}", "eval_env_params.m=2").eval_env
    assert (eval_env.params["g"], eval_env.params["m"]) == (12, 2)


def test_a_recipe_s_schedule_gives_way():
    assert request(eqxrl.SAC, "env=CartPole-v1").agent.lr_schedule == "linear"
    assert request(eqxrl.SAC, "env=CartPole-v1", "anneal.lr=1e-5").agent.lr_schedule is None


@pytest.mark.parametrize(
    ("words", "phrase"),
    [
        ("ppo anneal.num_envs=8", "anneal.num_envs: num_envs is no single float"),
        ("ppo anneal.clip_value=0", "so it cannot move. These can: lr, gamma"),
        ("ppo anneal.entropy_coef=0", "Did you mean 'ent_coef'?"),
        ("ppo anneal.ent_coef=x", "anneal.ent_coef=x: must be a finite number"),
        ("ppo anneal.max_grad_norm=inf", "anneal.max_grad_norm=inf: must be a finite number"),
        ("ppo anneal.gamma=1.5", "anneal.gamma=1.5: at the end of the run, gamma=1.5: must be"),
        ("ppo anneal.target_kl=0.1", "target_kl=null is no finite number to start from"),
        ("ppo anneal=true", "anneal=true: must be null, or end values as in anneal.ent_coef=0"),
        ("sac anneal.max_grad_norm=1", "max_grad_norm=inf is no finite number to start from"),
        ("c51 v_min=0 v_max=9 anneal.v_min=10", "v_min"),
        ("dqn anneal.munchausen_tau=1", "would have no effect with munchausen=false"),
        ("ppo anneal.env_params.masscart=2", "never reads masscart"),
        ("ppo anneal.env_params.max_steps_in_episode=9", "so it cannot move. These can: gravity"),
        ("ppo randomize.gravity=uniform(5,9) anneal.env_params.gravity=9", "each episode draws"),
        ("ppo env=gymnasium/Pendulum-v1 anneal.env_params.g=12", "is fixed when gymnasium/"),
    ],
)
def test_a_bad_end_value_is_refused_by_name(words, phrase, command, tmp_path):
    status, _, err = command(f"{words} out={tmp_path / 'run'}")
    assert (status, phrase in err) == (2, True), err
    assert not (tmp_path / "run").exists()


def test_a_value_that_is_read_only_at_the_start_is_refused():
    agent = Probe(Paid(), anneal={"first_sum": 1, "rate": 2})
    for train in (lambda: eqxrl.train(agent, KEY), lambda: eqxrl.run(agent)):
        with pytest.raises(eqxrl.InputError, match=r"anneal\.first_sum: would have no effect"):
            train()


@pytest.mark.slow
def test_a_parameter_moves_beside_one_that_is_randomised():
    env = eqxrl.randomize(Paid(), offset="uniform(0,1)")
    result = eqxrl.train(Probe(env, anneal={"env_params.prize": 9}), KEY)
    np.testing.assert_array_equal(result.metrics["episode_return"], PRIZES)


def test_an_agent_may_have_its_own_setting_of_that_name():
    class Own(Probe):
        anneal: bool = True

    assert request(Own, "anneal=false").agent.anneal is False
    configs = expand({"anneal": [True, False]}, agent := Own(Paid()), None, 0, 1)
    assert [each.config for each in make_variants(agent, configs)] == configs


def test_an_agent_s_own_constructor_need_not_take_it():
    class Own(Probe):
        def __init__(self, env, total_timesteps=8, rate=1.0, first_sum=0.0):
            self.env, self.total_timesteps = env, total_timesteps
            self.rate, self.first_sum = rate, first_sum

    variants = make_variants(Own(Paid()), [{"rate": 2}, {"rate": 3}])
    assert [(x.agent.rate, x.agent.anneal) for x in variants] == [(2, None), (3, None)]


def test_compare_picks_by_an_end_value_and_says_where_a_parameter_began(whole, command, tmp_path):
    status, out, _ = command(f"compare {whole[1]}:anneal.rate=5 out={tmp_path / 'a.csv'}")
    assert status == 0
    assert "prize=9.0. Each run has 8 steps, with prize annealed from 1.0." in out
    assert "prize=9.0, with prize annealed from 1.0" in (tmp_path / "a.csv").read_text()


@pytest.mark.slow
def test_an_annealed_rate_takes_the_place_of_anneal_lr():
    def weights(**settings):
        agent = SMALL_AGENTS["ppo"](Match(), total_timesteps=512, **settings)
        return jax.tree.leaves(eqxrl.train(agent, KEY).policy)

    for ours, usual in zip(weights(anneal={"lr": 0}), weights(), strict=True):
        np.testing.assert_allclose(ours, usual, atol=1e-5)
    assert differ(weights(anneal={"lr": 0.01}), weights())


@pytest.mark.slow
def test_the_commands_train_resume_and_evaluate_it(command, tmp_path):
    words = "dqn recipe=none total_timesteps=2000 buffer_size=500 hidden_sizes=[8] eval_episodes=4"
    words += " anneal.gamma=0.5,0.9 anneal.env_params.x_threshold=0"
    assert command(f"{words} out={tmp_path / 'whole'}")[0] == 0
    whole = eqxrl.load_runs(tmp_path / "whole")
    assert [run.eval_return for run in whole] == [0, 0]  # no cart is within that threshold
    assert differ(whole[0, 0].policy, whole[1, 0].policy)
    assert command(f"evaluate {tmp_path / 'whole'} episodes=4")[1].split()[-4:] == ["0"] * 4

    agent = request(eqxrl.DQN, *words.split()[1:]).agent
    options = {"sweep": {"anneal.gamma": [0.5, 0.9]}, "eval_episodes": 4, "callback": interrupt}
    with pytest.raises(KeyboardInterrupt):
        eqxrl.run(agent, out=tmp_path / "cut", **options)
    assert command(f"resume {tmp_path / 'cut'}")[0] == 0
    for one, other in zip(eqxrl.load_runs(tmp_path / "cut"), whole, strict=True):
        assert_identical((one.policy, one.metrics), (other.policy, other.metrics))
