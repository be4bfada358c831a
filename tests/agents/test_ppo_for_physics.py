"""What Brax's and MuJoCo Playground's tuned settings need from PPO."""

import dataclasses

import distrax
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.stats

import eqxrl
from eqxrl import blocks, nn
from eqxrl.agents.ppo import adapt_rate
from eqxrl.blocks.actions import squashed_entropy
from tests.helpers import KEY, SMALL_AGENTS, assert_identical
from tests.toy_envs import Aim, Match

small_ppo = SMALL_AGENTS["ppo"]
ALL_OF_IT = {"squash": True, "state_dependent_std": True, "initial_std": 0.5}
ALL_OF_IT |= {"critic_hidden_sizes": (8, 4), "lr_schedule": "adaptive"}


def test_the_entropy_after_tanh_is_that_of_numerical_integration():
    mean, spread = [0.0, 1.0, -2.0], [0.1, 1.0, 2.0]
    expected = 0
    for normal in map(scipy.stats.norm, mean, spread):
        expected += normal.entropy() + normal.expect(
            lambda x: -2 * np.log(np.cosh(x)), lb=-20, ub=20
        )
    normal = distrax.Normal(jnp.array(mean), jnp.array(spread))
    diagonal = distrax.MultivariateNormalDiag(normal.loc, normal.scale)
    for each in (distrax.Independent(normal, 1), diagonal):
        assert squashed_entropy(each) == pytest.approx(expected, abs=0.005)
    with pytest.raises(eqxrl.InputError, match="normal distribution, not a Laplace"):
        squashed_entropy(distrax.Laplace(0.0, 1.0))


@pytest.mark.slow
def test_a_squashed_policy_learns_within_its_bounds_and_is_saved_whole(tmp_path):
    result = eqxrl.train(small_ppo(Aim(), **ALL_OF_IT), KEY)
    [action], _ = result.policy(jnp.zeros(1))
    distribution, _ = result.policy.network(jnp.zeros(1))
    assert action == pytest.approx(7, abs=0.1)
    assert distribution.mean() == pytest.approx(np.arctanh(0.5), abs=0.05)
    assert result.metrics["episode_return"][-1] > -0.4

    rates = result.metrics["lr"]
    assert 1e-5 <= rates.min() < rates.max() <= 1.001e-2
    assert 0.003 < np.median(result.metrics["approx_kl"]) < 0.03

    eqxrl.save_policy(tmp_path / "policy", result.policy)
    loaded = eqxrl.load_policy(tmp_path / "policy")
    assert [x.weight.size for x in loaded.network.critic.layers] == [8, 32, 4]
    assert_identical(loaded(jnp.ones(1), key=KEY), result.policy(jnp.ones(1), key=KEY))


@pytest.mark.parametrize("memory", [None, pytest.param("gru", marks=pytest.mark.slow)])
def test_the_spread_starts_as_given_and_may_follow_the_state(memory):
    def spreads(**settings):
        agent = small_ppo(Aim(), memory=memory, initial_std=0.3, **settings)
        network = jax.jit(lambda: agent.init(KEY).learner.network)().unpack()
        blank = network.initial_memory() if memory else None
        outputs = jax.vmap(lambda obs: blocks.forward(network, obs, blank)[0][0].stddev())
        return jax.jit(outputs)(jnp.array([[0.0], [3.0]])).ravel()

    np.testing.assert_allclose(spreads(), 0.3, rtol=1e-6)
    first, second = spreads(state_dependent_std=True)
    assert first != second
    np.testing.assert_allclose([first, second], 0.3, atol=0.02)


def test_the_adaptive_rate_worked_values():
    def learner():
        weights = nn.Dense(1, 1, key=KEY)
        return dataclasses.replace(
            blocks.Learner.init(weights, optax.sgd), rate_multiple=jnp.ones(())
        )

    def rate(kl, lr=3e-3, target=None):
        return adapt_rate(learner(), lr, {"approx_kl": kl}, target)[1]

    rates = [rate(0.021), rate(0.019), rate(0.006), rate(0.004), rate(0.0), rate(0.021, target=1.0)]
    assert rates == pytest.approx([2e-3, 3e-3, 3e-3, 4.5e-3, 3e-3, 4.5e-3])
    assert [rate(1e-3, lr=9e-3), rate(1.0, lr=1.2e-5)] == pytest.approx([1e-2, 1e-5])

    slowed, _ = adapt_rate(learner(), 3e-3, {"approx_kl": 1.0}, None)
    stepped, _ = slowed.update(lambda layer: (layer.bias.sum(), {}), 3e-3)
    assert stepped.network.unpack().bias == pytest.approx(-2e-3)


def test_what_cannot_apply_is_refused():
    class Boundless(Aim):
        action_space = eqxrl.Box(-np.inf, np.inf, (1,))

    for name in ("squash", "state_dependent_std", "initial_std"):
        with pytest.raises(eqxrl.InputError, match=f"{name}=.*Match has discrete actions"):
            eqxrl.PPO(Match(), **{name: ALL_OF_IT[name]})
    for name in ("critic_hidden_sizes", "state_dependent_std", "initial_std"):
        with pytest.raises(eqxrl.InputError, match=f"{name}=.*Set it in your factory"):
            eqxrl.PPO(Aim(), network=nn.ActorCritic, **{name: ALL_OF_IT[name]})
    with pytest.raises(eqxrl.InputError, match="squash=true: needs bounds"):
        eqxrl.PPO(Boundless(), squash=True)
    with pytest.raises(eqxrl.InputError, match=r"lr_schedule=.?adaptive"):
        eqxrl.SAC(Aim(), lr_schedule="adaptive")
