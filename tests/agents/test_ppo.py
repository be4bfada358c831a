import distrax
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import eqxrl
from eqxrl import blocks
from eqxrl.agents import ppo
from tests.helpers import KEY, SMALL_AGENTS, differ
from tests.toy_envs import Aim, Lock, Match, Plateau

small_ppo = SMALL_AGENTS["ppo"]


def test_clipped_surrogate_worked_values():
    ratio, advantage = jnp.array([1.5, 1.5, 0.5, 0.5]), jnp.array([1.0, -1.0, 1.0, -1.0])
    loss, grad = jax.value_and_grad(ppo.clipped_surrogate_loss)(ratio, advantage, 0.2)
    assert loss == pytest.approx(-(1.2 - 1.5 + 0.5 - 0.8) / 4)
    np.testing.assert_allclose(grad, [0, 0.25, -0.25, 0])


def test_drift_worked_values():
    def loss(ratio, advantage):
        return ppo.drift_loss(jnp.log(jnp.array([ratio])), jnp.array([advantage]), 2.0, 0.6)

    assert loss(3.0, 1.0) == pytest.approx(-(3 - (2 - 2 * np.tanh(1))))
    assert loss(np.exp(-0.3), -2.0) == pytest.approx(2 * np.exp(-0.3) + 0.6 - 0.6 * np.tanh(1))
    # A step in the wrong direction has no drift.
    assert (loss(0.5, 1.0), loss(2.0, -1.0)) == pytest.approx((-0.5, 2))


def test_dpo_learns_and_is_not_the_clipped_objective():
    dpo, clip = (eqxrl.train(small_ppo(Match(), objective=x), KEY) for x in ("dpo", "clip"))
    assert dpo.metrics["episode_return"][-1] > 0.98
    assert differ(dpo.policy, clip.policy)


def test_clipped_value_loss_worked_values():
    value, old, target = jnp.array([1.0, -1.0]), jnp.zeros(2), jnp.ones(2)
    assert ppo.clipped_value_loss(value, old, target, 0.2) == pytest.approx((0.64 + 4) / 4)


def test_a_cut_off_step_is_valued_by_its_final_observation():
    class Echo(eqx.Module):
        def __call__(self, obs):
            return distrax.Categorical(logits=jnp.zeros(2)), obs[0]

    def advantage(terminated):
        rollout = blocks.Transition(
            obs=jnp.zeros((2, 1, 1)),
            action=jnp.zeros((2, 1), int),
            reward=jnp.array([[2.0], [100.0]]),
            next_obs=jnp.array([[[10.0]], [[0.0]]]),
            terminated=jnp.array([[terminated], [False]]),
            truncated=jnp.array([[True], [False]]),
            invalid=jnp.zeros((2, 1), bool),
        )
        sizes = {"num_envs": 1, "num_steps": 2, "num_minibatches": 1}
        agent = eqxrl.PPO(Plateau(), gamma=0.9, network=lambda *_, key: Echo(), **sizes)
        judged = jax.vmap(lambda step: blocks.judge(Echo(), agent.env.action_space, step))(rollout)
        return agent.compute_advantages(Echo(), agent.init(KEY).collector, judged).advantage[0]

    assert advantage(terminated=False) == pytest.approx(11)
    assert advantage(terminated=True) == pytest.approx(2)


def test_off_centre_bounds():
    agent = small_ppo(Aim(), normalize_reward=True)
    assert agent.policy(agent.init(KEY))(jnp.zeros(1))[0] == pytest.approx(5)
    result = eqxrl.train(agent, KEY)
    assert result.policy(jnp.zeros(1))[0] == pytest.approx(7, abs=0.1)
    # Logged returns are raw: at first, the mean distance of N(5, 1) from 7.
    assert result.metrics["episode_return"][0] == pytest.approx(-2, abs=0.3)


class WideGaussian(eqx.Module):
    mean: jax.Array

    def __init__(self, observation_space, action_space, *, key):
        self.mean = jnp.zeros(1)

    def __call__(self, obs):
        return distrax.MultivariateNormalDiag(self.mean, jnp.full(1, 30.0)), self.mean[0]


def test_clipped_actions_keep_their_sampled_log_probability():
    agent = eqxrl.PPO(Aim(), network=WideGaussian, num_steps=32)

    @jax.jit
    def first_loss(key):
        state = agent.init(key)
        network = state.learner.network
        collector, judged, _ = agent.collect_rollout(network, state.collector, key)
        batch = agent.compute_advantages(network, collector, judged)
        return judged.transition, batch, agent.compute_loss(network, batch, key)[1]

    rollout, batch, metrics = first_loss(KEY)
    assert np.isfinite(rollout.reward).all()
    assert batch.action.std() == pytest.approx(30, rel=0.2)
    expected = jax.scipy.stats.norm.logpdf(batch.action[:, 0], scale=30)
    np.testing.assert_allclose(batch.log_prob, expected, rtol=1e-5)
    assert metrics["approx_kl"] == metrics["clip_fraction"] == 0


