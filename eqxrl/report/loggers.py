"""What the loggers share. Each hears from a whole block at once."""

import math
from collections.abc import Callable, Iterator

import numpy as np
from jaxtyping import Int, Shaped

from eqxrl.errors import InputError, import_extra
from eqxrl.results import BlockChunk

Logger = Callable[[BlockChunk], None]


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


def points_of(
    steps: Int[np.ndarray, " point"], curves: dict[str, Shaped[np.ndarray, " point"]]
) -> Iterator[tuple[int, dict[str, float]]]:
    """Each step, with the values that are known there."""
    rows = np.array(list(curves.values()), float).T.tolist()
    for step, row in zip(steps.tolist(), rows, strict=True):
        yield step, {name: x for name, x in zip(curves, row, strict=True) if not math.isnan(x)}
