"""`render`: a video of one episode of a policy, as a GIF or an MP4."""

import contextlib
import io
import itertools
import os
from collections.abc import Callable, Generator, Iterable
from pathlib import Path
from typing import Any

import equinox as eqx
import jax
import numpy as np
from jaxtyping import PRNGKeyArray, UInt8

from eqxrl.envs.base import AbstractEnv
from eqxrl.envs.guard import is_finite
from eqxrl.envs.host.autoreset import play_unguarded
from eqxrl.envs.host.base import AbstractHostedEnv
from eqxrl.envs.host.callbacks import draw_seed
from eqxrl.envs.registry import EnvLike
from eqxrl.errors import InputError, import_extra
from eqxrl.policy import Policy
from eqxrl.settings import AbstractOptions, setting
from eqxrl.storage.files import write_atomically
from eqxrl.training.evaluate import EpisodeState, act_in_batch, blank_memory, checked_env, play_step

Frames = Iterable[UInt8[np.ndarray, "height width 3"]]
Episode = Generator[tuple[Any, float], None, None]
"""An episode's frames, each with the return so far."""

_FASTEST_GIF = 50  # viewers slow down one that is faster


class RenderOptions(AbstractOptions):
    max_steps: int = setting(
        500, "Stop the video after this many steps.", at_least=1, at_most=10_000
    )
    fps: int = setting(
        25, "Frames per second, with one frame per env step.", at_least=1, at_most=1000
    )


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
    """Record a video of one episode, and return the episode's total reward.

    ```python
    eqxrl.render("episode.gif", result.policy, "CartPole-v1", jax.random.key(0))
    ```

    An env of your own needs a `draw` method.

    Args:
        path: A `.gif` file, or an `.mp4` file if you have the extra `video`.
        policy: One policy.
        env: Anything that `make_env` takes.
        key: The source of the episode's randomness.
        greedy: Take the best action; otherwise explore as in training.
        max_steps: Stop the video after this many steps.
        fps: Frames per second, with one frame per env step. A GIF can have at most 50.
    """
    env, options = checked_env(policy, env, key), RenderOptions(max_steps, fps)
    encode, totals = _encoder_for(path := Path(path), options.fps), []
    play: Any = _play_hosted if isinstance(env, AbstractHostedEnv) else _play

    def frames(episode: Episode) -> Frames:
        for image, total in itertools.islice(episode, options.max_steps + 1):
            totals.append(total)
            yield np.asarray(image, np.uint8)

    with contextlib.closing(play(policy, env, key, greedy)) as episode:
        content = encode(frames(episode), options.fps)
    path.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(path, content)
    return totals[-1]


def _play(policy: Policy, env: AbstractEnv, key: PRNGKeyArray, greedy: bool) -> Episode:
    reset_key, play_key = jax.random.split(key)
    now = eqx.filter_jit(EpisodeState.start)(policy, env, reset_key)
    step = eqx.filter_jit(play_step)
    while True:
        yield env.draw(jax.device_get(now.state)), float(now.total)
        if now.ended:
            return
        now, _ = step(policy, env, now, play_key, greedy=greedy)
        if now.invalid:  # its state may hold NaN, and it earns nothing
            return


def _play_hosted(
    policy: Policy, env: AbstractHostedEnv, key: PRNGKeyArray, greedy: bool
) -> Episode:
    reset_key, play_key = jax.random.split(key)
    memory, total = blank_memory(policy, env, 1), 0.0

    def choose(obs: Any, time: int) -> Any:
        nonlocal memory
        key = None if greedy else jax.random.fold_in(play_key, time)
        action, memory = eqx.filter_jit(act_in_batch)(policy, env, obs, memory, key)
        return action

    seed = draw_seed(reset_key).tolist()
    with contextlib.closing(play_unguarded(env, seed, 1, choose, drawn=True)) as steps:
        for seen in steps:
            finite = bool(is_finite((seen.obs, seen.reward)))
            total += seen.reward.item() if finite else 0
            yield seen.draw(), total
            if seen.terminated or seen.truncated or not finite:
                return
            if seen.life_lost:
                memory = blank_memory(policy, env, 1)


def _encoder_for(path: Path, fps: int) -> Callable[[Frames, int], bytes]:
    if (suffix := path.suffix.lower()) not in (".gif", ".mp4"):
        raise InputError(f"{path}: a video's name must end in .gif or .mp4.")
    if suffix == ".gif" and fps > _FASTEST_GIF:
        raise InputError(f"fps={fps}: a GIF can have at most {_FASTEST_GIF}. An MP4 can have more.")
    return _gif if suffix == ".gif" else _mp4


def _gif(frames: Frames, fps: int) -> bytes:
    from PIL import Image

    first, *rest = (Image.fromarray(image).convert("RGB").quantize() for image in frames)
    content = io.BytesIO()
    first.save(content, "GIF", save_all=True, append_images=rest, duration=1000 / fps, loop=0)
    return content.getvalue()


def _mp4(frames: Frames, fps: int) -> bytes:
    from PIL import Image

    av, content = import_extra("av", "video", "Writing an MP4"), io.BytesIO()
    with av.open(content, "w", format="mp4") as video:
        stream = video.add_stream("h264", rate=fps)
        codec = stream.codec_context
        for number, image in enumerate(frames):
            frame = av.VideoFrame.from_image(Image.fromarray(image).convert("RGB"))
            if not number:  # the colour format that every player takes needs even sides
                codec.width, codec.height = (x + x % 2 for x in (frame.width, frame.height))
            video.mux(stream.encode(frame))
        video.mux(stream.encode())
    return content.getvalue()
