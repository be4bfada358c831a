"""A mask that an env gives on the side joins its observation."""

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

import eqxrl
from tests.envs.host.helpers import by_env, play
from tests.python_envs import Echo


def test_a_mask_in_info_or_from_a_method_joins_the_observation():
    [name] = [x for x in gymnasium.registry if x.startswith("Taxi-")]
    steps, _ = play(eqxrl.make_env(f"gymnasium/{name}"), by_env([0, 1, 2]))
    taxi = gymnasium.make(name).unwrapped
    masks = [taxi.action_mask(int(state)) for state in steps.obs["obs"][:, 0]]
    np.testing.assert_array_equal(steps.obs["action_mask"][:, 0], masks)

    class Masked(Echo):
        def action_masks(self):
            return [True, False, False, True, True]

    env = eqxrl.make_env(lambda: Masked(spaces.MultiDiscrete([2, 3])), info_keys=[])
    steps, _ = play(env, np.array([[[0, 1]]], np.int32))
    assert steps.obs["action_mask"][0, 0].tolist() == [[1, 0, 0], [0, 1, 1]]


class Masked(Echo):
    def action_masks(self):
        return np.array([[1, 0, 1], [0, 1, 1]])


@pytest.mark.parametrize(
    "space",
    [
        spaces.MultiDiscrete([2, 3]),
        spaces.Tuple([spaces.Discrete(2), spaces.Discrete(3)]),
        spaces.Box(0, np.array([1, 2]), dtype=np.int16),
    ],
)
def test_a_mask_binds_any_discrete_actions_and_may_be_padded(space):
    class Strict(Masked):
        def step(self, action):
            assert tuple(action) in [(0, 1), (0, 2)]
            return *super().step(action)[:4], {"legal": True}

    env = eqxrl.make_env(lambda: Strict(space))
    steps, _ = play(env, np.array([[[0, 1]]], np.int32))
    assert steps.obs["action_mask"][0, 0].tolist() == [[1, 0, 0], [0, 1, 1]]
    assert env.info_names == ("legal",)  # so the trial episode kept to the mask


def test_a_mask_that_cannot_bind_is_told_of(caplog):
    eqxrl.make_env(lambda: Masked(spaces.Box(0, 1, (3,))))
    assert "its mask is ignored, since its actions are continuous" in caplog.text
    with pytest.raises(eqxrl.InputError, match="mask for a Dict of actions"):
        eqxrl.make_env(lambda: Masked(spaces.Dict(b=spaces.Discrete(2), a=spaces.Discrete(3))))
