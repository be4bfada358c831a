"""A policy takes its env's own observations, and gives what that env's `step` takes."""

import functools
import types
from collections import OrderedDict
from typing import NamedTuple

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import spaces

import eqxrl
from eqxrl.training.loop import policy_of
from tests.helpers import KEY, assert_identical, suites_may_warn

STEPS = 4
UNIT = spaces.Box(-1, 1, (2,))


class Pair(NamedTuple):
    cell: int
    place: list


def wave(time, *shape):
    return np.sin(1.0 + time + 2 * np.arange(np.prod(shape))).reshape(shape)


def worth(action):
    """A reward that tells the places of an action's numbers apart."""
    numbers = np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(action)])
    return float(numbers @ np.sqrt(2 + np.arange(len(numbers))))


class Script(gymnasium.Env):
    """Every episode shows `look(time)`, so a greedy policy has one return."""

    def __init__(self, observations, look, actions):
        self.observation_space, self.look, self.action_space = observations, look, actions

    def reset(self, *, seed=None, options=None):
        self.time = 0
        return self.look(0), {}

    def step(self, action):
        assert self.action_space.contains(action), action
        self.time += 1
        return self.look(self.time), self.time * worth(action), self.time == STEPS, False, {}


def lively_policy(env, **settings):
    """Its weights are so large that its actions follow its observations, up to their bounds."""
    agent = eqxrl.PPO(env, **{"num_envs": 1, "num_steps": 4, "hidden_sizes": [8], **settings})
    state, random = jax.jit(agent.init)(KEY), np.random.default_rng(0)
    policy = policy_of(agent, eqxrl.blocks.close_envs(state))
    weights = {id(leaf) for leaf in jax.tree.leaves(policy._network)}

    def drawn(x):
        scale = np.shape(x)[0] ** -0.5 if np.ndim(x) > 1 else 0.3
        return (
            jax.device_put(np.float32(scale * random.normal(size=x.shape)))
            if id(x) in weights
            else x
        )

    return jax.tree.map(drawn, policy)


def loop(policy, env):
    (obs, _), memory, total, ended = env.reset(seed=0), None, 0.0, False
    while not ended:
        action, memory = policy(obs, memory)
        obs, reward, terminated, truncated, _ = env.step(action)
        total, ended = total + reward, terminated or truncated
    return total


def stored(policy, folder):
    eqxrl.save_policy(folder / "policy.safetensors", policy)
    return eqxrl.load_policy(folder / "policy.safetensors")


def assert_a_loop_equals_evaluate(make, folder, **settings):
    env = eqxrl.make_env(make, info_keys=[])
    policy = lively_policy(env, **settings)
    [expected] = eqxrl.evaluate(policy, env, KEY, episodes=1).tolist()
    for each in (policy, stored(policy, folder)):
        assert loop(each, make()) == pytest.approx(expected, rel=1e-4)
    return policy


ACTIONS = {
    "discrete": spaces.Discrete(5, start=-2),
    "narrow discrete": spaces.Discrete(5, start=1, dtype=np.uint8),
    "grid": spaces.MultiDiscrete([[2, 3], [4, 5]], start=[[0, 1], [2, 3]], dtype=np.int16),
    "bits": spaces.MultiBinary([2, 3]),
    "integers": spaces.Box(-2, 3, (2, 1), np.int8),
    "matrix": spaces.Box(-9, 9, (2, 2)),
    "doubles": spaces.Box(np.array([-0.1, -0.1, -np.inf]), np.array([0.1, 0.1, 9]), dtype=float),
    "halves": spaces.Box(-1, 1, (2,), np.float16),
    "scalar": spaces.Box(-9, 9, ()),
    "tuple": spaces.Tuple([UNIT, spaces.Box(2, 9, (1, 2), np.float64)]),
    "tuple of one": spaces.Tuple([UNIT]),
    "nested": spaces.Dict(
        OrderedDict(
            z=spaces.Discrete(3), a=spaces.Tuple([spaces.MultiBinary(2), spaces.Discrete(4)])
        )
    ),
    "numbered": spaces.Dict({10: UNIT, 2: spaces.Box(3, 9, (1,))}),
}


