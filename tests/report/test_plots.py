"""Figures that are fit to print."""

import dataclasses
import itertools
import re

import numpy as np
import pytest
from matplotlib.figure import Figure
from matplotlib.text import Text

import eqxrl
from eqxrl.report.figures import COLOURS, GREY, grid_of
from eqxrl.report.plots import curves_of, is_logarithmic
from tests.made_up_runs import changed, made_up, stopped

ENVS = ["Asterix-MinAtar", "Breakout-MinAtar", "Freeway-MinAtar", "SpaceInvaders-MinAtar"]


@pytest.fixture
def draw(monkeypatch, tmp_path):
    """Save a comparison, and give the figure that was saved."""
    saved, save = [], Figure.savefig

    def watch(figure, *args, **options):
        saved.append(figure)
        save(figure, *args, **options)

    def call(comparison, name="a.png", **options):
        comparison.save(tmp_path / name, **options)
        return saved[-1]

    monkeypatch.setattr(Figure, "savefig", watch)
    return call


def legend_of(figure):
    [legend] = figure.legends
    assert not any(axes.get_legend() for axes in figure.axes)
    pairs = zip(legend.get_texts(), legend.get_lines(), strict=True)
    return {" ".join(text.get_text().split()): line.get_color() for text, line in pairs}


def caption_of(figure):
    return " ".join(figure.legends[0].get_title().get_text().split())


def idle(run, **metrics):
    """As if it had ended no episode in training."""
    none = {"episodes": 0 * run.steps, "episode_return": np.nan * run.steps}
    return dataclasses.replace(run, metrics=run.metrics | none | metrics)


def test_grids_are_even():
    assert [grid_of(panels, 6.75) for panels in (3, 4, 6, 9)] == [(1, 3), (1, 4), (2, 3), (3, 3)]
    assert [grid_of(panels, 3.25) for panels in (1, 3, 4)] == [(1, 1), (3, 1), (2, 2)]
    assert grid_of(4, 5.5) == (2, 2)


def test_a_column_s_figure_has_its_width_readable_text_and_no_type_3_font(draw, tmp_path):
    names = ["_a $x^$", "a method whose name is far too long for one line of a column's legend"]
    comparison = eqxrl.compare({x: made_up(dict.fromkeys(ENVS, (1, 2))) for x in names})
    figure = draw(comparison, width=3.25)
    assert list(legend_of(figure)) == names
    assert {text.get_fontsize() for text in figure.findobj(Text) if text.get_text()} == {7, 8}
    figure.draw_without_rendering()
    boxes = [each.get_tightbbox() for each in (*figure.axes, *figure.legends)]
    assert all(figure.bbox.contains(*corner) for box in boxes for corner in box.corners())
    assert not any(one.overlaps(other) for one, other in itertools.combinations(boxes, 2))

    draw(comparison, "a.pdf", width=3.25)
    content = (tmp_path / "a.pdf").read_bytes()
    assert re.search(rb"/MediaBox \[ 0 0 234 ", content)
    assert (b"/FontFile2" in content, b"/Type3" in content) == (True, False)


def test_a_method_keeps_its_colour_across_panels_and_figures(draw):
    methods = {
        "partial": made_up({"Maze": [1]}),
        "slow": made_up({"Pong": [2], "Maze": [2]}),
        "fast": made_up({"Maze": [3], "Pong": [3]}),
    }
    comparison = eqxrl.compare(methods)
    curves = draw(comparison)
    colours = legend_of(curves)
    assert list(colours.values()) == list(COLOURS[:3])
    ends = {(line.get_ydata()[-1], line.get_color()) for x in curves.axes for line in x.lines}
    assert ends == set(enumerate(colours.values(), start=1))

    profiles = draw(comparison, plot="profiles")
    assert legend_of(profiles) == {name: colours[name] for name in ("slow", "fast")}
    thresholds, shares = profiles.axes[0].lines[1].get_data()
    assert (list(thresholds[1:-1]), list(shares)) == ([0, 1], [1, 1, 0, 0])


def test_a_method_with_no_curve_is_named(draw):
    both = {"Pong": [1], "Maze": [2]}
    methods = {
        "all": made_up(both),
        "idle": changed(made_up(both), idle),
        "lost": made_up(both, status="diverged"),
        "partial": made_up({"Maze": [3]}),
    }
    assert list(legend_of(draw(eqxrl.compare(methods)))) == [
        "all",
        "idle (no curve: no training episode ended)",
        "lost (2 diverged, no curve)",
        "partial (no curve on Pong)",
    ]
    scaled = eqxrl.compare(methods, reference=dict.fromkeys(both, (0, 1)))
    assert "some env: partial." in caption_of(draw(scaled, plot="profiles"))
    many = made_up([[x] for x in range(9)], [{"lr": x} for x in range(9)])
    many = changed(many, lambda run: idle(run) if run.config == 1 else None)
    assert "No curve for ppo lr=1." in caption_of(draw(eqxrl.compare(many)))


