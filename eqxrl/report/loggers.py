"""Log curves to TensorBoard and to Weights & Biases, a whole block of runs at a time."""

import contextlib
import functools
import logging
import math
import re
import secrets
import shutil
import struct
import time
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Float, Int, Shaped

from eqxrl.errors import InputError, import_extra
from eqxrl.report.formatting import counted
from eqxrl.results import BlockChunk, Chunk
from eqxrl.settings import without_brackets
from eqxrl.storage.extensions import EXTENSION
from eqxrl.storage.records import WINNER

Logger = Callable[[BlockChunk], None]
Folder = Callable[[], Path]
"""Gives the run folder's path, or raises if the folder is no longer this run's."""

_FLUSH_SECONDS = 10
# Every open run of wandb's has threads and files of its own, and is slow to start and to finish.
_MOST_OPEN_RUNS = 32
_BY_CONFIG = ("episode_return", "eval_return")
_LONGEST_GROUP = 128

_used_trials: set[str] = set()
"""The ids that a sweep of wandb's gave this process, and that one of our runs has taken."""


def check_loggers(tensorboard: bool, wandb_mode: str, wandb_project: str | None = None) -> None:
    if tensorboard:
        for module in ("tensorboard", "google_crc32c"):
            import_extra(module, "tensorboard", "tensorboard=true")
    if wandb_mode != "disabled":
        wandb = import_extra("wandb", "wandb", f"wandb_mode={wandb_mode}")
        try:
            wandb.Settings(project=wandb_project)
        except wandb.errors.UsageError as error:
            raise InputError(
                f"wandb_project={wandb_project}: {error}. A team's name goes in wandb_entity."
            ) from None


# TensorBoard


@contextlib.contextmanager
def tensorboard_logger(folder: Folder) -> Iterator[Logger]:
    files = _EventFiles(folder)
    try:
        yield files.log
    finally:
        files.flush()


class _EventFiles:
    """An event file for each run.

    TensorBoard's own writer takes a thread for each file and works out checksums in Python, which a
    block of a thousand runs cannot afford. So events wait here, and are appended now and then.
    """

    def __init__(self, folder: Folder) -> None:
        import google_crc32c
        from tensorboard.compat.proto import event_pb2

        self._folder, self._crc32c = folder, google_crc32c.value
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
            self._append(self._folder())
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
        points = list(_points_of(chunk.steps, chunk.metrics))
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


# Weights & Biases: a run there for each of ours, or one for the whole of a wide block


class _Series(NamedTuple):
    """A run of wandb's, and the new points of its curves."""

    id: str
    name: str
    label: str
    config: dict[str, Any]
    curves: dict[str, Shaped[np.ndarray, " point"]]
    statuses: Sequence[str]


@contextlib.contextmanager
def wandb_logger(folder: Folder | None, run_id: str, **options: Any) -> Iterator[Logger]:
    """`run_id` stays the same when a run is resumed, so that online each series continues."""
    import wandb

    open_runs: dict[str, Any] = {}
    group = _group_of(folder()) if folder else run_id
    online = options["mode"] == "online"
    # An offline run cannot continue, and syncing another with its id would replace it.
    suffix = "" if online else f"-{secrets.token_hex(4)}"

    def start(series: _Series) -> Any:
        return _init(
            f"{run_id}-{series.id}{suffix}",
            name=f"{series.label} {series.name}".strip(),
            group=_shortened(f"{group} {series.label}".strip()),
            config={x: without_brackets(y) if x == "env" else y for x, y in series.config.items()},
            dir=folder and folder(),
            reinit="create_new",
            resume="allow" if online else None,
            settings=wandb.Settings(quiet=True, console="off"),
            **options,
        )

    def is_logged_offline(series: _Series) -> bool:
        pattern = f"wandb/offline-run-*-{run_id}-{series.id}-*"
        return not online and folder is not None and any(folder().glob(pattern))

    @functools.cache
    def announce_pooling() -> None:
        logging.getLogger("eqxrl").warning(
            "Weights & Biases gets one run for each block of seeds, because logging over "
            f"{_MOST_OPEN_RUNS} runs at once would slow training. The results keep every seed's "
            "curves."
        )

    def log(chunks: BlockChunk) -> None:
        if wide := chunks.width > _MOST_OPEN_RUNS:
            announce_pooling()
        if not (chunks.steps.size or chunks.last):
            return
        for series in [_pooled(chunks)] if wide else _per_run(chunks):
            if chunks.resumed_finished and is_logged_offline(series):
                continue
            if series.id not in open_runs:
                open_runs[series.id] = start(series)
            _log_points(open_runs[series.id], chunks.steps, series)
            if chunks.last:
                _finish(open_runs.pop(series.id), series.statuses)

    try:
        yield log
    finally:
        for run in open_runs.values():
            run.finish(exit_code=1)


