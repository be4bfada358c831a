"""Several images in one observation, beside a vector."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import eqxrl
from eqxrl import Box, Discrete, EnvStep, nn
from tests.helpers import KEY, MORE_AGENTS, SMALL_AGENTS, assert_identical, slow
from tests.onnx_files import assert_plays_alike, exported

AGENTS = SMALL_AGENTS | MORE_AGENTS
CONTINUOUS = ("td3", "crossq")


class Cameras(eqxrl.AbstractEnv):
    """One step: each camera and the vector show a bit. Naming that of the majority pays 1."""

    side: int = 3
    bright: int = 1
    continuous: bool = False

    @property
    def action_space(self):
        return Box(-1, 1, ()) if self.continuous else Discrete(2)

    @property
    def observation_space(self):
        shapes = {"front": (self.side, self.side + 1, 1), "wrist": (2, *[self.side + 2] * 2)}
        images = {name: Box(0, self.bright, shape, np.uint8) for name, shape in shapes.items()}
        return images | {"joints": Box(0, 1, (1,))}

    def reset(self, key):
        bits, spaces = jax.random.bernoulli(key, shape=(3,)), self.observation_space
        obs = {
            name: jnp.full(space.shape, bit * space.high, space.dtype)
            for (name, space), bit in zip(spaces.items(), bits, strict=True)
        }
        return obs, bits.sum() >= 2

    def step(self, state, action, key):
        return EnvStep(self.reset(key)[0], state, (action > 0) == state, True, False)


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("ppo", {"ent_coef": 0.3}),
        slow("dqn", {"frame_stack": 2}),
    ],
)
def test_what_only_all_cameras_and_the_vector_show_is_learned(name, settings, tmp_path):
    env = Cameras()
    result = eqxrl.train(AGENTS[name](env, network="conv", lr=3e-3, **settings), KEY)
    eqxrl.save_policy(tmp_path / "policy", result.policy)
    assert eqxrl.evaluate(eqxrl.load_policy(tmp_path / "policy"), env, KEY).mean() == 1
    if name == "dqn":
        rings = result.state.replay.frames
        assert [ring.shape[2:] for ring in rings] == [(3, 4, 1), (2, 5, 5)]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["recurrent_ppo", "pqn", "td3", "iqn", "rainbow", "crossq"])
def test_every_agent_has_a_stack_for_each_camera(name):
    env = Cameras(side=36, bright=255, continuous=name in CONTINUOUS)
    agent = AGENTS[name](env, network="nature", frame_stack=2)
    policy = jax.eval_shape(lambda: agent.policy(agent.init(KEY)))
    assert {(8, 8, 2, 32), (8, 8, 4, 32)} <= {x.shape for x in jax.tree.leaves(policy)}


@pytest.mark.slow
def test_a_saved_policy_with_cameras_is_exported(tmp_path):
    env = Cameras(side=36, bright=255, continuous=True)
    agent = eqxrl.PPO(env, network="nature", hidden_sizes=[8], frame_stack=2)
    policy = jax.jit(lambda: agent.policy(agent.init(KEY)))()
    eqxrl.save_policy(tmp_path / "policy", policy)
    loaded = eqxrl.load_policy(tmp_path / "policy")
    assert_identical(loaded, policy)
    assert_plays_alike(exported(tmp_path, loaded), policy, env.observation_space, rows=4)


def test_a_mask_or_a_small_table_beside_cameras_is_no_image():
    grey = {"left": Box(0, 1, (36, 36)), "right": Box(0, 1, (40, 36))}
    space = grey | {"action_mask": Box(0, 1, (36, 36), bool), "table": Box(0, 1, (5, 7))}
    torso = jax.eval_shape(lambda: nn.PixelTorso(space, key=KEY))
    assert type(torso.rest.rest) is nn.FlatTorso
    assert torso.out_size == 2 * 64 + 36 * 36 + 5 * 7


def test_a_camera_that_fits_in_only_one_layout_is_read_so_when_built_and_when_loaded():
    space = {"front": Box(0, 1, (2, 5, 5)), "wrist": Box(0, 1, (2, 5, 7))}
    for layout in (None, True):
        torso = eqx.filter_eval_shape(nn.ConvTorso, space, key=KEY, channels_first=layout)
        assert torso.out_size == (3 * 3 + 3 * 5) * 16
