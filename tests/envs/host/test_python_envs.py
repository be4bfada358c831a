"""Envs in Python keep the contract of those in JAX: stepping, spaces, names and suites."""

import contextlib
import functools
import multiprocessing
import os
import signal

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import spaces

import eqxrl
from eqxrl.blocks import EnvBatch, close_envs
from eqxrl.envs.host import calls
from eqxrl.envs.host.calls import own_errors
from tests.helpers import KEY, assert_identical, python
from tests.python_envs import LIVE, Careless, Clock, Cue, Dying, Echo, Push, SimulatorError


@pytest.fixture(autouse=True)
def _nothing_stays_open():
    yield
    assert not LIVE
    assert not multiprocessing.active_children()


@jax.jit
def play(env, actions, key=KEY):
    """The transitions and episodes of these `[step, env]` actions."""

    def step(envs, inputs):
        envs, *told = envs.step(env, *inputs)
        return envs, told

    envs = EnvBatch.reset(env, key, actions.shape[1])
    envs, told = jax.lax.scan(step, envs, (actions, envs.draw_randomness(env, key, len(actions))))
    close_envs(envs)
    return told


reset = jax.jit(EnvBatch.reset, static_argnums=2)


@jax.jit
def step_once(env, envs, action):
    return envs.step(env, action, envs.draw_randomness(env, KEY, 1)[0])


def play_one_game(env, actions):
    """Step by step: compiled as tests are, a scan would copy all of its pictures at each."""
    envs, told = reset(env, KEY, 1), []
    for action in actions:
        envs, *step = step_once(env, envs, action)
        told.append(step)
    close_envs(envs)
    return jax.tree.map(lambda *steps: np.concatenate(steps), *told)


CLOCK = eqxrl.make_env(Clock, info_keys=["stats/time", "won"])


def by_env(*actions):
    return np.array(actions, np.int32).T


def test_an_episode_ends_with_its_final_observation_though_the_array_is_reused():
    steps, episodes = play(CLOCK, by_env([0, 0, 0, 0], [0, 1, 0, 0]))
    assert steps.obs[..., 0].T.tolist() == [[0, 1, 2, 0], [0, 1, 0, 1]]
    assert steps.next_obs[..., 0].T.tolist() == [[1, 2, 3, 1], [1, 2, 1, 2]]
    assert_identical(steps.obs[..., 1], steps.next_obs[..., 1])
    assert len(np.unique(steps.obs[..., 1])) == 4  # each episode has luck of its own
    assert steps.truncated.T.tolist() == [[0, 0, 1, 0], [0, 0, 0, 0]]
    assert steps.terminated.T.tolist() == [[0, 0, 0, 0], [0, 1, 0, 0]]
    ended = np.asarray(episodes.ended)
    assert episodes.returns[ended].tolist() == [4, 6]
    assert episodes.info["stats/time"][ended].tolist() == [2, 3]
    np.testing.assert_array_equal(episodes.info["won"][ended], [1, np.nan])


def test_steps_and_starts_that_are_not_finite_are_invalid():
    steps, episodes = play(CLOCK, by_env([0, 2, 0, 0], [3, 0, 0, 0]))
    assert steps.invalid.T.tolist() == [[0, 1, 0, 0], [0, 1, 0, 0]]
    assert steps.truncated[1].all()
    assert not steps.next_obs[1].any()
    assert steps.reward.T.tolist() == [[2, 0, 2, 2], [2, 0, 2, 2]]
    assert np.isfinite(steps.obs).all()
    assert steps.obs[2, :, 0].tolist() == [0, 0]
    assert episodes.ended.T.tolist() == [[0, 1, 0, 0], [1, 0, 0, 0]]  # a bad start is no episode


def test_a_key_repeats_and_each_lane_has_envs_of_its_own():
    actions = np.stack([by_env([0, 0, 0, 0], [0, 1, 0, 0]), by_env([1, 0, 0, 0], [0, 0, 0, 1])])
    keys = jax.random.split(KEY)
    over_actions = jax.vmap(functools.partial(play, CLOCK), (0, None))
    nested = jax.jit(jax.vmap(over_actions, (None, 0)))(actions, keys)
    for seed, lane in np.ndindex(2, 2):
        alone = play(CLOCK, actions[lane], keys[seed])
        assert_identical(jax.tree.map(lambda x, at=(seed, lane): x[at], nested), alone)
    assert len(np.unique(nested[0].obs[:, 0, 0, :, 1])) == 4


