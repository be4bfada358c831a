"""Dropout, batch norm, noisy layers and frozen parts work in every agent."""

import functools

import distrax
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import eqxrl
from eqxrl import blocks, nn
from tests.helpers import KEY, SMALL_AGENTS, assert_identical, differ, slow, slow_except
from tests.toy_envs import ContinuousMatch, Match

OFFSET = 50.0  # of the observations, which batch norm must learn to take away
OTHER_KEY = jax.random.key(1)


class Noisy(eqx.Module):
    def __call__(self, x, *, key=None):
        return x if key is None else x + 0.01 * jax.random.normal(key, x.shape)


def body(inputs, outputs, key):
    keys = jax.random.split(key, 3)
    return eqx.nn.Sequential(
        [
            eqx.nn.BatchNorm(inputs, "batch", momentum=0.9, mode="batch"),
            nn.Frozen(eqx.nn.Linear(inputs, 16, key=keys[0])),
            eqx.nn.Linear(16, 32, key=keys[1]),
            eqx.nn.Lambda(jax.nn.tanh),
            eqx.nn.Dropout(0.1),
            eqx.nn.Linear(32, outputs, key=keys[2]),
            Noisy(),
        ]
    )


class Headed(eqx.Module):
    """A body, between a function of the inputs and one of its outputs."""

    body: eqx.nn.Sequential
    head: callable

    def __call__(self, *inputs, key):
        *inputs, state = inputs
        output, state = self.body(jnp.hstack(inputs), state, key=key)
        return self.head(output), state


def actor_and_value(output):
    return distrax.Categorical(logits=output[:2]), output[2]


class Remembering(eqx.Module):
    body: eqx.nn.Sequential

    def initial_memory(self):
        return jnp.zeros(())

    def __call__(self, obs, memory, state, *, key):
        output, state = self.body(obs, state, key=key)
        return *actor_and_value(output), memory + 1, state


class Pair(eqx.Module):
    actor: Headed
    critic: Headed


def pair(head, *_, key):
    actor_key, critic_key = jax.random.split(key)
    return Pair(Headed(body(1, 2, actor_key), head), Headed(body(2, 1, critic_key), jnp.sum))


NETWORKS = {
    "ppo": lambda *_, key: Headed(body(1, 3, key), actor_and_value),
    "recurrent_ppo": lambda *_, key: Remembering(body(1, 3, key)),
    "dqn": eqx.nn.make_with_state(lambda *_, key: body(1, 2, key)),
    "pqn": lambda *_, key: body(1, 2, key),
    "sac": functools.partial(pair, lambda x: distrax.Normal(x[0], jax.nn.softplus(x[1]))),
    "td3": functools.partial(pair, lambda x: jnp.tanh(x[0] / 4)),
}


def decaying(lr):
    return optax.adamw(lr, weight_decay=0.1)


def agent_with_everything(name, env=None, **changes):
    make, env_class = SMALL_AGENTS[name], ContinuousMatch if name in ("sac", "td3") else Match
    plain = {"hidden_sizes": None} | dict.fromkeys(make.keywords.keys() & {"memory", "memory_size"})
    settings = {"network": NETWORKS[name], "optimizer": decaying, "total_timesteps": 6400}
    if name == "recurrent_ppo":  # a batch is one step of a minibatch's envs
        settings["num_minibatches"] = 1
    return make(env or env_class(offset=OFFSET), **plain | settings | changes)


def layers_of(policy):
    return getattr(policy.network, "body", policy.network)


@pytest.mark.parametrize("name", slow_except(NETWORKS, "ppo", "dqn"))
def test_a_network_with_every_kind_of_layer_is_trained_saved_and_evaluated(name, tmp_path):
    agent = agent_with_everything(name)
    result = eqxrl.train(agent, KEY)
    assert not any("BatchNorm" in metric or "index" in metric for metric in result.metrics)
    eqxrl.save_policy(tmp_path / "policy", result.policy)
    policy = eqxrl.load_policy(tmp_path / "policy", like=agent)
    assert_identical(policy, result.policy)
    assert eqxrl.evaluate(policy, agent.env, KEY).mean() == 1

    layers = layers_of(policy)
    mean, variance = eqx.nn.State(layers).get(layers[0].batch_state_index)
    np.testing.assert_allclose([mean[0], variance[0]], [OFFSET, 1], atol=0.25)
    assert layers[0].inference
    assert layers[4].inference
    first = layers_of(jax.jit(lambda: agent.policy(agent.init(jax.random.split(KEY, 3)[0])))())
    assert_identical(layers[1], first[1])
    assert differ(layers[2], first[2])
    if name == "dqn":
        target = result.state.target_network.unpack()
        assert_identical(target[1], first[1])
        assert target[0].batch_state_index.init[0] > 0.5 * OFFSET
        assert target[0].batch_counter.init == layers[0].batch_counter.init


