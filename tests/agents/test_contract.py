"""What every agent must do."""

import dataclasses
import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import eqxrl
from eqxrl.envs.suites.gymnax import gymnax_names
from tests.helpers import (
    KEY,
    SMALL_AGENTS,
    assert_identical,
    compilations,
    differ,
    exhaustive,
    pick,
    slow,
    slow_except,
)
from tests.own_networks import OWN_NETWORKS
from tests.toy_envs import ContinuousMatch, ContinuousPlateau, Lock, Masked, Match, Plateau

STRONGER_DQN = {"double": True, "dueling": True, "n_step": 3}


@pytest.fixture(params=slow_except(SMALL_AGENTS, "ppo", "dqn"), scope="module")
def make(request):
    return SMALL_AGENTS[request.param]


def is_continuous(make):
    return make.func.acts_in[0] is eqxrl.Box


@pytest.fixture(scope="module")
def match(make):
    return ContinuousMatch if is_continuous(make) else Match


@pytest.fixture(scope="module")
def agent(make, match):
    return make(match(offset=1000), normalize_obs=True)


@pytest.fixture(scope="module")
def result(agent):
    return eqxrl.train(agent, KEY)


def weights(result):
    return result.policy._network


def sides_named(policy, offset=0):
    return [bool(policy([offset + side])[0] > 0) for side in (-1.0, 1.0)]


def plateau_value(agent, result, steps=1):
    """What the critic makes of the observation after so many steps of an episode."""
    if isinstance(agent, eqxrl.SAC | eqxrl.TD3):
        action, _ = result.policy(jnp.ones(1))
        return result.state.learners.critics.network.unpack()[1](jnp.ones(1), action)
    _, memory = result.policy(jnp.zeros(1))
    for _ in range(steps - 1):
        _, memory = result.policy(jnp.ones(1), memory)
    output, _ = eqxrl.blocks.forward(result.policy.network, jnp.ones(1), memory)
    return output[1] if isinstance(agent, eqxrl.PPO) else output.max()


def test_learns_from_observations_near_1000(agent, result):
    assert eqxrl.evaluate(result.policy, agent.env, KEY).mean() == 1
    assert sides_named(result.policy, offset=1000) == [False, True]


def test_a_saved_policy_is_whole(result, tmp_path):
    eqxrl.save_policy(tmp_path / "policy", result.policy)
    loaded = eqxrl.load_policy(tmp_path / "policy")
    assert_identical(loaded, result.policy)
    for key in (None, KEY):
        assert_identical(loaded([1000.5], key=key), result.policy([1000.5], key=key))


def test_reports_true_steps_and_finite_diagnostics(agent, result):
    assert result.steps.dtype == np.int64
    assert result.steps[-1] == result.metrics["episodes"].sum() == 12_800
    diagnostics = {
        eqxrl.PPO: {"loss", "entropy", "approx_kl", "clip_fraction", "explained_variance"},
        eqxrl.DQN: {"loss", "mean_q", "epsilon"},
        eqxrl.PQN: {"loss", "mean_q", "epsilon"},
        eqxrl.SAC: {"critic_loss", "actor_loss", "mean_q", "entropy", "temperature"},
        eqxrl.TD3: {"critic_loss", "actor_loss", "mean_q"},
    }[type(agent)]
    norm = "grad_norm" if "loss" in diagnostics else "critic_grad_norm"
    for name in {"episode_return", "episode_length", norm, *diagnostics}:
        assert result.metrics[name].shape == result.steps.shape
        assert np.isfinite(result.metrics[name][2]), name


def test_a_key_decides_the_result(agent, result):
    assert_identical(eqxrl.train(agent, KEY), result)
    assert differ(weights(eqxrl.train(agent, jax.random.key(1))), weights(result))


def test_new_floats_and_keys_compile_nothing(agent, result, match):
    other = dataclasses.replace(agent, lr=0.003, gamma=0.9, env=match(offset=3, prize=2))
    key = jax.random.key(5)
    with compilations() as seen:
        trained = eqxrl.train(other, key)
    assert seen == []
    first, second = (each.metrics["episode_return"][-8:].mean() for each in (result, trained))
    assert second > 1.5 * first


def assert_has_four_pooled_points(coarse, result):
    assert list(coarse.steps) == [3200, 6400, 9600, 12_800]
    fine = np.asarray(result.metrics["episode_return"]).reshape(4, -1).mean(axis=1)
    np.testing.assert_allclose(coarse.metrics["episode_return"], fine, rtol=1e-5)


