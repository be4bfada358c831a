"""PureJaxRL's keys and calling convention."""

import copy

import jax
import numpy as np
import pytest

import eqxrl
from algorithms.parity.cases import PUREJAXRL_CURVES
from eqxrl.purejaxrl.make_train import agent_from_config
from eqxrl.trees import leaves_by_path
from tests import python_envs
from tests.helpers import assert_identical, request
from tests.toy_envs import Plateau

RNG = jax.random.PRNGKey(0)
SMALL = {"ENV_NAME": Plateau(), "NUM_ENVS": 2, "HIDDEN_SIZES": [4]}


def test_ppo_metrics_have_their_layout(caplog):
    config = {**SMALL, "NUM_STEPS": 4, "TOTAL_TIMESTEPS": 16.0, "DEBUG": True, "NUM_UPDATES": 2}
    before = copy.deepcopy(config)
    outs = jax.jit(jax.vmap(eqxrl.make_train(config)))(jax.random.split(RNG, 3))
    assert config == before
    assert "DEBUG, NUM_UPDATES" in caplog.text
    assert {values.shape for values in outs["metrics"].values()} == {(3, 2, 4, 2)}
    first_env = {
        name: values[0, ..., 0].ravel().tolist() for name, values in outs["metrics"].items()
    }
    assert first_env == {
        "returned_episode_returns": [0, 0, 2, 2, 2, 2, 2, 2],
        "returned_episode_lengths": [0, 0, 3, 3, 3, 3, 3, 3],
        "returned_episode": [False, False, True, False, False, True, False, False],
        "timestep": [1, 2, 3, 4, 5, 6, 7, 8],
        "invalid_steps": [False] * 8,
    }


def test_dqn_metrics_have_their_layout_and_the_weights_are_those_of_train():
    config = {**SMALL, "TOTAL_TIMESTEPS": 200, "LEARNING_STARTS": 96, "TRAINING_INTERVAL": 4}
    out = eqxrl.make_train(config)(RNG)
    metrics = jax.device_get(out["metrics"])
    assert list(metrics["timesteps"]) == list(range(2, 201, 2))
    assert list(metrics["updates"][47:52]) == [0, 0, 1, 1, 2]
    assert list(metrics["loss"][47:52] > 0) == [False, False, True, False, True]
    assert list(metrics["returns"]) == [0, 0] + [2] * 98
    assert_identical(out["runner_state"].policy, eqxrl.train(agent_from_config(config), RNG).policy)


def test_dqn_counts_every_update_of_a_round():
    config = {**SMALL, "TOTAL_TIMESTEPS": 200, "LEARNING_STARTS": 96, "TRAINING_INTERVAL": 4}
    out = eqxrl.make_train(config | {"UPDATES_PER_STEP": 3})(RNG)
    assert out["metrics"]["updates"][47:52].tolist() == [0, 0, 3, 3, 6]
    [adam_steps] = [
        x
        for path, x in leaves_by_path(out["runner_state"].state).items()
        if path.endswith("/count") and "opt" in path
    ]
    assert out["metrics"]["updates"][-1] == adam_steps == 78


def test_python_envs_are_closed_and_their_errors_arrive_as_raised(monkeypatch):
    config = {**SMALL, "ENV_NAME": python_envs.Cue, "NUM_STEPS": 4, "TOTAL_TIMESTEPS": 16}
    train, before = eqxrl.make_train(config), set(python_envs.LIVE)
    assert train(RNG)["metrics"]["returned_episode"].sum() == 4
    jax.effects_barrier()
    assert before == python_envs.LIVE

    monkeypatch.setitem(python_envs.FAULTS, python_envs.Counted.steps + 3, python_envs.give_up)
    with pytest.raises(python_envs.SimulatorError):
        train(RNG)
    assert before == python_envs.LIVE


def test_keys_are_renamed_and_time_limits_are_terminal():
    agent = agent_from_config(
        {"ENV_NAME": "CartPole-v1", "BUFFER_BATCH_SIZE": 7, "LR_LINEAR_DECAY": True, "NUM_SEEDS": 2}
    )
    assert isinstance(agent, eqxrl.DQN)
    assert (agent.batch_size, agent.anneal_lr, agent.bootstrap_truncation) == (7, True, False)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"LR": 1}, "names no env"),
        ({**SMALL, "CLIP_EPZ": 1}, "Did you mean 'clip_eps'"),
        ({**SMALL, "ANNEAL_LR": True, "LR_LINEAR_DECAY": False}, "anneal_lr is set twice"),
    ],
)
def test_bad_configs(config, message):
    with pytest.raises(eqxrl.InputError, match=message):
        eqxrl.make_train(config)


def test_their_dpo_config_trains_dpo():
    assert agent_from_config({"ENV_NAME": "CartPole-v1", "DPO_BETA": 0.6}).objective == "dpo"


def test_the_command_line_reads_their_keys(caplog):
    path = PUREJAXRL_CURVES / "ppo-Pendulum-v1.json"
    asked = request(eqxrl.PPO, f"config={path}", "NUM_SEEDS=3")
    agent = asked.agent
    assert (agent.env.name, agent.num_envs, asked.options.seeds) == ("Pendulum-v1", 32, 3)
    assert (agent.normalize_obs, agent.normalize_reward, agent.lr) == (True, True, np.float32(1e-3))
    assert "bootstrap_truncation=false" in caplog.text