@pytest.mark.parametrize("name", ["ppo", slow("recurrent_ppo")])
def test_ppo_s_ratio_is_one_until_the_weights_move(name):
    agent = agent_with_everything(name, total_timesteps=256, optimizer=lambda lr: optax.sgd(0 * lr))
    metrics = eqxrl.train(agent, KEY).metrics
    np.testing.assert_allclose(metrics["approx_kl"], 0, atol=1e-7)


def test_acting_has_no_dropout_and_noise_only_while_exploring():
    rows = jnp.ones((64, 1))
    network = eqx.nn.Sequential([eqx.nn.Dropout(0.5), Noisy()])
    assert (blocks.apply(network, rows) == 1).all()
    assert blocks.apply(network, rows, key=KEY).std() == pytest.approx(0.01, rel=0.3)
    dropped, statistics = blocks.apply_in_training(network, rows, key=KEY)
    assert (set(dropped.round().ravel().tolist()), statistics) == ({0, 2}, {})

    space = eqxrl.Box(-5, 5, (1,))
    policy = eqxrl.Policy(network, space, space)
    assert policy(rows[0])[0] == 1
    explored = [policy(rows[0], key=key)[0] for key in (KEY, OTHER_KEY)]
    assert explored[0] != explored[1]
    np.testing.assert_allclose(explored, 1, atol=0.05)


def test_a_network_that_always_splits_its_key_acts_greedily_too():
    def network(obs, *, key):
        return eqx.nn.Dropout(inference=True)(obs, key=jax.random.split(key)[0])

    assert blocks.forward(network, jnp.ones(()), None)[0] == 1


def test_noise_is_off_in_a_greedy_call_or_a_warning_says_that_it_is_not(caplog):
    class Splitting(eqx.Module):
        layer: eqx.Module

        def __call__(self, x, *, key, inference=False):
            first, second = jax.random.split(key)
            return eqx.nn.Dropout()(self.layer(x, key=first), key=second, inference=inference)

    layer, x = nn.NoisyDense(8, 8, key=KEY), jnp.ones(8)
    assert_identical(blocks.forward(Splitting(layer), x, None)[0], layer(x))
    assert not caplog.text
    blocks.forward(Splitting(Noisy()), x, None)
    assert "keep one fixed draw" in caplog.text


def test_other_ways_to_write_a_network_work_or_are_named():
    class KeyFirst(eqx.Module):
        norm: eqx.nn.BatchNorm

        def __call__(self, x, key, state):
            return self.norm(x, state)

    def standardised(axis_name):
        network = KeyFirst(eqx.nn.BatchNorm(1, axis_name, mode="batch"))
        return blocks.apply_in_training(network, jnp.array([[0.0], [8]]), key=KEY)[0]

    np.testing.assert_allclose(standardised("batch"), [[-1], [1]], 1e-5)
    with pytest.raises(eqxrl.InputError, match='must have axis_name="batch"'):
        standardised("rows")
    layers = eqx.nn.Sequential([nn.Conv(1, 2, 1, key=KEY), nn.Dense(2, 3, key=KEY)])
    assert layers(jnp.ones((1, 1, 1))).shape == (1, 1, 3)
    whole = nn.Frozen(Remembering(body(1, 3, KEY)))
    assert eqxrl.Policy(whole, eqxrl.Box(0, 1, (1,)), eqxrl.Discrete(2)).initial_memory() == 0


@pytest.mark.parametrize("name", ["ppo", "dqn"])
def test_agents_explore_with_noisy_layers(name):
    def coin(_, *, key=None):
        """Without noise it always names side 0."""
        scores = jnp.array([50.0, 0]) if key is None else 50 * jax.random.normal(key, (2,))
        return (distrax.Categorical(logits=scores), scores[0]) if name == "ppo" else scores

    class Coin(eqx.Module):
        weight: jax.Array

        def __call__(self, obs, *, key=None):
            return coin(obs, key=key)

    class SideOne(Match):
        def reset(self, key):
            return jnp.ones(1), 1

    never = {"epsilon_start": 0, "epsilon_finish": 0} if name == "dqn" else {}
    settings = {"network": lambda *_, key: Coin(jnp.ones(1)), "total_timesteps": 800}
    metrics = eqxrl.train(agent_with_everything(name, SideOne(), **settings | never), KEY).metrics
    assert metrics["episode_return"].mean() == pytest.approx(0.5, abs=0.08)