@pytest.mark.parametrize(("masked", "best"), [(False, [1, 3]), (True, [1, 2])])
def test_multi_discrete_actions(masked, best):
    result = eqxrl.train(small_ppo(Lock(masked)), KEY)
    assert list(result.policy(Lock(masked).reset(KEY)[0])[0]) == best
    assert result.metrics["episode_return"].max() <= 2
    assert result.metrics["entropy"][0] == pytest.approx(np.log(6 if masked else 8), abs=0.2)


def test_the_padding_of_an_own_multi_discrete_network_is_never_chosen():
    def network(obs):
        return distrax.Independent(distrax.Categorical(jnp.tile(jnp.arange(4.0), (2, 1))), 1)

    policy = eqxrl.Policy(network, Lock().observation_space, Lock().action_space)
    assert list(policy(jnp.zeros(1))[0]) == [1, 3]


def test_evaluation_keeps_to_the_bounds_of_the_env_it_plays():
    policy = eqxrl.Policy(lambda obs: obs, Aim().observation_space, eqxrl.Box(20, 30, (1,)))
    assert eqxrl.evaluate(policy, Aim(), KEY, episodes=1)[0] == -2  # 25 is clipped to 9


def test_default_widths_follow_the_action_space():
    assert eqxrl.PPO("CartPole-v1").implied_settings["hidden_sizes"] == (64, 64)
    assert eqxrl.PPO("Pendulum-v1").implied_settings["hidden_sizes"] == (256, 256)


@pytest.mark.slow
def test_learns_cartpole():
    result = eqxrl.train(eqxrl.PPO("CartPole-v1", total_timesteps=60_000, lr=1e-3), KEY)
    assert np.nanmean(result.metrics["episode_return"][-30:]) > 120  # at random: 22


def test_a_minibatch_of_one_keeps_its_advantage():
    advantage = jnp.array([3.0, 7.0, 0.0])
    assert blocks.standardized(advantage[:1], jnp.ones(1)) == 3
    np.testing.assert_allclose(
        blocks.standardized(advantage, jnp.array([1.5, 1.5, 0]))[:2], [-1, 1]
    )
    agent = small_ppo(Match(), total_timesteps=1280, num_minibatches=128, update_epochs=1)
    assert eqxrl.train(agent, KEY).metrics["episode_return"][-1] > 0.95


def test_switches_of_the_loss_worked_values():
    class Constant(eqx.Module):
        def __call__(self, obs):
            return distrax.Categorical(logits=jnp.zeros(2)), jnp.ones(())

    def losses(**switches):
        zeros, ones = jnp.zeros(2), jnp.ones(2)
        taken = (zeros, zeros.astype(int), jnp.log(ones / 2), zeros)
        batch = ppo.Batch(*taken, advantage=jnp.array([1.0, 3]), ended=ones < 0, weight=ones)
        _, metrics = eqxrl.PPO(Plateau(), **switches).compute_loss(Constant(), batch, KEY)
        return metrics["policy_loss"], metrics["value_loss"]

    assert losses() == pytest.approx((0, (0.8**2 + 2.8**2) / 4))
    assert losses(normalize_advantage=False, clip_value=False) == pytest.approx((-2, 1))


def test_target_kl_drops_the_rest_of_an_iteration_and_layer_norm_is_saved(tmp_path):
    agent = small_ppo(Aim(), total_timesteps=256, target_kl=1e-3, layer_norm=True)
    result = eqxrl.train(agent, KEY)
    kept = 16 * result.metrics["updates_kept"]
    assert ((kept >= 1) & (kept < 16)).all()
    assert result.state.learner.optimizer_state[0].count == kept.sum()
    eqxrl.save_policy(tmp_path / "policy", result.policy)
    assert eqxrl.load_policy(tmp_path / "policy").network.actor.norms[0] is not None


@pytest.mark.parametrize("agent_class", [eqxrl.PPO, eqxrl.PQN, eqxrl.DQN])
def test_schedules_worked_values(agent_class):
    rates = {"constant": 2, "linear": 1.5, "cosine": 1 + 0.5**0.5, (lambda done: done): 0.5}
    for schedule, rate in rates.items():
        agent = agent_class(Plateau(), lr=2, lr_schedule=schedule)
        assert blocks.learning_rate(agent, 0.25) == pytest.approx(rate)
        if agent_class is eqxrl.DQN:
            clock = blocks.Clock(jnp.int32(agent.iterations // 4), 50, agent.num_envs)
            assert agent.learning_rates(clock, 1)[0, 0] == pytest.approx(rate)
