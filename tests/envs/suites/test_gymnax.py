"""The adapter for gymnax's envs, and for objects in their style."""

import collections
import dataclasses

import equinox as eqx
import gymnax
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnax.environments import spaces
from gymnax.environments.classic_control import CartPole
from gymnax.wrappers.compat import LegacyStepAPIWrapper
from gymnax.wrappers.purerl import FlattenObservationWrapper, LogWrapper

import eqxrl
from eqxrl import blocks
from eqxrl.envs.spaces import zeros_of
from eqxrl.envs.suites.gymnax import gymnax_names
from tests.blocks.test_blocks import roll_out
from tests.helpers import KEY


def test_names_match_in_any_case_and_share_one_instance():
    assert eqxrl.make_env("cartpole-V1").raw is eqxrl.make_env("CartPole-v1", gravity=1).raw


def test_floats_are_leaves_and_integers_are_static():
    structure = jax.tree.structure(eqxrl.make_env("CartPole-v1"))
    assert jax.tree.structure(eqxrl.make_env("CartPole-v1", gravity=5)) == structure
    assert jax.tree.structure(eqxrl.make_env("CartPole-v1", max_steps_in_episode=9)) != structure


def test_a_traced_parameter_reaches_the_dynamics_and_the_bounds():
    def speed_and_bound(max_torque):
        env = eqxrl.make_env("Pendulum-v1", max_torque=max_torque)
        return env.step(env.reset(KEY)[1], jnp.array([9.0]), KEY).obs[2], env.action_space.high

    speeds, bounds = jax.vmap(speed_and_bound)(jnp.array([1.0, 3.0]))
    assert list(bounds) == [1, 3]
    assert speeds[1] - speeds[0] == pytest.approx(2 * 3 * 0.05, rel=1e-4)


def test_constructor_arguments_and_arrays_are_parameters_too():
    deep_sea = eqxrl.make_env("DeepSea-bsuite", size="12")
    assert deep_sea.observation_space.shape == (12, 12)
    assert deep_sea.params["max_steps_in_episode"] == 12
    acrobot = eqxrl.make_env("Acrobot-v1", available_torque="[-2,0,2]")
    assert list(acrobot.params["available_torque"]) == [-2, 0, 2]
    with pytest.raises(eqxrl.InputError, match="must have 3 entries"):
        eqxrl.make_env("Acrobot-v1", available_torque=[1, 2])


def test_every_env_accepts_the_parameters_that_a_run_folder_records():
    for name in gymnax_names():
        env = eqxrl.make_env(name)
        recorded = eqxrl.settings.plain(env.params)
        again = eqxrl.make_env(name, **recorded)
        assert eqxrl.settings.plain(again.params) == recorded
        assert jax.tree.structure(again) == jax.tree.structure(env)


def test_spaces_come_from_what_is_observed():
    assert eqxrl.make_env("Catch-bsuite").observation_space.dtype == np.float32
    assert eqxrl.make_env("FrozenLake-misc").observation_space == eqxrl.Discrete(16)


def test_a_step_equals_gymnax_s_own():
    raw, params = gymnax.make("Acrobot-v1")
    _, state = raw.reset(KEY, params)
    obs, _, reward, *_ = raw.step(KEY, state, 2, params)
    step = eqx.filter_jit(eqxrl.make_env("Acrobot-v1").step)(state, jnp.array(2), KEY)
    np.testing.assert_allclose(step.obs, obs, rtol=1e-5)
    assert step.reward == reward


@pytest.mark.parametrize("wrap", [lambda env: env, LogWrapper, LegacyStepAPIWrapper])
def test_own_instances_keep_truncation_and_the_final_observation(wrap):
    raw, params = gymnax.make("CartPole-v1")
    rollout, _ = roll_out(eqxrl.make_env((wrap(raw), params.replace(max_steps_in_episode=3))), 6)
    assert list(rollout.truncated[:, 0]) == [False, False, True] * 2
    assert not rollout.terminated.any()
    # Three pushes to the left build up speed, which a start does not have.
    assert (rollout.next_obs[2, :, 1] < -0.5).all()
    assert (abs(rollout.obs[3, :, 1]) <= 0.05).all()


