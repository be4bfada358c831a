"""The parity suite passes, and it can fail."""

import dataclasses
import json
import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from algorithms.benchmark.serving import peak_mebibytes
from algorithms.parity import arithmetic, main, returns, throughput
from algorithms.parity.cases import CASES, Case
from algorithms.parity.equivalence import compare_curves
from algorithms.parity.tenths import mean_by_tenth, tenth_ends
from eqxrl.purejaxrl.make_train import agent_from_config
from tests.helpers import OPTIMISED, ROOT, python
from tests.test_project import imports_of


def test_the_quick_suite_passes_and_writes_its_results(tmp_path):
    done = python("scripts/parity.py", "--quick", "--out", tmp_path, env=OPTIMISED)
    assert done.stdout.splitlines()[-1].startswith("Passed.")
    assert {"parity.md", "returns.png", "throughput.png"} <= {x.name for x in tmp_path.iterdir()}
    [race] = json.loads((tmp_path / "throughput.json").read_text())["results"]
    assert race["floor"] is None


def failures(case, **changes):
    agent = dataclasses.replace(agent_from_config(arithmetic.CASES[case].config), **changes)
    return {check.quantity for check in arithmetic.check_case(case, agent) if not check.passed}


def test_a_wrong_lambda_is_caught():
    assert "advantages" in failures("ppo-discrete", gae_lambda=0.94)


def test_a_stale_target_is_caught():
    assert "target changes" in failures("dqn", target_update_interval=10**6)


def test_other_adam_constants_are_caught():
    assert failures("ppo-discrete", optimizer=optax.adam) == {"weight changes"}  # eps is 1e-8
    assert "weight changes" in failures("dqn", optimizer=lambda lr: optax.adam(lr, b2=0.99))


def test_a_missing_value_clip_is_caught_and_nothing_is_timed(monkeypatch, tmp_path):
    def unclipped(value, old_value, target, clip_eps):
        return 0.5 * jnp.mean((value - target) ** 2)

    monkeypatch.setattr("eqxrl.agents.ppo.clipped_value_loss", unclipped)
    monkeypatch.setattr(arithmetic, "CASES", {"ppo-discrete": arithmetic.CASES["ppo-discrete"]})
    assert main.main(["--levels", "arithmetic", "throughput", "--out", str(tmp_path)]) == 1
    checks = json.loads((tmp_path / "arithmetic.json").read_text())["results"]
    assert {"loss", "gradients"} <= {check["quantity"] for check in checks if not check["passed"]}
    assert not (tmp_path / "throughput.json").exists()


def test_equivalence_passes_alike_curves_and_no_others():
    first, second = np.split(CASES["ppo-CartPole-v1"].original, 2)

    def verdicts(candidate):
        return [verdict.passed for verdict in compare_curves(candidate, second)]

    assert verdicts(first) == [True, True]
    assert verdicts(first * 0.93) == [False, False]
    assert verdicts(np.c_[first[:, :1], first[:, :-2], first[:, -1:]]) == [False, True]  # slower
    # The same centre proves nothing where the spread is wide.
    assert verdicts(first + np.linspace(-200, 200, 32)[:, None]) == [False, False]
    assert verdicts(np.vstack([first, np.full(10, np.nan)])) == [False, False]


def test_an_episode_that_ends_on_a_tenth_s_last_step_counts_in_that_tenth():
    # Pendulum's case: 125 iterations of 64 steps, and episodes of 200. The nth returns n.
    ended = np.arange(1, 8001) % 200 == 0
    sums, episodes = (x.reshape(1, 125, 64).sum(2) for x in (ended * ended.cumsum(), ended))
    curves = mean_by_tenth(sums, episodes, tenth_ends(125))
    assert curves.tolist() == [[2.5 + 4 * tenth for tenth in range(10)]]


def test_both_sides_of_dqn_are_cut_at_the_same_steps():
    config = {"ENV_NAME": "MountainCar-v0", "NUM_ENVS": 1, "TOTAL_TIMESTEPS": 750, "TAU": 1.0}
    curves = returns.check_case(Case("dqn", config, seeds=2))["curves"]
    # Tenths end at 100, 150, 250, 300, 400, 450, 550, 600, 700 and 750; episodes at each 200.
    for side in ("eqxrl", "Linen"):
        assert np.flatnonzero(np.isfinite(curves[side][0])).tolist() == [2, 4, 7]


def test_a_diverged_seed_fails_although_its_returns_are_finite(capsys):
    config = {**CASES["dqn-Catch-bsuite"].config, "TOTAL_TIMESTEPS": 8000, "LR": 1e30}
    result = returns.check_case(Case("dqn", config, seeds=2))
    assert not any(verdict["passed"] for verdict in result["verdicts"])
    said = capsys.readouterr().err
    assert "A seed of eqxrl diverged" in said
    assert "A seed of Linen diverged" in said


def test_flat_curves_get_a_verdict():
    flat = np.full((8, 10), -200.0)
    assert all(verdict.passed for verdict in compare_curves(flat, flat))
    assert not any(verdict.passed for verdict in compare_curves(flat + 1, flat))


def test_a_config_that_the_reference_would_ignore_is_refused(tmp_path, capsys):
    (tmp_path / "mine.json").write_text('{"ENV_NAME": "Acrobot-v1", "lr": 0.1}')
    with pytest.raises(SystemExit, match="2"):
        main.main(["--config", str(tmp_path / "mine.json")])
    assert "does not read ['lr']" in capsys.readouterr().err


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="an accelerator reports its own memory")
@pytest.mark.parametrize(
    ("seconds", "peak", "passed"),
    [([1, 5, 20], 100, True), ([1, 6, 6], 100, False), ([1, 5, 20], 101, False)],
    ids=["at the floor", "slower", "larger"],
)
def test_a_race_is_judged_by_its_median_ratio_and_its_memory(seconds, peak, passed):
    race = throughput.races(quick=True)[0]._replace(floors={"eqxrl": 2})
    [row] = throughput.judge_race(race, np.column_stack([[10] * 3, seconds]), [0, 0], [100, peak])
    assert row["passed"] == passed


def test_a_contender_s_peak_memory_is_not_its_parent_s():
    ballast = np.ones(2**29, np.uint8)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        assert 50 < pool.submit(peak_mebibytes).result() < ballast.nbytes / 2**20


@pytest.mark.parametrize("path", ["ppo/linen.py", "dqn/linen.py", "linen_envs.py"])
def test_the_references_share_no_code_with_eqxrl(path):
    assert not [name for name in imports_of(ROOT / "algorithms" / path) if name.startswith("eqxrl")]
