import distrax
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import eqxrl
from eqxrl import blocks
from eqxrl.agents import td3
from eqxrl.trees import Packed
from tests.helpers import KEY, SMALL_AGENTS, assert_identical, differ
from tests.own_networks import OWN_NETWORKS
from tests.toy_envs import Aim, ContinuousMatch

ROWS = 20_000
# Twin critics: the lower one values a state at 10, plus the action.
CRITICS = (lambda obs, action: 12 + action[0], lambda obs, action: 10 + action[0])


def equal_rows(terminated=False):
    zeros, flags = jnp.zeros((ROWS, 1)), jnp.ones(ROWS, bool)
    return blocks.ReplayBatch(
        zeros, zeros, 2.0 * flags, zeros, flags & terminated, flags, discount=0.9
    )


def standard_normal(obs):
    return distrax.Independent(distrax.Normal(jnp.zeros(1), jnp.ones(1)), 1)


def untrained(network):
    return blocks.Learner(Packed(network), (), id, False)


def test_critic_loss_worked_values():
    loss, metrics = blocks.critic_loss(CRITICS, equal_rows(), jnp.full(ROWS, 9.0))
    assert (loss, metrics["mean_q"]) == pytest.approx(((9 + 1) / 2, 12))


def test_sac_s_log_density_is_that_of_a_squashed_normal_even_where_tanh_saturates():
    obs = jnp.zeros((50, 1))
    action, log_prob, _ = blocks.sample_squashed(standard_normal, obs, KEY)
    squashed = distrax.Transformed(standard_normal(obs), distrax.Block(distrax.Tanh(), 1))
    np.testing.assert_allclose(log_prob, squashed.log_prob(action), atol=1e-4)

    action, log_prob, _ = blocks.sample_squashed(lambda _: distrax.Normal(30.0, 1.0), obs, KEY)
    assert (action == 1).all()
    assert np.isfinite(log_prob).all()


def test_sac_s_target_and_actor_loss_worked_values():
    entropy = 0.6698  # of tanh(N(0, 1)), by quadrature
    agent, networks = eqxrl.SAC(Aim()), (untrained(standard_normal), untrained(CRITICS))
    learners = eqxrl.SoftLearners(*networks, Packed(CRITICS), untrained(jnp.log(3.0)))
    target = agent.compute_target(learners, equal_rows(), KEY)
    assert target.mean() == pytest.approx(2 + 0.9 * (10 + 3 * entropy), abs=0.03)
    assert (agent.compute_target(learners, equal_rows(terminated=True), KEY) == 2).all()
    loss, metrics = agent.compute_actor_loss(standard_normal, learners, equal_rows(), KEY)
    assert (loss, metrics["entropy"]) == pytest.approx((-10 - 3 * entropy, entropy), abs=0.03)


def test_td3_s_target_has_clipped_noise_of_its_own_in_each_row():
    def target(batch, mean):
        learners = td3.Learners(None, None, lambda obs: obs + mean, Packed(CRITICS))
        return eqxrl.TD3(Aim()).compute_target(learners, batch, KEY)

    noise = (target(equal_rows(), 0) - 11) / 0.9
    assert (noise.mean(), noise.std()) == pytest.approx((0, 0.2), abs=0.005)
    assert (noise.min(), noise.max()) == pytest.approx((-0.5, 0.5), abs=1e-5)
    assert target(equal_rows(), 0.9).max() == pytest.approx(11 + 0.9)
    assert (target(equal_rows(terminated=True), 0) == 2).all()


def test_td3_s_actor_loss_worked_values():
    learners = td3.Learners(None, untrained(CRITICS), None, None)
    batch = equal_rows()._replace(obs=jnp.array([[0.0], [2.0]]))
    assert (
        eqxrl.TD3(Aim()).compute_actor_loss(lambda obs: obs / 2, learners, batch, KEY)[0] == -12.5
    )


def test_td3_delays_its_actor_and_targets_for_any_number_of_envs():
    settings = {"num_envs": 3, "training_interval": 2, "policy_delay": 4, "learning_starts": 152}
    agent = SMALL_AGENTS["td3"](Aim(), **settings)
    step, start = jax.jit(agent.step), jax.jit(agent.init)(KEY)
    warm, report = step(start, jnp.int32(0), KEY)
    assert_identical(warm.learners, start.learners)
    assert np.isnan(report.metrics["actor_loss"]).all()
    assert warm.replay.slots.action[:150].std() == pytest.approx(3**-0.5, rel=0.1)  # uniform
    learners = step(step(warm, jnp.int32(1), KEY)[0], jnp.int32(2), KEY)[0].learners
    assert learners.critics.optimizer_state[0].count == 225 - 76
    assert learners.actor.optimizer_state[0].count == 225 // 4 - 76 // 4
    assert differ(learners.target_actor, start.learners.target_actor)
    assert differ(*learners.critics.network.unpack())


@pytest.mark.parametrize("name", ["sac", "td3"])
def test_off_centre_bounds(name):
    agent = SMALL_AGENTS[name](Aim(), **{"exploration_noise": 0.1} if name == "td3" else {})
    assert jax.jit(lambda: agent.policy(agent.init(KEY))(jnp.zeros(1)))()[0] == 5
    result = eqxrl.train(agent, KEY)
    assert np.isfinite(result.metrics["episode_return"]).all()  # never outside the bounds
    assert result.metrics["episode_return"][0] == pytest.approx(-2.5, abs=0.2)  # uniform over them
    assert result.policy(jnp.zeros(1))[0] == pytest.approx(7, abs=0.15)
    if name == "td3":  # 0.1 of half the width
        explore = jax.vmap(lambda key: result.policy(jnp.zeros(1), key=key)[0])
        assert explore(jax.random.split(KEY, 2000)).std() == pytest.approx(0.4, rel=0.1)


def test_sac_s_temperature_brings_the_entropy_to_its_target():
    agent = SMALL_AGENTS["sac"](Aim(), initial_temperature=1)
    assert eqxrl.train(agent, KEY).metrics["entropy"][-1] == pytest.approx(-1, abs=0.1)


class Unbounded(Aim):
    action_space = eqxrl.Box(0, np.inf, (1,))


@pytest.mark.parametrize(("agent_class", "other"), [(eqxrl.SAC, "td3"), (eqxrl.TD3, "sac")])
def test_what_they_cannot_use_is_refused(agent_class, other):
    with pytest.raises(eqxrl.InputError, match=r"needs finite bounds. PPO can"):
        agent_class(Unbounded())
    for network, message in [
        (OWN_NETWORKS[other], "actor must return"),
        (lambda *_, key: eqx.nn.Linear(1, 1, key=key), "two fields, actor and critic"),
    ]:
        with pytest.raises(eqxrl.InputError, match=message):
            eqxrl.train(agent_class(ContinuousMatch(), network=network), KEY)
