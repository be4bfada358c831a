"""TensorBoard's event files, one for each run.

TensorBoard's own writer takes a thread for each file and works out checksums in Python, which a
block of a thousand runs cannot afford. So events wait here, and are appended now and then.
"""

import contextlib
import re
import shutil
import struct
import time
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from eqxrl.report.loggers import Logger, points_of
from eqxrl.results import BlockChunk, Chunk
from eqxrl.storage.home import Home

_FLUSH_SECONDS = 10


@contextlib.contextmanager
def tensorboard_logger(home: Home) -> Iterator[Logger]:
    files = _EventFiles(home)
    try:
        yield files.log
    finally:
        files.flush()


class _EventFiles:
    def __init__(self, home: Home) -> None:
        import google_crc32c
        from tensorboard.compat.proto import event_pb2

        self._home, self._crc32c = home, google_crc32c.value
        self._event: Any = vars(event_pb2)["Event"]  # built at import, unseen by a type checker
        self._paths: dict[tuple[int, int], Path] = {}
        self._waiting: dict[tuple[int, int], bytearray] = defaultdict(bytearray)
        self._flushed = time.monotonic()

    def log(self, chunks: BlockChunk) -> None:
        if chunks.steps.size or chunks.last:
            for chunk in chunks:
                self._add(chunk)
        if chunks.last or time.monotonic() - self._flushed >= _FLUSH_SECONDS:
            self.flush()

    def flush(self) -> None:
        if self._waiting:
            self._home.write(self._append)
        self._flushed = time.monotonic()

    def _append(self, folder: Path) -> None:
        for run in list(self._waiting):
            path = folder / self._paths[run]
            if not path.exists():
                shutil.rmtree(path.parent, ignore_errors=True)  # a resume gives its points again
                path.parent.mkdir(parents=True, exist_ok=True)
                first = self._event(wall_time=time.time(), file_version="brain.Event:2")
                path.write_bytes(self._record(first))
            with path.open("ab") as file:
                file.write(self._waiting.pop(run))

    def _add(self, chunk: Chunk) -> None:
        run, now = (chunk.config, chunk.seed), time.time()
        if run not in self._paths:
            self._paths[run] = _folder_of(chunk) / f"events.out.tfevents.{now:.6f}.eqxrl"
        points = list(points_of(chunk.steps, chunk.metrics))
        if chunk.status in ("diverged", "failed"):
            points.append((chunk.step, {chunk.status: 1}))
        for step, values in points:
            event = self._event(wall_time=now, step=step)
            add = event.summary.value.add
            for name, value in values.items():
                add(tag=name, simple_value=value)
            self._waiting[run] += self._record(event)

    def _record(self, event: Any) -> bytes:
        """A TFRecord: the length and then the content, each followed by its checksum."""
        content = event.SerializeToString()
        length = struct.pack("<Q", len(content))
        return length + self._checksum(length) + content + self._checksum(content)

    def _checksum(self, content: bytes) -> bytes:
        """CRC-32C, rotated and offset as the format asks."""
        crc = self._crc32c(content)
        return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32)


def _folder_of(chunk: Chunk) -> Path:
    label = re.sub(r"[^\w=.,+\[\]-]+", "_", f"config{chunk.config} {chunk.label}".strip())
    return Path("tensorboard", label[:150], f"seed{chunk.seed}")
