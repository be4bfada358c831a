"""A loss gets the user's own module, and can train its fields and its other methods."""

import distrax
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import eqxrl
from eqxrl import blocks, nn
from tests.helpers import KEY, SMALL_AGENTS, assert_identical, slow
from tests.nn.test_entries import Secret, observation

ROWS = jnp.arange(64.0)[:, None]


def joined(obs):
    return jnp.concatenate([obs["state"], obs["privileged_state"]])


class Predictive(eqx.Module):
    """A Q-network, with a head that predicts the reward. Each has dropout and batch norm."""

    torso: eqx.nn.Sequential
    head: eqx.nn.Linear
    reward_head: eqx.nn.Sequential

    def __init__(self, *spaces, key):
        def regularised(inputs, outputs, key):
            norm = eqx.nn.BatchNorm(inputs, "batch", momentum=0.9, mode="batch")
            return eqx.nn.Sequential(
                [norm, eqx.nn.Linear(inputs, outputs, key=key), eqx.nn.Dropout(0.05)]
            )

        keys = jax.random.split(key, 3)
        self.torso, self.reward_head = regularised(3, 16, keys[0]), regularised(16, 1, keys[1])
        self.head = eqx.nn.Linear(16, 3, key=keys[2])

    def __call__(self, obs, *action_and_state, key):
        *action, state = action_and_state
        features, state = self.torso(joined(obs), state, key=key)
        return *self.read(self.head(features), *action), state

    def read(self, outputs):
        return (outputs[:2],)

    def predict_reward(self, obs, state, *, key):
        first, second = jax.random.split(key)
        features, state = self.torso(joined(obs), state, key=first)
        reward, state = self.reward_head(features, state, key=second)
        return reward[0], state


class PredictiveActorCritic(Predictive):
    def read(self, outputs):
        return distrax.Categorical(logits=outputs[:2]), outputs[2]


class PredictiveActor(Predictive):
    def read(self, outputs):
        return (jnp.tanh(outputs[0] / 4),)


class PredictiveCritic(Predictive):
    def read(self, outputs, action):
        return (outputs[0] + action * outputs[1],)


class Pair(eqx.Module):
    actor: Predictive
    critic: Predictive

    def __init__(self, *spaces, key):
        self.actor, self.critic = PredictiveActor(key=key), PredictiveCritic(key=key)


def with_reward_loss(loss_and_metrics, network, batch, key):
    assert isinstance(network, Predictive)
    assert network.head.out_features == 3
    loss, metrics = loss_and_metrics
    predicted, statistics = blocks.apply_in_training(
        network, batch.obs, key=key, through=lambda network, obs: network.predict_reward(obs)
    )
    error = ((predicted - batch.reward) ** 2).mean()
    return loss + error, statistics | metrics | {"reward_error": error}


class PredictivePPO(eqxrl.PPO):
    def compute_loss(self, network, batch, key):
        return with_reward_loss(super().compute_loss(network, batch, key), network, batch, key)


class PredictiveDQN(eqxrl.DQN):
    def compute_loss(self, network, target_network, batch, key):
        own = super().compute_loss(network, target_network, batch, key)
        return with_reward_loss(own, network, batch, key)


class PredictiveTD3(eqxrl.TD3):
    def compute_actor_loss(self, actor, learners, batch, key):
        own = super().compute_actor_loss(actor, learners, batch, key)
        return with_reward_loss(own, actor, batch, key)

    def compute_critic_loss(self, critics, batch, target, key):
        assert all(isinstance(critic, PredictiveCritic) for critic in critics)
        return super().compute_critic_loss(critics, batch, target, key)


def predictive_agent(name, **settings):
    agent_class, network = {
        "ppo": (PredictivePPO, PredictiveActorCritic),
        "dqn": (PredictiveDQN, Predictive),
        "td3": (PredictiveTD3, Pair),
    }[name]
    own = {"network": network, "hidden_sizes": None, "total_timesteps": 6400}
    return agent_class(Secret(name == "td3"), **SMALL_AGENTS[name].keywords | own | settings)


def running_variance(layers):
    return layers[0].batch_state_index.init[1]


@pytest.mark.parametrize("name", ["ppo", slow("dqn"), slow("td3")])
def test_an_auxiliary_head_is_trained_beside_an_actor_that_stays_blind(name):
    result = eqxrl.train(predictive_agent(name), KEY)
    # The bonus is 1 of the reward's variance of 1.25, and only the privileged state tells of it.
    assert result.metrics["reward_error"][-8:].mean() < 0.7
    assert result.metrics["episode_return"][-8:].mean() == pytest.approx(1.5, abs=0.15)

    network = result.policy.network
    assert type(network) in (Predictive, PredictiveActorCritic, PredictiveActor)
    np.testing.assert_allclose(running_variance(network.torso), [1, 0, 0], atol=0.1)
    assert running_variance(network.reward_head).min() > 0


