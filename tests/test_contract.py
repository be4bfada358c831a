"""What every agent must do."""

import dataclasses
import functools
import re

import distrax
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import eqxrl
from tests.helpers import KEY, SMALL_AGENTS, assert_identical, compilations, differ, pick
from tests.toy_envs import Masked, Match, Plateau


@pytest.fixture(params=SMALL_AGENTS, scope="module")
def make(request):
    return SMALL_AGENTS[request.param]


@pytest.fixture(scope="module")
def agent(make):
    return make(Match(offset=1000), normalize_obs=True)


@pytest.fixture(scope="module")
def result(agent):
    return eqxrl.train(agent, KEY)


def weights(result):
    return result.policy.packed_network


def value_of(agent, network, obs):
    output = network(obs)
    return output[1] if isinstance(agent, eqxrl.PPO) else output.max()


def test_learns_from_observations_near_1000(agent, result):
    assert eqxrl.evaluate(result.policy, agent.env, KEY).mean() == 1
    assert result.policy(jnp.array([1001.0])) == (1, None)
    assert result.policy([999.0]) == (0, None)


def test_reports_true_steps_and_finite_diagnostics(agent, result):
    assert result.steps.dtype == np.int64
    assert result.steps[-1] == result.metrics["episodes"].sum() == 12_800
    diagnostics = {
        eqxrl.PPO: {"entropy", "approx_kl", "clip_fraction", "explained_variance"},
        eqxrl.DQN: {"mean_q", "epsilon"},
    }[type(agent)]
    for name in {"episode_return", "episode_length", "loss", "grad_norm", *diagnostics}:
        assert result.metrics[name].shape == result.steps.shape
        assert np.isfinite(result.metrics[name][2]), name


def test_a_key_decides_the_result(agent, result):
    assert_identical(eqxrl.train(agent, KEY), result)
    assert differ(weights(eqxrl.train(agent, jax.random.key(1))), weights(result))


def test_new_floats_and_keys_compile_nothing(agent, result):
    other = dataclasses.replace(agent, lr=0.003, gamma=0.9, env=Match(offset=3, prize=2))
    key = jax.random.key(5)
    with compilations() as seen:
        trained = eqxrl.train(other, key)
    assert seen == []
    assert trained.metrics["episode_return"][-1] > 1.5


def test_logging_and_the_style_of_key_change_no_weight(agent, result):
    coarse = eqxrl.train(agent, jax.random.PRNGKey(0), log_points=4)
    assert_identical(coarse.state, result.state)
    assert list(coarse.steps) == [3200, 6400, 9600, 12_800]
    fine = np.asarray(result.metrics["episode_return"]).reshape(4, -1).mean(axis=1)
    np.testing.assert_allclose(coarse.metrics["episode_return"], fine, rtol=1e-5)


def test_vmaps_over_seeds_and_floats_with_one_trace(make):
    traces = []

    class Counted(make.func):
        def step(self, state, iteration, key):
            traces.append(iteration)
            return super().step(state, iteration, key)

    def train(lr, prize, key):
        return eqxrl.train(Counted(Match(prize=prize), **{**make.keywords, "lr": lr}), key)

    keys = jax.random.split(KEY)[jnp.array([0, 1, 0, 0])]
    lrs, prizes = jnp.array([0.01, 0.01, 1e-7, 0.01]), jnp.array([1.0, 1.0, 1.0, 3.0])
    batch = jax.jit(jax.vmap(train))(lrs, prizes, keys)

    assert len(traces) == 1
    assert batch.metrics["episode_return"].shape == (4, len(batch.steps))
    np.testing.assert_allclose(batch.metrics["episode_return"][::3, -1], [1, 3], rtol=0.1)
    for other in (1, 2):
        assert differ(pick(weights(batch), 0), pick(weights(batch), other))
    assert differ(batch.state.envs.state[0], batch.state.envs.state[1])
    with pytest.raises(eqxrl.InputError, match="batch of policies"):
        batch.policy(jnp.ones(1))
    returns = jax.vmap(lambda policy: eqxrl.evaluate(policy, Match(), KEY))(batch.policy)
    assert returns[0].mean() == 1


def test_seeds_start_from_different_weights(agent):
    first, second = (jax.jit(agent.init)(jax.random.key(seed)) for seed in (0, 1))
    assert differ(first.learner.network, second.learner.network)
    assert differ(first.envs.obs, second.envs.obs)


def test_goes_on_from_a_state(agent, result):
    again = eqxrl.train(agent, jax.random.key(1), state=result.state)
    assert again.policy.normalizer.moments[0].count > 25_000
    assert eqxrl.evaluate(again.policy, agent.env, KEY).mean() == 1
    with pytest.raises(eqxrl.InputError, match="state does not suit"):
        eqxrl.train(dataclasses.replace(agent, hidden_sizes=(8,)), KEY, state=result.state)


