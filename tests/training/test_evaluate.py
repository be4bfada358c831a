"""Evaluations that are cut off, and spaces with unusual bounds."""

import jax.numpy as jnp
import numpy as np
import pytest

import eqxrl
from tests.helpers import KEY, SMALL_AGENTS
from tests.toy_envs import Match, Plateau


def test_an_evaluation_that_is_cut_off_says_so(caplog):
    policy = eqxrl.Policy(lambda obs: jnp.zeros(2), Plateau().observation_space, eqxrl.Discrete(2))
    assert list(eqxrl.evaluate(policy, Plateau(), KEY, 2, max_steps=3)) == [2, 2]
    assert not caplog.text
    assert list(eqxrl.evaluate(policy, Plateau(), KEY, 2, max_steps=2)) == [1, 1]
    assert "2 of 2 evaluation episodes on Plateau were cut off after 2 steps" in caplog.text


class Shifted(Match):
    """The side is seen as 5 or 6, and named as −3 or −2."""

    observation_space = eqxrl.Discrete(2, start=5)
    action_space = eqxrl.Discrete(2, start=-3)

    def reset(self, key):
        side = super().reset(key)[1]
        return side + 5, side

    def step(self, state, action, key):
        return super().step(state, action + 3, key)._replace(obs=state + 5)


@pytest.mark.parametrize("name", ["ppo", "dqn"])
def test_a_space_s_start_holds_from_training_to_a_saved_policy(name, tmp_path):
    result = eqxrl.train(SMALL_AGENTS[name](Shifted(), total_timesteps=4000), KEY)
    eqxrl.save_policy(tmp_path / "policy", result.policy)
    policy = eqxrl.load_policy(tmp_path / "policy")
    assert [policy(jnp.int32(side))[0] for side in (5, 6)] == [-3, -2]
    assert eqxrl.evaluate(policy, Shifted(), KEY).mean() == 1


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_the_largest_float_is_no_bound(dtype):
    box = eqxrl.Box([np.finfo(dtype).min, 2], [np.finfo(dtype).max, 6], dtype=dtype)
    assert (list(box.low), list(box.high)) == ([-np.inf, 2], [np.inf, 6])
    assert not box.is_bounded


def test_a_run_tells_of_a_cut_evaluation(caplog):
    class Endless(Plateau):
        def step(self, state, action, key):
            return super().step(state, action, key)._replace(truncated=False)

    agent = SMALL_AGENTS["pqn"](Endless(), total_timesteps=128)
    [run] = eqxrl.run(agent, eval_episodes=1, eval_points=1)
    assert run.eval_return == 99_999
    assert caplog.text.count("were cut off after 100,000 steps") == 1
