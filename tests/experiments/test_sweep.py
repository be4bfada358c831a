"""Grids, lists and searches, in Python and as typed."""

import csv
import re
import shutil

import numpy as np
import pytest
import scipy.stats
from omegaconf import OmegaConf

import eqxrl
from eqxrl.experiments.request import RunOptions
from eqxrl.experiments.sweep import describe_sweep, expand, make_variants
from eqxrl.ranking import rank
from eqxrl.results import config_labels
from eqxrl.storage.locks import write_config
from tests.helpers import (
    SMALL_AGENTS,
    assert_identical,
    assert_same_runs,
    compilations,
    request,
)
from tests.toy_envs import Match

AGENT = SMALL_AGENTS["dqn"](Match(), total_timesteps=4000, epsilon_anneal_time=1000)
GRID = {"LR": [1e-7, 1e-2], "env_params.prize": [1, 2, 3]}


def programs(seen):
    return sum("_advance" in str(name) for name in seen)


@pytest.fixture(scope="module")
def grid(tmp_path_factory):
    folder = tmp_path_factory.mktemp("grid")
    with compilations() as seen:
        runs = eqxrl.run(AGENT, seeds=2, sweep=GRID, out=folder, block_width=5)
    return runs, folder, seen


def test_a_grid_of_floats_compiles_once_and_every_axis_has_its_effect(grid):
    runs, folder, seen = grid
    assert programs(seen) == 1
    assert runs.configs[:2] == [{"lr": 1e-7, "env_params.prize": x} for x in (1, 2)]
    assert len({run.metrics["loss"].tobytes() for run in runs}) == 12
    assert [runs[config, 1].eval_return for config in (3, 4, 5)] == [1, 2, 3]
    assert runs[4, 0].settings["env_params"]["prize"] == 2
    assert_same_runs(eqxrl.load_runs(folder), runs)


def test_a_seed_that_diverges_harms_no_other_and_is_counted(grid, command, tmp_path):
    scales = {1: 1, 2: 3e38, 3: 1}  # by prize
    sweep = [x | {"reward_scale": scales[x["env_params.prize"]]} for x in grid[0].configs]
    runs = eqxrl.run(AGENT, seeds=2, sweep=sweep, out=tmp_path, block_width=5)
    for run, clean in zip(runs, grid[0], strict=True):
        assert run.status == ("diverged" if run.config % 3 == 1 else "finished")
        if run.status == "finished":
            assert_identical((run.policy, run.metrics), (clean.policy, clean.metrics))
    for line in (f"resume {tmp_path}", f"compare {tmp_path} out={tmp_path / 'a.png'}"):
        assert command(line)[1].count("(2 diverged)") == 2


def test_evaluating_as_it_trains_changes_no_result(grid, tmp_path):
    chunks = []
    runs = eqxrl.run(
        AGENT,
        seeds=2,
        sweep=GRID,
        out=tmp_path,
        block_width=5,
        eval_points=3,
        eval_env=Match(prize=10),
        callback=chunks.append,
    )
    for run, plain in zip(eqxrl.load_runs(tmp_path), grid[0], strict=True):
        scores = run.metrics.pop("eval_return")
        assert_identical((run.policy, run.metrics), (plain.policy, plain.metrics))
        assert list(run.steps[~np.isnan(scores)]) == [1200, 2400, 4000]
        assert scores[-1] == run.eval_return
    assert runs[5, 0].eval_return == 10

    own = [chunk for chunk in chunks if (chunk.config, chunk.seed) == (5, 1)]
    assert own[0].label == "lr=0.01 env_params.prize=3.0"
    assert [chunk.last for chunk in own] == [False] * (len(own) - 1) + [True]
    for name, curve in runs[5, 1].metrics.items():
        np.testing.assert_array_equal(np.concatenate([x.metrics[name] for x in own]), curve)


def test_a_static_axis_compiles_once_per_value_and_an_idle_one_is_named(caplog, tmp_path):
    sweep = [{"total_timesteps": n, "epsilon_start": x} for n in (800, 1200) for x in (0.5, 1)]
    with compilations() as seen:
        runs = eqxrl.run(AGENT, sweep=sweep, seeds=[7], block_width=2)
    assert programs(seen) == 2
    assert [(run.seed, run.steps[-1]) for run in runs] == [(7, 800)] * 2 + [(7, 1200)] * 2
    assert "nothing reads it" not in caplog.text

    idle = {"env_params.gravity": [1, 2]}
    with pytest.raises(eqxrl.InputError, match=r"eval_episodes=1000000 needs at least .* GiB"):
        eqxrl.run(
            eqxrl.DQN("CartPole-v1", hidden_sizes=[10**6]),
            sweep=idle,
            eval_episodes=1e6,
            out=tmp_path,
        )