def test_calling_the_module_hides_what_the_actor_may_not_see():
    network = predictive_agent("ppo").init(KEY).learner.network.unpack()
    batch = jax.tree.map(lambda *x: jnp.stack(x), observation(side=1.0), observation(side=-1.0))

    def read(network, obs):
        distribution, value = network(obs)
        return distribution.logits, value, network.predict_reward(obs)

    logits, value, reward = blocks.apply(network, batch, through=read)
    assert_identical(logits[0], logits[1])
    assert value[0] != value[1]
    assert reward[0] != reward[1]

    ready = eqx.nn.inference_mode(network)  # and by Equinox's own conventions
    distribution, direct, _ = ready(observation(side=-1.0), eqx.nn.State(ready), key=None)
    np.testing.assert_allclose([*distribution.logits, direct], [*logits[1], value[1]], rtol=1e-5)


def test_a_policy_s_network_goes_into_a_learner_with_a_privileged_critic():
    agent = predictive_agent("ppo")
    learner, policy = agent.init(KEY).learner, agent.policy(agent.init(jax.random.key(1)))
    filled = learner.with_network(policy.network).network.unpack()
    assert_identical(filled.head, policy.network.head)
    assert_identical(filled.critic_statistics, learner.network.unpack().critic_statistics)


class Sideline(eqx.Module):
    """Its call is plain: only its other parts have dropout, noise or state."""

    dropout: eqx.nn.Dropout
    layers: tuple
    scale: float = 2.0

    def __call__(self, x):
        return x

    def dropped(self, x, *, key, inference=False):
        return eqx.nn.Dropout()(x, key=key, inference=inference)

    def scaled(self, x, factor=1.0):
        return x * self.scale * factor


@pytest.mark.parametrize(
    "through",
    [
        lambda network, x: network.dropped(x),
        lambda network, x: network.dropout(x),
        lambda network, x: network.layers[0](x),
    ],
    ids=["method", "field", "item"],
)
def test_methods_and_layers_get_keys_and_a_mode(through):
    network, ones = Sideline(eqx.nn.Dropout(), (eqx.nn.Dropout(),)), jnp.ones((64, 1))
    dropped, statistics = blocks.apply_in_training(network, ones, key=KEY, through=through)
    assert (set(dropped.ravel().tolist()), statistics) == ({0, 2}, {})
    assert (blocks.apply(network, ones, key=KEY, through=through) == 1).all()


def test_each_call_has_a_key_of_its_own_unless_it_is_given_one():
    def twice(network, x, **given):
        return network.dropped(x, **given) == network.dropped(x, **given)

    network = Sideline(eqx.nn.Dropout(), ())
    alike, _ = blocks.apply_in_training(network, ROWS, key=KEY, through=twice)
    assert not alike.all()
    alike, _ = blocks.apply_in_training(
        network, ROWS, key=KEY, through=lambda network, x: twice(network, x, key=KEY)
    )
    assert alike.all()


def test_a_loss_updates_the_statistics_of_the_layers_that_it_passes_through():
    norms = tuple(eqx.nn.BatchNorm(1, "batch", mode="ema") for _ in range(2))
    learner = blocks.Learner.init(Sideline(eqx.nn.Dropout(), norms), optax.adam)

    def means_after(*throughs):
        def loss(network):
            metrics = {}
            for through in throughs:
                metrics |= blocks.apply_in_training(network, ROWS, key=KEY, through=through)[1]
            return 0.0, metrics

        after, metrics = learner.update(loss, 0.1)
        assert metrics.keys() == {"loss", "grad_norm"}
        return [x.ema_state_index.init[0].item() for x in after.network.unpack().layers]

    assert means_after(lambda network, x: network(x)) == [0, 0]
    assert means_after(
        lambda network, x: network.layers[0](x),
        lambda network, x: network.layers[1](network.scaled(x) * network.scale),
    ) == [31.5, 126]


def test_a_field_named_module_is_not_taken_for_a_frozen_part():
    class Scaled(eqx.Module):
        module: nn.Dense
        weight: jax.Array

    first, second = (Scaled(nn.Dense(1, 1, key=KEY), jnp.full((1, 1), x)) for x in (2.0, 3.0))
    learner = blocks.Learner.init(first, optax.adam)
    assert_identical(learner.with_network(second).network.unpack(), second)


class Summing(nn.AbstractRecurrent):
    """Its output is the sum of an episode's observations, and its `unroll` adds a mark to that."""

    def initial_memory(self):
        return jnp.zeros(1)

    def __call__(self, obs, memory):
        return memory + obs, memory + obs

    def unroll(self, obs, memory, ended, actions):
        return memory + obs.cumsum(axis=0) + 0.5

    def head(self, features):
        return features


def test_a_network_unrolls_itself_unless_its_call_takes_more():
    class WithKey(Summing):
        def __call__(self, obs, memory, *, key=None):
            return super().__call__(obs, memory)

    inputs = (lambda output, obs: output[0], ROWS[:3], jnp.zeros(1), jnp.zeros(3, bool))
    assert blocks.unroll(Summing(), *inputs).tolist() == [0.5, 1.5, 3.5]
    assert blocks.unroll(WithKey(), *inputs).tolist() == [0, 1, 3]


def test_ppo_refuses_a_network_that_reads_its_last_action():
    class Reading(Summing):
        def after_action(self, memory, action):
            return memory + action

    with pytest.raises(eqxrl.InputError, match="only PQN trains those"):
        eqxrl.PPO("CartPole-v1", network=lambda *_, key: Reading()).init(KEY)
