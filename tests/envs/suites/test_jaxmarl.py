import jax
import jax.numpy as jnp
import numpy as np
import pytest

import eqxrl
from eqxrl import blocks
from eqxrl.envs.suites.jaxmarl import JaxMARLEnv

# JaxMARL imports Brax where it finds it.
pytestmark = pytest.mark.filterwarnings("ignore:JAXopt is no longer:DeprecationWarning")

KEY = jax.random.key(0)
SPREAD = "jaxmarl/MPE_simple_spread_v3"


def play(env, choose, steps):
    def step(now, key):
        result = env.step(now[1], choose(now[0]), key)
        return jax.tree.map(lambda x, y: x.astype(y.dtype), result[:2], now), result

    start = jax.tree.map(jnp.asarray, env.reset(KEY))
    return jax.lax.scan(step, start, jax.random.split(KEY, steps))[1]


def test_spread_steps_as_the_suite_does_and_is_truncated():
    env = eqxrl.make_env(SPREAD)
    action, raw_key = jnp.array([1, 2, 4]), jax.random.key_data(KEY)
    _, state = env.raw.reset(raw_key)
    obs, _, reward, *_ = env.raw.step_env(
        raw_key, state, dict(zip(env.raw.agents, action, strict=True))
    )
    steps = play(env, lambda _: action, 26)
    np.testing.assert_allclose(steps.obs["obs"][0], [obs[x] for x in env.raw.agents], atol=1e-6)
    np.testing.assert_allclose(steps.reward[0], [reward[x] for x in env.raw.agents], atol=1e-6)
    assert steps.truncated.nonzero()[0].tolist() == [25]
    assert not steps.terminated.any()


def test_unequal_agents_are_padded_and_masked():
    env = eqxrl.make_env("jaxmarl/MPE_simple_speaker_listener_v4", world_state=True)
    obs, _ = env.reset(KEY)
    assert env.action_space == eqxrl.Discrete(5)
    assert obs["action_mask"].sum(axis=1).tolist() == [3, 5]
    assert obs["obs"].shape == (2, 11)
    assert not obs["obs"][0, 3:].any()
    assert obs["privileged_state"].shape == (2, 14)


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("hanabi", "its players take turns"),
        ("MPE_simple_world_comm_v3", "their actions differ: leadadversary_0 has Box"),
    ],
)
def test_what_one_network_cannot_play_is_refused(name, words):
    with pytest.raises(eqxrl.InputError, match=words):
        eqxrl.make_env(f"jaxmarl/{name}")


def test_list_tells_the_agents_and_the_scale_of_returns(command):
    assert SPREAD in command("list jaxmarl")[1]
    out = command(f"list {SPREAD}")[1]
    assert "agents: 3, each with these spaces. A return is summed over 3 agents." in out
    assert "of dqn" not in out


@pytest.mark.slow
def test_units_die_and_a_lost_battle_is_terminal():
    env = eqxrl.make_env("jaxmarl/HeuristicEnemySMAX")
    steps = play(env, lambda _: jnp.full(3, 4), 100)  # stand still
    last = int((steps.terminated | steps.truncated).argmax())
    alive, masks = steps.obs["alive"][: last + 1], steps.obs["action_mask"][: last + 1]
    assert steps.terminated[last]
    assert not steps.info["won"][last]
    assert {0, 3} < set(alive.sum(axis=1).tolist())
    assert (masks[~alive].sum(axis=-1) == 1).all()

    short = play(eqxrl.make_env(env, max_steps=2), lambda _: jnp.full(3, 4), 3)
    assert short.truncated.tolist() == [False, False, True]
    assert not short.terminated.any()


@pytest.mark.slow
def test_overcookeds_shaping_is_learned_from_and_is_in_no_return():
    @jax.jit
    def play_at_random(weight):
        env = eqxrl.make_env("jaxmarl/overcooked", reward_shaping=weight)
        collector = blocks.Collector.init(env, KEY, 8)
        noise = jax.random.randint(KEY, (400, 16), 0, 6)
        _, rollout, episodes = collector.roll_out(env, lambda _: 0, lambda *x: x[-1], noise, KEY)
        return rollout.reward.sum(), episodes.returns[-1].sum()

    (plain, returns), (shaped, shaped_returns) = play_at_random(0.0), play_at_random(1.0)
    assert plain == 2 * returns == 2 * shaped_returns
    assert shaped > plain


@pytest.mark.slow
def test_every_name_can_be_traced():
    names = set(JaxMARLEnv.names()) - {"jaxmarl/MPE_simple_world_comm_v3"}
    for name in sorted(names):
        env = eqxrl.make_env(name)
        envs = jax.eval_shape(lambda env=env: blocks.EnvBatch.reset(env, KEY, 2))
        assert envs.obs["obs"].shape[:2] == (2, env.num_agents)


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    ["MPE_simple_spread_v3", "HeuristicEnemySMAX", "overcooked", "overcooked_v2", "coin_game"],
)
def test_a_state_can_be_drawn(name):
    env = eqxrl.make_env(f"jaxmarl/{name}")
    image = np.asarray(env.draw(jax.device_get(env.reset(KEY)[1])))
    assert image.shape[2] == 3
    assert len(np.unique(image.reshape(-1, 3), axis=0)) > 2


def test_an_env_object_is_taken_and_a_wrapper_refused():
    jaxmarl = JaxMARLEnv.imported()
    raw = jaxmarl.make("MPE_simple_spread_v3", num_agents=2, num_landmarks=2)
    assert eqxrl.make_env(raw).num_agents == 2
    from jaxmarl.wrappers.baselines import LogWrapper

    with pytest.raises(eqxrl.InputError, match="Pass the env inside it"):
        eqxrl.make_env(LogWrapper(raw))
