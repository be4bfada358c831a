import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import spaces
from pettingzoo import ParallelEnv
from pettingzoo.utils import BaseParallelWrapper, parallel_to_aec

import eqxrl
from eqxrl import blocks

KEY = jax.random.key(0)


class Relay(ParallelEnv):
    """Each agent earns 1 for its last legal action. `short` leaves after one of the three steps."""

    metadata = {"name": "relay"}  # noqa: RUF012
    possible_agents = ("long", "short")

    def __init__(self, render_mode=None, shared_reward=False):
        self.render_mode, self.shared_reward = render_mode, shared_reward

    def observation_space(self, agent):
        return spaces.Box(0, 4, (3 if agent == "long" else 2,), np.float64)

    def action_space(self, agent):
        return spaces.Discrete(4 if agent == "long" else 2)

    def reset(self, seed=None, options=None):
        self.agents, self.time = list(self.possible_agents), 0
        return self.observe()

    def step(self, actions):
        assert list(actions) == self.agents
        assert actions["long"] != 3
        assert actions.get("short", 0) < 2
        self.time += 1
        obs, infos = self.observe()
        rewards = {x: float(actions[x] == (2 if x == "long" else 1)) for x in self.agents}
        terminated = {x: x == "short" for x in self.agents}
        truncated = dict.fromkeys(self.agents, self.time == 3)
        self.agents = ["long"] if self.time < 3 else []
        return obs, rewards, terminated, truncated, infos

    def observe(self):
        obs = {x: np.full(self.observation_space(x).shape, 1.0 + self.time) for x in self.agents}
        return obs, {"long": {"action_mask": np.array([1, 1, 1, 0]), "time": self.time}}

    def state(self):
        return np.array([self.time], np.float32)

    def render(self):
        return np.full((8, 8, 3), 80 * self.time, np.uint8)


def three_steps(env):
    @jax.jit
    def roll_out():
        collector, noise = blocks.Collector.init(env, KEY, 1), jnp.tile(jnp.array([2, 1]), (3, 1))
        collector, *played = collector.roll_out(env, lambda _: 0, lambda *x: x[-1], noise, KEY)
        return played, blocks.close_envs(collector)

    return roll_out()[0]


@pytest.mark.parametrize("subprocesses", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_agents_are_padded_leave_and_are_cut_off(subprocesses):
    rollout, episodes = three_steps(eqxrl.make_env(Relay, subprocesses=subprocesses))
    assert rollout.obs["obs"][:2].tolist() == [[[1, 1, 1], [1, 1, 0]], [[2, 2, 2], [0, 0, 0]]]
    assert rollout.obs["action_mask"][0].tolist() == [[1, 1, 1, 0], [1, 1, 0, 0]]
    assert rollout.obs["privileged_state"][:, 1, 0].tolist() == [0, 1, 2]
    assert rollout.obs["alive"].T.tolist() == [[True, True, True], [True, False, False]]
    assert rollout.reward.T.tolist() == [[1, 1, 1], [1, 0, 0]]
    assert rollout.truncated.T.tolist() == [[False, False, True]] * 2
    assert not rollout.terminated.any()
    assert rollout.next_obs["obs"][2, 0].tolist() == [4, 4, 4]
    assert episodes.returns[episodes.ended].tolist() == [4]
    assert episodes.info["long/time"][-1] == 3


def test_a_shared_reward_reaches_those_that_have_left_and_counts_once():
    rollout, episodes = three_steps(eqxrl.make_env(Relay, shared_reward=True))
    assert rollout.reward.T.tolist() == [[1, 1, 1], [1, 1, 1]]
    assert episodes.returns[episodes.ended].tolist() == [3]


def test_a_team_is_checked_trained_scored_drawn_and_acts_alone(tmp_path):
    assert [x for x in eqxrl.check_env(Relay) if "starts alike" not in x] == []
    sizes = {"num_envs": 4, "num_steps": 12, "hidden_sizes": (8,), "total_timesteps": 1440}
    runs = eqxrl.run(eqxrl.PPO(Relay, lr=1e-2, **sizes), eval_episodes=2, out=tmp_path / "run")
    policy = eqxrl.load_runs(tmp_path / "run")[0, 0].policy
    assert runs[0, 0].eval_return == 4
    assert eqxrl.render(tmp_path / "relay.gif", policy, Relay, KEY) == 4
    assert policy({"obs": np.ones(3), "action_mask": np.array([1, 1, 1, 0])}, agent=0)[0] == 2


def test_a_game_of_turns_and_a_single_instance_are_refused():
    with pytest.raises(eqxrl.InputError, match="players take turns"):
        eqxrl.make_env(lambda: parallel_to_aec(Relay()))
    with pytest.raises(eqxrl.InputError, match="training needs many"):
        eqxrl.make_env(Relay())


def test_an_env_from_a_modules_parallel_env_has_its_own_name():
    def parallel_env():
        env = BaseParallelWrapper(Relay())
        env.shared_reward = True
        return env

    env = eqxrl.make_env(parallel_env)
    assert (env.name, env.shared_reward) == ("relay", True)