def _init(run_id: str, **arguments: Any) -> Any:
    """Under a sweep of its own, wandb drops `id=` for the one in its settings.

    The sweep waits for that id, so one run takes it. The others join the sweep with their own.
    """
    import wandb

    settings = wandb.setup().settings
    if not (settings.sweep_id or settings.launch):
        return wandb.init(id=run_id, **arguments)
    trial = settings.run_id
    if trial and trial not in _used_trials and wandb.run is None and jax.process_index() == 0:
        _used_trials.add(run_id := trial)
    settings.run_id = run_id
    try:
        return wandb.init(**arguments)
    finally:
        settings.run_id = trial


def _group_of(folder: Path) -> str:
    """Every extension and winner has a folder of the same name, which alone would pool them all."""
    is_inner = folder.name in (EXTENSION, WINNER)
    return f"{_group_of(folder.parent)}/{folder.name}" if is_inner else folder.name


def _shortened(group: str) -> str:
    """Groups that differ only beyond wandb's limit stay apart."""
    checksum = f" {zlib.crc32(group.encode()):08x}"
    fits = len(group) <= _LONGEST_GROUP
    return group if fits else group[: _LONGEST_GROUP - len(checksum)] + checksum


def _log_points(run: Any, steps: Int[np.ndarray, " point"], series: _Series) -> None:
    logged = run.step
    for step, values in _points_of(steps, series.curves):
        if step >= logged:
            run.log(values, step=step, commit=True)


def _finish(run: Any, statuses: Sequence[str]) -> None:
    """Say how many of its seeds diverged or failed. If none finished, wandb shows it as failed."""
    counts = {status: statuses.count(status) for status in ("diverged", "failed")}
    run.summary.update(counts)
    if tags := tuple(status for status in counts if counts[status]):
        run.tags = (*(run.tags or ()), *tags)
    run.finish(exit_code=0 if "finished" in statuses else 1)


def _per_run(chunks: BlockChunk) -> Iterator[_Series]:
    for chunk in chunks:
        key, config = f"{chunk.config}-{chunk.seed}", {**chunk.settings, "seed": chunk.seed}
        yield _Series(key, f"seed={chunk.seed}", chunk.label, config, chunk.metrics, [chunk.status])


def _pooled(chunks: BlockChunk) -> _Series:
    """Each metric's mean and range over the block, and each config's mean returns."""
    configs, firsts = np.unique(np.array(chunks.runs)[:, 0], return_index=True)
    curves = {}
    for name, values in chunks.metrics.items():
        [curves[name]] = _means(values, np.array([0]))
        curves[f"min/{name}"] = np.fmin.reduce(values)
        curves[f"max/{name}"] = np.fmax.reduce(values)
        if name in _BY_CONFIG and len(configs) > 1:
            for config, means in zip(configs, _means(values, firsts), strict=True):
                curves[f"{name}/config{config}"] = means

    first, *others = (chunks.settings[config] for config in configs)
    shared = {x: first[x] for x in first if all(each[x] == first[x] for each in others)}
    if others:
        shared["configs"] = {f"config{config}": chunks.labels[config] for config in configs}
    label = "" if others else chunks.labels[configs[0]]
    name = f"block {chunks.name}, {counted(len(chunks.runs), 'run')}"
    return _Series(f"block{chunks.name}", name, label, shared, curves, chunks.statuses or [])


def _means(
    values: Shaped[np.ndarray, "run point"], firsts: Int[np.ndarray, " part"]
) -> Float[np.ndarray, "part point"]:
    """The mean of the known values in the rows from each of `firsts` to the next."""
    known = ~np.isnan(values)
    with np.errstate(invalid="ignore"):  # where none is known, NaN is right
        totals = np.add.reduceat(np.where(known, values, 0), firsts, dtype=float)
        return totals / np.add.reduceat(known, firsts, dtype=int)


def _points_of(
    steps: Int[np.ndarray, " point"], curves: dict[str, Shaped[np.ndarray, " point"]]
) -> Iterator[tuple[int, dict[str, float]]]:
    """Each step, with the values that are known there."""
    rows = np.array(list(curves.values()), float).T.tolist()
    for step, row in zip(steps.tolist(), rows, strict=True):
        yield step, {name: x for name, x in zip(curves, row, strict=True) if not math.isnan(x)}