def test_a_device_that_shares_no_memory_gets_the_same(monkeypatch):
    actions = np.stack([by_env([0, 0, 0, 0], [0, 1, 0, 2])] * 2)
    expected = play(CLOCK, actions[0])
    monkeypatch.setattr(calls, "shares_memory", lambda: False)
    found = jax.jit(jax.vmap(functools.partial(play.__wrapped__, CLOCK)))(actions)
    jax.effects_barrier()
    assert_identical(jax.tree.map(lambda x: x[1], found), expected)


@pytest.mark.slow
def test_a_platform_that_leaves_out_the_cpu_still_calls_out():
    script = """
import jax, jax.extend.backend, jaxlib.xla_client
jax.extend.backend.register_backend_factory("card", jaxlib.xla_client.make_cpu_client)
jax.config.update("jax_platforms", "card")
from tests.envs.host.test_python_envs import CLOCK, by_env, calls, play
assert list(jax.extend.backend.backends()) == ["card"]
calls.shares_memory = lambda: False
reward = play(CLOCK, by_env([0, 0]))[0].reward
print(reward.sum(), reward.devices() == set(jax.devices("card")) != set(jax.devices("cpu")))
"""
    assert python("-c", script).stdout.split() == ["4.0", "True"]


def test_a_state_is_stepped_once_and_by_its_own_env():
    def step(env, envs):
        return step_once(env, envs, np.int32([0]))[0]

    start = reset(CLOCK, KEY, 1)
    first = step(CLOCK, start)
    jax.block_until_ready(step(CLOCK, first))
    with pytest.raises(eqxrl.InputError, match="stepped only once"), own_errors():
        jax.block_until_ready(step(CLOCK, first))
    with pytest.raises(eqxrl.InputError, match="This state's envs are"), own_errors():
        jax.block_until_ready(step(eqxrl.make_env(Clock), step(CLOCK, start)))


def test_a_gradient_is_refused_and_a_diverged_action_is_kept_from_the_env():
    env = eqxrl.make_env(Push)
    with pytest.raises(eqxrl.InputError, match="gradient cannot pass"):
        jax.grad(lambda actions: play(env, actions)[0].reward.sum())(jnp.zeros((1, 2, 1)))
    steps, _ = play(env, jnp.array([[[0], [jnp.nan]]]))
    np.testing.assert_array_equal(steps.reward, [[0.5, np.nan]])
    assert not steps.invalid.any()


def test_subprocesses_give_the_same_steps_and_their_own_errors():
    seen = []
    for env, error in [
        (CLOCK, SimulatorError),
        (CLOCK.with_params(subprocesses=True), RuntimeError),
    ]:
        envs = reset(env, KEY, 1)
        for action in (0, 2, 1, 0):
            envs, *told = step_once(env, envs, np.int32([action]))
            seen.append(jax.device_get(told))
            for child in multiprocessing.active_children():  # as a scheduler does to a whole job
                os.kill(child.pid, signal.SIGTERM)
        with pytest.raises(error, match="gave up with code 7"), own_errors():
            jax.block_until_ready(step_once(env, envs, np.int32([4])))
    assert_identical(seen[:4], seen[4:])


def test_a_subprocess_that_dies_is_told_of():
    env = eqxrl.make_env(Dying, subprocesses=True, info_keys=[])
    with pytest.raises(RuntimeError, match="subprocess of env=<Dying> died"), own_errors():
        jax.block_until_ready(play(env, by_env([0])))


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


def test_a_mask_in_info_or_from_a_method_joins_the_observation():
    [name] = [x for x in gymnasium.registry if x.startswith("Taxi-")]
    steps, _ = play(eqxrl.make_env(f"gymnasium/{name}"), by_env([0, 1, 2]))
    taxi = gymnasium.make(name).unwrapped
    masks = [taxi.action_mask(int(state)) for state in steps.obs["obs"][:, 0]]
    np.testing.assert_array_equal(steps.obs["action_mask"][:, 0], masks)

    class Masked(Echo):
        def action_masks(self):
            return [True, False, False, True, True]

    env = eqxrl.make_env(lambda: Masked(spaces.MultiDiscrete([2, 3])), info_keys=[])
    steps, _ = play(env, np.array([[[0, 1]]], np.int32))
    assert steps.obs["action_mask"][0, 0].tolist() == [[1, 0, 0], [0, 1, 1]]


