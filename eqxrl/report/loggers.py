"""TensorBoard and Weights & Biases, as callbacks that keep a series for each seed."""

import contextlib
import math
import re
import shutil
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from eqxrl.extras import import_extra
from eqxrl.results import Chunk

Callback = Callable[[Chunk], object]


def check_loggers(tensorboard: bool, wandb_mode: str) -> None:
    if tensorboard:
        import_extra("tensorboard", "tensorboard", "tensorboard=true")
    if wandb_mode != "disabled":
        import_extra("wandb", "wandb", f"wandb_mode={wandb_mode}")


def _points(chunk: Chunk) -> Iterator[tuple[int, dict[str, float]]]:
    for index, step in enumerate(chunk.steps):
        values = {name: float(curve[index]) for name, curve in chunk.metrics.items()}
        yield int(step), {name: value for name, value in values.items() if not math.isnan(value)}


@contextlib.contextmanager
def tensorboard_logger(out: Path) -> Iterator[Callback]:
    from tensorboard.compat.proto import event_pb2
    from tensorboard.summary.writer.event_file_writer import EventFileWriter

    make_event: Any = vars(event_pb2)["Event"]  # built at import, out of a type checker's sight
    writers: dict[tuple[int, int], Any] = {}

    def log(chunk: Chunk) -> None:
        if (run := (chunk.config, chunk.seed)) not in writers:
            label = re.sub(r"[^\w=.,+\[\]-]+", "_", f"config{chunk.config} {chunk.label}".strip())
            folder = out / "tensorboard" / label[:150] / f"seed{chunk.seed}"
            shutil.rmtree(folder, ignore_errors=True)  # a resumed run gives its points again
            writers[run] = EventFileWriter(str(folder), flush_secs=10)
        for step, values in _points(chunk):
            scalars = [{"tag": name, "simple_value": value} for name, value in values.items()]
            writers[run].add_event(
                make_event(wall_time=time.time(), step=step, summary={"value": scalars})
            )
        if chunk.last:
            writers.pop(run).close()

    try:
        yield log
    finally:
        for writer in writers.values():
            writer.close()


@contextlib.contextmanager
def wandb_logger(out: Path | None, run_id: str, **options: Any) -> Iterator[Callback]:
    """`run_id` stays the same when a run is resumed, so that each series goes on."""
    import wandb

    open_runs: dict[tuple[int, int], Any] = {}

    def log(chunk: Chunk) -> None:
        if (key := (chunk.config, chunk.seed)) not in open_runs:
            open_runs[key] = wandb.init(
                id=f"{run_id}-{chunk.config}-{chunk.seed}",
                name=f"{chunk.label} seed={chunk.seed}".strip(),
                group=f"{out.name if out else run_id} {chunk.label}".strip()[:128],
                config={**chunk.settings, "seed": chunk.seed},
                dir=out,
                reinit="create_new",
                resume="allow" if options["mode"] == "online" else None,
                settings=wandb.Settings(quiet=True, console="off"),
                **options,
            )
        run = open_runs[key]
        logged = run.step
        for step, values in _points(chunk):
            if step >= logged:
                run.log(values, step=step, commit=True)
        if chunk.last:
            open_runs.pop(key).finish()

    try:
        yield log
    finally:
        for run in open_runs.values():
            run.finish(exit_code=1)
