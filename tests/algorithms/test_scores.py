"""The results page says what was measured."""

import json
import math

import pytest

import eqxrl
from algorithms import machine
from algorithms.reinforce.reinforce import Reinforce
from algorithms.scores import main, page, training
from algorithms.scores.experiments import EXPERIMENTS, Experiment
from eqxrl.agent import agent_name, describe_agent
from eqxrl.cli.main import AGENTS
from eqxrl.settings import defaults_of, plain
from eqxrl.storage.files import read_infinities, read_json, write_json
from tests.helpers import request, suites_may_warn


def test_the_page_is_that_of_the_committed_summaries():
    assert main.PAGE.read_text("utf-8") == page.results_page(machine.RESULTS)


@suites_may_warn
@pytest.mark.parametrize("name", EXPERIMENTS)
def test_each_score_is_of_today_s_command_and_recipe(name):
    if package := {"navix": "navix", "lunarlander": "Box2D", "hopper": "imageio"}.get(name):
        pytest.importorskip(package)
    words, paths = EXPERIMENTS[name].words, list(machine.RESULTS.glob(f"*/scores/{name}.json"))
    assert paths
    command, *typed = words.split()
    agent = request({agent_name(x): x for x in (*AGENTS, Reinforce)}[command], *typed).agent
    for path in paths:
        record = json.loads(path.read_bytes(), object_hook=read_infinities)
        assert record["words"] == words
        assert changed_since(record["rows"][0]["settings"], agent) == set()


def test_infinities_are_read_back_wherever_they_stand(tmp_path):
    record = {"format": 2, "norm": math.inf, "params": {"z": [0.7, math.inf], "y": [[-math.inf]]}}
    write_json(tmp_path / "record.json", record)
    assert read_json(tmp_path / "record.json") == record


def changed_since(stored, agent):
    """A setting that was added after the record has changed only if it is not at its default."""

    def differing(then, now, given, defaults):
        moved = {x for x in then if x != "env_params" and then[x] != now.get(x, ...)}
        added = now.keys() - then.keys()
        return moved | {x for x in added if given[x] != plain(defaults.get(x, ...))}

    now, given = describe_agent(agent), describe_agent(agent, implied=False)
    params = (
        stored["env_params"],
        now["env_params"],
        now["env_params"],
        eqxrl.make_env(agent.env.name).params,
    )
    return differing(stored, now, given, defaults_of(agent)) | differing(*params)


def test_a_score_outlives_a_new_setting_but_no_new_value():
    stored = describe_agent(eqxrl.PPO("CartPole-v1"))
    del stored["reward_scale"], stored["env_params"]["gravity"]
    assert changed_since(stored, eqxrl.PPO("CartPole-v1")) == set()
    other = eqxrl.PPO(eqxrl.make_env("CartPole-v1", gravity=1, length=1), lr=1, reward_scale=2)
    assert changed_since(stored, other) == {"gravity", "length", "lr", "reward_scale"}


@pytest.mark.slow
def test_a_row_shows_its_scores_and_an_old_run_is_no_new_measurement(tmp_path, monkeypatch):
    words = "ppo env=Catch-bsuite total_timesteps=1024 hidden_sizes=[4] seeds=2"
    toys = {"a": Experiment(words, "2 (Zoo)"), "b": Experiment(words, against_random=True)}
    monkeypatch.setattr(page, "SECTIONS", {"Toys": toys})
    for name, experiment in toys.items():
        training.train(experiment, tmp_path / name, tmp_path / f"cpu/scores/{name}.json")
    low, high = sorted(run.eval_return for run in eqxrl.load_runs(tmp_path / "a"))
    text = page.results_page(tmp_path)
    link = f"[{(low + high) / 2:.4g}](../algorithms/results/cpu/scores/a.png)"
    assert f"| {link} | {low:.4g}, {high:.4g} | 2 (Zoo) |" in text
    chance = float(text.partition("random policy scores ")[2].split()[0])
    assert chance == pytest.approx(-0.6, abs=0.2)  # one ball in five is caught
    with pytest.raises(SystemExit):
        training.train(toys["a"], tmp_path / "a", tmp_path / "again.json")
    assert not (tmp_path / "again.json").exists()
