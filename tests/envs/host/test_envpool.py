"""EnvPool's final observations, frame stacks and masks."""

import gymnasium
import jax
import numpy as np
import pytest

import eqxrl
from tests.envs.host.helpers import by_env, play, play_one_game
from tests.helpers import KEY, assert_identical


def test_envpool_gives_final_observations_and_loses_no_step():
    pytest.importorskip("envpool")
    env = eqxrl.make_env("envpool/CartPole-v1", max_episode_steps=3)
    actions = by_env([1] * 7, [0] * 7)
    steps, episodes = play(env, actions)
    assert_identical(play(env, actions)[0], steps)
    assert steps.truncated[:, 0].tolist() == [0, 0, 1, 0, 0, 1, 0]
    assert episodes.returns[episodes.ended].tolist() == [3] * 4
    assert (steps.next_obs[2, :, 1] * np.array([1, -1]) > 0.5).all()
    assert (abs(steps.obs[3]) < 0.05).all()


def test_envpool_tells_of_a_stack_of_grey_frames():
    pytest.importorskip("envpool")
    env = eqxrl.make_env("envpool/Pong-v5", stack_num=3)
    assert (env.stacked_frames, env.with_params(gray_scale=False).stacked_frames) == (3, 1)
    steps, _ = play_one_game(env, np.zeros((30, 1), np.int32))
    np.testing.assert_array_equal(steps.next_obs[:, :2], steps.obs[:, 1:])


def test_envpool_s_snake_reaches_its_time_limit_within_its_space():
    pytest.importorskip("envpool")
    in_circles = np.arange(4000, dtype=np.int32)[:, None] % 4
    _, episodes = play_one_game(eqxrl.make_env("envpool/Snake-v1"), in_circles)
    assert episodes.lengths[episodes.ended].tolist() == [4000]


def small_policy(env):
    sizes = {"num_envs": 2, "num_steps": 4, "num_minibatches": 1, "hidden_sizes": [4]}
    return eqxrl.train(eqxrl.PPO(env, total_timesteps=8, **sizes), KEY).policy


@pytest.mark.filterwarnings("ignore:.*precision lowered")
def test_envpool_s_mask_of_combinations_binds_in_a_plain_loop(tmp_path):
    envpool = pytest.importorskip("envpool")
    env = eqxrl.make_env("envpool/BinPack-v2")
    assert env.action_space == eqxrl.Discrete(40 * 20)
    eqxrl.save_policy(tmp_path / "policy", small_policy(env))
    policy = eqxrl.load_policy(tmp_path / "policy")
    assert (eqxrl.evaluate(policy, env, KEY, 2) > 0).all()  # an illegal first move earns nothing

    pool = envpool.make("BinPack-v2", "gymnasium", num_envs=1)
    obs, _ = pool.reset()
    for key in jax.random.split(KEY, 3):
        action, _ = policy(jax.tree.map(lambda x: x[0], obs), key=key)
        assert pool.action_space.contains(action)
        assert obs["action_mask"][0, *action]
        obs, *_ = pool.step(action[None])


def test_an_actor_does_not_read_the_critic_s_entry_of_mjlab():
    pytest.importorskip("envpool")
    policy = small_policy("envpool/Mjlab-Cartpole-Balance-v0")
    assert list(policy.observation_space) == ["actor"]


def test_a_mask_in_the_info_of_envpool_binds():
    pytest.importorskip("envpool")
    env = eqxrl.make_env("envpool/Taxi-v4", max_episode_steps=2)
    steps, _ = play(env, by_env([0, 1, 2], [3, 2, 1]))
    taxi = gymnasium.make("Taxi-v4").unwrapped
    for obs in (steps.obs, steps.next_obs):
        masks = [taxi.action_mask(int(state)) for state in obs["obs"].ravel()]
        np.testing.assert_array_equal(obs["action_mask"].reshape(-1, 6), masks)