def test_a_name_takes_parameters(command):
    env = eqxrl.make_env("Gymnasium/pendulum-v1", g="0", max_episode_steps=2)
    assert repr(env) == "make_env('gymnasium/Pendulum-v1', g=0.0, max_episode_steps=2)"
    assert env == eqxrl.make_env(env.name, **env.params) != eqxrl.make_env(env.name)
    steps, _ = play(env, np.zeros((2, 1, 1), np.float32))
    assert steps.truncated[:, 0].tolist() == [False, True]
    assert_identical(steps.obs[..., 2], steps.next_obs[..., 2])  # nothing pulls on it
    assert "env_params.subprocesses=false" in command("list gymnasium/FrozenLake-v1")[1]
    assert "gymnasium/CartPole-v1" in command("list gymnasium")[1]


def test_parameters_are_read_from_text_as_commands_and_folders_give_them():
    def make(size, band=(0.5, np.inf), rows=("1",), limit=None, wind=0, **more):
        return Cue()

    text = {"size": "3", "band": ["0.5", "inf"], "rows": "[10,01]", "limit": "[1e-3,true]"}
    env = eqxrl.make_env(make, **text, wind="0.5", colour="red", info_keys="last")
    changed = {"size": 3, "rows": ("10", "01"), "limit": [0.001, True], "wind": 0.5}
    assert env.changes.values == changed | {"colour": "red", "info_keys": "last"}
    assert env.info_names == ("last",)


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
        (lambda: 3, {}, "must return one gymnasium.Env, not a int"),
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


def test_check_env_finds_a_careless_env_and_passes_a_sound_one():
    assert eqxrl.check_env(Cue) == []
    found = eqxrl.check_env(Careless)
    expected = ["leaves its space", "terminated at step 4", "no run will repeat"]
    assert all(part in line for part, line in zip(expected, found, strict=True))


def test_atari_learns_from_lives_and_signs_and_reports_whole_games():
    pytest.importorskip("ale_py")
    env = eqxrl.make_env("atari/spaceinvaders", threads=1)
    assert (env.name, env.stacked_frames) == ("atari/SpaceInvaders", 4)
    actions = np.random.default_rng(0).integers(6, size=(900, 1), dtype=np.int32)
    steps, episodes = play_one_game(env, actions)
    assert (steps.obs.shape, steps.obs.dtype) == ((900, 4, 84, 84), np.uint8)
    np.testing.assert_array_equal(steps.next_obs[:, :3], steps.obs[:, 1:])
    goes_on = ~episodes.ended[:-1]
    np.testing.assert_array_equal(steps.obs[1:][goes_on], steps.next_obs[:-1][goes_on])
    end = np.flatnonzero(episodes.ended)[0]
    assert steps.terminated[: end + 1].sum() == 3
    assert set(steps.reward.tolist()) == {0, 1}
    assert episodes.lengths[end] == end + 1

    whole = env.with_params(terminal_on_life_loss=False, clip_reward=False)
    raw, _ = play_one_game(whole, actions)
    assert raw.terminated[: end + 1].sum() == 1
    assert episodes.returns[end] == raw.reward[: end + 1].sum() > 5 * steps.reward[: end + 1].sum()
    with pytest.raises(eqxrl.InputError, match="sticky_actions=2: must be"):
        env.with_params(sticky_actions=2)


def breakout(copies, **params):
    pytest.importorskip("ale_py")
    env = eqxrl.make_env("atari/Breakout", threads=1, **params)
    return contextlib.closing(env.open(range(copies)))


@pytest.mark.parametrize(("terminal", "sticky"), [(True, 0), (False, 0), (False, 0.8)])
def test_atari_serves_each_life_for_an_agent_that_never_fires(terminal, sticky):
    params = {"terminal_on_life_loss": terminal, "sticky_actions": sticky, "max_frames": 2000}
    with breakout(1, **params) as games:
        games.start()
        for _ in range(2):
            lives = 1
            while not ((step := games.step(np.zeros(1, int))).terminated | step.truncated):
                lives += step.life_lost is not None and step.life_lost[0]
            assert step.terminated
            assert lives == (5 if terminal else 1)
            games.restart(np.ones(1, bool))


