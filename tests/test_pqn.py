import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import eqxrl
from eqxrl import blocks
from eqxrl.agents.pqn import Batch
from tests.helpers import KEY, SMALL_AGENTS
from tests.toy_envs import Match


def targets(rewards, next_values, terminated=(), truncated=(), **settings):
    def flags(steps):
        return jnp.isin(jnp.arange(len(rewards)), jnp.array(steps, int))[:, None]

    next_obs = jnp.array([[[value, -9.0]] for value in next_values])
    reward = jnp.array(rewards, float)[:, None]
    rollout = blocks.Transition(
        next_obs + 50, reward, reward, next_obs, flags(terminated), flags(truncated)
    )
    agent = eqxrl.PQN(Match(), **{"gamma": 1, "q_lambda": 0.5, "reward_scale": 1} | settings)
    judged = jax.vmap(lambda step: agent._judge(lambda obs: obs, step))(rollout)
    return list(agent._targets(*judged)[:, 0])


def test_q_lambda_worked_values():
    assert targets([0, 0, 0], [1, 2, 4]) == [2, 3, 4]
    assert targets([8, 8, 8], [0, 0, 0], reward_scale=0.5) == [7, 6, 4]


def test_no_trace_or_value_leaks_across_episodes():
    assert targets([1, 100], [10, 0], truncated=[0]) == [11, 100]
    assert targets([1, 100], [10, 0], truncated=[0], bootstrap_truncation=False) == [1, 100]
    assert targets([1, 100], [np.nan, np.nan], terminated=[0, 1]) == [1, 100]


def test_loss_worked_values():
    batch = Batch(jnp.array([[1.0, 2.0], [3.0, 4.0]]), jnp.array([1, 0]), jnp.array([0.0, 7.0]))
    loss, metrics = eqxrl.PQN(Match()).compute_loss(lambda obs: obs, batch, KEY)
    assert (loss, metrics["mean_q"]) == ((4 + 16) / 4, 2.5)


def test_the_layer_norm_is_equinox_s():
    x = 3 + 2 * jax.random.normal(KEY, (16,))
    expected = eqx.nn.LayerNorm(16, eps=1e-6)(x)
    np.testing.assert_allclose(eqxrl.nn.layers.LayerNorm(16)(x), expected, atol=1e-5)


def test_the_convolutional_network_trains_and_is_saved(tmp_path):
    agent = SMALL_AGENTS["pqn"]("Breakout-MinAtar", network="conv", total_timesteps=1280)
    result = eqxrl.train(agent, KEY)
    assert np.isfinite(result.metrics["loss"]).all()
    assert list(result.metrics["epsilon"][:4]) == pytest.approx([1, 0.525, 0.05, 0.05])
    eqxrl.save_policy(tmp_path / "conv", result.policy)
    assert eqx.tree_equal(eqxrl.load_policy(tmp_path / "conv").network, result.policy.network)
