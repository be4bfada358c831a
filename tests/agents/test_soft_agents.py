"""SAC's family: its maths on worked values, and each member on a toy."""

import distrax
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import eqxrl
from eqxrl import blocks, nn
from eqxrl.agents.tqc import truncated
from eqxrl.blocks.apply import self_contained, with_statistics
from eqxrl.trees import Packed
from tests.helpers import KEY, MORE_AGENTS, assert_identical, request, slow
from tests.toy_envs import Aim, Masked


def untrained(network):
    return blocks.Learner(Packed(network), (), id, False)


def batch_of(obs, next_obs, action):
    ones = jnp.ones(len(action))
    return blocks.ReplayBatch(obs, action, ones, next_obs, ones < 0, ones < 0, discount=0.5)


def test_batch_renorm_worked_values():
    layer, rows = (
        self_contained(nn.BatchRenorm(1, momentum=0.5, warm_up=1)),
        jnp.array([[8.0], [28]]),
    )
    first, statistics = blocks.apply_in_training(layer, rows, key=KEY)
    np.testing.assert_allclose(first.ravel(), [-1, 1], 1e-4)  # plain batch norm
    [(name, (mean, variance, _))] = statistics.items()
    assert (mean, variance) == (9, 50.5)

    def once_warm(mean, variance):
        warm = with_statistics(
            layer, {name: (jnp.array([mean]), jnp.array([variance]), jnp.int32(1))}
        )
        return blocks.apply_in_training(warm, rows, key=KEY)[0].ravel(), blocks.apply(
            warm, rows
        ).ravel()

    np.testing.assert_allclose(once_warm(8.0, 25.0), [[0, 4], [0, 4]], atol=1e-3)
    np.testing.assert_allclose(once_warm(0.0, 1.0)[0], [5 - 3, 5 + 3], 1e-4)  # r and d are clipped


def test_tqc_drops_the_highest_of_the_pooled_quantiles():
    kept = truncated([jnp.array([[1.0, 8, 9]]), jnp.array([[0.0, 2, 3]])], 1)
    assert kept.tolist() == [[0, 1, 2, 3]]
    agent, zeros = eqxrl.TQC(Aim(), num_quantiles=2, dropped_quantiles=0), jnp.zeros((1, 1))
    critics, targets = [lambda *_: jnp.array([0.0, 1])] * 2, jnp.array([[0.5, 3]])
    loss, _ = agent.compute_critic_loss(critics, batch_of(zeros, zeros, zeros), targets, KEY)
    assert loss == 0.90625 / 2


def test_crossq_s_target_shares_its_batch_and_has_no_gradient():
    def loss(weight):
        def critic(obs, action):
            return weight * (obs - jax.lax.pmean(obs, "batch"))

        zeros = jnp.zeros(1)
        batch = batch_of(jnp.array([1.0]), jnp.array([5.0]), zeros)
        return eqxrl.CrossQ(Aim()).compute_critic_loss([critic], batch, (zeros, zeros + 2), KEY)[0]

    # Q = −2, and the target is 1 + (2 + 2)/2.
    assert jax.value_and_grad(loss)(1.0) == (12.5, 10)


def test_discrete_sac_sums_over_the_legal_actions():
    def actor(obs):
        return distrax.Categorical(probs=jnp.array([0.1, 0.3, 0.6, 0]))

    critics = (lambda obs: jnp.array([4.0, 9, 100, 0]), lambda obs: jnp.array([5.0, 8, 100, 0]))
    obs = {"action_mask": jnp.array([[True, True, False, False]])}
    batch, agent = batch_of(obs, obs, jnp.ones(1, int)), eqxrl.SAC(Masked())
    learners = eqxrl.SoftLearners(
        untrained(actor), untrained(critics), Packed(critics), untrained(jnp.log(2.0))
    )
    soft_value = 0.25 * 4 + 0.75 * 8 + 2 * 0.562335
    assert agent.compute_target(learners, batch, KEY)[0] == pytest.approx(1 + soft_value / 2)
    assert agent.compute_actor_loss(actor, learners, batch, KEY)[0] == pytest.approx(-soft_value)
    assert agent.compute_critic_loss(critics, batch, jnp.full(1, 7.0), KEY)[0] == (4 + 1) / 2
    assert agent.usual_entropy(batch) == pytest.approx(0.89 * np.log(2))
    assert request(eqxrl.SAC).agent.env.name == "Pendulum-v1"


@pytest.mark.parametrize("name", ["discrete_sac", slow("droq"), slow("simba"), "tqc", "crossq"])
def test_each_learns_and_is_saved(name, tmp_path):
    env, best = (Masked(), 4) if name == "discrete_sac" else (Aim(), 0)
    result = eqxrl.train(MORE_AGENTS[name](env, total_timesteps=6400), KEY)
    assert result.metrics["episode_return"].max() <= best  # no action is illegal
    eqxrl.save_policy(tmp_path / "policy", result.policy)
    policy = eqxrl.load_policy(tmp_path / "policy")
    assert_identical(policy, result.policy)
    assert eqxrl.evaluate(policy, env, KEY).mean() == pytest.approx(best, abs=0.25)
    if name == "crossq":
        assert result.state.learners.actor.optimizer_state[0].count == 800 // 3 - 50 // 3


def test_droq_s_dropout_is_on_in_targets_and_its_rate_is_not_trained():
    network = nn.QActorCritic(
        eqxrl.Box(0, 1, (1,)), Aim.action_space, key=KEY, hidden_sizes=[64], dropout=0.5
    )
    rows = jnp.ones((4, 1))
    [values] = jax.jit(lambda: blocks.critic_values([network.critic], rows, rows, KEY))()
    assert len(set(values.tolist())) == 4
    assert (
        len(jax.tree.leaves(blocks.Learner.init(network.critic, eqxrl.agents.ppo.adam).weights()))
        == 4
    )


@pytest.mark.parametrize(
    ("agent", "settings", "message"),
    [
        (eqxrl.CrossQ, {"tau": 0.1}, "no target network"),
        (eqxrl.TQC, {"dropped_quantiles": 25}, "must be below num_quantiles"),
        (eqxrl.TD3, {"network": "simba", "layer_norm": True}, "no effect beside network=simba"),
        (eqxrl.TD3, {"hidden_sizes": [], "layer_norm": True}, "critics with no hidden layer"),
        (eqxrl.SAC, {"critic_hidden_sizes": [], "dropout": 0.1}, "critics with no hidden layer"),
        (eqxrl.SAC, {"network": "simba", "hidden_sizes": [4, 8]}, "hidden sizes that are equal"),
        (eqxrl.SAC, {"network": lambda *_, key: eqx.nn.Identity(), "dropout": 0.1}, "no effect"),
    ],
)
def test_what_cannot_be_meant_is_refused(agent, settings, message):
    with pytest.raises(eqxrl.InputError, match=message):
        jax.eval_shape(agent(Aim(), **settings).init, KEY)


def test_an_entropy_that_discrete_actions_cannot_have_is_refused():
    with pytest.raises(eqxrl.InputError, match=r"must be below log\(4\) = 1.39"):
        eqxrl.SAC(Masked(), target_entropy=1.4)