class Counter:
    """Five-valued, not a gymnax subclass, and it counts its episodes across its own resets."""

    default_params = {"prize": 2.0}  # noqa: RUF012

    def action_space(self, params):
        return spaces.Discrete(2)

    def reset(self, key, params):
        return jnp.zeros(1), 0

    def step(self, key, state, action, params):
        return jnp.full(1, state + 1.0), state + 1, params["prize"], True, {}


def test_a_five_valued_env_ends_by_termination_and_keeps_its_own_reset():
    rollout, episodes = roll_out(eqxrl.make_env(Counter(), prize=3), 3)
    assert rollout.terminated.all()
    assert list(rollout.obs[:, 0, 0]) == [0, 1, 2]
    assert (episodes.returns == 3).all()


def test_a_six_valued_env_must_give_its_final_observation():
    class Forgetful(CartPole):
        def step(self, *arguments):
            return *super().step(*arguments)[:5], {}

    with pytest.raises(eqxrl.InputError, match="final_observation"):
        blocks.EnvBatch.reset(eqxrl.make_env(Forgetful()), KEY, 1)


def test_the_final_observation_counts_only_at_an_end():
    class Sparse(Counter):
        def step(self, key, state, action, params):
            ended = state == 2
            obs, info = jnp.full(1, state + 1.0), {"final_observation": jnp.full(1, 9.0 * ended)}
            return obs * ~ended, (state + 1) * ~ended, 0.0, False, ended, info

    rollout, _ = roll_out(eqxrl.make_env(Sparse()), 4)
    assert list(rollout.obs[:, 0, 0]) == [0, 1, 2, 0]
    assert list(rollout.next_obs[:, 0, 0]) == [1, 2, 9, 1]


def test_a_state_may_hold_a_key_and_params_may_be_a_plain_dataclass():
    @dataclasses.dataclass
    class Params:
        scale: float = 1.0

    class Noisy(Counter):
        default_params = Params()

        def reset(self, key, params):
            return jnp.zeros(1), key

        def step(self, key, state, action, params):
            return jnp.zeros(1), key, params.scale, True, None

    env = eqxrl.make_env(Noisy(), scale=3)
    assert jax.tree.leaves(env) == [3]
    assert (roll_out(env, 2)[0].reward == 3).all()


def test_declared_discrete_leaves_are_found_in_any_container():
    Observation = collections.namedtuple("Observation", "cell level")

    class Grid(Counter):
        def observation_space(self, params):
            return spaces.Dict({"level": spaces.Box(0, 9, ()), "cell": spaces.Discrete(9)})

        def reset(self, key, params):
            return Observation(jnp.int32(0), jnp.int32(0)), 0

    cell, level = eqxrl.make_env(Grid()).observation_space
    assert cell == eqxrl.Discrete(9)
    assert isinstance(level, eqxrl.Box)


def test_a_tuple_of_discrete_spaces_is_multi_discrete():
    class Dials(Counter):
        def action_space(self, params):
            return spaces.Tuple([spaces.Discrete(2), spaces.Discrete(5)])

        def step(self, key, state, action, params):
            assert isinstance(action, tuple)
            return jnp.zeros(1), state, action[1], True, {}

    env = eqxrl.make_env(Dials())
    assert env.action_space == eqxrl.MultiDiscrete([2, 5])
    assert env.step(env.reset(KEY)[1], jnp.array([1, 4]), KEY).reward == 4


@pytest.mark.parametrize(
    ("name", "is_terminal"),
    [
        *[
            (f"{x}-misc", True)
            for x in ("BernoulliBandit", "GaussianBandit", "MetaMaze", "PointRobot")
        ],
        *[("DiscountingChain-bsuite", True), ("Reacher-misc", False), ("Pendulum-v1", False)],
    ],
)
def test_nothing_is_bootstrapped_past_the_end_of_a_finite_horizon(name, is_terminal):
    env = eqxrl.make_env(name, max_steps_in_episode=2)
    params = env.raw.default_params.replace(max_steps_in_episode=2)
    wrapped = eqxrl.make_env((FlattenObservationWrapper(env.raw), params))
    for each in (env, wrapped):
        step, action = eqx.filter_jit(each.step), zeros_of(env.action_space)
        first = step(each.reset(KEY)[1], action, KEY)
        last = step(first.state, action, KEY)
        assert (first.terminated, first.truncated) == (False, False)
        assert (last.terminated, last.truncated) == (is_terminal, True)
