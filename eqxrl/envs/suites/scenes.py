"""Pictures of a MuJoCo model, with no display."""

import contextlib
import copy
import importlib
import os
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np
from jaxtyping import ArrayLike, UInt8

from eqxrl.errors import InputError

_WIDTH, _HEIGHT = 480, 360
_MOST_GEOMS = 10_000
_NEEDS = {
    "egl": "libEGL.so.1 and a driver for it: apt install libegl1 libopengl0 libgl1-mesa-dri",
    "osmesa": "libOSMesa.so: apt install libosmesa6",
}


def draw(model: Any, **pose: ArrayLike) -> UInt8[np.ndarray, "height width 3"]:
    """The view of the model's camera `track`, or else of its first. `pose` has `qpos` and such."""
    mujoco: Any = importlib.import_module("mujoco")
    model = copy.copy(model)
    model.vis.global_.offwidth, model.vis.global_.offheight = _WIDTH, _HEIGHT
    model.vis.quality.shadowsize = min(model.vis.quality.shadowsize, 1024)  # slow without a card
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

    picture, view = np.empty((_HEIGHT, _WIDTH, 3), np.uint8), mujoco.MjrRect(0, 0, _WIDTH, _HEIGHT)
    with _offscreen(mujoco, model) as context:
        mujoco.mjr_render(view, scene, context)
        mujoco.mjr_readPixels(picture, None, view, context)
    return picture[::-1]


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
