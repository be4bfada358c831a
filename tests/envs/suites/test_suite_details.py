"""What is particular to each suite: its objects, its names, its spaces and its errors."""

import functools
import sys

import jax
import jax.extend.core
import jax.numpy as jnp
import numpy as np
import pytest

import eqxrl
from eqxrl.blocks.actions import random_action
from eqxrl.envs.registry import SUITES, full_name
from tests.helpers import KEY, SMALL_AGENTS, suites_may_warn

pytestmark = suites_may_warn
needs_navix = pytest.mark.skipif(sys.version_info < (3, 12), reason="Navix needs Python 3.12")


@pytest.mark.slow
def test_every_jumanji_env_traces_in_a_space_that_its_mask_fits():
    spaces = {}
    for name in set(SUITES["jumanji"].names()) - {"jumanji/Sokoban-v0"}:
        env = eqxrl.make_env(name)
        obs, state = jax.eval_shape(env.reset, KEY)
        action = jax.eval_shape(functools.partial(random_action, env.action_space), obs, KEY)
        assert jax.eval_shape(env.step, state, action, KEY).reward.shape == ()
        spaces[name.removeprefix("jumanji/")] = env.action_space
    assert spaces["Sudoku-v0"] == eqxrl.Discrete(729)
    assert spaces["Cleaner-v0"] == eqxrl.MultiDiscrete([4, 4, 4])
    assert spaces["MultiCVRP-v0"] == eqxrl.MultiDiscrete([21, 21])


@pytest.mark.slow
@pytest.mark.parametrize("name", ["brax/swimmer", "playground/ReacherEasy"])
def test_envs_that_their_suites_have_broken_trace(name):
    env = eqxrl.make_env(name)
    obs, state = jax.eval_shape(env.reset, KEY)
    assert jax.eval_shape(env.step, state, jnp.zeros(2), KEY).obs.shape == obs.shape


def test_wrapped_and_paired_objects_keep_their_time_limits():
    import jumanji
    from craftax.craftax_env import make_craftax_env_from_name
    from jumanji.wrappers import AutoResetWrapper, MultiToSingleWrapper

    snake = jumanji.make("Snake-v1", time_limit=1)
    env = eqxrl.make_env(MultiToSingleWrapper(snake))
    obs, state = env.reset(KEY)
    assert env.step(state, obs.action_mask.argmax(), KEY)[3:5] == (False, True)
    with pytest.raises(eqxrl.InputError, match="wraps the suite's AutoResetWrapper"):
        eqxrl.make_env(MultiToSingleWrapper(AutoResetWrapper(snake)))
    raw = make_craftax_env_from_name("Craftax-Classic-Symbolic-v1", auto_reset=False)
    paired = eqxrl.make_env((raw, raw.default_params.replace(max_timesteps=3)))
    assert paired == eqxrl.make_env(raw, max_timesteps=3) != eqxrl.make_env(raw)


def test_joined_choices_reach_the_env_in_the_mask_s_order():
    env = eqxrl.make_env("jumanji/Minesweeper-v0")
    step = env.step(env.reset(KEY)[1], jnp.int32(23), KEY)
    assert list(np.flatnonzero(~step.obs.action_mask)) == [23]
    assert step.obs.board[2, 3] >= 0


@pytest.mark.parametrize(
    ("shape", "space", "action", "received"),
    [
        ((), eqxrl.Discrete(4, -1), -1, -1),
        ((3,), eqxrl.MultiDiscrete([4, 4, 4], -1), [-1, 0, 2], [-1, 0, 2]),
        ((2,), eqxrl.Discrete(16), 3, [-1, 2]),  # joined, since the mask has a place for each pair
    ],
)
def test_jumanji_s_actions_start_at_their_minimum(shape, space, action, received):
    from jumanji import specs, types
    from jumanji.environments import Game2048

    class Echo(Game2048):
        action_spec = specs.BoundedArray(shape, jnp.int32, -1, 2)

        def reset(self, key):
            state, first = super().reset(key)
            return state, types.restart(first.observation._replace(action_mask=jnp.ones((4, 4))))

        def step(self, state, action):
            return action, self.reset(state.key)[1]

    env = eqxrl.make_env(Echo())
    assert env.action_space == space
    assert env.step(env.reset(KEY)[1], jnp.array(action), KEY).state.tolist() == received


@pytest.mark.slow
def test_ppo_trains_on_snake_with_no_illegal_action(command, tmp_path):
    words = "ppo env=jumanji/Snake-v1 env_params.time_limit=6 total_timesteps=2048 hidden_sizes=[8]"
    assert command(f"{words} out={tmp_path} eval_episodes=4")[0] == 0
    # In six steps a snake cannot trap itself, so only an illegal move would end an episode early.
    assert set(eqxrl.load_runs(tmp_path)[0, 0].metrics["episode_length"]) == {6}
    assert command(f"evaluate {tmp_path} episodes=4")[0] == 0


