"""Each space of Gymnasium and gymnax is read rightly, or refused by name."""

import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import spaces as gym
from gymnax.environments import spaces as gymnax

import eqxrl
from eqxrl import Box, Discrete, MultiDiscrete
from eqxrl.blocks.actions import random_action
from eqxrl.envs.foreign_spaces import read_actions, read_observations
from eqxrl.envs.spaces import describe_space
from tests.helpers import KEY, SMALL_AGENTS
from tests.toy_envs import Match

LARGEST = np.finfo(np.float32).max
GRID = gym.MultiDiscrete([[2, 3], [4, 5]], start=[[0, 1], [2, 3]])


class Declaring:
    """One step, in gymnax's style. The lowest action is best."""

    def __init__(self, actions=None, observations=None, obs=0.0):
        self.actions, self.observations, self.obs = actions, observations, obs

    def action_space(self, params):
        return gym.Discrete(2) if self.actions is None else self.actions

    def observation_space(self, params):
        return self.observations

    def reset(self, key, params):
        return self.obs, 0

    def step(self, key, state, action, params):
        return self.obs, 0, -sum(map(jnp.sum, jax.tree.leaves(action))), True, {}


ACTIONS = [
    (gym.Discrete(3, start=-1), Discrete(3, start=-1)),
    (gym.MultiDiscrete([2, 3], start=[5, -1]), MultiDiscrete([2, 3], start=[5, -1])),
    (GRID, MultiDiscrete([2, 3, 4, 5], start=[0, 1, 2, 3])),
    (gym.Box(-1, 3, (1, 2), int), MultiDiscrete([5, 5], start=-1)),
    (gym.MultiBinary(3), MultiDiscrete([2, 2, 2])),
    (gym.MultiBinary([2, 2]), MultiDiscrete([2] * 4)),
    (gym.Box(-LARGEST, LARGEST, (2,)), Box(np.full(2, -np.inf), np.full(2, np.inf))),
    (
        gym.Tuple([gym.Discrete(3, start=4), gym.MultiBinary(2)]),
        MultiDiscrete([3, 2, 2], [4, 0, 0]),
    ),
    (gym.Dict(b=gym.Discrete(5), a=gym.Tuple([gym.Discrete(2)])), MultiDiscrete([2, 5])),
    (gym.Dict(a=gym.Box(0, 1, (2,)), b=gym.Box(3, 4, (1, 1))), Box([0, 0, 3], [1, 1, 4])),
    (
        gym.Dict(b=gym.Tuple([GRID, gym.Box(3, 4, (1,))]), a=gym.Discrete(2, start=1)),
        {"a": Discrete(2, 1), "b": (MultiDiscrete([2, 3, 4, 5], [0, 1, 2, 3]), Box([3], [4]))},
    ),
]


@pytest.mark.parametrize(("declared", "expected"), ACTIONS, ids=lambda x: type(x).__name__)
def test_actions_are_elements_of_the_declared_space(declared, expected):
    space, convert = read_actions(declared)
    assert describe_space(space) == describe_space(expected)
    assert describe_space(eqxrl.make_env(Declaring(declared)).action_space) == describe_space(space)
    for key in jax.random.split(KEY, 8):
        assert jax.device_get(convert(random_action(space, None, key))) in declared


def test_look_alikes_are_read_too():
    old_gym_s = type("MultiBinary", (), {"n": 2})()
    assert read_actions(old_gym_s).space == MultiDiscrete([2, 2])
    assert read_actions(types.SimpleNamespace(n=4, start=1)).space == Discrete(4, start=1)
    assert read_actions(gymnax.Box(-1, 1, 3)).space.shape == (3,)
    assert read_actions(gymnax.Dict({"a": gymnax.Discrete(3)})).space == MultiDiscrete([3])


@pytest.mark.parametrize(
    ("declared", "name"),
    [
        (gym.Text(4), "Text"),
        (gym.Sequence(gym.Discrete(2)), "Sequence"),
        (gym.Graph(gym.Discrete(2), None), "Graph"),
        (gym.OneOf([gym.Discrete(2), gym.Discrete(3)]), "OneOf"),
        (gym.Tuple([]), "Tuple.*at least one part"),
        (gym.Box(0, 10**6, (2,), int), "Box.*at most 65,536"),
        (types.SimpleNamespace(n=3, shape=(3,)), "SimpleNamespace"),
    ],
)
def test_other_actions_are_refused_by_name(declared, name):
    with pytest.raises(eqxrl.InputError, match=f"env=Declaring: Its action space has {name}"):
        eqxrl.make_env(Declaring(declared))


def test_observations_keep_their_layout():
    declared = gym.Dict(cell=gym.Discrete(3, start=1), rest=gym.Tuple([gym.MultiBinary(3), GRID]))
    read = read_observations(declared)
    assert read["cell"] == Discrete(3, start=1)
    assert [space.shape for space in read["rest"]] == [(3,), (2, 2)]
    assert read["rest"][1].high.tolist() == [[1, 3], [5, 7]]
    with pytest.raises(eqxrl.InputError, match="observation space has Text"):
        read_observations(gym.Dict(mission=gym.Text(9)))


def test_a_gymnax_env_s_single_integers_are_categories_and_its_other_leaves_numbers():
    declared = [gym.Discrete(3, start=-1), gym.MultiBinary(1), gym.MultiDiscrete([2, 2])]
    env = Declaring(None, gym.Tuple(declared), (jnp.int32(-1), jnp.int32(1), jnp.ones(2, int)))
    cell, bit, pair = eqxrl.make_env(env).observation_space
    assert (cell, type(bit), type(pair)) == (Discrete(3, start=-1), Box, Box)


def test_the_best_action_below_zero_is_learned():
    env = Declaring(gym.Tuple([gym.Discrete(3, start=-1), gym.MultiBinary(2)]))
    policy = eqxrl.train(SMALL_AGENTS["ppo"](env, total_timesteps=2560), KEY).policy
    assert eqxrl.evaluate(policy, env, KEY, 1) == 1


@pytest.mark.parametrize("name", ["action_space", "observation_space"])
def test_an_own_env_with_a_foreign_space_is_told_what_to_write(name):
    env = type("Own", (Match,), {name: property(lambda _: gym.Discrete(3, start=-1))})()
    with pytest.raises(eqxrl.InputError, match=rf"{name} .*gymnasium.*Discrete\(3, start=-1\)"):
        eqxrl.PPO(env)