@pytest.mark.slow
def test_an_actor_and_a_critic_that_see_other_entries_keep_their_own_statistics():
    class Privileged(Match):
        def reset(self, key):
            obs, side = super().reset(key)
            return {"privileged_state": obs + OFFSET, "state": obs}, side

        def step(self, state, action, key):
            return super().step(state, action, key)._replace(obs=self.reset(key)[0])

    class Joining(Headed):
        def __call__(self, obs, state, *, key):
            return super().__call__(*obs.values(), state, key=key)

    settings = {"network": lambda *_, key: Joining(body(2, 3, key), actor_and_value)}
    result = eqxrl.train(agent_with_everything("ppo", Privileged(), **settings), KEY)
    _, (critic_mean, _) = (x.init for x in result.state.learner.network.unpack().critic_statistics)
    actor_mean, _ = result.policy.network.body[0].batch_state_index.init
    np.testing.assert_allclose([actor_mean, critic_mean], [[0, 0], [OFFSET, 0]], atol=0.25)


def test_frozen_statistics_stay_and_the_first_variance_is_one():
    norm = eqx.nn.BatchNorm(1, "batch", mode="ema")
    network = eqx.nn.Sequential([nn.Frozen(norm), norm, eqx.nn.Linear(1, 1, key=KEY)])
    learner, rows = blocks.Learner.init(network, optax.adam), jnp.array([[1.0], [5.0]])
    frozen, _, linear = learner.network.unpack()
    np.testing.assert_allclose(blocks.apply(learner.network, rows), jax.vmap(linear)(rows), 1e-3)

    def loss(network):
        outputs, statistics = blocks.apply_in_training(network, rows, key=KEY)
        return outputs.sum(), statistics

    after, metrics = learner.update(loss, 0.1)
    assert metrics.keys() == {"loss", "grad_norm"}
    assert_identical(after.network.unpack()[0], frozen)
    np.testing.assert_allclose(after.network.unpack()[1].ema_state_index.init, [[3], [4]], 1e-3)
    assert len(jax.tree.leaves(learner.weights())) == 4  # of the second norm and the linear layer
    with pytest.raises(eqxrl.InputError, match="its loss gave no statistics"):
        learner.update(lambda network: (loss(network)[0], {}), 0.1)


def test_a_policy_s_network_goes_into_a_learner():
    learner = blocks.Learner.init(body(1, 2, KEY), optax.adam)
    policy = eqxrl.Policy(body(1, 2, OTHER_KEY), eqxrl.Box(0, 1, (1,)), eqxrl.Discrete(2))
    filled = learner.with_network(policy.network)
    assert_identical(filled.network, policy._network)
    assert not filled.network.unpack()[4].inference  # so that it goes on training with dropout
    thawed = eqx.tree_at(lambda x: x.layers[1], policy.network, replace_fn=lambda x: x.module)
    assert_identical(learner.with_network(thawed).network, filled.network)
    with pytest.raises(eqxrl.InputError, match=r"'layers/5/weight' has shape \(3, 32\)"):
        learner.with_network(body(1, 3, KEY))


@pytest.mark.slow
def test_a_stateful_network_is_resumed_over_seeds(tmp_path):
    agent = agent_with_everything("dqn", total_timesteps=1600)
    options = {"seeds": 2, "block_width": 2, "eval_episodes": 0, "log_points": 4}

    def interrupt(chunk):
        if chunk.step >= 800:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        eqxrl.run(agent, out=tmp_path, callback=interrupt, checkpoint_seconds=0, **options)
    resumed = eqxrl.run(agent, out=tmp_path, resume=True, **options)
    assert_identical(resumed[0, 1].policy, eqxrl.run(agent, **options)[0, 1].policy)


def test_reprs_are_short():
    agent = eqxrl.DQN(Match(), lr=0.001, hidden_sizes=[4])
    assert repr(agent) == "DQN(Match(), lr=0.001, hidden_sizes=[4])"
    policy = jax.eval_shape(lambda: agent.policy(agent.init(KEY)))
    assert repr(policy) == "Policy(QNetwork of 18 numbers, obs=(1,), actions=Discrete(2))"
