"""Gymnasium's envs by name or from a callable, in this process or in subprocesses."""

import contextlib
import functools
import itertools
import multiprocessing
import os
import signal
import sys

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import spaces

import eqxrl
from eqxrl.envs.host.autoreset import play_unguarded
from eqxrl.envs.host.callbacks import raising_env_errors
from tests.envs.host.helpers import CLOCK, by_env, play, reset, step_once
from tests.helpers import KEY, assert_identical
from tests.python_envs import (
    LIVE,
    Careless,
    Cue,
    Dying,
    Echo,
    Homebound,
    SimulatorError,
    give_up,
)


@pytest.mark.parametrize(
    ("space", "action", "shown"),
    [
        (spaces.Discrete(3, start=-1), -1, -1),
        (spaces.Box(0, 1, (1, 2), np.float64), [[0.5, 1.0]], [[0.5, 1]]),
        (spaces.Box(-1, 3, (1, 2), np.int8), [-1, 3], [[-1, 3]]),
        (
            spaces.Dict(
                b=spaces.MultiBinary(2),
                a=spaces.Tuple([spaces.Discrete(4), spaces.MultiDiscrete([[2, 3]])]),
            ),
            [3, 1, 2, 0, 1],
            {"a": (np.array(3), np.array([[1, 2]])), "b": np.array([0, 1])},
        ),
    ],
)
def test_every_space_passes_both_ways(space, action, shown):
    env = eqxrl.make_env(functools.partial(Echo, space), info_keys=[])
    steps, _ = play(env, np.array([[action]], env.action_space.dtype))
    shown = shown if isinstance(shown, dict) else np.array(shown)
    assert_identical(jax.tree.map(lambda x: x[0, 0], steps.next_obs), shown)


def test_a_name_takes_parameters(command):
    env = eqxrl.make_env("Gymnasium/pendulum-v1", g="0", max_episode_steps=2)
    assert repr(env) == "make_env('gymnasium/Pendulum-v1', g=0.0, max_episode_steps=2)"
    assert env == eqxrl.make_env(env.name, **env.params) != eqxrl.make_env(env.name)
    steps, _ = play(env, np.zeros((2, 1, 1), np.float32))
    assert steps.truncated[:, 0].tolist() == [False, True]
    assert_identical(steps.obs[..., 2], steps.next_obs[..., 2])  # nothing pulls on it
    assert "env_params.subprocesses=false" in command("list gymnasium/FrozenLake-v1")[1]
    assert "gymnasium/CartPole-v1" in command("list gymnasium")[1]


class Misshapen(Cue):
    observation_space = spaces.Box(-1, 1, (2,))


ONE = gymnasium.make("CartPole-v1")


@pytest.mark.parametrize(
    ("env", "params", "message"),
    [
        ("gymnasium/CartPol-v1", {}, "Did you mean 'CartPole-v1'"),
        ("gymnasium/nowhere:Maze-v0", {}, "no module nowhere"),
        ("gymnasium/Pendulum-v1", {"gravity": 3}, "Unknown env parameter"),
        ("gymnasium/Pendulum-v1", {"max_episode_steps": 0}, "max_episode_steps=0: must be"),
        ("gymnasium/FrozenLake-v1", {"map_name": "3x3"}, "map_name=3x3: cannot be built"),
        (ONE, {}, "is one env of Gymnasium"),
        (lambda: ONE, {}, "the same env each time"),
        (lambda: 3, {}, "or pettingzoo.ParallelEnv, not a int"),
        (lambda: Echo(spaces.Text(4)), {}, "observation space has Text"),
        (Misshapen, {}, r"shape \(1,\), not \(2,\)"),
    ],
)
def test_what_cannot_be_an_env_is_refused(env, params, message):
    with pytest.raises(eqxrl.InputError, match=message):
        eqxrl.make_env(env, **params)


def test_its_parameters_and_methods_cannot_be_traced():
    with pytest.raises(eqxrl.InputError, match=r"env_params\.prize: .* cannot be traced"):
        jax.vmap(lambda prize: eqxrl.make_env(Cue, prize=prize))(jnp.ones(2))
    with pytest.raises(eqxrl.InputError, match="use Gymnasium's wrappers"):
        CLOCK.reset(KEY)


def test_check_env_finds_a_careless_env_and_passes_a_careful_one():
    assert eqxrl.check_env(Cue) == []
    found = eqxrl.check_env(Careless)
    expected = ["leaves its space", "terminated at step 4", "not reproducible"]
    assert all(part in line for part, line in zip(expected, found, strict=True))


def test_an_action_at_a_bound_stays_in_a_box_of_float64():
    space = spaces.Box(-0.1, 0.1, (1,), np.float64)
    env = eqxrl.make_env(functools.partial(Echo, space), info_keys=[])  # which asserts that
    bounds = np.float32([[[-0.1], [0.1]]])
    np.testing.assert_array_equal(play(env, bounds)[0].next_obs, bounds)
    with contextlib.closing(play_unguarded(env, [0], 2, lambda *_: bounds[0])) as steps:
        assert list(itertools.islice(steps, 2))[1].obs.tolist() == [[-0.1], [0.1]]


def test_the_other_copies_are_closed_if_one_cannot_be_built():
    env = eqxrl.make_env(lambda: give_up() if len(LIVE) == 2 else Cue(), info_keys=[])
    with pytest.raises(SimulatorError), raising_env_errors():
        jax.block_until_ready(play(env, by_env([0], [0], [0])))


def test_subprocesses_give_the_same_steps_and_their_own_errors():
    seen = []
    for env, error in [
        (CLOCK, SimulatorError),
        (CLOCK.with_params(subprocesses=True), RuntimeError),
    ]:
        envs = reset(env, KEY, 1)
        for action in (0, 2, 1, 0):
            envs, *outputs = step_once(env, envs, np.int32([action]))
            seen.append(jax.device_get(outputs))
            for child in multiprocessing.active_children():  # as a scheduler does to a whole job
                os.kill(child.pid, signal.SIGTERM)
        with pytest.raises(error, match="gave up with code 7"), raising_env_errors():
            jax.block_until_ready(step_once(env, envs, np.int32([4])))
    assert_identical(seen[:4], seen[4:])


def test_a_subprocess_that_dies_is_told_of():
    env = eqxrl.make_env(Dying, subprocesses=True, info_keys=[])
    with pytest.raises(RuntimeError, match="subprocess of env=Dying died"), raising_env_errors():
        jax.block_until_ready(play(env, by_env([0])))


@pytest.mark.slow
def test_a_constructor_that_raises_in_a_subprocess_is_heard():
    env = eqxrl.make_env(Homebound, subprocesses=True, info_keys=[])
    with pytest.raises(LookupError, match="no licence is left"), raising_env_errors():
        jax.block_until_ready(play(env, by_env([0])))


def test_an_atari_name_needs_its_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "ale_py", None)
    with pytest.raises(eqxrl.InputError, match="needs the atari extra"):
        eqxrl.make_env("gymnasium/ALE/Pong-v5")
