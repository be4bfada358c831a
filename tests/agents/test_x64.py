"""The core of the contract with `jax_enable_x64`, where a Python number is 64 bits wide."""

import jax
import numpy as np
import pytest

import eqxrl
from tests.agents import test_contract as contract
from tests.agents import test_invalid_steps as invalid_steps
from tests.agents.test_contract import agent, match, result  # noqa: F401
from tests.helpers import KEY, SMALL_AGENTS, assert_same_runs, slow, slow_except


@pytest.fixture(autouse=True, scope="module")
def x64():
    jax.config.update("jax_enable_x64", True)  # for `run`'s threads too
    yield
    jax.config.update("jax_enable_x64", False)


@pytest.fixture(scope="module", params=slow_except(SMALL_AGENTS, "dqn"))
def make(request):
    return SMALL_AGENTS[request.param]


test_learns = contract.test_learns_from_observations_near_1000
test_a_saved_policy_is_whole = contract.test_a_saved_policy_is_whole
test_reports = contract.test_reports_true_steps_and_finite_diagnostics
test_a_key_decides_the_result = contract.test_a_key_decides_the_result
test_goes_on_from_invalid_steps = invalid_steps.test_evaluation_scores_no_bad_start


def test_the_env_computes_in_64_bits(result):  # noqa: F811
    assert result.state.collector.envs.obs.dtype == np.float64


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("dqn", {}),
        *(slow(x, {}) for x in SMALL_AGENTS if x != "dqn"),
        *(slow("recurrent_ppo", {"memory": x}) for x in ("lstm", "mingru", "s5")),
    ],
)
def test_traces_on_gymnax_s_envs(name, settings):
    small = SMALL_AGENTS[name]
    envs = ["Pendulum-v1"] if contract.is_continuous(small) else ["CartPole-v1", "Breakout-MinAtar"]
    for env in envs:
        shapes = jax.eval_shape(eqxrl.train, small(env, normalize_obs=True, **settings), KEY)
        assert {leaf.dtype for leaf in jax.tree.leaves(shapes.policy.network)} == {np.dtype("f")}


def test_an_env_that_was_built_in_64_bits_is_not_reused_in_32():
    wide = eqxrl.make_env("Breakout-MinAtar").raw
    with jax.enable_x64(False):
        narrow = eqxrl.make_env("Breakout-MinAtar").raw
    assert (wide.action_set.dtype, narrow.action_set.dtype) == (np.int64, np.int32)


def test_a_run_resumes_to_the_same_bits(tmp_path):
    def stop(chunk):
        raise KeyboardInterrupt

    dqn = SMALL_AGENTS["dqn"]("CartPole-v1", total_timesteps=2000, n_step=2)
    with pytest.raises(KeyboardInterrupt):
        eqxrl.run(dqn, out=tmp_path / "broken", callback=stop, eval_episodes=2)
    resumed = eqxrl.run(dqn, out=tmp_path / "broken", resume=True, eval_episodes=2)
    assert_same_runs(resumed, eqxrl.run(dqn, out=tmp_path / "whole", eval_episodes=2))