def test_logging_and_the_style_of_key_change_no_weight():
    agent = SMALL_AGENTS["dqn"](Match(offset=1000), normalize_obs=True)
    result = eqxrl.train(agent, KEY)
    coarse = eqxrl.train(agent, jax.random.PRNGKey(0), log_points=4)
    assert_identical(coarse.state, result.state)
    assert_has_four_pooled_points(coarse, result)


def test_vmaps_over_seeds_and_floats_with_one_trace(make, match):
    traces = []

    class Counted(make.func):
        def step(self, state, iteration, key):
            traces.append(iteration)
            return super().step(state, iteration, key)

    def train(lr, prize, key):
        return eqxrl.train(Counted(match(prize=prize), **{**make.keywords, "lr": lr}), key)

    keys = jax.random.split(KEY)[jnp.array([0, 1, 0, 0])]
    lrs, prizes = jnp.array([0.01, 0.01, 1e-7, 0.01]), jnp.array([1.0, 1.0, 1.0, 3.0])
    batch = jax.jit(jax.vmap(train))(lrs, prizes, keys)

    assert len(traces) == 1
    assert batch.metrics["episode_return"].shape == (4, len(batch.steps))
    np.testing.assert_allclose(batch.metrics["episode_return"][::3, -1], [1, 3], rtol=0.1)
    for other in (1, 2):
        assert differ(pick(weights(batch), 0), pick(weights(batch), other))
    assert differ(*batch.state.collector.envs.state[:2])
    with pytest.raises(eqxrl.InputError, match="batch of policies"):
        batch.policy(jnp.ones(1))
    returns = jax.vmap(lambda policy: eqxrl.evaluate(policy, match(), KEY))(batch.policy)
    assert returns[0].mean() == 1


def test_seeds_start_from_different_weights(agent):
    first, second = (jax.jit(agent.init)(jax.random.key(seed)) for seed in (0, 1))
    assert differ(*(agent.policy(state)._network for state in (first, second)))
    assert differ(first.collector.envs.obs, second.collector.envs.obs)


def test_goes_on_from_a_state(agent, result):
    again = eqxrl.train(agent, jax.random.key(1), state=result.state)
    assert again.policy.normalizer.moments[0].count > 25_000
    assert eqxrl.evaluate(again.policy, agent.env, KEY).mean() == 1
    with pytest.raises(eqxrl.InputError, match="state does not suit"):
        eqxrl.train(dataclasses.replace(agent, hidden_sizes=(8,)), KEY, state=result.state)


@pytest.mark.parametrize(("bootstrap", "value"), [(True, 2.0), (False, 1.33)])
def test_truncation_is_bootstrapped_from_the_final_observation(make, bootstrap, value):
    env = ContinuousPlateau() if is_continuous(make) else Plateau()
    agent = make(env, bootstrap_truncation=bootstrap)
    result = eqxrl.train(agent, KEY)
    tolerance = 0.1
    if "memory" in make.keywords:  # it can count, and nothing trains its final value
        value = 1.5 + bootstrap * float(plateau_value(agent, result, steps=3)) / 4
        tolerance = 0.05
    assert plateau_value(agent, result) == pytest.approx(value, abs=tolerance)
    # Logged returns hold no bootstrap.
    assert set(np.asarray(result.metrics["episode_return"])) == {2}
    assert set(np.asarray(result.metrics["episode_length"])) == {3}


@pytest.mark.parametrize(
    ("name", "settings"),
    [("ppo", {}), slow("recurrent_ppo", {}), slow("pqn", {}), ("dqn", {}), ("dqn", STRONGER_DQN)],
)
def test_masks_bind_in_acting_targets_and_evaluation(name, settings):
    agent = SMALL_AGENTS[name](Masked(), normalize_obs=True, **settings)
    result = eqxrl.train(agent, KEY)
    # One illegal action, at 100, would lift an interval's mean above the best legal return.
    assert result.metrics["episode_return"].max() <= 4
    assert all(np.isfinite(result.metrics[name][-1]) for name in ("loss", "grad_norm"))
    assert set(np.asarray(eqxrl.evaluate(result.policy, Masked(), KEY))) == {4}
    assert eqxrl.evaluate(result.policy, Masked(), KEY, greedy=False).max() <= 4


OPTIMIZERS = {
    "sgd": lambda lr: optax.sgd(10 * lr),
    "adamw": optax.adamw,
    "chain": lambda lr: optax.chain(
        optax.clip_by_block_rms(1.0), optax.scale_by_rms(), optax.scale_by_learning_rate(lr)
    ),
}