@pytest.mark.parametrize(("bootstrap", "value"), [(True, 2.0), (False, 1.33)])
def test_truncation_is_bootstrapped_from_the_final_observation(make, bootstrap, value):
    agent = make(Plateau(), bootstrap_truncation=bootstrap)
    result = eqxrl.train(agent, KEY)
    assert value_of(agent, result.policy.network, jnp.ones(1)) == pytest.approx(value, abs=0.1)
    # Logged returns hold no bootstrap.
    assert set(np.asarray(result.metrics["episode_return"])) == {2}
    assert set(np.asarray(result.metrics["episode_length"])) == {3}


def test_masks_bind_in_acting_targets_and_evaluation(make):
    agent = make(Masked(), normalize_obs=True)
    result = eqxrl.train(agent, KEY)
    # One illegal action, at 100, would lift an interval's mean above the best legal return.
    assert result.metrics["episode_return"].max() <= 4
    assert all(np.isfinite(result.metrics[name][-1]) for name in ("loss", "grad_norm"))
    assert set(np.asarray(eqxrl.evaluate(result.policy, Masked(), KEY))) == {4}
    assert eqxrl.evaluate(result.policy, Masked(), KEY, greedy=False).max() <= 4


class OwnNetwork(eqx.Module):
    """Has function leaves, an integer array, and a value of shape (1,)."""

    mlp: eqx.nn.MLP
    order: jax.Array
    is_actor_critic: bool

    def __init__(self, obs_space, action_space, *, key, is_actor_critic):
        self.mlp = eqx.nn.MLP(1, 3, 16, 1, activation=lambda x: jnp.tanh(x), key=key)
        self.order = jnp.array([1, 0])
        self.is_actor_critic = is_actor_critic

    def __call__(self, obs):
        output = self.mlp(obs)
        if self.is_actor_critic:
            return distrax.Categorical(logits=output[self.order]), output[2:]
        return output[self.order]


OPTIMIZERS = {
    "sgd": optax.sgd,
    "adamw": optax.adamw,
    "chain": lambda lr: optax.chain(
        optax.clip_by_block_rms(1.0), optax.scale_by_rms(), optax.scale_by_learning_rate(lr)
    ),
}


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_own_network_and_optimizer(make, optimizer, tmp_path):
    network = functools.partial(OwnNetwork, is_actor_critic=make.func is eqxrl.PPO)
    agent = make(Match(), network=network, hidden_sizes=None, optimizer=OPTIMIZERS[optimizer])
    policy = eqxrl.train(agent, KEY).policy
    assert [policy([side])[0] for side in (-1.0, 1.0)] == [0, 1]

    eqxrl.save_policy(tmp_path / "own.safetensors", policy)
    with pytest.raises(eqxrl.InputError, match=r"OwnNetwork.*like=agent"):
        eqxrl.load_policy(tmp_path / "own.safetensors")
    for like in (agent, policy, policy.network):
        assert_identical(eqxrl.load_policy(tmp_path / "own.safetensors", like=like), policy)


def test_run_equals_train_in_any_chunks(agent, result, monkeypatch):
    whole = eqxrl.run(agent)[0, 0]
    monkeypatch.setattr("eqxrl.training.chunks._CHUNK_SECONDS", 0)
    with compilations() as seen:
        chopped = eqxrl.run(agent)[0, 0]
    assert seen == []
    assert_identical((chopped.policy, chopped.metrics), (whole.policy, whole.metrics))
    assert_identical(whole.policy, result.policy)
    assert whole.eval_return is None


def test_memory_does_not_grow_with_the_steps(make):
    def output_size(total_timesteps):
        agent = make("CartPole-v1", total_timesteps=total_timesteps)
        shapes = jax.eval_shape(eqxrl.train, agent, KEY)
        return sum(leaf.size for leaf in jax.tree.leaves(shapes)), shapes.steps

    (small, _), (large, steps) = output_size(1e6), output_size(6.4e10)
    assert small == large
    assert len(steps) == 200
    assert steps[-1] == 64_000_000_000


def test_lowers_for_cuda_with_no_host_callback(make):
    def lower(agent):
        def train(keys):
            return jax.tree.leaves(jax.vmap(lambda key: eqxrl.train(agent, key))(keys))

        return jax.export.export(jax.jit(train), platforms=["cuda"])(jax.random.split(KEY))

    targets = re.findall(r"custom_call @(\w+)", lower(make("Breakout-MinAtar")).mlir_module())
    assert not [target for target in targets if "callback" in target]

    class Chatty(make.func):
        def step(self, state, iteration, key):
            jax.debug.print("{}", iteration)
            return super().step(state, iteration, key)

    with pytest.raises((NotImplementedError, ValueError), match=r"callback|lowering platform"):
        lower(Chatty(Match(), **make.keywords))


def test_traces_on_every_gymnax_env(make):
    traced = []
    for name in eqxrl.envs.registry.env_names():
        if make.func is eqxrl.PPO or isinstance(eqxrl.make_env(name).action_space, eqxrl.Discrete):
            jax.eval_shape(eqxrl.train, make(name, normalize_obs=True), KEY)
            traced.append(name)
    assert len(traced) >= 21
