"""Python envs keep the contract of those in JAX: final observations, and invalid steps."""

import contextlib
import functools
import itertools

import jax
import numpy as np
import pytest
from gymnasium import spaces

import eqxrl
from eqxrl.envs.host.autoreset import play_unguarded
from eqxrl.envs.host.callbacks import raising_env_errors
from tests.envs.host.helpers import CLOCK, by_env, play
from tests.helpers import assert_identical
from tests.python_envs import (
    Counted,
)


def test_an_episode_ends_with_its_final_observation_though_the_array_is_reused():
    steps, episodes = play(CLOCK, by_env([0, 0, 0, 0], [0, 1, 0, 0]))
    assert steps.obs[..., 0].T.tolist() == [[0, 1, 2, 0], [0, 1, 0, 1]]
    assert steps.next_obs[..., 0].T.tolist() == [[1, 2, 3, 1], [1, 2, 1, 2]]
    assert_identical(steps.obs[..., 1], steps.next_obs[..., 1])
    assert len(np.unique(steps.obs[..., 1])) == 4  # each episode has luck of its own
    assert steps.truncated.T.tolist() == [[0, 0, 1, 0], [0, 0, 0, 0]]
    assert steps.terminated.T.tolist() == [[0, 0, 0, 0], [0, 1, 0, 0]]
    ended = np.asarray(episodes.ended)
    assert episodes.returns[ended].tolist() == [4, 6]
    assert episodes.info["stats/time"][ended].tolist() == [2, 3]
    np.testing.assert_array_equal(episodes.info["won"][ended], [1, np.nan])


def test_steps_and_starts_that_are_not_finite_are_invalid():
    steps, episodes = play(CLOCK, by_env([0, 2, 0, 0], [3, 0, 0, 0]))
    assert steps.invalid.T.tolist() == [[0, 1, 0, 0], [0, 1, 0, 0]]
    assert steps.truncated[1].all()
    assert not steps.next_obs[1].any()
    assert steps.reward.T.tolist() == [[2, 0, 2, 2], [2, 0, 2, 2]]
    assert np.isfinite(steps.obs).all()
    assert steps.obs[2, :, 0].tolist() == [0, 0]
    assert episodes.ended.T.tolist() == [[0, 1, 0, 0], [1, 0, 0, 0]]  # a bad start is no episode


class Replaying(Counted):
    """Shows these observations in turn, across episodes of two steps."""

    action_space = spaces.Discrete(1)

    def __init__(self, space, shown, terminates=False):
        super().__init__()
        self.terminates = terminates
        self.observation_space, self.shown = space, itertools.cycle(shown)

    def reset(self, *, seed=None, options=None):
        self.time = 0
        return next(self.shown), {}

    def step(self, action):
        self.time += 1
        over = self.time == 2
        return next(self.shown), 0.0, over and self.terminates, over and not self.terminates, {}


@pytest.mark.parametrize("place", range(4), ids=["start", "step", "truncated", "later_start"])
@pytest.mark.parametrize(
    ("space", "inside", "outside", "message"),
    [
        (spaces.Discrete(3, start=1), 3, 4, r"Discrete\(3, start=1\): it holds 4"),
        (spaces.Discrete(3, start=1), 1, 0, "it holds 0"),
        (spaces.Discrete(3), 2, 2**32, "it holds 4294967296"),
        (
            spaces.Dict(x=spaces.Discrete(9), y=spaces.Tuple([spaces.MultiDiscrete([4, 2])])),
            {"x": 8, "y": ([3, 1],)},
            {"x": 8, "y": ([3, 2],)},
            r"observation's y/0 leaves its space, MultiDiscrete\(\[4 2\]\): it holds 2",
        ),
    ],
    ids=["above", "below", "wrapping", "nested"],
)
def test_a_category_outside_its_space_is_refused(space, inside, outside, message, place):
    def play_an_episode(shown):
        env = eqxrl.make_env(functools.partial(Replaying, space, shown), info_keys=[])
        with contextlib.closing(play_unguarded(env, [0], 1, lambda *_: np.int32([0]))) as steps:
            return len(list(itertools.islice(steps, 4)))

    assert play_an_episode([inside]) == 4
    with pytest.raises(eqxrl.InputError, match=message):
        play_an_episode([inside] * place + [outside] + [inside] * 4)


def test_a_compiled_program_stops_at_a_category_outside_its_space():
    env = eqxrl.make_env(lambda: Replaying(spaces.Discrete(3), [0] * 7 + [3]), info_keys=[])
    with pytest.raises(eqxrl.InputError, match="leaves its space"), raising_env_errors():
        jax.block_until_ready(play(env, by_env([0] * 6)))


def test_a_terminated_step_may_reach_any_category():
    def showing(*shown):
        return eqxrl.make_env(lambda: Replaying(spaces.Discrete(3), shown, True), info_keys=[])

    assert np.sum(play(showing(0, 1, 3), by_env([0] * 6))[0].terminated) == 3
    with contextlib.closing(
        play_unguarded(showing(0, 1, 3), [0], 1, lambda *_: np.int32([0]))
    ) as steps:
        assert [seen.obs.item() for seen in itertools.islice(steps, 4)] == [0, 1, 3, 1]
    with pytest.raises(eqxrl.InputError, match="leaves its space"), raising_env_errors():
        jax.block_until_ready(play(showing(0, 3, 1), by_env([0] * 6)))
