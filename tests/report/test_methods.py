"""Tables and figures say what they compare, and claim no more than independent seeds can show."""

import dataclasses
import re

import pandas
import pytest
from matplotlib.figure import Figure

import eqxrl
from tests.helpers import SMALL_AGENTS
from tests.made_up_runs import changed, made_up
from tests.toy_envs import Match

AGENT = SMALL_AGENTS["ppo"](Match(prize=2), total_timesteps=256)
OPTIONS = {"block_width": 1, "eval_episodes": 4}


@pytest.fixture
def figures(monkeypatch):
    """The figures that are saved."""
    saved, save = [], Figure.savefig

    def watch(figure, *args, **options):
        saved.append(figure)
        save(figure, *args, **options)

    monkeypatch.setattr(Figure, "savefig", watch)
    return saved


def caption(figure):
    return " ".join(figure.legends[0].get_title().get_text().split())


def test_runs_know_the_env_that_scored_them(figures, tmp_path):
    scored = eqxrl.run(AGENT, eval_env=Match(offset=3), out=tmp_path / "a", **OPTIONS)
    assert "Trained and scored on Match prize=2.0. Each run has 256 steps." in caption(figures[0])
    plain = eqxrl.run(AGENT, out=tmp_path / "b", **OPTIONS)
    assert (plain.eval_env, plain.eval_env_params) == (None, {})
    for runs in (scored, eqxrl.load_runs(tmp_path / "a")):
        assert (runs.eval_env, runs.eval_env_params) == ("Match", {"offset": 3, "prize": 1})
        [row] = eqxrl.compare(runs).to_frame().itertuples()
        assert (row.trained_on, row.scored_on) == ("Match prize=2.0", "Match offset=3.0")
        with pytest.raises(eqxrl.InputError, match="a and b have different eval_env"):
            eqxrl.compare({"a": runs, "b": plain})
    training = eqxrl.compare({"a": scored, "b": plain}, score="training")
    assert set(training.to_frame().scored_on) == {"Match prize=2.0"}


def test_every_file_gives_the_env_the_steps_and_the_recipe(figures, capsys, tmp_path):
    def lengthen(run):
        return dataclasses.replace(run, steps=3 * run.steps, recipe="Tuned")

    def with_curve(run):
        metrics = run.metrics | {"eval_return": run.metrics["episode_return"]}
        return dataclasses.replace(run, metrics=metrics)

    scored = {"eval_env": "Other", "eval_env_params": {"time_limit": 3}}
    short = changed(made_up([[1], [2]], [{"lr": 1}, {"lr": 2}], **scored), with_curve)
    comparison = eqxrl.compare({"a": short, "b": changed(short, lengthen)}, metric="eval_return")

    comparison.print()
    texts = [capsys.readouterr().out]
    for name in ("a.md", "a.tex"):
        comparison.save(tmp_path / name)
        texts.append((tmp_path / name).read_text().replace("\n% ", " "))
    for plot in ("curves", "profiles", "settings"):
        comparison.save(tmp_path / "a.png", plot=plot)
    for text in [*texts, *map(caption, figures)]:
        assert "Scored on Other time_limit=3, after training on Toy." in text
        assert re.search(r"a( lr=2)?: 2,000 steps\. .*: 6,000 steps with the recipe Tuned\.", text)

    comparison.save(tmp_path / "a.csv")
    table = pandas.read_csv(tmp_path / "a.csv", keep_default_na=False)
    assert set(
        zip(table.method.str[0], table.scored_on, table.steps, table.recipe, strict=True)
    ) == {
        ("a", "Other time_limit=3", 2000, ""),
        ("b", "Other time_limit=3", 6000, "Tuned"),
    }


def test_a_search_is_said_to_be_one_and_its_figure_has_the_winner_s_fresh_score(figures, tmp_path):
    runs = made_up([[1], [9]], [{"lr": 1}, {"lr": 2}])
    runs.winner = made_up([[4]], [{"lr": 2}])
    eqxrl.compare(runs).save(tmp_path / "a.md")
    assert "winner of ppo is one of 2 configs" in (tmp_path / "a.md").read_text()
    eqxrl.compare(runs).save(tmp_path / "a.png", plot="settings")
    assert "On fresh seeds, the winner of ppo scores 4." in caption(figures[0])


def test_a_csv_with_the_columns_of_an_earlier_release_is_replaced(tmp_path):
    path = tmp_path / "a.csv"
    path.write_text("method,env,statistic,value,low,high,envs,runs,diverged,failed,unfinished\n")
    eqxrl.compare(made_up([[1]])).save(path)
    assert list(pandas.read_csv(path).steps) == [2000]


def test_no_statistic_of_seeds_from_one_source_has_an_interval(figures, capsys, tmp_path):
    apart = made_up({"Pong": [1, 2, 3, 4, 5], "Maze": [1, 2, 3, 4, 5]})
    alike = changed(apart, lambda run: dataclasses.replace(run, _origin=7))
    reference = {"Pong": (0, 9), "Maze": (0, 9)}
    comparison = eqxrl.compare({"apart": apart, "alike": alike}, reference=reference)
    frame = comparison.to_frame()
    assert list(frame.low.isna()) == list(frame.method == "alike") == list(frame.warm_start)
    comparison.print()
    comparison.save(tmp_path / "a.md")
    for text in (capsys.readouterr().out, (tmp_path / "a.md").read_text()):
        assert ("from one source" in text, "at least 5" in text) == (True, False)
    for plot in ("curves", "profiles"):
        comparison.save(tmp_path / "a.png", plot=plot)
        assert len(figures[-1].axes[0].collections) == 1
        assert "from one source" in caption(figures[-1])


def test_which_warm_starts_share_a_source(tmp_path):
    def run(name, **options):
        return eqxrl.run(AGENT, out=tmp_path / name, **{"seeds": 5} | OPTIONS | options)

    def has_interval(*sources):
        return eqxrl.compare({"a": list(sources)}).to_frame().low.notna().all()

    first = run("first")
    paired, shared = run("paired", start_from=first), run("shared", start_from=first[0, 0].policy)
    assert has_interval(paired)
    assert has_interval(tmp_path / "paired")
    assert not has_interval(shared)
    assert not has_interval(tmp_path / "shared")

    run("after paired", start_from=tmp_path / "paired")
    run("after shared", start_from=tmp_path / "shared")
    assert has_interval(tmp_path / "after paired")
    assert not has_interval(tmp_path / "after shared")

    again, other = (run(f"one {x}", seeds=[9], start_from=first[0, x]) for x in (0, 1))
    rest = run("rest", seeds=1, seed=8, start_from=again)
    assert again[0, 0]._origin == rest[0, 0]._origin != other[0, 0]._origin

    (tmp_path / "paired/start.safetensors").unlink()
    assert not has_interval(tmp_path / "paired")


def test_the_commands_give_seeds_from_one_policy_no_interval(command, tmp_path):
    words = "ppo total_timesteps=64 num_envs=2 num_steps=16 hidden_sizes=[4] eval_episodes=2"
    assert command(f"{words} out={tmp_path}/a")[0] == 0
    trained = command(f"{words} seeds=5 block_width=1 start_from={tmp_path}/a out={tmp_path}/b")[1]
    for out in (trained, command(f"evaluate {tmp_path}/b episodes=2")[1]):
        assert ("from one source" in out, "[" in out) == (True, False)