def test_runs_that_end_no_training_episode_are_drawn_by_their_evaluations_or_loss(draw):
    runs = changed(made_up([[1, 2]]), idle)
    evaluated = changed(runs, lambda run: idle(run, eval_return=np.ones(20)))
    for each, label in [(runs, "loss"), (evaluated, "Greedy return")]:
        comparison = eqxrl.compare(each)
        assert comparison.scores == {"ppo": {"Toy": [1, 2]}}
        [axes] = draw(comparison).axes
        assert (axes.get_xlabel(), axes.get_ylabel(), len(axes.lines)) == ("Steps", label, 3)


def test_a_score_from_the_evaluation_s_info_has_its_curve_or_else_that_of_training(draw):
    def with_curve(name, curve):
        runs = made_up([[1]], eval_info={"won": 1})
        return changed(runs, lambda x: dataclasses.replace(x, metrics=x.metrics | {name: curve}))

    trained = with_curve("info/won", np.ones(20))
    evaluated = with_curve("eval_info/won", np.where(np.arange(20) % 10 == 9, 0.5, np.nan))
    figure = draw(eqxrl.compare({"a": evaluated, "b": trained}, score="eval_info/won"))
    assert figure.axes[0].lines[0].get_xydata().tolist() == [[1000, 0.5], [2000, 0.5]]
    assert list(legend_of(figure)) == ["a", "b (no curve: trained without eval_points)"]
    figure = draw(eqxrl.compare(trained, score="eval_info/won"))
    assert figure.axes[0].get_ylabel() == "info/won"
    assert "eval_info/won needs training with eval_points" in caption_of(figure)


def test_of_many_methods_the_first_and_the_best_finished_are_in_colour(draw):
    runs = made_up([[x] for x in range(10)], [{"lr": x} for x in range(10)])
    runs = changed(runs, lambda run: stopped(run, 19) if run.config == 9 else None)
    legend = legend_of(draw(eqxrl.compare(runs)))
    assert list(legend)[:7] == [f"ppo lr={x}" for x in (0, 8, 7, 6, 5, 4, 3)]
    assert legend["3 more (1 unfinished)"] == GREY


@pytest.mark.parametrize("padded", [False, True])
def test_an_unfinished_seed_is_drawn_apart_as_far_as_it_has_come(padded, draw):
    runs = made_up([[1, 19, 19]])
    runs = changed(runs, lambda x: stopped(x, 5 * (x.seed - 1), padded=padded) if x.seed else None)
    figure = draw(eqxrl.compare(runs))
    assert list(legend_of(figure)) == ["ppo (2 unfinished)", "unfinished, so far"]
    ends = [(*line.get_xydata()[-1], line.get_marker()) for line in figure.axes[0].lines]
    assert ends == [(2000, 1, "None"), (500, 4, "None"), (500, 4, "o")]
    [axes] = draw(eqxrl.compare(changed(runs, lambda x: stopped(x, 0, padded=padded)))).axes
    assert [text.get_text() for text in axes.texts] == ["nothing to show"]


def test_a_search_shows_each_config_s_score_against_each_setting(draw):
    def spoil(run):
        if run.config == 2:
            return dataclasses.replace(run, status="diverged")
        return stopped(run, 19) if (run.config, run.seed) == (3, 0) else None

    kinds = ["tanh", "relu"] * 3
    configs = [{"lr": 10.0**-at, "activation": kind} for at, kind in enumerate(kinds)]
    runs = changed(made_up([[1, 3], [5, 7], [9, 9], [9, 9], [3, 3], [4, 4]], configs), spoil)
    runs.winner = made_up([[4]], [configs[1]])
    figure = draw(eqxrl.compare(runs), plot="settings")
    assert list(legend_of(figure)) == ["winner", "diverged or failed", "unfinished"]
    rate, activation = figure.axes
    assert (rate.get_xlabel(), rate.get_xscale()) == ("lr", "log")
    points = np.concatenate([line.get_xydata() for line in rate.lines])
    np.testing.assert_allclose(
        points, [[1, 2], [1e-4, 3], [1e-5, 4], [0.1, 6], [0.01, 0], [0.001, 0]]
    )
    assert rate.get_ylim()[0] > 1  # the last two are on the axis, and are no scores of 0
    assert [label.get_text() for label in activation.get_xticklabels()] == ["tanh", "relu"]
    assert not is_logarithmic(list(np.linspace(0.001, 1, 9)))


def test_evaluations_are_drawn_at_their_own_steps():
    scores = np.where(np.arange(200) % 7 == 6, 1.0, np.nan)
    run = eqxrl.Run(0, 0, {}, "finished", 1, np.arange(1, 201), {"eval_return": scores}, None)
    assert list(curves_of([run], "eval_return")[0]) == list(range(7, 200, 7))


def test_a_figure_that_cannot_be_drawn_says_why(tmp_path):
    comparison = eqxrl.compare(made_up([[1]]))
    for name, options, phrase in [
        ("a.png", {"plot": "settings"}, "needs a search or a grid"),
        ("a.png", {"plot": "profiles"}, "give a reference"),
        ("a.png", {"width": 0}, "width=0"),
        ("a.tex", {"plot": "profiles"}, "is a table"),
    ]:
        with pytest.raises(eqxrl.InputError, match=phrase):
            comparison.save(tmp_path / name, **options)
    assert not list(tmp_path.iterdir())
