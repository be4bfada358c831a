"""Images of the suites' envs, drawn with no display."""

import contextlib
import copy
import importlib
import os
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np
from jaxtyping import ArrayLike, PyTree, UInt8

from eqxrl._compat import jumanji_figure
from eqxrl.errors import InputError, import_extra

Image = UInt8[np.ndarray, "height width 3"]

_DRAWN_BY_MATPLOTLIB = (
    *("Catch-bsuite", "Pong-misc", "PointRobot-misc", "MetaMaze-misc", "FourRooms-misc"),
    *("Asterix-MinAtar", "Breakout-MinAtar", "Freeway-MinAtar", "SpaceInvaders-MinAtar"),
)
_JUMANJI_WIDTH = 600
_WIDTH, _HEIGHT = 480, 360
_MOST_GEOMS = 10_000
_NEEDS = {
    "egl": "libEGL.so.1 and a driver for it: apt install libegl1 libopengl0 libgl1-mesa-dri",
    "osmesa": "libOSMesa.so: apt install libosmesa6",
}


def draw_gymnax(raw: Any, params: Any, state: PyTree) -> Image | None:
    """`None` for an env that gymnax cannot draw."""
    from unittest import mock

    from gymnax.visualize import Visualizer, vis_gym

    name = getattr(raw, "name", None)
    if name in vis_gym.SUPPORTED_GYM_ENVS:
        import_extra("pygame", "render", f"Drawing {name}")
        # With no display or audio device, pygame would complain at every frame.
        with mock.patch.dict(os.environ, SDL_VIDEODRIVER="dummy", SDL_AUDIODRIVER="dummy"):
            return vis_gym.render_gym_frame(name, state, params)
    if name not in _DRAWN_BY_MATPLOTLIB:
        return None
    visualizer: Any = Visualizer(raw, params, [state])
    with _closing(visualizer.fig) as figure:
        figure.set_dpi(60)
        visualizer.init()
        visualizer.update(0)
        visualizer.ax.set_title(name)
        return _pixels(figure)


def draw_jumanji(raw: Any, viewer: Any, state: PyTree) -> Image:
    with _closing(jumanji_figure(raw, viewer, state)) as figure:
        figure.set_dpi(_JUMANJI_WIDTH / figure.get_figwidth())
        return _pixels(figure)


def draw_discs(centres: Any, radii: Any, colours: Any) -> Image:
    """Lengths are shares of the image's side, from its lower left corner."""
    from PIL import Image, ImageDraw

    image = Image.new("RGB", (_WIDTH, _WIDTH), "white")
    for (x, y), radius, colour in zip(centres, radii, colours, strict=True):
        corners = np.array([x - radius, 1 - y - radius, x + radius, 1 - y + radius])
        if radius > 0:
            ImageDraw.Draw(image).ellipse((_WIDTH * corners).tolist(), tuple(map(int, colour)))
    return np.asarray(image)


def draw_mujoco(model: Any, **pose: ArrayLike) -> Image:
    """The view of the model's camera `track`, or else of its first. `pose` has `qpos` and such."""
    mujoco: Any = importlib.import_module("mujoco")
    model = copy.copy(model)
    model.vis.global_.offwidth, model.vis.global_.offheight = _WIDTH, _HEIGHT
    model.vis.quality.shadowsize = min(model.vis.quality.shadowsize, 1024)  # slow without a GPU
    data = mujoco.MjData(model)
    for name, value in pose.items():
        setattr(data, name, value)
    mujoco.mj_forward(model, data)

    camera, scene = mujoco.MjvCamera(), mujoco.MjvScene(model, _MOST_GEOMS)
    mujoco.mjv_defaultFreeCamera(model, camera)
    if names := [model.camera(number).name for number in range(model.ncam)]:
        camera.type = mujoco.mjtCamera.mjCAMERA_FIXED
        camera.fixedcamid = names.index("track") if "track" in names else 0
    everything = mujoco.mjtCatBit.mjCAT_ALL
    mujoco.mjv_updateScene(model, data, mujoco.MjvOption(), None, camera, everything, scene)

    image, view = np.empty((_HEIGHT, _WIDTH, 3), np.uint8), mujoco.MjrRect(0, 0, _WIDTH, _HEIGHT)
    with _offscreen(mujoco, model) as context:
        mujoco.mjr_render(view, scene, context)
        mujoco.mjr_readPixels(image, None, view, context)
    return image[::-1]


@contextlib.contextmanager
def _offscreen(mujoco: Any, model: Any) -> Iterator[Any]:
    """Not `mujoco.Renderer`, which wants a display unless MUJOCO_GL was set before its import."""
    backend = os.environ.get("MUJOCO_GL", "").lower() or ("egl" if sys.platform == "linux" else "")
    with contextlib.ExitStack() as stack:
        try:
            source = importlib.import_module(f"mujoco.{backend}") if backend in _NEEDS else mujoco
            opengl = source.GLContext(_WIDTH, _HEIGHT)
            stack.callback(opengl.free)
            opengl.make_current()
            context = mujoco.MjrContext(model, mujoco.mjtFontScale.mjFONTSCALE_100)
        except Exception as error:  # without its library, PyOpenGL fails in all sorts of ways
            needs = _NEEDS.get(backend, "a display. On Linux, MUJOCO_GL=egl needs none")
            raise InputError(
                f"MuJoCo cannot draw here ({error!r}). With MUJOCO_GL={backend} it needs {needs}"
            ) from error
        stack.callback(context.free)
        mujoco.mjr_setBuffer(mujoco.mjtFramebuffer.mjFB_OFFSCREEN, context)
        yield context


@contextlib.contextmanager
def _closing(figure: Any) -> Iterator[Any]:
    import matplotlib.pyplot as plt

    try:
        yield figure
    finally:
        plt.close(figure)


def _pixels(figure: Any) -> Image:
    figure.canvas.draw()
    return np.array(figure.canvas.buffer_rgba())[..., :3]