def test_a_search_ranks_its_trials_and_scores_the_winner_on_fresh_seeds(command, tmp_path):
    sweep = {"lr": scipy.stats.loguniform(1e-9, 0.03)}
    runs = eqxrl.run(AGENT, seeds=2, sweep=sweep, trials=8, out=tmp_path, block_width=1)
    assert runs.winner.seeds == [2, 3, 4, 5, 6]
    assert runs.winner.configs[0]["lr"] > 3e-4
    assert_same_runs(eqxrl.load_runs(tmp_path).winner, runs.winner)
    assert list(tmp_path.rglob("settings.png")) == [tmp_path / "settings.png"]
    trials, winner = command(f"resume {tmp_path}")[1].split("winner, on fresh seeds")
    ranked = re.findall(r"^lr=(\S+)", trials, re.MULTILINE)
    assert len(set(ranked)) == 8
    assert re.search(rf"^lr={ranked[0]} +5 +4,000 .* 1 \[1, 1\]", winner, re.MULTILINE)
    assert "An interval needs at least 5 seeds" in trials


def test_a_search_over_env_parameters_has_one_winner_on_one_eval_env():
    sweep = {"env_params.prize": "uniform(1,2)"}
    runs = eqxrl.run(AGENT, sweep=sweep, trials=2, winner_seeds=1, eval_env=Match(), eval_points=1)
    assert len(runs.winner.configs) == 1


def test_one_evaluation_that_is_not_finite_ranks_last_and_moves_no_other():
    def run(config, greedy, training):
        metrics = {"episodes": np.ones(1), "episode_return": np.array([training])}
        settings = {"env": "any", "env_params": {}}
        return eqxrl.Run(config, 0, settings, "finished", greedy, np.ones(1), metrics, None)

    runs = eqxrl.Runs("dqn", [{}] * 3, [run(0, 500, 1), run(1, 10, 2), run(2, None, 3)])
    assert rank(runs) == [[0, 1, 2]]


def test_a_search_from_a_saved_config_still_scores_its_winner(grid):
    assert "winner_seeds: null" in (grid[1] / "config.yaml").read_text()


def test_env_objects_are_told_apart_by_their_parameters():
    envs = [{"env": eqxrl.make_env("CartPole-v1", gravity=x)} for x in (5, 15)]
    configs = [each.config for each in make_variants(eqxrl.PPO("CartPole-v1"), envs)]
    assert config_labels(configs) == ["env_params.gravity=5.0", "env_params.gravity=15.0"]


def test_what_follows_from_the_env_is_in_no_label():
    configs = [{"env": env, "lr": lr, "tau": x} for env, lr in ("a1", "b2") for x in (0.5, 1)]
    assert config_labels(configs)[1:3] == ["env=a tau=1", "env=b tau=0.5"]


def configs_of(*words):
    asked = request(eqxrl.PPO, *words)
    return asked.agent, asked.variants


def test_trials_cover_their_range_evenly():
    _, variants = configs_of(
        "lr=loguniform(1e-4,1)", "num_steps=choice(8,16)", "update_epochs=uniform(1,9)", "trials=16"
    )
    decades = np.floor(np.log10([each.config["lr"] for each in variants]))
    assert list(np.unique(decades, return_counts=True)[1]) == [4] * 4
    assert sum(each.agent.num_steps == 8 for each in variants) == 8
    assert {each.agent.update_epochs for each in variants} <= set(range(1, 10))


def test_an_env_axis_keeps_the_parameters_and_implies_the_widths_anew():
    _, variants = configs_of(
        "env=cartpole-v1,Pendulum-v1", "env_params.max_steps_in_episode=9", "recipe=none"
    )
    assert [each.settings["hidden_sizes"] for each in variants] == [[64, 64], [256, 256]]
    assert {each.settings["env_params"]["max_steps_in_episode"] for each in variants} == {9}


