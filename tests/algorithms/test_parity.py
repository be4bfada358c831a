"""The parity suite passes, and it can fail."""

import dataclasses
import json
import os

import jax.numpy as jnp
import numpy as np
import optax
import pytest

from algorithms import machine
from algorithms.linen_envs import VectorEnv
from algorithms.parity import arithmetic, main, report, resampling, returns
from algorithms.parity.cases import CASES, Case
from algorithms.parity.equivalence import COMPARISONS, compare_curves, compare_sides, curve_range
from algorithms.parity.tenths import mean_by_tenth, tenth_ends
from eqxrl.purejaxrl.make_train import agent_from_config
from tests.helpers import OPTIMISED, ROOT, python
from tests.test_project import imports_of

SMALL_DQN = {"BUFFER_SIZE": 160, "HIDDEN_SIZES": [4]}


@pytest.mark.slow
def test_the_quick_suite_passes_with_the_optimising_compiler(tmp_path):
    done = python("scripts/parity.py", "--quick", "--out", tmp_path, env=OPTIMISED)
    assert done.stdout.splitlines()[-1].startswith("Passed.")
    written = {path.name for path in tmp_path.iterdir()}
    assert {"parity.md", "lock_step.json", "returns.png", "throughput.png"} <= written
    [race] = json.loads((tmp_path / "throughput.json").read_text())["results"]
    assert race["verdict"] is None

    (tmp_path / "returns.json").unlink()
    report = python("scripts/parity.py", "--quick", "--report", "--out", tmp_path, check=False)
    assert report.returncode == 1
    assert "Missing: returns" in report.stdout


@pytest.mark.parametrize("script", ["parity", "benchmark"])
def test_preallocation_is_off_before_jax_is_imported(script):
    watch = f"""
import os, runpy, sys
def stop_at_jax(event, details):
    if event == "import" and details[0].split(".")[0] == "jax":
        print(os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"], flush=True)
        os._exit(0)
sys.addaudithook(stop_at_jax)
runpy.run_path("scripts/{script}.py", run_name="__main__")
"""
    environment = os.environ | {"XLA_PYTHON_CLIENT_PREALLOCATE": "true"}
    assert python("-c", watch, env=environment).stdout == "false\n"


def failures(case, **changes):
    agent = dataclasses.replace(arithmetic.CASES[case].eqxrl_agent(), **changes)
    return {check.quantity for check in arithmetic.check_case(case, agent) if not check.passed}


@pytest.mark.slow
def test_a_wrong_lambda_is_caught():
    assert "advantages" in failures("ppo-discrete", gae_lambda=0.94)


def test_a_stale_target_is_caught():
    assert "target changes" in failures("dqn", target_update_interval=10**6)


@pytest.mark.slow
def test_other_adam_constants_are_caught():
    assert failures("ppo-discrete", optimizer=optax.adam) == {"weight changes"}  # eps is 1e-8
    assert "weight changes" in failures("dqn", optimizer=lambda lr: optax.adam(lr, b2=0.99))


def test_a_missing_value_clip_is_caught_and_nothing_is_timed(monkeypatch, tmp_path):
    def unclipped(value, old_value, target, clip_eps, weight):
        return 0.5 * jnp.mean((value - target) ** 2)

    monkeypatch.setattr("eqxrl.agents.ppo.clipped_value_loss", unclipped)
    monkeypatch.setattr(arithmetic, "CASES", {"ppo-discrete": arithmetic.CASES["ppo-discrete"]})
    assert main.main(["--levels", "arithmetic", "throughput", "--out", str(tmp_path)]) == 1
    checks = json.loads((tmp_path / "arithmetic.json").read_text())["results"]
    assert {"loss", "gradients"} <= {check["quantity"] for check in checks if not check["passed"]}
    assert not (tmp_path / "throughput.json").exists()


def verdicts(candidate, reference):
    return [each.verdict for each in compare_curves(candidate, reference)]


def test_alike_curves_pass_and_different_ones_fail():
    first, second = np.split(CASES["ppo-CartPole-v1"].original, 2)
    assert verdicts(first, second) == ["pass", "pass"]
    assert verdicts(first * 0.93, second) == ["fail", "fail"]
    assert verdicts(first * 1.07, second) == ["fail", "fail"]
    slower = np.c_[first[:, :1], first[:, :-2], first[:, -1:]]
    assert verdicts(slower, second) == ["fail", "pass"]
    assert verdicts(np.vstack([first, np.full(10, np.nan)]), second) == ["fail", "fail"]


def test_a_wide_spread_is_inconclusive_on_whichever_side():
    first, second = np.split(CASES["ppo-CartPole-v1"].original, 2)
    wide = first + np.linspace(-200, 200, 32)[:, None]
    assert verdicts(wide, second) == verdicts(second, wide) == ["inconclusive"] * 2


def test_significance_allows_for_the_number_of_comparisons():
    curves = CASES["ppo-Breakout-MinAtar"].original[:16]
    final = compare_curves(curves + 0.15 * curve_range(curves), curves)[1]
    assert final.adjusted_p / COMPARISONS < 0.025
    assert (final.significant, final.verdict) == (False, "inconclusive")


