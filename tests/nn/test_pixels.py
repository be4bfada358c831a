"""Networks for images, stacks of frames, and replay that keeps each frame once."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import eqxrl
from eqxrl import Box, Discrete, MultiDiscrete, blocks, nn
from eqxrl.nn.torsos import max_pool
from tests.helpers import KEY, SMALL_AGENTS, assert_identical
from tests.toy_envs import Masked, Match, Recall


class Screen(Match):
    """The side to name is the lit half of a grey screen."""

    def reset(self, key):
        _, side = super().reset(key)
        return jnp.tile(255 * (jnp.arange(36) // 18 == side), (36, 1)).astype(jnp.uint8), side

    def step(self, state, action, key):
        return super().step(state, action, key)._replace(obs=jnp.zeros((36, 36), jnp.uint8))


@pytest.mark.parametrize(("size", "stride", "padding"), [(4, 2, 0), (3, 1, 1), (3, 2, 0)])
def test_the_convolution_and_its_gradients_are_jax_s(size, stride, padding):
    conv, images = (
        nn.Conv(2, 3, size, stride, padding, key=KEY),
        jax.random.normal(KEY, (2, 9, 8, 2)),
    )

    def theirs(conv, images):
        layouts, pads = ("NHWC", "HWIO", "NHWC"), [(padding, padding)] * 2
        maps = jax.lax.conv_general_dilated(
            images, conv.weight, [stride] * 2, pads, None, None, layouts
        )
        return maps + conv.bias

    @jax.jit
    def both():
        for apply in (lambda conv, images: jax.vmap(conv)(images), theirs):
            loss = lambda *inputs: jnp.sin(apply(*inputs)).sum()  # noqa: B023, E731
            found.append(jax.tree.leaves(jax.value_and_grad(loss, (0, 1))(conv, images)))
        return found

    found = []
    for ours, expected in zip(*both(), strict=True):
        np.testing.assert_allclose(ours, expected, atol=2e-5)


def test_every_convolution_of_a_gradient_has_the_layout_that_is_fast_in_a_loop():
    torso = eqx.filter_eval_shape(lambda: nn.PixelTorso(Box(0, 255, (4, 84, 84)), key=KEY))
    gradient = jax.jit(jax.grad(lambda torso, images: jax.vmap(torso)(images).sum()))
    text = gradient.lower(torso, jax.ShapeDtypeStruct((2, 4, 84, 84), jnp.uint8)).as_text()
    layouts = [line for line in text.splitlines() if "stablehlo.convolution" in line]
    assert len(layouts) == 5
    assert all("[b, 0, 1, f]x[0, 1, i, o]->[b, 0, 1, f]" in line for line in layouts)


def test_max_pool_is_jax_s():
    maps, pads = jax.random.normal(KEY, (7, 6, 2)), [(1, 1), (1, 1), (0, 0)]
    expected = jax.lax.reduce_window(maps, -jnp.inf, jax.lax.max, (3, 3, 1), (2, 2, 1), pads)
    np.testing.assert_array_equal(jax.jit(max_pool)(maps), expected)


@pytest.mark.parametrize(("network", "weights"), [("nature", 1_686_693), ("impala", 1_090_517)])
def test_ppo_shares_a_network_of_the_published_size(network, weights):
    class Atari(Match):
        observation_space, action_space = Box(0, 255, (4, 84, 84), np.uint8), Discrete(4)

    settings = eqxrl.PPO(Atari(), network=network).implied_settings
    assert settings["channels_first"] is True
    built = eqx.filter_eval_shape(
        lambda: nn.build_network(network, nn.ActorCritic, Atari(), KEY, **settings)
    )
    assert sum(leaf.size for leaf in jax.tree.leaves(built)) == weights


@pytest.mark.parametrize("torso", [nn.ConvTorso, nn.PixelTorso])
def test_every_layout_of_an_image_reads_alike(torso):
    frames = np.random.default_rng(0).integers(0, 256, (2, 36, 40, 3), np.uint8)
    joined = np.concatenate(frames, axis=-1)
    layouts = [joined, joined.transpose(2, 0, 1), frames, frames.transpose(0, 3, 1, 2)]
    layouts += [joined / np.float32(255)] if torso is nn.PixelTorso else []

    @jax.jit
    def features(images):
        return [torso(Box(0, 255, x.shape, x.dtype), key=KEY)(x) for x in images]

    first, *others = features(layouts)
    assert first.std() > 0
    for other in others:
        np.testing.assert_allclose(other, first, atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize(
    ("shape", "first"),
    [((4, 84, 84), 1), ((3, 210, 160), 1), ((4, 7, 7), 1), ((10, 10, 4), 0), ((7, 9, 21), 0)],
)
def test_the_layout_is_told_by_the_shape_unless_it_is_given(shape, first):
    def layout(given):
        space = Box(0, 1, shape)
        return jax.eval_shape(
            lambda: nn.ConvTorso(space, key=KEY, channels_first=given)
        ).channels_first

    assert (layout(None), layout(not first)) == (first, not first)


def test_a_policy_from_before_layouts_were_told_apart_acts_as_it_did(tmp_path):
    space = Box(0, 1, (4, 16, 16))
    old = nn.QNetwork(
        space, Discrete(2), key=KEY, torso="conv", hidden_sizes=[], channels_first=False
    )
    eqxrl.save_policy(tmp_path / "policy", eqxrl.Policy(old, space, Discrete(2)))
    arrays, manifest = eqxrl.storage.files.read_arrays(tmp_path / "policy", "policy", 3)
    del manifest["network"]["channels_first"], manifest["frame_stack"]
    eqxrl.storage.files.write_arrays(tmp_path / "policy", arrays, manifest | {"format": 2})
    assert eqx.tree_equal(eqxrl.load_policy(tmp_path / "policy").network, old)


def test_dqn_learns_from_an_image_and_its_policy_is_saved(tmp_path):
    settings = {"network": "nature", "frame_stack": 2, "lr": 1e-3, "learning_starts": 16}
    agent = SMALL_AGENTS["dqn"](
        Screen(),
        total_timesteps=100,
        num_envs=2,
        batch_size=8,
        training_interval=2,
        buffer_size=64,
        **settings,
    )
    result = eqxrl.train(agent, KEY)
    assert result.state.replay.frames[0].dtype == np.uint8
    eqxrl.save_policy(tmp_path / "policy", result.policy)
    assert eqxrl.evaluate(eqxrl.load_policy(tmp_path / "policy"), Screen(), KEY, 8).mean() == 1


@pytest.mark.parametrize("name", SMALL_AGENTS)
@pytest.mark.parametrize("network", ["nature", "impala"])
def test_every_agent_traces_on_a_screen(name, network):
    class Steered(Screen):
        action_space = Box(-1, 1, ()) if name in ("sac", "td3") else Discrete(2)

    agent = SMALL_AGENTS[name](Steered(), network=network, frame_stack=2)
    policy = jax.eval_shape(lambda: agent.policy(agent.init(KEY)))
    action, _ = jax.eval_shape(lambda policy: policy(jnp.zeros((36, 36), jnp.uint8)), policy)
    assert action.shape == ()


@pytest.mark.parametrize(("name", "normalized"), [("ppo", True), ("dqn", False)])
def test_a_stack_of_frames_recalls_what_one_frame_lacks(name, normalized, tmp_path):
    agent = SMALL_AGENTS[name](Recall(), frame_stack=3, gamma=0.9, normalize_obs=normalized)
    eqxrl.save_policy(tmp_path / "policy", eqxrl.train(agent, KEY).policy)
    assert eqxrl.evaluate(eqxrl.load_policy(tmp_path / "policy"), Recall(), KEY).mean() == 1


def test_stacks_begin_with_the_first_observation_and_keep_the_latest_mask():
    class Mixed(Masked):
        observation_space = {  # noqa: RUF012
            "action_mask": Box(0, 1, (4,), bool),
            "pair": MultiDiscrete([9, 9]),
            "time": Discrete(9),
        }

        def observe(self, time):
            mask = super().observe(time)["action_mask"]
            return {"action_mask": mask, "pair": jnp.array([time, 8]), "time": jnp.int32(time)}

    @jax.jit
    def five_steps():
        def step(collector, chance):
            return collector.step(env, jnp.zeros(1, int), chance)[:2]

        collector = blocks.Collector.init(env, KEY, 1, frame_stack=3)
        return jax.lax.scan(step, collector, collector.envs.draw_randomness(env, KEY, 5))[1]

    env = Mixed()
    steps = jax.tree.map(lambda leaf: leaf[:, 0].tolist(), five_steps())
    assert steps.obs["time"] == [[0, 0, 0], [0, 0, 1], [0, 1, 2], [1, 2, 3], [0, 0, 0]]
    assert steps.next_obs["time"][3] == [2, 3, 4]
    assert steps.obs["pair"][2] == [0, 8, 1, 8, 2, 8]
    assert steps.obs["action_mask"][1] == [False, True, False, True]


@pytest.mark.parametrize(("depth", "ends"), [(4, 0.0), (4, 0.5), (1, 0.3)])
def test_frame_replay_gives_back_exactly_what_a_plain_one_does(depth, ends):
    """Starts have frames of their own, as when a game goes on after a lost life."""
    random, rows, num_envs = np.random.default_rng(0), 16, 2

    def screens(frames):
        return random.integers(0, 256, (num_envs, frames, 2, 3), np.uint8)

    def observed(stack):
        return {"level": stack[:, -1, 0, 0], "screen": stack if depth > 1 else stack[:, 0]}

    @jax.jit
    def add_and_take(replays, step):
        plain, framed = (replay.add(step) for replay in replays)
        slots = jnp.arange(rows * num_envs)
        kept = framed.usable(slots)
        batches = [replay.read(kept, 3, 0.5) for replay in (plain, framed)]
        return (plain, framed), batches, (kept == slots).mean()

    stack, replays = screens(depth), None
    for time in range(5 * rows):
        reached, ended = np.hstack([stack[:, 1:], screens(1)]), random.random(num_envs) < ends
        numbers = jnp.full(num_envs, time), jnp.full(num_envs, float(time))
        step = blocks.Transition(observed(stack), *numbers, observed(reached), ended & False, ended)
        step = jax.tree.map(jnp.asarray, step)
        replays = replays or (
            blocks.Replay.init(step, rows * num_envs),
            blocks.FrameReplay.init(step, rows * num_envs, depth),
        )
        replays, batches, share = add_and_take(replays, step)
        assert_identical(*batches)
        stack = np.where(ended[:, None, None, None], screens(depth), reached)
    assert share == 1 if ends == 0 else share > 0.3
    assert share < 1 or ends < 0.5


@pytest.mark.parametrize("prioritized", [False, True])
def test_steps_that_lost_their_frames_leave_their_draws_to_all_others_alike(prioritized):
    """Every step of the first env ends an episode, and every sixth of the second."""
    random, rows, depth = np.random.default_rng(0), 24, 3
    add = jax.jit(lambda replay, step: replay.add(step))
    stack, replay = random.integers(0, 256, (2, depth, 2, 2), np.uint8), None
    for time in range(3 * rows + 5):
        fresh = random.integers(0, 256, stack.shape, np.uint8)
        reached, ended = np.hstack([stack[:, 1:], fresh[:, :1]]), np.array([True, time % 6 == 0])
        step = blocks.Transition(stack, np.full(2, time), np.zeros(2, "f"), reached, ended, ~ended)
        step = jax.tree.map(jnp.asarray, step)
        if replay is None:
            replay = blocks.FrameReplay.init(step, 2 * rows, depth)
            replay = blocks.PrioritizedReplay.init(replay) if prioritized else replay
        replay = add(replay, step)
        stack = np.where(ended[:, None, None, None], fresh[:, ::-1], reached)

    kept, batch = int((replay.steps if prioritized else replay).kept), replay.sample(KEY, 100_000)
    if prioritized:
        np.testing.assert_allclose(batch.weight, 1, rtol=1e-5)
    slots = batch.slots
    _, counts = np.unique(slots, return_counts=True)
    assert len(counts) == kept < 1.5 * rows
    np.testing.assert_allclose(counts, len(slots) / kept, rtol=0.07)


def test_a_million_steps_of_atari_fit_in_8_gib():
    class Atari(Match):
        stacked_frames = 4

        def reset(self, key):
            return jnp.zeros((4, 84, 84), jnp.uint8), 0

        def step(self, state, action, key):
            return eqxrl.EnvStep(*self.reset(key), 0.0, False, False)

    agent = eqxrl.DQN(Atari(), network="nature", buffer_size=1e6)
    leaves = jax.tree.leaves(jax.eval_shape(agent.init, KEY))
    assert 7 * 2**30 < sum(leaf.size * leaf.dtype.itemsize for leaf in leaves) < 7.5 * 2**30
    with pytest.raises(eqxrl.InputError, match="already shows its latest 4 frames"):
        eqxrl.DQN(Atari(), frame_stack=4)


def test_a_stack_of_vectors_is_no_image():
    space = {"pixels": Box(0, 255, (4, 36, 36)), "state": Box(0, 1, (4, 7))}
    entries = {"actor_obs": ["pixels"], "critic_obs": ["state"]}
    network = jax.eval_shape(
        lambda: nn.ActorCritic(space, Discrete(2), key=KEY, torso="nature", **entries)
    )
    assert (type(network.actor_torso), type(network.critic_torso)) == (nn.PixelTorso, nn.FlatTorso)
    with pytest.raises(eqxrl.InputError, match="grey frames has its channels first"):
        eqxrl.PPO(Screen(), network="conv", frame_stack=4, channels_first=False)


def test_what_does_not_fit_a_screen_is_refused():
    with pytest.raises(eqxrl.InputError, match="network=nature: needs an image of at least 36x36"):
        eqxrl.train(eqxrl.PPO("Breakout-MinAtar", network="nature"), KEY)
    with pytest.raises(eqxrl.InputError, match="channels_first=true: would have no effect"):
        eqxrl.PPO(Screen(), channels_first=True)
