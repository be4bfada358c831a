"""What callbacks and loggers are told while runs train."""

import dataclasses
from collections.abc import Iterator
from typing import Any, Literal

import numpy as np
from jaxtyping import Int, Shaped

from eqxrl.results import Status


@dataclasses.dataclass(frozen=True, eq=False)
class Chunk:
    """What one run has added to its curves. After a resume, its first chunk has them all so far.

    A callback gets a copy, so nothing that it does to one reaches the results.

    Attributes:
        config: Its index in `Runs.configs`.
        seed: Its seed.
        label: What tells its config from the others, such as `lr=0.001`.
        settings: As in `Run`.
        step: The env steps that it has taken.
        last: Whether the run has ended.
        steps: The env steps at each point that was completed, if any was.
        metrics: The values at those points.
        status: `running`, and in the last chunk the status that its `Run` will have.
    """

    config: int
    seed: int
    label: str
    settings: dict[str, Any] = dataclasses.field(repr=False)
    step: int
    last: bool
    steps: Int[np.ndarray, " point"] = dataclasses.field(repr=False)
    metrics: dict[str, Shaped[np.ndarray, " point"]] = dataclasses.field(repr=False)
    status: Status | Literal["running"] = "running"


@dataclasses.dataclass(frozen=True, eq=False)
class BlockChunk:
    """The chunks of all the runs in a block, as arrays. Iterating gives each run's `Chunk`.

    Attributes:
        name: The block's.
        width: Its lanes, of which the last block may not need all.
        runs: The config and seed of each row of `metrics`.
        labels: The label of every config in the sweep.
        settings: Their settings.
        statuses: How each run ended, in the last chunk.
        resumed_finished: Whether the block had finished before a resume, which tells of it again.
    """

    name: str
    width: int
    runs: list[tuple[int, int]]
    labels: list[str]
    settings: list[dict[str, Any]]
    step: int
    last: bool
    steps: Int[np.ndarray, " point"]
    metrics: dict[str, Shaped[np.ndarray, "run point"]]
    statuses: list[Status] | None = None
    resumed_finished: bool = False

    def __iter__(self) -> Iterator[Chunk]:
        for row, (config, seed) in enumerate(self.runs):
            label, settings = self.labels[config], self.settings[config]
            metrics = {name: curves[row] for name, curves in self.metrics.items()}
            status = self.statuses[row] if self.statuses else "running"
            yield Chunk(
                config, seed, label, settings, self.step, self.last, self.steps, metrics, status
            )
