"""Bad input: the command line and the library refuse it in the same words."""

from __future__ import annotations

import copy

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import eqxrl
from tests.helpers import KEY, compilations

BAD = [
    ("ppo", {"lr": 0}, ["lr=0", "positive number"]),
    ("ppo", {"lr": -1}, ["lr=-1", "positive number"]),
    ("ppo", {"lr": float("nan")}, ["lr=nan", "positive number"]),
    ("ppo", {"lr": float("inf")}, ["lr=inf", "positive number"]),
    ("ppo", {"lr": 1e-60}, ["lr=1e-60", "positive number"]),
    ("ppo", {"lr": "fast"}, ["lr=fast", "number"]),
    ("ppo", {"lr": True}, ["lr=true", "number"]),
    ("ppo", {"gamma": 1.5}, ["gamma=1.5", "at least 0 and at most 1"]),
    ("ppo", {"max_grad_norm": 0}, ["max_grad_norm=0", "inf turns clipping off"]),
    ("ppo", {"num_envs": 2.5}, ["num_envs=2.5", "whole number"]),
    ("ppo", {"num_envs": 0}, ["num_envs=0", "at least 1"]),
    ("ppo", {"total_timesteps": 1e300}, ["total_timesteps=1e+300", "whole number"]),
    ("ppo", {"num_minibatches": 5}, ["num_minibatches=5", "divide", "512"]),
    ("ppo", {"total_timesteps": 511}, ["total_timesteps=511", "one iteration of 512"]),
    ("ppo", {"anneal_lr": "maybe"}, ["anneal_lr=maybe", "true or false"]),
    ("ppo", {"activation": "rleu"}, ["activation=rleu", "tanh, relu"]),
    ("ppo", {"hidden_sizes": [64, 0]}, ["hidden_sizes=[64,0]", "positive whole number"]),
    ("ppo", {"network": "conv"}, ["network=conv", "image", "(4,)"]),
    ("ppo", {"env": "CartPol-v1"}, ["'CartPol-v1'", "Did you mean 'CartPole-v1'"]),
    ("ppo", {"env": "MNISTBandit-bsuite"}, ["downloads"]),
    ("ppo", {"env_params.gravty": 5}, ["'gravty'", "Did you mean 'gravity'"]),
    ("ppo", {"env_params.gravity": float("nan")}, ["env_params.gravity=nan", "finite"]),
    ("ppo", {"env_params.max_steps_in_episode": 0}, ["max_steps_in_episode=0", "at least 1"]),
    ("ppo", {"env": "Catch-bsuite", "env_params.rows": 0}, ["env_params.rows=0", "at least 1"]),
    ("ppo", {"env": "FrozenLake-misc", "env_params.map_name": "9x9"}, ["env_params.map_name=9x9"]),
    ("ppo", {"env": "Pendulum-v1", "env_params.max_torque": -1}, ["env_params.max_torque=-1"]),
    ("ppo", {"seeds": 0}, ["seeds=0", "at least 1"]),
    ("ppo", {"seed": -1}, ["seed=-1", "at least 0"]),
    ("dqn", {"env": "Pendulum-v1"}, ["Pendulum-v1", "Discrete", "PPO"]),
    ("dqn", {"buffer_size": 5}, ["buffer_size=5", "num_envs=10"]),
    ("dqn", {"tau": 0}, ["tau=0", "above 0 and at most 1"]),
    ("dqn", {"epsilon_finish": 2}, ["epsilon_finish=2", "at most 1"]),
]


def run_in_python(name, given, out):
    settings = dict(given)
    params = {key.split(".")[1]: settings.pop(key) for key in given if "." in key}
    options = {key: settings.pop(key) for key in ("seed", "seeds") if key in given}
    env = eqxrl.make_env(settings.pop("env", "CartPole-v1"), **params)
    eqxrl.run(getattr(eqxrl, name.upper())(env, **settings), out=out, **options)