@pytest.mark.parametrize(
    "words",
    [
        "lr=1e-4,1e-3 ++hidden_sizes=[8,8],[4] max_grad_norm=inf,1",
        "num_envs=3,6 num_minibatches=3",
        "lr=1e-4,1e-3 env=CartPole-v1,Pendulum-v1 env_params.max_steps_in_episode=200",
        "lr=loguniform(1e-4,1e-2) gamma=0.9,0.99 trials=3",
    ],
)
def test_a_sweep_s_own_record_gives_it_back(words, tmp_path):
    agent, variants = configs_of(*words.split())
    record = describe_sweep(agent, variants)
    write_config(tmp_path, record)
    again, found = configs_of(f"config={tmp_path / 'config.yaml'}")
    assert [each.settings for each in found] == [each.settings for each in variants]
    assert describe_sweep(again, found) == record


@pytest.mark.parametrize(
    "content",
    [
        "lr: [1e-4, 1e-3]\nhidden_sizes: [8]",
        "lr: 1e-4,1e-3\nhidden_sizes: [[8]]",
        "hidden_sizes: [8]\nsweep:\n  LR: [1e-4, 1e-3]",
        '{"sweep": [{"lr": 1e-4, "hidden_sizes": [8]}, {"lr": 1e-3, "hidden_sizes": [8]}]}',
    ],
)
def test_a_file_can_hold_a_sweep_and_the_command_line_wins(content, tmp_path):
    (path := tmp_path / "sweep").write_text(content)
    found = [(x.config["lr"], x.agent.hidden_sizes) for x in configs_of(f"config={path}")[1]]
    assert found == [(1e-4, (8,)), (1e-3, (8,))]
    found = [x.agent.hidden_sizes for x in configs_of(f"config={path}", "hidden_sizes=[2]")[1]]
    assert found == [(2,), (2,)]


def test_seeds_can_be_listed_as_in_hydra():
    assert request(eqxrl.PPO, "seed=1,42,123").options.seeds == (1, 42, 123)
    assert request(eqxrl.PPO, "seed=choice(1,42)").options.seeds == (1, 42)
    assert request(eqxrl.PPO, "seed=range(3)").options.seeds == (0, 1, 2)
    assert request(eqxrl.PPO, "seeds=range(3)").options.seeds == (0, 1, 2)


def configs_in_python(sweep, trials=None):
    agent = eqxrl.PPO("CartPole-v1")
    return [each.config for each in make_variants(agent, expand(sweep, agent, trials, 0, 1))]


@pytest.mark.parametrize(
    ("name", "text", "values"),
    [
        ("lr", "1e-3, 3e-4", [1e-3, 3e-4]),
        ("lr", "choice(1e-3,3e-4)", [1e-3, 3e-4]),
        ("hidden_sizes", "[64,64],[32]", [[64, 64], [32]]),
        ("hidden_sizes", "choice([64,64],[32])", [[64, 64], [32]]),
        ("activation", "tanh,relu", ["tanh", "relu"]),
        ("update_epochs", "range(1,4)", [1, 2, 3]),
        ("update_epochs", "range(8,2,-4)", [8, 4]),
        ("ent_coef", "range(2)", [0, 1]),
        ("gae_lambda", "range(0.7,1,0.1)", [0.7, 0.8, 0.9]),
        ("env_params.gravity", "range(5,16,5)", [5, 10, 15]),
    ],
)
def test_hydra_s_lists_mean_the_same_everywhere(name, text, values, tmp_path):
    expected = [{name: value} for value in values]
    assert configs_in_python({name: text}) == expected
    assert configs_in_python(OmegaConf.create({name: text})) == expected
    assert configs_in_python(OmegaConf.create({name: values})) == expected
    assert configs_in_python(OmegaConf.create(expected)) == expected
    (tmp_path / "top").write_text(f"{name}: '{text}'")
    (tmp_path / "under").write_text(f"sweep:\n  {name}: '{text}'")
    for word in (f"{name}={text}", *(f"config={path}" for path in tmp_path.iterdir())):
        assert [each.config for each in configs_of(word, "recipe=none")[1]] == expected


def test_a_hydra_config_gives_nested_axes_and_seeds():
    config = OmegaConf.create({"sweep": {"env_params": {"gravity": [5, 15]}}, "seeds": [1, 42]})
    assert configs_in_python(config.sweep) == [{"env_params.gravity": x} for x in (5, 15)]
    assert RunOptions(seeds=config.seeds).seeds == (1, 42)