@pytest.mark.filterwarnings("ignore:.*Casting input")  # a vector env unpacks a batch into scalars
@pytest.mark.parametrize("name", ACTIONS)
def test_a_loop_equals_evaluate_for_each_kind_of_action(name, tmp_path):
    def make():
        return Script(UNIT, lambda time: np.float32(wave(time, 2)), ACTIONS[name])

    policy = assert_a_loop_equals_evaluate(make, tmp_path)
    batch = np.float32([wave(time, 2) for time in range(3)])
    traced = jax.jit(jax.vmap(policy))(batch)[0]
    close = functools.partial(np.testing.assert_allclose, rtol=1e-3)
    jax.tree.map(lambda all, one: close(all[2], one), traced, policy(batch[2])[0])


PLACES = spaces.Dict(near=UNIT, far=UNIT)
CELL_AND_PLACE = spaces.Tuple([spaces.Discrete(5, start=3), UNIT])
OBSERVATIONS = {
    "int": (spaces.Discrete(5, start=3), lambda t: t + 3),
    "whole floats": (spaces.MultiDiscrete([5, 6]), lambda t: [float(t), 5.0 - t]),
    "bools": (spaces.MultiBinary(2), lambda t: (t % 2 == 0, t > 1)),
    "doubles": (UNIT, lambda t: wave(t, 2)),
    "jax": (UNIT, lambda t: jnp.asarray(wave(t, 2))),
    "ordered dict": (PLACES, lambda t: OrderedDict(near=wave(t, 2), far=wave(-t, 2))),
    "mapping with more": (
        PLACES,
        lambda t: types.MappingProxyType({"near": [t / 9, 1], "note": "hello", "far": (0, -1)}),
    ),
    "numbered": (spaces.Dict({10: UNIT, 2: UNIT}), lambda t: {10: wave(t, 2), 2: wave(-t, 2)}),
    "named tuple": (CELL_AND_PLACE, lambda t: Pair(t + 3, [t / 9, -1])),
    "list": (CELL_AND_PLACE, lambda t: [t + 3, [t / 9, -1]]),
    "array for a tuple": (spaces.Tuple([spaces.Discrete(5)] * 2), lambda t: np.array([t, 4 - t])),
    "nested": (
        spaces.Dict(rest=spaces.Tuple([PLACES]), privileged_state=UNIT),
        lambda t: {
            "rest": [OrderedDict(near=wave(t, 2), far=wave(-t, 2))],
            "privileged_state": [1, 1],
        },
    ),
}


@pytest.mark.parametrize("name", OBSERVATIONS)
def test_a_loop_equals_evaluate_for_each_kind_of_observation(name, tmp_path):
    assert_a_loop_equals_evaluate(lambda: Script(*OBSERVATIONS[name], ACTIONS["matrix"]), tmp_path)


@pytest.mark.parametrize(("declared", "given"), [(np.float32, np.uint8), (np.uint8, np.float64)])
def test_a_screen_is_cast_to_its_declared_dtype(declared, given, tmp_path):
    def look(time):
        return (2 + 2 * wave(time, 36, 36, 1)).round().astype(given)

    def make():
        return Script(spaces.Box(0, 255, (36, 36, 1), declared), look, spaces.Box(-1e4, 1e4, (2,)))

    policy = assert_a_loop_equals_evaluate(make, tmp_path, network="nature")
    np.testing.assert_allclose(jax.jit(policy)(look(0))[0], policy(look(0))[0], rtol=1e-5)
    if declared is np.uint8:
        with pytest.raises(eqxrl.InputError, match=r"is not in Box.*uint8"):
            policy(look(0) / 255)


def test_memory_frames_and_statistics_go_round_the_loop(tmp_path):
    def make():
        return Script(*OBSERVATIONS["ordered dict"], ACTIONS["tuple"])

    settings = {"memory": "gru", "memory_size": 4, "num_minibatches": 1, "frame_stack": 2}
    assert_a_loop_equals_evaluate(make, tmp_path, normalize_obs=True, **settings)


def test_a_mask_is_read_as_the_env_tells_it():
    class Told(Script):
        def action_masks(self):
            return np.array([0, 1, 0, 0, 1], bool)

    def make():
        return Told(UNIT, lambda time: wave(time, 2), spaces.MultiDiscrete([2, 3]))

    policy, flat = lively_policy(make), make().action_masks()
    for mask in (flat, (flat[:2], flat[2:]), [[0, 1, 0], [0, 0, 1]]):
        assert policy({"obs": [0, 0], "action_mask": mask})[0].tolist() == [1, 2]
    with pytest.raises(eqxrl.InputError, match="a dict with action_mask, obs"):
        policy(np.zeros(2))


