"""The last state of each run in a folder, and the leaves that a warm start began with."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import PyTree

from eqxrl.errors import InputError
from eqxrl.storage.checkpoints import Arrays, RunNames, restored, to_stored
from eqxrl.storage.files import FORMAT, make_folder, read_arrays, write_arrays
from eqxrl.storage.migrations import with_replay_positions
from eqxrl.storage.records import located

STATES, START = "states", "start.safetensors"

_REMEDY = "Restore it. Without it the run cannot be extended, but its policy can start a new one."


def state_path(config: int, seed: int) -> str:
    return f"{STATES}/config{config}-seed{seed}.safetensors"


def write_states(folder: Path, run_id: str, runs: RunNames, batch: PyTree) -> None:
    """A file for each run, so that none depends on the block that it was trained in."""
    arrays = {name: np.asarray(x) for name, x in to_stored({"state": batch}).items()}
    make_folder(folder / STATES)
    for lane, run in enumerate(runs):
        manifest = {"kind": "state", "format": FORMAT, "id": run_id, "run": run}
        write_arrays(folder / state_path(*run), {x: arrays[x][lane] for x in arrays}, manifest)


class KeptStates(NamedTuple):
    """The states in the folder of the run with this id."""

    folder: Path
    run_id: str

    def part(self, run: tuple[int, int], wanted: Callable[[str], bool]) -> Arrays:
        """Some leaves by their path in the state. The others, such as replay, are only checked."""
        arrays = self._read(run, lambda name: wanted(name.removeprefix("state/")))
        return {name.removeprefix("state/"): array for name, array in arrays.items()}

    def check(self, run: tuple[int, int]) -> None:
        self._read(run, keep=False)

    def batch(self, runs: RunNames, like: PyTree, env_steps: int) -> PyTree:
        """A state for each lane of `like`, after `env_steps`. Further lanes repeat the runs."""
        lanes, stacked = len(jax.tree.leaves(like)[0]), {}
        for lane, run in enumerate(runs):
            for name, array in self._read(run, keep=True).items():
                if name not in stacked:
                    stacked[name] = np.zeros((lanes, *array.shape), array.dtype)
                stacked[name][lane :: len(runs)] = array
        stacked = with_replay_positions(stacked, {"state": like}, env_steps)
        return restored(self.folder / state_path(*runs[0]), stacked, {"state": like})["state"]

    def _read(self, run: tuple[int, int], keep: bool | Callable[[str], bool]) -> Arrays:
        path = located(self.folder, state_path(*run))
        arrays, manifest = read_arrays(path, "state", FORMAT, _REMEDY, keep=keep)
        if (manifest.get("id"), manifest.get("run")) != (self.run_id, list(run)):
            raise InputError(f"{path} is the state of another run. {_REMEDY}")
        return arrays


def write_start(folder: Path, arrays: dict[str, Any]) -> None:
    write_arrays(folder / START, arrays, {"kind": "start", "format": FORMAT})


def read_start(folder: Path) -> dict[str, np.ndarray]:
    return read_arrays(folder / START, "start", FORMAT, "Delete it to read start_from again.")[0]