def test_atari_s_first_serves_differ_as_its_no_ops_do():
    def first_serves(noop_max):
        """Where the ball is between the bricks and the paddle, and whether it flies right."""
        with breakout(1, noop_max=noop_max) as games:
            games.start()
            for _ in range(24):
                games.restart(np.ones(1, bool))
                frames = [games.step(np.zeros(1, int)).obs[0] for _ in range(6)][-1]
                before, after = (np.nonzero(x[40:70, 4:80])[1].mean() for x in frames[[0, -1]])
                yield after, after > before

    assert {right for _, right in first_serves(30)} == {False, True}
    assert [len(set(first_serves(noop_max))) for noop_max in (0, 1)] == [1, 2]


def test_atari_restarts_one_game_and_leaves_the_other():
    with breakout(2) as games:
        games.start()
        before = [games.step(np.zeros(2, int)).obs.copy() for _ in range(5)][-1]
        after, _ = games.restart(np.array([True, False]))
    assert not after[0, :3].any()
    np.testing.assert_array_equal(after[1], before[1])


def test_envpool_gives_final_observations_and_loses_no_step():
    pytest.importorskip("envpool")
    env = eqxrl.make_env("envpool/CartPole-v1", max_episode_steps=3)
    actions = by_env([1] * 7, [0] * 7)
    steps, episodes = play(env, actions)
    assert_identical(play(env, actions)[0], steps)
    assert steps.truncated[:, 0].tolist() == [0, 0, 1, 0, 0, 1, 0]
    assert episodes.returns[episodes.ended].tolist() == [3] * 4
    assert (steps.next_obs[2, :, 1] * np.array([1, -1]) > 0.5).all()
    assert (abs(steps.obs[3]) < 0.05).all()


def test_envpool_tells_of_a_stack_of_grey_frames():
    pytest.importorskip("envpool")
    env = eqxrl.make_env("envpool/Pong-v5", stack_num=3)
    assert (env.stacked_frames, env.with_params(gray_scale=False).stacked_frames) == (3, 1)
    steps, _ = play_one_game(env, np.zeros((30, 1), np.int32))
    np.testing.assert_array_equal(steps.next_obs[:, :2], steps.obs[:, 1:])


def test_envpool_s_snake_reaches_its_time_limit_within_its_space():
    pytest.importorskip("envpool")
    in_circles = np.arange(4000, dtype=np.int32)[:, None] % 4
    _, episodes = play_one_game(eqxrl.make_env("envpool/Snake-v1"), in_circles)
    assert episodes.lengths[episodes.ended].tolist() == [4000]


def small_policy(env):
    sizes = {"num_envs": 2, "num_steps": 4, "num_minibatches": 1, "hidden_sizes": [4]}
    return eqxrl.train(eqxrl.PPO(env, total_timesteps=8, **sizes), KEY).policy


@pytest.mark.filterwarnings("ignore:.*precision lowered")
def test_envpool_s_mask_of_combinations_binds_in_a_plain_loop(tmp_path):
    envpool = pytest.importorskip("envpool")
    env = eqxrl.make_env("envpool/BinPack-v2")
    assert env.action_space == eqxrl.Discrete(40 * 20)
    eqxrl.save_policy(tmp_path / "policy", small_policy(env))
    policy = eqxrl.load_policy(tmp_path / "policy")
    assert (eqxrl.evaluate(policy, env, KEY, 2) > 0).all()  # an illegal first move earns nothing

    pool = envpool.make("BinPack-v2", "gymnasium", num_envs=1)
    obs, _ = pool.reset()
    for key in jax.random.split(KEY, 3):
        action, _ = policy(jax.tree.map(lambda x: x[0], obs), key=key)
        assert pool.action_space.contains(action)
        assert obs["action_mask"][0, *action]
        obs, *_ = pool.step(action[None])


def test_an_actor_does_not_read_the_critic_s_entry_of_mjlab():
    pytest.importorskip("envpool")
    policy = small_policy("envpool/Mjlab-Cartpole-Balance-v0")
    assert list(policy.observation_space) == ["actor"]