def test_brax_s_objects_lose_their_training_wrappers_and_keep_their_timing():
    from brax import envs

    env = eqxrl.make_env(envs.create("fast", episode_length=6, action_repeat=3, batch_size=4))
    assert (env.name, env.params) == ("Fast", {"episode_length": 6, "action_repeat": 3})
    first = env.step(env.reset(KEY)[1], jnp.ones(1), KEY)
    second = env.step(first.state, jnp.ones(1), KEY)
    assert (first.truncated, second.truncated) == (False, True)
    assert first.reward == pytest.approx(0.02**2 * (1 + 3 + 6))
    with pytest.raises(eqxrl.InputError, match="wraps the suite's EpisodeWrapper"):
        eqxrl.make_env(envs.Wrapper(envs.create("fast")))
    with pytest.raises(eqxrl.InputError, match="is built already"):
        eqxrl.make_env(env, episode_length=3)


def test_the_other_suites_objects():
    import jumanji.wrappers
    from craftax.craftax_env import make_craftax_env_from_name
    from mujoco_playground import registry, wrapper

    snake = jumanji.make("Snake-v1")
    assert eqxrl.make_env(jumanji.wrappers.VmapAutoResetWrapper(snake)).raw is snake
    # The full game takes minutes to build its textures on its first import.
    craftax = make_craftax_env_from_name("Craftax-Classic-Symbolic-v1", auto_reset=True)
    assert eqxrl.make_env(craftax).action_space == eqxrl.Discrete(17)
    raw = registry.load("CartpoleBalance", config_overrides={"impl": "jax", "episode_length": 9})
    assert eqxrl.make_env(raw).params["episode_length"] == 9
    assert eqxrl.make_env(wrapper.wrap_for_brax_training(raw, episode_length=5)).raw is raw


@needs_navix
def test_navix_s_objects_views_and_pictures():
    import navix

    env = eqxrl.make_env(navix.make("Navix-Empty-5x5-v0"))
    assert env.draw(env.reset(KEY)[1]).shape[2] == 3
    view = eqxrl.make_env("navix/Navix-Empty-5x5-v0", observation_fn="rgb_first_person")
    assert view.observation_space.shape == (56, 56, 3)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("env=bax/ant", "Unknown suite 'bax'. Did you mean 'brax'?"),
        pytest.param("env=brax/hoper", "Did you mean 'brax/hopper'?", marks=pytest.mark.slow),
        pytest.param("env=hoper", "Other suites' names begin with: brax/", marks=pytest.mark.slow),
        ("env=jumanji/Sokoban-v0", "it downloads its levels"),
        pytest.param(
            "env=brax/reacher env_params.backend=none",
            "brax/reacher cannot be built with that",
            marks=pytest.mark.slow,
        ),
        pytest.param(
            "env=brax/fast env_params.action_repeat=0",
            "env_params.action_repeat=0: must be",
            marks=pytest.mark.slow,
        ),
    ],
)
def test_bad_input_is_named(command, words, message):
    status, _, err = command(f"ppo {words}")
    assert (status, message in err) == (2, True), err


@pytest.mark.parametrize("suite", SUITES)
def test_a_suite_s_names_need_no_prefix(suite):
    if suite == "navix" and sys.version_info < (3, 12):
        pytest.skip("Navix needs Python 3.12")
    names = [name for name in SUITES[suite].names() if name != "brax/fast"]
    assert [full_name(name.partition("/")[2]) for name in names] == names


def test_what_is_missing_is_named_with_its_remedy(command, monkeypatch, tmp_path):
    models = SUITES["playground"].imported("._src.mjx_env")
    monkeypatch.setattr(models, "MENAGERIE_PATH", tmp_path / "none")
    assert "registry.load('Go1Getup')" in command("ppo env=playground/Go1Getup")[2]
    monkeypatch.setitem(sys.modules, "jumanji", None)
    assert 'pip install ".[jumanji]"' in command("ppo env=jumanji/Snake-v1")[2]
    assert 'pip install ".[jumanji]"' in command("ppo env=Snake-v1")[2]
    listing = command("list")[1]
    assert "brax        installed" in listing
    assert "jumanji     not installed" in listing
    assert "brax/hopper\n" in command("list brax")[1]
    with monkeypatch.context() as patch:
        patch.setattr(sys, "version_info", (3, 11, 7))
        with pytest.raises(eqxrl.InputError, match=r"needs Python 3\.12"):
            eqxrl.make_env("navix/Navix-Empty-5x5-v0")


def precisions(jaxpr):
    """Those of every matrix product, however deeply it is nested."""
    found = {x.params["precision"] for x in jaxpr.eqns if x.primitive.name == "dot_general"}
    return found.union(*map(precisions, jax.extend.core.subjaxprs(jaxpr)))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["brax/inverted_pendulum", "playground/CartpoleBalance"])
def test_physics_multiplies_at_the_highest_precision_and_networks_at_the_default(name):
    env, highest = eqxrl.make_env(name), (jax.lax.Precision.HIGHEST,) * 2
    with jax.default_matmul_precision(None):  # the suite's own default is the highest
        keys, actions = jax.random.split(KEY, 2), jnp.zeros((2, *env.action_space.shape))
        reset = jax.jit(jax.vmap(env.reset)).trace(keys)
        step = jax.jit(jax.vmap(env.step)).trace(reset.out_info[1], actions, keys)
        agent = SMALL_AGENTS["ppo"](env)
        training = jax.jit(eqxrl.train).trace(agent, KEY)
    assert precisions(reset.jaxpr.jaxpr) == precisions(step.jaxpr.jaxpr) == {highest}
    assert precisions(training.jaxpr.jaxpr) == {highest, None}
