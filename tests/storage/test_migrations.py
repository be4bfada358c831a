"""What an earlier version stored opens whole in this one."""

import json
import re
import shutil

import numpy as np
import pytest

import eqxrl
from tests.fixtures import frames, privileged
from tests.fixtures.resumed import behaviour, curves, ending, on_the_way
from tests.helpers import KEY, ROOT, request, suites_may_warn


def stored(pattern, quick=""):
    """Those whose names do not match `quick` are slow."""
    cases = []
    for path in sorted((ROOT / "tests/fixtures").glob(f"format-*/{pattern}")):
        name = "/".join(path.parts[-3:])
        marks = () if re.search(quick, name) else pytest.mark.slow
        cases.append(pytest.param(path, id=name, marks=marks))
    assert cases
    return pytest.mark.parametrize("path", cases)


def expected(folder):
    return json.loads((folder / "expected.json").read_bytes())


@stored("policies/*")
def test_a_policy_acts_as_it_did(path):
    then = expected(path.parents[1])["policies"][path.stem]
    np.testing.assert_allclose(behaviour(eqxrl.load_policy(path)), then, atol=1e-4)


@stored("finished")
def test_a_run_folder_opens_and_its_settings_repeat_it(path):
    runs, then = eqxrl.load_runs(path), expected(path.parent)["finished"]
    for run, (settings, eval_return, metrics, acts) in zip(runs, then, strict=True):
        assert (run.settings, run.eval_return) == (settings, eval_return)
        np.testing.assert_equal(curves(run.metrics), metrics)
        np.testing.assert_allclose(behaviour(run.policy), acts, atol=1e-4)
    again = request(eqxrl.PPO, f"config={path / 'config.yaml'}")
    assert (again.agent.env.name, again.agent.hidden_sizes) == ("Pendulum-v1", (4,))
    assert [variant.config for variant in again.variants] == runs.configs


@stored("population")
def test_a_population_keeps_its_lineage_and_its_snapshots(path):
    then = expected(path.parent)["population"]
    np.testing.assert_allclose(on_the_way(eqxrl.load_runs(path)), then, atol=1e-4)


@pytest.mark.slow
@stored("kept")
def test_a_kept_state_is_extended(path, command, tmp_path):
    before = eqxrl.load_runs(path)
    np.testing.assert_allclose(on_the_way(before), expected(path.parent)["kept"], atol=1e-4)

    folder = shutil.copytree(path, tmp_path / "run")
    status, _, err = command(f"resume {folder} total_timesteps=3200")
    assert status == 0, err
    [run], [first_half] = eqxrl.load_runs(folder), before
    assert (run.status, run.steps[-1]) == ("finished", 3200)
    np.testing.assert_equal(curves(run.metrics, points=4), curves(first_half.metrics))


@suites_may_warn
@stored("unfinished/*", quick="format-1/.*/(ppo|dqn)$")
def test_a_checkpoint_is_resumed(path, command, tmp_path):
    folder = shutil.copytree(path, tmp_path / "run")
    (folder / "config.yaml").write_text("")  # the plan has all that is needed
    status, _, err = command(f"resume {folder}")
    assert status == 0, err
    [run], then = eqxrl.load_runs(folder), expected(path.parents[1])["unfinished"][path.name]
    assert (run.status, run.steps[-1]) == ("finished", 1600)
    # These were trained with other compiler flags, so only the checkpoint can give the same bits.
    np.testing.assert_equal({name: curves(run.metrics, points=2)[name] for name in then}, then)

    endings = json.loads((path.parents[1] / "resumed.json").read_bytes())
    if (corrected := path.parents[1] / "resumed-corrected.json").exists():
        endings |= json.loads(corrected.read_bytes())
    now, then = ending(folder), endings[path.name]
    # Another CPU's rounding is a twentieth of these. Mixed-up moments of an optimiser exceed them.
    np.testing.assert_allclose(now["policy"], then["policy"], atol=4e-5)
    for name, curve in then["metrics"].items():
        np.testing.assert_allclose(now["metrics"][name], curve, rtol=3e-3, atol=3e-4, err_msg=name)


@stored("frames/*finished", quick="prioritized-finished")
def test_a_replay_of_frames_continues_at_its_position(path, tmp_path):
    name, stage = path.name.split("-")
    steps = frames.STEPS * (2 if stage == "finished" else 1)
    runs = frames.run(name, shutil.copytree(path, tmp_path / "run"), steps, resume=True)
    then = json.loads((path.parent / "endings.json").read_bytes())[path.name]
    np.testing.assert_allclose(frames.weights(runs), then, atol=1e-4)


def test_format_1_keeps_reading_the_privileged_state(tmp_path):
    stored = ROOT / "tests/fixtures/format-1/privileged"
    policy = eqxrl.load_policy(stored / "policy.safetensors")
    assert eqxrl.evaluate(policy, privileged.Told(), KEY).mean() == 1

    folder = shutil.copytree(stored / "unfinished", tmp_path / "run")
    for name, value in {"actor_obs": "state", "reward_scale": 2}.items():
        with pytest.raises(eqxrl.InputError, match=f"begun before {name} was a setting"):
            privileged.run(folder, {name: value}, resume=True)
    for _ in ("trained", "found finished"):
        [run] = privileged.run(folder, resume=True)
        assert (run.eval_return, run.settings["actor_obs"]) == (1, "all")
