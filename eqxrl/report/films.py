"""Pictures as the bytes of a GIF or an MP4."""

import io
from collections.abc import Callable, Iterable
from pathlib import Path

import numpy as np
from jaxtyping import UInt8

from eqxrl.errors import InputError
from eqxrl.extras import import_extra

Pictures = Iterable[UInt8[np.ndarray, "height width 3"]]

_FASTEST_GIF = 50  # viewers slow down one that is faster


def encoder_for(path: Path, fps: int) -> Callable[[Pictures, int], bytes]:
    if (suffix := path.suffix.lower()) not in (".gif", ".mp4"):
        raise InputError(f"{path}: a film's name must end in .gif or .mp4.")
    if suffix == ".gif" and fps > _FASTEST_GIF:
        raise InputError(f"fps={fps}: a GIF can have at most {_FASTEST_GIF}. An MP4 can have more.")
    return _gif if suffix == ".gif" else _mp4


def _gif(pictures: Pictures, fps: int) -> bytes:
    from PIL import Image

    first, *rest = (Image.fromarray(picture).convert("RGB").quantize() for picture in pictures)
    content = io.BytesIO()
    first.save(content, "GIF", save_all=True, append_images=rest, duration=1000 / fps, loop=0)
    return content.getvalue()


def _mp4(pictures: Pictures, fps: int) -> bytes:
    from PIL import Image

    av, content = import_extra("av", "video", "Writing an MP4"), io.BytesIO()
    with av.open(content, "w", format="mp4") as film:
        stream = film.add_stream("h264", rate=fps)
        codec = stream.codec_context
        for number, picture in enumerate(pictures):
            frame = av.VideoFrame.from_image(Image.fromarray(picture).convert("RGB"))
            if not number:  # the colour format that every player takes needs even sides
                codec.width, codec.height = (x + x % 2 for x in (frame.width, frame.height))
            film.mux(stream.encode(frame))
        film.mux(stream.encode())
    return content.getvalue()
