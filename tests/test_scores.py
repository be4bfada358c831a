"""The results page says what was measured."""

import json

import pytest

import eqxrl
from algorithms import machine
from algorithms.scores import main, page, training
from algorithms.scores.experiments import EXPERIMENTS, Experiment
from eqxrl.cli.main import AGENTS
from eqxrl.recipes import recipes_of
from eqxrl.settings import plain


def test_the_page_is_that_of_the_committed_summaries():
    assert main.PAGE.read_text("utf-8") == page.results_page(machine.RESULTS)


@pytest.mark.parametrize("name", EXPERIMENTS)
def test_each_score_is_of_today_s_command_and_recipe(name):
    words, paths = EXPERIMENTS[name].words, list(machine.RESULTS.glob(f"*/scores/{name}.json"))
    assert paths
    agents = [x for x in AGENTS if x.__name__.lower() == words.split()[0]]
    for record in (json.loads(path.read_bytes()) for path in paths):
        assert record["words"] == words
        settings = record["rows"][0]["settings"]
        for agent in [] if "recipe=none" in words else agents:
            assert settings | plain(recipes_of(agent).get(settings["env"], {})) == settings


def test_a_miss_is_shown_as_one(tmp_path, monkeypatch):
    words = "ppo env=Catch-bsuite total_timesteps=1024 hidden_sizes=[4] seeds=2"
    sections = {"Toys": {"a": Experiment(words, 2), "b": Experiment(words, against_random=True)}}
    monkeypatch.setattr(page, "SECTIONS", sections)
    for name, experiment in sections["Toys"].items():
        training.train(experiment, tmp_path / "run", tmp_path / f"cpu/scores/{name}.json")
    mean = sum(run.eval_return for run in eqxrl.load_runs(tmp_path / "run")) / 2
    text = page.results_page(tmp_path)
    assert f"| [{mean:.4g}](../algorithms/results/cpu/scores/a.png) | 2, **missed** |" in text
    chance = float(text.partition("random policy's ")[2].split()[0])
    assert chance == pytest.approx(-0.6, abs=0.2)  # one ball in five is caught
