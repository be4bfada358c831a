"""Film a policy."""

import io
import os
from pathlib import Path

import equinox as eqx
import jax
import numpy as np
from jaxtyping import PRNGKeyArray

from eqxrl.envs.registry import EnvLike
from eqxrl.errors import InputError
from eqxrl.policy import Policy
from eqxrl.settings import AbstractOptions, setting
from eqxrl.storage.files import write_atomically
from eqxrl.training.evaluate import Playing, checked_env, play_step


class RenderOptions(AbstractOptions):
    max_steps: int = setting(
        500, "Cut off an episode that has not ended by then.", at_least=1, at_most=10_000
    )
    fps: int = setting(25, "Frames, which are steps, per second.", at_least=1, at_most=50)


def render(
    path: str | os.PathLike[str],
    policy: Policy,
    env: EnvLike,
    key: PRNGKeyArray,
    *,
    greedy: bool = True,
    max_steps: int = 500,
    fps: int = 25,
) -> float:
    """Write a GIF of one episode, and give its return. The env must have a `draw` method.

    Args:
        path: Where to write it.
        policy: One policy.
        env: Anything that `make_env` takes.
        key: The source of the episode's randomness.
        greedy: Take the best action; otherwise explore as in training.
        max_steps: Cut off an episode that has not ended by then.
        fps: Frames, which are steps, per second.
    """
    from PIL import Image

    env, options = checked_env(policy, env, key), RenderOptions(max_steps, fps)
    if (path := Path(path)).suffix.lower() != ".gif":
        raise InputError(f"{path}: a film is a GIF, so its name must end in .gif.")
    reset_key, play_key = jax.random.split(key)
    now = eqx.filter_jit(Playing.start)(policy, env, reset_key)
    step = eqx.filter_jit(play_step)
    frames = []
    while True:
        picture = Image.fromarray(np.asarray(env.draw(jax.device_get(now.state)), np.uint8))
        frames.append(picture.convert("RGB").quantize())
        if now.ended or now.time >= options.max_steps:
            break
        now = step(policy, env, now, play_key, greedy=greedy)
    content = io.BytesIO()
    timing = {"duration": 1000 / options.fps, "loop": 0}
    frames[0].save(content, "GIF", save_all=True, append_images=frames[1:], **timing)
    path.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(path, content.getvalue())
    return float(now.total)