@pytest.mark.parametrize("name", ["CartPole-v1", "FrozenLake-v1"])
def test_a_run_s_policy_steps_gymnasium_s_own_env(name, tmp_path):
    small = {"total_timesteps": 16, "num_envs": 1, "num_steps": 16, "hidden_sizes": [4]}
    eqxrl.run(eqxrl.PPO(f"gymnasium/{name}", **small), out=tmp_path, eval_episodes=0)
    policy = eqxrl.load_runs(tmp_path)[0, 0].policy
    assert loop(policy, gymnasium.make(name)) >= (8 if name == "CartPole-v1" else 0)
    assert type(policy(gymnasium.make(name).reset(seed=0)[0])[0]) is np.int64


class TwoLevers:
    """One step in gymnax's style, whose observation is not in sorted order."""

    def action_space(self, params):
        return spaces.Dict(pull=UNIT, push=spaces.Box(2, 9, (1, 1)))

    def reset(self, key, params):
        return OrderedDict(z=jnp.ones(1), a=jnp.arange(2.0)), 0

    def step(self, key, state, action, params):
        reward = action["pull"].at[0].mul(3).sum() + action["push"][0, 0]
        return *self.reset(key, params), reward, True, {}


def test_an_env_in_jax_and_its_adapter_both_take_the_action(tmp_path):
    raw = TwoLevers()
    policy, env = lively_policy(raw), eqxrl.make_env(raw)
    [expected] = eqxrl.evaluate(policy, raw, KEY, episodes=1).tolist()
    obs, state = env.reset(KEY)
    for each in (policy, stored(policy, tmp_path)):
        action, _ = each(obs)
        assert raw.step(KEY, 0, action, None)[2] == pytest.approx(expected)
        assert env.step(state, action, KEY).reward == pytest.approx(expected)
        assert_identical(each(dict(obs))[0], action)


def test_bytes_stay_bytes_where_an_env_in_jax_gave_them():
    class Screen(eqxrl.AbstractEnv):
        observation_space = eqxrl.Box(0, 255, (36, 36, 1))
        action_space = eqxrl.Box(-1e4, 1e4, (1,))

        def reset(self, key):
            return jnp.full((36, 36, 1), 200, jnp.uint8), ()

        def step(self, state, action, key):
            return eqxrl.EnvStep(*self.reset(key), action, True, False)

    policy, obs = lively_policy(Screen(), network="nature"), Screen().reset(KEY)[0]
    np.testing.assert_allclose(policy(np.asarray(obs))[0], policy.network(obs)[0].mode(), 1e-5)


@pytest.mark.slow
@suites_may_warn
def test_jumanji_s_own_env_takes_a_choice_of_several(tmp_path):
    env = eqxrl.make_env("jumanji/Minesweeper-v0")
    policy, (state, timestep) = stored(lively_policy(env), tmp_path), env.raw.reset(KEY)
    only = jnp.zeros_like(timestep.observation.action_mask).at[3, 7].set(True)
    action, _ = policy(timestep.observation._replace(action_mask=only))
    assert action.tolist() == [3, 7]
    assert env.raw.step(state, action)[0].board[3, 7] >= 0
    assert env.step(env.reset(KEY)[1], action, KEY).state.board[3, 7] >= 0


@pytest.mark.parametrize(
    ("obs", "words"),
    [
        ((2, [0, 0]), r"0 is 2, which is not in Discrete\(5, start=3\)"),
        ((jnp.int32(8), [0, 0]), "is 8, which is not in"),
        ((3.5, [0, 0]), "is 3.5, which is not in"),
        ((3, "far"), "must be an array of numbers"),
        ((3, [0, 0], 1), "'2' is not expected"),
        ((3,), "'1' is missing"),
    ],
)
def test_a_wrong_observation_is_refused_by_name(obs, words):
    policy = eqxrl.Policy(
        jnp.ravel, (eqxrl.Discrete(5, 3), eqxrl.Box(-1, 1, (2,))), eqxrl.Discrete(2)
    )
    with pytest.raises(eqxrl.InputError, match=words):
        policy(obs)
