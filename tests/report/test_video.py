import os

import av
import jax.numpy as jnp
import numpy as np
import pytest
from PIL import Image

import eqxrl
from tests.helpers import KEY, python, suites_may_warn
from tests.toy_envs import Match


class Drawn(Match):
    def draw(self, state):
        return np.full((15, 21, 3), [200, 40, 40])


def frames_of(path):
    with av.open(path) as video:
        return [frame.to_ndarray(format="rgb24").astype(int) for frame in video.decode(video=0)]


def matching():
    spaces = Match().observation_space, Match.action_space
    return eqxrl.Policy(lambda obs: jnp.r_[-obs, obs], *spaces)


@pytest.mark.parametrize("name", ["CartPole-v1", "Breakout-MinAtar"])
def test_render_writes_a_frame_per_step(name, command, tmp_path):
    env = eqxrl.make_env(name)
    network = eqxrl.nn.QNetwork(env.observation_space, env.action_space, key=KEY, hidden_sizes=[])
    eqxrl.save_policy(
        tmp_path / "p", eqxrl.Policy(network, env.observation_space, env.action_space)
    )
    status, out, err = command(f"render {tmp_path / 'p'} env={name} max_steps=4 fps=10")
    assert (status, out.endswith("p.gif\n")) == (0, True), err
    with Image.open(tmp_path / "p.gif") as video:
        assert video.n_frames >= 4


def test_an_own_env_draws_if_it_can(tmp_path):
    assert eqxrl.render(tmp_path / "a.gif", matching(), Drawn(), KEY) == 1
    with Image.open(tmp_path / "a.gif") as video:
        assert video.size == (21, 15)
    with pytest.raises(eqxrl.InputError, match="Match: it cannot be drawn"):
        eqxrl.render(tmp_path / "b.gif", matching(), Match(), KEY)


def test_an_mp4_keeps_colours_and_rate_and_has_even_sides(tmp_path):
    eqxrl.render(tmp_path / "a.MP4", matching(), Drawn(), KEY, fps=100)
    frames = frames_of(tmp_path / "a.MP4")
    assert [frame.shape for frame in frames] == [(16, 22, 3)] * 2
    np.testing.assert_allclose(frames[1].mean((0, 1)), [200, 40, 40], atol=5)
    with av.open(tmp_path / "a.MP4") as video:
        assert video.streams.video[0].average_rate == 100


@pytest.mark.parametrize(
    ("name", "fps", "message"),
    [("a.avi", 25, r"must end in \.gif or \.mp4"), ("a.gif", 51, "a GIF can have at most 50")],
)
def test_a_video_that_cannot_be_written_is_refused(name, fps, message, tmp_path):
    with pytest.raises(eqxrl.InputError, match=message):
        eqxrl.render(tmp_path / name, matching(), Drawn(), KEY, fps=fps)
    assert not any(tmp_path.iterdir())


@pytest.mark.slow
@suites_may_warn
@pytest.mark.parametrize(
    "name",
    [
        "brax/inverted_pendulum",
        "playground/CartpoleBalance",
        "craftax/Craftax-Classic-Symbolic-v1",
        "jumanji/Snake-v1",
    ],
)
def test_each_suite_is_rendered_with_no_display(name, tmp_path, monkeypatch):
    for variable in ("DISPLAY", "MUJOCO_GL"):
        monkeypatch.delenv(variable, raising=False)
    agent = eqxrl.PPO(name, hidden_sizes=[])
    network = eqxrl.nn.ActorCritic(agent.env.observation_space, agent.env.action_space, key=KEY)
    policy = eqxrl.Policy(network, agent.env.observation_space, agent.env.action_space)
    eqxrl.render(tmp_path / "a.mp4", policy, name, KEY, greedy=False, max_steps=8)
    first, *_, last = frames_of(tmp_path / "a.mp4")
    assert first.std() > 5
    assert abs(first - last).max() > 30


@pytest.mark.slow
def test_a_missing_system_library_is_named():
    """The loader of EGL is told of no driver, as on a machine that has none."""
    script = """
import mujoco, pytest, eqxrl
from eqxrl.envs.suites.drawing import draw_mujoco
with pytest.raises(eqxrl.InputError) as caught:
    draw_mujoco(mujoco.MjModel.from_xml_string("<mujoco/>"))
print(caught.value)
"""
    environment = os.environ | {"MUJOCO_GL": "", "__EGL_VENDOR_LIBRARY_FILENAMES": ""}
    assert "needs libEGL.so.1 and a driver" in python("-c", script, env=environment).stdout