@pytest.mark.parametrize(("name", "given", "phrases"), BAD, ids=str)
def test_bad_input(name, given, phrases, command, tmp_path):
    typed = " ".join(f"{key}={eqxrl.settings.show(value)}" for key, value in given.items())
    with compilations() as seen:
        status, out, err = command(f"{name} recipe=none {typed} out={tmp_path / 'run'}")
    with pytest.raises(eqxrl.InputError) as raised:
        run_in_python(name, given, tmp_path / "run")
    assert (status, out, err) == (2, "", f"error: {raised.value}\n")
    assert all(phrase in err for phrase in phrases), err
    assert not (tmp_path / "run").exists()
    assert not any(stage in str(seen) for stage in ("_start", "_advance", "_finish"))


def test_a_misspelt_setting_gets_the_nearest_name(command):
    status, _, err = command("ppo num_env=3")
    assert status == 2
    assert "Unknown setting 'num_env'. Did you mean 'num_envs'?" in err
    with pytest.raises(
        eqxrl.InputError, match=r"Unknown setting 'num_env'. Did you mean 'num_envs'"
    ):
        eqxrl.PPO("CartPole-v1", num_env=3)


def test_annotations_decide_the_type_and_what_is_traced():
    agent = eqxrl.DQN("CartPole-v1", total_timesteps=5e5, tau=1, hidden_sizes=np.array([8, 8]))
    assert (type(agent.total_timesteps), agent.tau.dtype) == (int, np.float32)
    assert agent.hidden_sizes == (8, 8)
    leaves = eqxrl.trees.leaves_by_path(agent)
    assert {"lr", "tau", "gamma"} <= set(leaves)
    assert not {"num_envs", "anneal_lr", "network"} & set(leaves)


def test_the_rule_holds_for_an_own_agent_with_string_annotations():
    class Own(eqxrl.PPO):
        bonus: float = eqxrl.setting(1, "A bonus.", at_most=2)
        repeats: int = 3
        gae_lambda: float = 0.9

    leaves = eqxrl.trees.leaves_by_path(Own("CartPole-v1", repeats="4"))
    assert "bonus" in leaves
    assert "repeats" not in leaves
    with pytest.raises(eqxrl.InputError, match="bonus=3: must be a number that is at most 2"):
        Own("CartPole-v1", bonus=3)
    with pytest.raises(eqxrl.InputError, match="gae_lambda=7"):
        Own("CartPole-v1", gae_lambda=7)


def test_a_static_setting_cannot_be_vmapped():
    with pytest.raises(eqxrl.InputError, match="num_envs shapes the compiled program"):
        jax.vmap(lambda n: eqxrl.PPO("CartPole-v1", num_envs=n))(jnp.arange(1, 3))


def test_an_optimizer_instance_is_refused_with_the_fix():
    with pytest.raises(eqxrl.InputError, match=r"lambda lr: optax\.sgd"):
        eqxrl.PPO("CartPole-v1", optimizer=optax.adam(1e-3))


@pytest.mark.parametrize("make_key", [lambda: 0, lambda: jax.random.split(KEY)])
def test_train_takes_one_key(make_key):
    with pytest.raises(eqxrl.InputError, match="must be one key"):
        eqxrl.train(eqxrl.PPO("CartPole-v1"), make_key())


@pytest.mark.parametrize(
    ("optimizer", "message"),
    [
        (lambda: optax.adam(1e-3), r"callable as optimizer\(lr\)"),
        (lambda lr: lr, "must return an optax optimiser"),
        (
            lambda lr: optax.adam(optax.warmup_cosine_decay_schedule(0, lr, 1, 9)),
            "scale_by_schedule",
        ),
    ],
)
def test_an_optimizer_that_cannot_work_is_explained(optimizer, message):
    with pytest.raises(eqxrl.InputError, match=message):
        eqxrl.train(eqxrl.PPO("CartPole-v1", optimizer=optimizer), KEY)


def test_building_an_agent_leaves_the_caller_s_config_alone():
    config = {"env": "CartPole-v1", "hidden_sizes": [8, 8], "total_timesteps": 1e5}
    before = copy.deepcopy(config)
    eqxrl.PPO(**config), eqxrl.DQN(**config)
    assert config == before
