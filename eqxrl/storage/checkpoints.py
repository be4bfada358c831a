"""The checkpoints of a run's blocks. The format is described in docs/formats.md."""

import re
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Bool, Float, PyTree, Shaped

from eqxrl.errors import InputError
from eqxrl.storage.files import FORMAT, damaged, read_arrays, write_arrays
from eqxrl.trees import is_key, leaves_by_path, shape_mismatch

CHECKPOINT = "checkpoint"

RunNames = list[tuple[int, int]]


class Finished(NamedTuple):
    """All that is kept of a finished block, beside its policies."""

    metrics: dict[str, Shaped[np.ndarray, "run point"]]
    finite: Bool[np.ndarray, " run"]
    eval_return: Float[np.ndarray, " run"]


class Checkpoints:
    """Each block keeps its latest two, so that one damaged file does not lose it all."""

    def __init__(self, run_folder: Path) -> None:
        self._folder = run_folder / CHECKPOINT

    def save(self, block: int, runs: RunNames, iteration: int, tree: PyTree) -> None:
        self._write(self._path(block, iteration), runs, _raw_arrays(tree), iteration=iteration)
        self._drop(block, keep=2)

    def latest_iteration(self, block: int) -> int:
        return max(self._iterations(block), default=0)

    def check(self, block: int, runs: RunNames) -> None:
        """Name a damaged checkpoint now, and not when its block's turn comes."""
        if iteration := self.latest_iteration(block):
            self._read(self._path(block, iteration), runs, keep=False)

    def latest(self, block: int, runs: RunNames, like: PyTree) -> tuple[int, PyTree] | None:
        """The iteration and content of a block's latest checkpoint, if it has one.

        A curve that it lacks is taken from `like`.
        """
        if not (iteration := self.latest_iteration(block)):
            return None
        path = self._path(block, iteration)
        arrays, manifest = self._read(path, runs)
        arrays = leaves_by_path({"curves": like["curves"]}) | arrays
        if mismatch := shape_mismatch(arrays, jax.eval_shape(_raw_arrays, like)):
            raise InputError(f"{path} does not fit the agent, whose code has changed: {mismatch}.")
        leaves = [
            jax.random.wrap_key_data(arrays[name], impl=jax.random.key_impl(leaf))
            if is_key(leaf)
            else arrays[name]
            for name, leaf in leaves_by_path(like).items()
        ]
        return manifest["iteration"], jax.tree.unflatten(jax.tree.structure(like), leaves)

    def save_finished(self, block: int, runs: RunNames, finished: Finished) -> None:
        self._write(self._path(block), runs, leaves_by_path(finished), metrics=[*finished.metrics])
        self._drop(block, keep=0)

    def is_finished(self, block: int) -> bool:
        return self._path(block).exists()

    def finished(self, block: int, runs: RunNames) -> Finished:
        arrays, manifest = self._read(self._path(block), runs)
        metrics = {name: arrays[f"metrics/{name}"] for name in manifest["metrics"]}
        return Finished(metrics, arrays["finite"], arrays["eval_return"])

    def _path(self, block: int, iteration: int | None = None) -> Path:
        stage = "finished" if iteration is None else f"iteration{iteration}"
        return self._folder / f"block{block}-{stage}.safetensors"

    def _iterations(self, block: int) -> list[int]:
        paths = self._folder.glob(f"block{block}-iteration*.safetensors")
        matches = (re.fullmatch(r"block\d+-iteration(\d+)", path.stem) for path in paths)
        return sorted((int(match[1]) for match in matches if match), reverse=True)

    def _drop(self, block: int, keep: int) -> None:
        for iteration in self._iterations(block)[keep:]:
            self._path(block, iteration).unlink()

    def _write(self, path: Path, runs: RunNames, arrays: dict[str, Any], **facts: Any) -> None:
        write_arrays(path, arrays, {"kind": "checkpoint", "format": FORMAT, "runs": runs, **facts})

    def _read(
        self, path: Path, runs: RunNames, *, keep: bool = True
    ) -> tuple[dict[str, Any], dict[str, Any]]:
        remedy = "Delete it, and those runs go on from the checkpoint before it, or start again."
        arrays, manifest = read_arrays(path, "checkpoint", FORMAT, remedy, keep=keep)
        if manifest["runs"] != list(map(list, runs)):
            raise damaged(path, "it holds other runs than its name says", remedy)
        return arrays, manifest


def _raw_arrays(tree: PyTree) -> dict[str, Any]:
    leaves = leaves_by_path(tree)
    return {name: jax.random.key_data(x) if is_key(x) else x for name, x in leaves.items()}
