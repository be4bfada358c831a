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

_FLUSH_SECONDS = 10


@contextlib.contextmanager
def tensorboard_logger(out: Path) -> Iterator[Logger]:
    files = _EventFiles(out / "tensorboard")
    try:
        yield files.log
    finally:
        files.flush()


class _EventFiles:
    def __init__(self, folder: Path) -> None:
        import google_crc32c
        from tensorboard.compat.proto import event_pb2

        self._folder, self._crc32c = folder, google_crc32c.value
        self._event: Any = vars(event_pb2)["Event"]  # built at import, unseen by a type checker
        self._paths: dict[tuple[int, int], Path] = {}
        self._waiting: dict[tuple[int, int], bytearray] = defaultdict(bytearray)
        self._flushed = time.monotonic()

    def log(self, chunks: BlockChunk) -> None:
        if chunks.steps.size:
            for chunk in chunks:
                self._add(chunk)
        if chunks.last or time.monotonic() - self._flushed >= _FLUSH_SECONDS:
            self.flush()

    def flush(self) -> None:
        while self._waiting:
            run, records = self._waiting.popitem()
            with self._paths[run].open("ab") as file:
                file.write(records)
        self._flushed = time.monotonic()

    def _add(self, chunk: Chunk) -> None:
        run, now = (chunk.config, chunk.seed), time.time()
        if run not in self._paths:
            self._paths[run] = self._new_folder(chunk) / f"events.out.tfevents.{int(now)}.eqxrl"
            first = self._event(wall_time=now, file_version="brain.Event:2")
            self._waiting[run] += self._record(first)
        for step, values in points_of(chunk.steps, chunk.metrics):
            event = self._event(wall_time=now, step=step)
            add = event.summary.value.add
            for name, value in values.items():
                add(tag=name, simple_value=value)
            self._waiting[run] += self._record(event)

    def _new_folder(self, chunk: Chunk) -> Path:
        label = re.sub(r"[^\w=.,+\[\]-]+", "_", f"config{chunk.config} {chunk.label}".strip())
        folder = self._folder / label[:150] / f"seed{chunk.seed}"
        shutil.rmtree(folder, ignore_errors=True)  # a resumed run gives its points again
        folder.mkdir(parents=True, exist_ok=True)
        return folder

    def _record(self, event: Any) -> bytes:
        """A TFRecord: the length and then the content, each followed by its checksum."""
        content = event.SerializeToString()
        length = struct.pack("<Q", len(content))
        return length + self._checksum(length) + content + self._checksum(content)

    def _checksum(self, content: bytes) -> bytes:
        """CRC-32C, rotated and offset as the format asks."""
        crc = self._crc32c(content)
        return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32)
