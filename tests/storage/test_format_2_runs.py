"""A run of format 2 continues as it began, though a new run would differ."""

import json
import shutil

import numpy as np
import pytest

import eqxrl
from tests.helpers import KEY, ROOT

pytest.importorskip("gymnasium")

from tests.fixtures import begun

STORED = ROOT / "tests/fixtures/format-2/begun"
ENDINGS = json.loads((STORED / "endings.json").read_bytes())


def copy_of(name, tmp_path):
    if name == "envpool":
        pytest.importorskip("envpool")
    return shutil.copytree(STORED / name, tmp_path / "run")


def assert_ends_as_it_did(name, run):
    assert run.status == "finished"
    np.testing.assert_allclose(begun.weights(run.policy), ENDINGS[name], atol=1e-3)


@pytest.mark.parametrize(
    "name",
    [x if x == "stacked" else pytest.param(x, marks=pytest.mark.slow) for x in begun.AGENTS],
)
def test_python_resumes_it_twice_and_extends_it_twice(name, tmp_path):
    folder, agent = copy_of(name, tmp_path), begun.AGENTS[name]()
    with pytest.raises(KeyboardInterrupt):
        begun.run(agent, folder, resume=True, callback=begun.interrupt)
    for _ in ("trained", "found finished"):
        assert_ends_as_it_did(name, begun.run(agent, folder, resume=True)[0, 0])

    for times in (2, 3):
        steps = times * agent.total_timesteps
        longer = begun.AGENTS[name](total_timesteps=steps)
        with pytest.raises(KeyboardInterrupt):
            begun.run(longer, folder, resume=True, callback=begun.interrupt)
        [run] = begun.run(longer, folder, resume=True)
        assert (run.status, run.steps[-1]) == ("finished", steps)


@pytest.mark.slow
@pytest.mark.parametrize("name", [x for x in begun.AGENTS if x not in ("tuple", "switches")])
def test_the_command_resumes_it_and_extends_it(name, command, tmp_path):
    folder = copy_of(name, tmp_path)
    status, _, err = command(f"resume {folder}")
    assert status == 0, err
    [run] = eqxrl.load_runs(folder)
    assert_ends_as_it_did(name, run)

    status, _, err = command(f"resume {folder} total_timesteps={2 * run.steps[-1]}")
    assert status == 0, err
    assert eqxrl.load_runs(folder)[0, 0].steps[-1] == 2 * run.steps[-1]


@pytest.mark.slow
def test_a_kept_replay_of_whole_stacks_is_extended(tmp_path):
    longer = begun.AGENTS["stacked"](total_timesteps=800)
    [run] = begun.run(longer, copy_of("stacked-finished", tmp_path), resume=True)
    assert (run.status, run.steps[-1]) == ("finished", 800)


@pytest.mark.slow
def test_the_same_command_keeps_its_recipe_s_schedules(command, tmp_path):
    folder = copy_of("command", tmp_path)
    for steps in (24_000, 30_000):
        words = begun.COMMAND.replace("24000", str(steps))
        status, _, err = command(f"{words} out={folder} resume=true")
        assert status == 0, err
        [run] = eqxrl.load_runs(folder)
        schedules = run.settings["learning_starts"], run.settings["epsilon_anneal_time"]
        assert (run.steps[-1], schedules) == (steps, (1000, 20_000))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["c51", "rainbow"])
def test_its_settings_file_resumes_it(name, command, tmp_path):
    folder = copy_of(name, tmp_path)
    status, _, err = command(f"{name} config={folder / 'config.yaml'} out={folder} resume=true")
    assert status == 0, err
    assert_ends_as_it_did(name, eqxrl.load_runs(folder)[0, 0])


def test_its_actor_goes_on_reading_the_critic_s_entry():
    logits = begun.logits(eqxrl.load_policy(STORED / "critic.safetensors"))
    np.testing.assert_allclose(logits, ENDINGS["logits"], atol=1e-6)
    assert np.ptp(logits, axis=0).min() > 1e-3


@pytest.mark.parametrize("name", ["tuple", "switches"])
def test_a_policy_that_saw_no_mask_plays_its_env(name, tmp_path):
    agent = begun.AGENTS[name]()
    [run] = begun.run(agent, copy_of(name, tmp_path), resume=True)
    assert eqxrl.evaluate(run.policy, agent.env, KEY, 2).mean() == run.eval_return
