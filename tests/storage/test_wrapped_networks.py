"""Format 2 stored a network that was kept from some entries inside a wrapper."""

import dataclasses
import json
import shutil

import numpy as np
import pytest

import eqxrl
from eqxrl.storage.layouts import to_stored
from eqxrl.storage.migrations import without_wrappers
from tests.fixtures import wrapped
from tests.helpers import KEY, ROOT, slow

STORED = ROOT / "tests/fixtures/format-2/wrapped"
ENDINGS = json.loads((STORED / "endings.json").read_bytes())


@pytest.mark.parametrize("name", ["ppo", slow("dqn")])
def test_a_checkpoint_is_resumed_to_the_same_end(name, tmp_path):
    folder = shutil.copytree(STORED / name / "unfinished", tmp_path / "run")
    [run] = wrapped.run(wrapped.AGENTS[name], folder, resume=True)
    np.testing.assert_allclose(wrapped.weights(run.policy), ENDINGS[name], atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("name", wrapped.AGENTS)
def test_a_kept_state_is_extended_and_starts_a_new_run(name, tmp_path):
    agent, folder = (
        wrapped.AGENTS[name],
        shutil.copytree(STORED / name / "finished", tmp_path / "a"),
    )
    still = dataclasses.replace(agent, lr=1e-12)
    started = eqxrl.train(still, KEY, start_from=folder).policy
    np.testing.assert_allclose(wrapped.weights(started)[-6:], ENDINGS[name][-6:], atol=1e-5)

    longer = dataclasses.replace(agent, total_timesteps=2 * agent.total_timesteps)
    [run] = wrapped.run(longer, folder, resume=True)
    assert (run.status, run.steps[-1]) == ("finished", longer.total_timesteps)


def test_a_present_state_keeps_its_own_field_named_network():
    state = wrapped.AGENTS["dqn"].init(KEY)
    arrays = to_stored(state)
    assert "learner/network/arrays/network/layers/1/weight" in arrays
    assert without_wrappers(arrays, state).keys() == arrays.keys()