def test_a_search_samples_a_range_and_crosses_a_comma_list():
    configs = configs_in_python({"gamma": "0.9,0.99", "update_epochs": "range(1,9)"}, trials=4)
    assert [config["gamma"] for config in configs] == [0.9] * 4 + [0.99] * 4
    assert sorted((config["update_epochs"] - 1) // 2 for config in configs[:4]) == [0, 1, 2, 3]


def test_a_decimal_comma_is_refused_in_python_too():
    with pytest.raises(eqxrl.InputError, match="not a decimal point"):
        configs_in_python({"ent_coef": "0,01"})


@pytest.mark.parametrize(
    ("words", "phrase"),
    [
        ("ent_coef=0,01", "not a decimal point. Write ent_coef=0.01."),
        ("gamma=0,99", "Write gamma=0.99, or for a sweep gamma=0.0,99"),
        ("lr=2,5e-4", "Write lr=2.5e-4"),
        ("total_timesteps=1,000,000", "not thousands. Write total_timesteps=1000000"),
        ("total_timesteps=524,288", "not thousands. Write total_timesteps=524288, or"),
        ("seed=1,42 seeds=8", "seeds would have no effect"),
        ("memory=s5 memory_size=1e6", "memory_size=1e6: must be"),
        ("num_envs=range(8,4)", "num_envs=range(8,4): must be range(stop)"),
        ("lr=range(0,1,0)", "from 1 to 100,000 values"),
        ("lr=range(0,1,1e-99)", "from 1 to 100,000 values"),
        ("lr=range(a,nan,1,2)", "must be range(stop)"),
        ("lr=1e-3,", "a comma lacks a value"),
        ("-m +lr=1e-3,0.001", "train lr=0.001 twice"),
        ("lr=1e-3,-1", "lr=-1: must be a positive"),
        ("lr=uniform(0.1,1)", "add trials=N"),
        ("trials=4", "no setting has a distribution"),
        ("lr=loguniform(0,1) trials=4", "two positive bounds"),
        ("lr=normal(0,1) trials=4", "Unknown distribution 'normal'"),
        ("lr=1,2,3 seeds=50000", "150,000 runs, and one sweep may have at most 100,000"),
        ("seeds=1e9", "at most 100,000"),
        ("seeds=[1,1]", "a seed twice"),
        ("num_steps=2e9 num_envs=1 total_timesteps=2e9", "One run needs at least"),
        ("hidden_sizes=[1e6,1e6]", "hidden_sizes=[1000000,1000000]"),
        ("eval_env=Acrobot-v1", "does not suit the policy"),
        ("coordinator_address=127.0.0.1:1", "must all be given"),
        ("cluster=slurm", "srun"),
    ],
)
def test_a_bad_sweep_is_refused_before_anything_is_written(words, phrase, command, tmp_path):
    status, _, err = command(f"ppo {words} out={tmp_path / 'run'}")
    assert status == 2
    assert phrase in err
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("size", ["1e12", "2e9"])
def test_a_buffer_that_cannot_fit_is_refused(size, command, tmp_path):
    status, _, err = command(f"dqn env=Asterix-MinAtar buffer_size={size} out={tmp_path}")
    assert status == 2
    assert "buffer_size=" in err


@pytest.mark.parametrize("sweep", [{"lr": 0.1}, {"lr": []}, [], "lr", {"seed": [1, 2]}, {"x": [1]}])
def test_a_bad_sweep_in_python(sweep):
    with pytest.raises(eqxrl.InputError, match="sweep"):
        eqxrl.run(AGENT, sweep=sweep)


def test_labels_stay_text(grid, command, tmp_path):
    name = "_$x^$ [red]=1,:smile:"
    shutil.copytree(grid[1], tmp_path / name)
    status, out, _ = command(f"compare '{tmp_path / name}' out={tmp_path / 'a.svg'}")
    assert status == 0
    assert f"{name} lr=0.01" in out
    assert f"{name} lr=0.01" in (tmp_path / "a.svg").read_text()
    _, *rows = csv.reader((grid[1] / "metrics.csv").read_text().splitlines())
    assert {row[0] for row in rows} == set("012345")  # a config is an index, never a formula


def test_a_search_gives_an_integer_parameter_of_the_env_integers():
    axes = {"env_params.max_steps_in_episode": "uniform(3,6)"}
    configs = expand(axes, eqxrl.PPO("CartPole-v1"), 16, 0, 1)
    assert sorted(x["env_params.max_steps_in_episode"] for x in configs) == [3, 4, 5, 6]
    axes = {"env": ["DeepSea-bsuite"], "env_params.SIZE": "loguniform(4,40)"}
    assert {type(x["env_params.size"]) for x in expand(axes, eqxrl.PPO, 4, 0, 1)} == {int}
    configs = expand({"env_params.gravity": "uniform(3,6)"}, eqxrl.PPO, 4, 0, 1, "CartPole-v1")
    assert all(x["env_params.gravity"] % 1 for x in configs)