def test_own_network_and_optimizer(make, match, tmp_path):
    name = next(name for name in SMALL_AGENTS if SMALL_AGENTS[name] is make)
    # All agents share `Learner`, so between them they try each shape of optimiser twice.
    optimizer = list(OPTIMIZERS.values())[list(SMALL_AGENTS).index(name) % len(OPTIMIZERS)]
    unset = {x: None for x in ("hidden_sizes", "memory", "memory_size") if x in make.keywords}
    agent = make(match(), network=OWN_NETWORKS[name], optimizer=optimizer, **unset)
    policy = eqxrl.train(agent, KEY).policy
    assert sides_named(policy) == [False, True]

    eqxrl.save_policy(tmp_path / "own.safetensors", policy)
    with pytest.raises(eqxrl.InputError, match=r"your own network, Own.*like=agent"):
        eqxrl.load_policy(tmp_path / "own.safetensors")
    for like in (agent, policy, policy.network):
        assert_identical(eqxrl.load_policy(tmp_path / "own.safetensors", like=like), policy)


def test_run_equals_train_in_any_chunks_and_with_fewer_log_points(agent, result, monkeypatch):
    whole = eqxrl.run(agent, log_points=4)[0, 0]
    monkeypatch.setattr("eqxrl.experiments.worker._CALL_SECONDS", 0)
    with compilations() as seen:
        chopped = eqxrl.run(agent, log_points=4)[0, 0]
    assert seen == []
    assert_identical((chopped.policy, chopped.metrics), (whole.policy, whole.metrics))
    assert_identical(whole.policy, result.policy)
    assert_has_four_pooled_points(whole, result)
    assert whole.eval_return is None


def test_memory_does_not_grow_with_the_steps(make, match):
    def output_size(total_timesteps):
        agent = make(match(), total_timesteps=total_timesteps)
        shapes = jax.eval_shape(eqxrl.train, agent, KEY)
        return sum(leaf.size for leaf in jax.tree.leaves(shapes)), shapes.steps

    (small, _), (large, steps) = output_size(1e6), output_size(6.4e10)
    assert small == large
    assert len(steps) == 200
    assert steps[-1] == 64_000_000_000


def lower(agent):
    def train(keys):
        return jax.tree.leaves(jax.vmap(lambda key: eqxrl.train(agent, key))(keys))

    return jax.export.export(jax.jit(train), platforms=["cuda"])(jax.random.split(KEY))


def test_lowers_for_cuda_with_no_host_callback(make):
    env = "Pendulum-v1" if is_continuous(make) else "Breakout-MinAtar"
    targets = re.findall(r"custom_call @(\w+)", lower(make(env)).mlir_module())
    assert not [target for target in targets if "callback" in target]


def test_a_host_callback_would_be_noticed():
    class Chatty(eqxrl.DQN):
        def step(self, state, iteration, key):
            jax.debug.print("{}", iteration)
            return super().step(state, iteration, key)

    with pytest.raises((NotImplementedError, ValueError), match=r"callback|lowering platform"):
        lower(Chatty(Match(), **SMALL_AGENTS["dqn"].keywords))


@pytest.mark.slow
@pytest.mark.parametrize(("name", "least"), [("ppo", 26), exhaustive("dqn", 21), ("sac", 5)])
def test_traces_on_every_gymnax_env(name, least):
    make, envs = SMALL_AGENTS[name], map(eqxrl.make_env, gymnax_names())
    kinds = eqxrl.Box if is_continuous(make) else make.func.acts_in
    suited = [env for env in envs if isinstance(env.action_space, kinds)]
    for env in suited:
        jax.eval_shape(eqxrl.train, make(env, normalize_obs=True), KEY)
    assert len(suited) >= least


@pytest.mark.parametrize(
    ("agent_class", "env", "able"),
    [
        (eqxrl.DQN, "Pendulum-v1", "CrossQ, PPO, SAC, TD3, TQC"),
        (eqxrl.PQN, Lock(), "PPO"),
        (eqxrl.SAC, Lock(), "PPO"),
        (eqxrl.TD3, "CartPole-v1", "C51, DQN, IQN, PPO, PQN, QRDQN, Rainbow, SAC"),
    ],
)
def test_an_agent_that_cannot_act_names_those_that_can(agent_class, env, able):
    with pytest.raises(eqxrl.InputError, match=f"These can act there: {able}.$"):
        agent_class(env)