def test_a_significant_difference_inside_the_margin_passes():
    curves = CASES["ppo-CartPole-v1"].original
    area = compare_curves(curves - 0.03 * curve_range(curves), curves)[0]
    assert (area.significant, area.verdict) == (True, "pass")


def test_a_sound_suite_seldom_fails_and_a_shifted_one_does():
    stored = json.loads((machine.RESULTS / "amd-epyc-cpu-2-cores/returns.json").read_bytes())
    rates = resampling.failure_rates({name: stored["results"][name]["curves"] for name in CASES})
    sound, tenth, fifth = np.transpose(list(rates.by_case.values()))
    assert 0 < max(sound) < rates.sound_suite < 0.05
    assert np.median(tenth) > 0.95
    assert min(fifth) > 0.5


def test_an_episode_that_ends_on_a_tenth_s_last_step_counts_in_that_tenth():
    # Pendulum's case: 125 iterations of 64 steps, and episodes of 200. The nth returns n.
    ended = np.arange(1, 8001) % 200 == 0
    sums, episodes = (x.reshape(1, 125, 64).sum(2) for x in (ended * ended.cumsum(), ended))
    curves = mean_by_tenth(sums, episodes, tenth_ends(125))
    assert curves.tolist() == [[2.5 + 4 * tenth for tenth in range(10)]]


@pytest.mark.slow
def test_both_sides_of_dqn_are_cut_at_the_same_steps(tmp_path):
    config = {
        "ENV_NAME": "MountainCar-v0",
        "NUM_ENVS": 1,
        "TOTAL_TIMESTEPS": 750,
        "LEARNING_STARTS": 100,
        "TAU": 1.0,
    }
    case = Case("dqn", config | SMALL_DQN, seeds=2)
    curves = returns.check_case(case, tmp_path / "linen.json")["curves"]
    # Tenths end at 100, 150, 250, 300, 400, 450, 550, 600, 700 and 750; episodes at each 200.
    for side in ("eqxrl", "Linen"):
        assert np.flatnonzero(np.isfinite(curves[side][0])).tolist() == [2, 4, 7]


@pytest.mark.slow
def test_a_diverged_seed_fails_although_its_returns_are_finite(capsys, tmp_path):
    config = {**CASES["dqn-Catch-bsuite"].config, "TOTAL_TIMESTEPS": 8000, "LR": 1e30}
    result = returns.check_case(Case("dqn", config | SMALL_DQN, seeds=2), tmp_path / "linen.json")
    assert [each["verdict"] for each in result["verdicts"]] == ["fail", "fail"]
    assert "**FAIL**" in report.returns_section([{"part": "dqn", **result}])
    said = capsys.readouterr().err
    assert "A seed of eqxrl diverged" in said
    assert "A seed of Linen diverged" in said


@pytest.mark.parametrize("name", CASES)
def test_both_sides_have_the_same_env_parameters(name):
    """Lock step shortens the episodes, so it would not see another default time limit."""
    config = CASES[name].config
    ours = agent_from_config(config).env.params
    for parameter, value in vars(VectorEnv({"NUM_ENVS": 1} | config).params).items():
        np.testing.assert_allclose(ours[parameter], value, rtol=1e-6, err_msg=parameter)


def test_breakout_s_curves_are_labelled_by_source():
    case = CASES["ppo-Breakout-MinAtar"]
    assert [source["rows"] for source in case.sources] == [16, 48]
    curves = {"eqxrl": case.original, "PureJaxRL": case.original}
    verdicts = [{"sides": x, **each._asdict()} for x, each in compare_sides(curves)]
    verdicts = [each | {"verdict": each["verdict"].item()} for each in verdicts]
    row = {"part": "Breakout", "curves": curves, "sources": case.sources, "verdicts": verdicts}
    page = report.returns_section([row])
    assert "PureJaxRL (64)" in page
    assert "itself, at commit 31756b1 (final IQM 23.33), and 48 from a transcription" in page


def test_flat_curves_get_a_verdict():
    flat = np.full((8, 10), -200.0)
    assert verdicts(flat, flat) == ["pass", "pass"]
    assert verdicts(flat + 1, flat) == ["fail", "fail"]


def test_a_config_that_the_reference_would_ignore_is_refused(tmp_path, capsys):
    (tmp_path / "mine.json").write_text('{"ENV_NAME": "Acrobot-v1", "lr": 0.1}')
    with pytest.raises(SystemExit, match="2"):
        main.main(["--config", str(tmp_path / "mine.json")])
    assert "does not read ['lr']" in capsys.readouterr().err


@pytest.mark.parametrize("path", ["ppo/linen.py", "dqn/linen.py", "linen_envs.py"])
def test_the_references_share_no_code_with_eqxrl(path):
    assert not [name for name in imports_of(ROOT / "algorithms" / path) if name.startswith("eqxrl")]
