"""Film a policy."""

import contextlib
import io
import itertools
import os
from collections.abc import Generator
from pathlib import Path
from typing import Any

import equinox as eqx
import jax
import numpy as np
from jaxtyping import PRNGKeyArray

from eqxrl.envs.guard import is_sound
from eqxrl.envs.hosted.calls import draw_entropy
from eqxrl.envs.hosted.interface import AbstractHostedEnv
from eqxrl.envs.hosted.unguarded import play_unguarded
from eqxrl.envs.interface import AbstractEnv
from eqxrl.envs.registry import EnvLike
from eqxrl.errors import InputError
from eqxrl.policy import Policy
from eqxrl.settings import AbstractOptions, setting
from eqxrl.storage.files import write_atomically
from eqxrl.training.evaluate import Playing, checked_env, play_step
from eqxrl.training.hosted_play import act, blank_memory

Frames = Generator[tuple[Any, float], None, None]
"""An episode's pictures, each with the return so far."""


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
    """Write a GIF of one episode, and give its return. An env in JAX needs a `draw` method.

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
    film: Any = _hosted_frames if isinstance(env, AbstractHostedEnv) else _frames
    frames, totals = [], []
    with contextlib.closing(film(policy, env, key, greedy)) as episode:
        for picture, total in itertools.islice(episode, options.max_steps + 1):
            frames.append(Image.fromarray(np.asarray(picture, np.uint8)).convert("RGB").quantize())
            totals.append(total)
    content = io.BytesIO()
    timing = {"duration": 1000 / options.fps, "loop": 0}
    frames[0].save(content, "GIF", save_all=True, append_images=frames[1:], **timing)
    path.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(path, content.getvalue())
    return totals[-1]


def _frames(policy: Policy, env: AbstractEnv, key: PRNGKeyArray, greedy: bool) -> Frames:
    reset_key, play_key = jax.random.split(key)
    now = eqx.filter_jit(Playing.start)(policy, env, reset_key)
    step = eqx.filter_jit(play_step)
    while True:
        yield env.draw(jax.device_get(now.state)), float(now.total)
        if now.ended:
            return
        now = step(policy, env, now, play_key, greedy=greedy)


def _hosted_frames(
    policy: Policy, env: AbstractHostedEnv, key: PRNGKeyArray, greedy: bool
) -> Frames:
    reset_key, play_key = jax.random.split(key)
    memory, total = blank_memory(policy, 1), 0.0

    def choose(obs: Any, time: int) -> Any:
        nonlocal memory
        key = None if greedy else jax.random.fold_in(play_key, time)
        action, memory = eqx.filter_jit(act)(policy, env, obs, memory, key)
        return action

    entropy = draw_entropy(reset_key).tolist()
    with contextlib.closing(play_unguarded(env, entropy, 1, choose, drawn=True)) as steps:
        for seen in steps:
            sound = bool(is_sound((seen.obs, seen.reward)))
            total += seen.reward.item() if sound else 0
            yield seen.draw(), total
            if seen.terminated or seen.truncated or not sound:
                return
            if seen.life_lost:
                memory = blank_memory(policy, 1)
