"""One conformance suite over every adapter, against the real packages."""

import functools
import sys
from typing import NamedTuple

import jax
import jax.extend.core
import jax.numpy as jnp
import numpy as np
import pytest

import eqxrl
from eqxrl import blocks
from eqxrl.blocks.actions import action_mask_of, random_action
from tests.helpers import KEY, SMALL_AGENTS, arrays, pick, suites_may_warn

pytestmark = suites_may_warn
needs_navix = pytest.mark.skipif(sys.version_info < (3, 12), reason="Navix needs Python 3.12")
ENVS = 16


def gymnax_raw():
    import gymnax

    env, params = gymnax.make("CartPole-v1")

    def step(state, action, key):
        obs, state, reward, terminated, _ = env.step_env(key, state, action, params)
        return state, (obs, reward, terminated)

    return lambda key: env.reset(key, params)[1], step


def physics_raw(env):
    def step(state, action, key):
        state = env.step(state, action)
        return state, (state.obs, state.reward, state.done > 0)

    return env.reset, step


def brax_raw():
    from brax import envs

    return physics_raw(envs.get_environment("inverted_pendulum"))


def playground_raw():
    from mujoco_playground import registry

    return physics_raw(registry.load("CartpoleBalance", config_overrides={"impl": "jax"}))


def navix_raw():
    import navix

    env = navix.make("Navix-LavaGapS5-v0")

    def step(timestep, action, key):
        timestep = env.step(timestep, action)
        return timestep, (timestep.observation, timestep.reward, timestep.is_done())

    return env.reset, step


def craftax_raw():
    from craftax.craftax_env import make_craftax_env_from_name

    env = make_craftax_env_from_name("Craftax-Classic-Symbolic-v1", auto_reset=False)

    def step(state, action, key):
        obs, state, reward, done, _ = env.step(key, state, action)
        return state, (obs, reward, done)

    return lambda key: env.reset(key)[1], step


def jumanji_raw():
    import jumanji

    env = jumanji.make("Snake-v1")

    def step(state, action, key):
        state, timestep = env.step(state, action)
        return state, (timestep.observation, timestep.reward, timestep.last())

    return lambda key: env.reset(key)[0], step


class Case(NamedTuple):
    """An env with a short time limit, and the suite's own reset and step, which have a long one."""

    name: str
    limit_name: str
    limit: int
    raw: object
    terminates: bool = True


CASES = [
    Case("CartPole-v1", "max_steps_in_episode", 20, gymnax_raw),
    pytest.param(
        Case("brax/inverted_pendulum", "episode_length", 7, brax_raw), marks=pytest.mark.slow
    ),
    pytest.param(
        Case("playground/CartpoleBalance", "episode_length", 7, playground_raw, terminates=False),
        marks=pytest.mark.slow,
    ),
    pytest.param(Case("navix/Navix-LavaGapS5-v0", "max_steps", 20, navix_raw), marks=needs_navix),
    pytest.param(
        Case("craftax/Craftax-Classic-Symbolic-v1", "max_timesteps", 150, craftax_raw),
        marks=pytest.mark.slow,
    ),
    Case("jumanji/Snake-v1", "time_limit", 12, jumanji_raw),
]


@pytest.fixture(scope="module", params=CASES, ids=lambda case: case.name)
def case(request):
    return request.param


@pytest.fixture(scope="module")
def env(case):
    return eqxrl.make_env(case.name.upper(), **{case.limit_name: case.limit})


@pytest.fixture(scope="module")
def played(case, env):
    """Two time limits of actions that heed no mask, as an agent would take them."""

    def step(envs, inputs):
        choose = functools.partial(random_action, env.action_space, None)
        envs, transition, episodes = envs.step(env, jax.vmap(choose)(inputs[0]), inputs[1])
        return envs, (transition, episodes)

    @jax.jit
    def play():
        envs, steps = blocks.EnvBatch.reset(env, KEY, ENVS), 2 * case.limit + 1
        randomness = envs.draw_randomness(env, jax.random.key(1), steps)
        keys = jax.random.split(jax.random.key(2), (steps, ENVS))
        return *jax.lax.scan(step, envs, (keys, randomness))[1], randomness.step_keys

    return play()


def test_first_episodes_equal_the_raw_env_s(case, played):
    rollout, episodes, keys = played
    reset, step = case.raw()

    @jax.jit
    @functools.partial(jax.vmap, in_axes=(0, 1, 1))
    def replay(key, actions, keys):
        inputs = (actions[: case.limit], jax.random.key_data(keys[: case.limit]))
        return jax.lax.scan(lambda x, y: step(x, *y), reset(jax.random.key_data(key)), inputs)[1]

    obs, reward, done = jax.device_get(replay(jax.random.split(KEY, ENVS), rollout.action, keys))
    rollout, episodes = jax.device_get((rollout, episodes))
    for at in range(ENVS):
        end = done[at].argmax() if done[at].any() else case.limit - 1
        assert episodes.ended[:, at].argmax() == end
        assert rollout.terminated[end, at] == done[at, end]
        assert rollout.truncated[end, at] or done[at, end]
        assert episodes.returns[end, at] == pytest.approx(reward[at, : end + 1].sum(), abs=1e-3)
        final = zip(
            arrays(pick(rollout.next_obs, (end, at))), arrays(pick(obs, (at, end))), strict=True
        )
        for ours, theirs in final:
            np.testing.assert_allclose(ours, theirs, atol=1e-3)
    assert (done.any(), done.any(axis=1).all()) == (case.terminates, False)


def test_later_episodes_start_anew_and_differently(case, played):
    rollout, episodes, _ = jax.device_get(played)
    assert episodes.lengths.max() == case.limit
    assert (episodes.lengths[rollout.truncated & ~rollout.terminated] == case.limit).all()
    rows = np.concatenate([x.reshape(*x.shape[:2], -1) for x in arrays(rollout.obs)], axis=-1)
    second = rows[episodes.ended.argmax(axis=0) + 1, np.arange(ENVS)]
    assert (second != rows[0]).any(axis=1).mean() > 0.4  # Navix has three starts


def test_dtypes_bounds_and_masks(env, played):
    rollout, _, _ = played
    spaces = eqxrl.envs.spaces.spaces_by_path(env.observation_space).values()
    for space, *leaves in zip(spaces, arrays(rollout.obs), arrays(rollout.next_obs), strict=True):
        assert {(x.dtype, x.shape[2:]) for x in leaves} == {(space.dtype, space.shape)}
    assert (rollout.reward.dtype, rollout.reward.shape[1:]) == (np.float32, (ENVS,))
    if isinstance(space := env.action_space, eqxrl.Box):
        assert (space.low, space.high, space.shape) == (-1, 1, (1,))
    if (mask := action_mask_of(rollout.obs)) is not None:  # an illegal move kills the snake
        legal = jnp.take_along_axis(mask, rollout.action[..., None], -1)[..., 0]
        np.testing.assert_array_equal(legal, ~rollout.terminated)


def test_the_checks_for_users_find_nothing(env):
    assert eqxrl.check_env(env) == []


def test_every_agent_that_suits_it_traces(case, env):
    suited = [x for x in SMALL_AGENTS.values() if isinstance(env.action_space, x.func.acts_in)]
    for make in suited:
        metrics = jax.eval_shape(eqxrl.train, make(env), KEY).metrics
    assert len(suited) == (5 if isinstance(env.action_space, eqxrl.Discrete) else 4)
    info = {"navix": "info/success", "craftax": "info/Achievements/collect_wood"}
    assert info.get(case.name.partition("/")[0], "episodes") in metrics
    assert "info/discount" not in metrics
