"""Pictures of gymnax's envs, by its own visualisers."""

import os
from typing import Any

import numpy as np
from jaxtyping import PyTree, UInt8

from eqxrl.extras import import_extra

_DRAWN_BY_MATPLOTLIB = (
    *("Catch-bsuite", "Pong-misc", "PointRobot-misc", "MetaMaze-misc", "FourRooms-misc"),
    *("Asterix-MinAtar", "Breakout-MinAtar", "Freeway-MinAtar", "SpaceInvaders-MinAtar"),
)


def draw(raw: Any, params: Any, state: PyTree) -> UInt8[np.ndarray, "height width 3"] | None:
    """`None` for an env that gymnax cannot draw."""
    from unittest import mock

    import matplotlib.pyplot as plt
    from gymnax.visualize import Visualizer, vis_gym

    name = getattr(raw, "name", None)
    if name in vis_gym.SUPPORTED_GYM_ENVS:
        import_extra("pygame", "render", f"Drawing {name}")
        # With no screen or sound card, pygame would complain at every frame.
        with mock.patch.dict(os.environ, SDL_VIDEODRIVER="dummy", SDL_AUDIODRIVER="dummy"):
            return vis_gym.render_gym_frame(name, state, params)
    if name not in _DRAWN_BY_MATPLOTLIB:
        return None
    visualizer: Any = Visualizer(raw, params, [state])
    try:
        visualizer.fig.set_dpi(60)
        visualizer.init()
        visualizer.update(0)
        visualizer.ax.set_title(name)
        visualizer.fig.canvas.draw()
        return np.array(visualizer.fig.canvas.buffer_rgba())[..., :3]
    finally:
        plt.close(visualizer.fig)
