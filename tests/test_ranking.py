"""What is made of returns that are missing, not finite, or all alike."""

import re

import numpy as np
import pytest

import eqxrl
from eqxrl.ranking import rank
from eqxrl.report.findings import Findings
from eqxrl.report.methods import Measure
from eqxrl.report.plots import curves_of
from eqxrl.report.tables import print_findings

nan, inf = np.nan, np.inf


def run(returns, episodes=None, *, config=0, status="finished", **others):
    episodes = [1] * len(returns) if episodes is None else episodes
    metrics = {"episodes": episodes, "episode_return": returns, **others}
    metrics = {name: np.array(curve) for name, curve in metrics.items()}
    settings, steps = {"env": "any", "env_params": {}}, np.arange(len(returns)) + 1
    return eqxrl.Run(config, 0, settings, status, None, steps, metrics, None)


@pytest.mark.parametrize("late", [nan, -inf, inf])
def test_late_returns_that_are_not_finite_have_no_stand_in_and_rank_last(late):
    broken = run([900, 900, late])
    np.testing.assert_equal(broken.last_tenth(), late)
    assert rank(eqxrl.Runs("dqn", [{}, {}], [broken, run([1, 1, 1], config=1)])) == [[1, 0]]
    assert list(curves_of([broken])[0]) == [1, 2]


def test_an_earlier_tenth_stands_in_only_where_a_finished_run_had_nothing_to_measure():
    quiet = ([3, 7, nan], [1, 1, 0])
    assert run(*quiet, invalid_steps=[1, 0, 0]).last_tenth() == 7
    assert np.isnan(run([-9, -5, 0], invalid_steps=[0, 0, 1]).last_tenth())
    assert list(curves_of([run(*quiet)])[1][0]) == [3, 7, 7]
    assert run(*quiet, loss=[1, 2, nan]).last_tenth("loss") == 2
    assert np.isnan(run(*quiet, status="diverged").last_tenth())
    assert np.isnan(run(*quiet, status="diverged", loss=[1, 2, nan]).last_tenth("loss"))
    assert np.isnan(run(*quiet, eval_return=[1, 2, nan]).last_tenth("eval_return"))
    assert np.isnan(run([3, nan, nan], [1, 1, 0]).last_tenth())


@pytest.mark.parametrize("alike", [-200, nan])
def test_an_env_on_which_every_seed_did_alike_is_left_out_of_the_aggregate(alike, capsys):
    hard = {"slow": [run([alike])], "fast": [run([alike])]}
    easy = {"slow": [run([10])], "fast": [run([20])]}
    print_findings(Findings({"hard": hard, "easy": easy}, Measure()))
    before, aggregate = capsys.readouterr().out.split("over 1 env")
    assert "gives no scale: hard." in before
    assert re.findall(r"^(slow|fast) +(\d\.\d\d) +\d\.\d\d *$", aggregate, re.MULTILINE) == [
        ("slow", "0.00"),
        ("fast", "1.00"),
    ]
    print_findings(Findings({"hard": hard, "harder": hard}, Measure()))
    assert not re.search(r"over \d", capsys.readouterr().out)
