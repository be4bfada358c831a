"""Atari's preprocessing: lives, rewards, FIRE and no-ops."""

import contextlib

import numpy as np
import pytest

import eqxrl
from tests.envs.host.helpers import play_one_game


def test_atari_learns_from_lives_and_signs_and_reports_whole_games():
    pytest.importorskip("ale_py")
    env = eqxrl.make_env("atari/spaceinvaders", threads=1)
    assert (env.name, env.stacked_frames) == ("atari/SpaceInvaders", 4)
    actions = np.random.default_rng(0).integers(6, size=(900, 1), dtype=np.int32)
    steps, episodes = play_one_game(env, actions)
    assert (steps.obs.shape, steps.obs.dtype) == ((900, 4, 84, 84), np.uint8)
    np.testing.assert_array_equal(steps.next_obs[:, :3], steps.obs[:, 1:])
    continues = ~episodes.ended[:-1]
    np.testing.assert_array_equal(steps.obs[1:][continues], steps.next_obs[:-1][continues])
    end = np.flatnonzero(episodes.ended)[0]
    assert steps.terminated[: end + 1].sum() == 3
    assert set(steps.reward.tolist()) == {0, 1}
    assert episodes.lengths[end] == end + 1

    whole = env.with_params(terminal_on_life_loss=False, clip_reward=False)
    raw, _ = play_one_game(whole, actions)
    assert raw.terminated[: end + 1].sum() == 1
    assert episodes.returns[end] == raw.reward[: end + 1].sum() > 5 * steps.reward[: end + 1].sum()
    with pytest.raises(eqxrl.InputError, match="sticky_actions=2: must be"):
        env.with_params(sticky_actions=2)


def breakout(copies, **params):
    pytest.importorskip("ale_py")
    env = eqxrl.make_env("atari/Breakout", threads=1, **params)
    return contextlib.closing(env.open(range(copies)))


@pytest.mark.parametrize(("terminal", "sticky"), [(True, 0), (False, 0), (False, 0.8)])
def test_atari_serves_each_life_for_an_agent_that_never_fires(terminal, sticky):
    params = {"terminal_on_life_loss": terminal, "sticky_actions": sticky, "max_frames": 2000}
    with breakout(1, **params) as games:
        games.reset()
        for _ in range(2):
            lives = 1
            while not ((step := games.step(np.zeros(1, int))).terminated | step.truncated):
                lives += step.life_lost is not None and step.life_lost[0]
            assert step.terminated
            assert lives == (5 if terminal else 1)
            games.reset_where(np.ones(1, bool))


def test_atari_s_first_serves_differ_as_its_no_ops_do():
    def first_serves(noop_max):
        """Where the ball is between the bricks and the paddle, and whether it flies right."""
        with breakout(1, noop_max=noop_max) as games:
            games.reset()
            for _ in range(24):
                games.reset_where(np.ones(1, bool))
                frames = [games.step(np.zeros(1, int)).obs[0] for _ in range(6)][-1]
                before, after = (np.nonzero(x[40:70, 4:80])[1].mean() for x in frames[[0, -1]])
                yield after, after > before

    assert {right for _, right in first_serves(30)} == {False, True}
    assert [len(set(first_serves(noop_max))) for noop_max in (0, 1)] == [1, 2]


def test_atari_restarts_one_game_and_leaves_the_other():
    with breakout(2) as games:
        games.reset()
        before = [games.step(np.zeros(2, int)).obs.copy() for _ in range(5)][-1]
        after, _ = games.reset_where(np.array([True, False]))
    assert not after[0, :3].any()
    np.testing.assert_array_equal(after[1], before[1])
