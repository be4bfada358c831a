"""The states in a run folder: checkpoints, kept last states, and the leaves of a warm start.

Snapshots of policies are listed here too. docs/formats.md has the overview. In detail:

- `checkpoint/plan.json` has the summary's `format`, `id`, `built_in`, `recipe`, `settings`,
  `fields`, `output`, `extends`, `extended_from`, `block_widths`, `versions` and `devices`. Under
  `planned` is each config with its `settings`, `iterations` and `steps_per_iteration`.
- `blockN-iterationK` has `state/...`, `curves/NAME/means` and `counts`, `eval_returns`,
  `eval_partial` and `policy/...`, each with a row per run. `eval_points` adds `eval_info/NAME` and
  `best/`, and `pbt_rounds` adds `points/`. The manifest has the `kind` `checkpoint`, the plan's
  `id`, the block's `runs`, and the policies' manifest under `policy`.
- `blockN-finished` has `metrics/NAME`, `finite`, `eval_return`, `eval_info/NAME`,
  `eval_mishaps/KIND` and any `best_eval_return`. Its manifest has the checksums of its `policies`.
- A block of several configs that fails is split into `blockNa` and `blockNb`.
- `states/configC-seedS` has one run's `state/...`, with no axis of rows. Its `kind` is `state`, its
  `id` is the summary's, and `run` is its config and seed.
- `start.safetensors` has a row for each source, and the `kind` `start`. If the sources were warm
  starts too, `__origins__` has a checksum for each.

No file depends on the number of devices. If a resuming version chooses differently whether an env
has a `pool` of reset states, later episodes start from different random draws.
"""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
import safetensors
from jaxtyping import Bool, Float, Int, PyTree, Shaped

from eqxrl.envs.guard import describe_invalid, too_many_invalid
from eqxrl.errors import InputError
from eqxrl.policy import Policy
from eqxrl.results import BEST, INVALID, Status
from eqxrl.settings import plain
from eqxrl.storage import migrations
from eqxrl.storage.files import (
    FORMAT,
    damaged,
    make_folder,
    read_arrays,
    stored_checksum,
    write_arrays,
)
from eqxrl.storage.layouts import Arrays, from_raw, from_stored, raw_arrays, to_stored
from eqxrl.storage.policies import build_policy, stored_batch
from eqxrl.storage.records import located
from eqxrl.trees import is_key, leaves_by_path, shape_mismatch

CHECKPOINT, SNAPSHOTS = "checkpoint", "snapshots"
STATES, START = "states", "start.safetensors"
_POLICY = "policy/"

RunNames = list[tuple[int, int]]
"""The config and the seed of each run."""

Listing = dict[tuple[int, int], dict[str, str]]
"""By config and seed: each snapshot's label, which is its step or `best`, and its checksum."""


class Outcome(NamedTuple):
    """How one run ended, as in `Run`."""

    status: Status
    eval_return: float | None
    eval_info: dict[str, float]
    error: str | None
    eval_mishaps: dict[str, int]
    best_eval_return: float | None


class Finished(NamedTuple):
    """All that is kept of a finished block, beside its policies."""

    metrics: dict[str, Shaped[np.ndarray, "run point"]]
    finite: Bool[np.ndarray, " run"]
    eval_return: Float[np.ndarray, " run"]
    eval_info: dict[str, Float[np.ndarray, " run"]]
    eval_mishaps: dict[str, Int[np.ndarray, " run"]]
    best_eval_return: Float[np.ndarray, " run"] | None = None

    def outcome(self, index: int, env: str, steps: int) -> Outcome:
        score, invalid = self.eval_return[index], self.metrics[INVALID][index].sum()
        error = describe_invalid(env, invalid, steps) if too_many_invalid(invalid, steps) else None
        status = "failed" if error else "finished" if self.finite[index] else "diverged"
        counts = {kind: int(each[index]) for kind, each in sorted(self.eval_mishaps.items())}
        faults = counts if any(counts[kind] for kind in counts if kind != "episodes") else {}
        best = math.nan if self.best_eval_return is None else self.best_eval_return[index]
        score, best = (plain(each) if math.isfinite(each) else None for each in (score, best))
        means = {name: each[index] for name, each in sorted(self.eval_info.items())}
        info = {name: plain(mean) for name, mean in means.items() if math.isfinite(mean)}
        return Outcome(status, score, info, error, faults, best)


class Checkpoints:
    """Each block keeps its latest two, so that one damaged file does not lose it all.

    Args:
        folder: The run folder.
        plan: The content of its `plan.json`.
        before_write: Raises if the folder is no longer this run's.
    """

    def __init__(
        self, folder: Path, plan: dict[str, Any], before_write: Callable[[], object] = lambda: None
    ) -> None:
        self._folder, self._plan, self._before_write = folder, plan, before_write

    def save(
        self,
        block: str,
        runs: RunNames,
        iteration: int,
        tree: PyTree,
        policies: Policy | None = None,
    ) -> None:
        """The policies are stored too, since only the agent's code could make them of its state."""
        arrays, manifest = ({}, None) if policies is None else stored_batch(policies)
        arrays = to_stored(tree) | {_POLICY + name: array for name, array in arrays.items()}
        self._write(block, runs, arrays, iteration=iteration, policy=manifest)

    def latest_iteration(self, block: str) -> int:
        return max(self._iterations(block), default=0)

    def shared_iteration(self, blocks: Iterable[str]) -> int:
        """The latest at which each of these blocks has a checkpoint, or 0."""
        found = [set(self._iterations(block)) for block in blocks]
        return max(set.intersection(*found), default=0) if found else 0

    def forget_after(self, block: str, iteration: int) -> None:
        self._before_write()
        for later in (x for x in self._iterations(block) if x > iteration):
            self._path(block, later).unlink()

    def check(self, block: str, runs: RunNames) -> None:
        """Name a damaged checkpoint now, and not when its block's turn comes."""
        if iteration := self.latest_iteration(block):
            self._read(self._path(block, iteration), runs, keep=False)

    def latest(
        self, block: str, runs: RunNames, like: PyTree, steps_per_iteration: int
    ) -> tuple[int, PyTree] | None:
        """The iteration and content of a block's latest checkpoint, if it has one.

        A curve that it lacks is taken from `like`.
        """
        if not (iteration := self.latest_iteration(block)):
            return None
        path = self._path(block, iteration)
        arrays, manifest = self._read(path, runs, keep=lambda name: not name.startswith(_POLICY))
        env_steps = manifest["iteration"] * steps_per_iteration
        arrays = migrations.upgrade_state(arrays, like, manifest["format"], env_steps)
        curves = leaves_by_path({name: like.get(name) for name in ("curves", "eval_info")})
        return manifest["iteration"], _restored(path, curves | arrays, like)

    def curves(self, block: str) -> tuple[Arrays, dict[str, Any]]:
        """The curves and the manifest of a block's latest checkpoint."""
        path = self._path(block, self.latest_iteration(block))
        return self._read(path, None, keep=lambda x: not x.startswith(("state", "best", _POLICY)))

    def policies(self, block: str, runs: RunNames) -> Callable[[int, Any], Policy] | None:
        """A function from an index in `runs`, and `like`, to a policy of the latest checkpoint."""
        if not (iteration := self.latest_iteration(block)):
            return None
        path = self._path(block, iteration)
        arrays, manifest = self._read(path, runs, keep=lambda name: name.startswith(_POLICY))

        def build(index: int, like: Any) -> Policy:
            own = {name: array[index] for name, array in _under(_POLICY, arrays).items()}
            return build_policy(path, own, manifest["policy"], like)

        return build

    def save_finished(
        self, block: str, runs: RunNames, finished: Finished, policies: list[str]
    ) -> None:
        """`policies` are the checksums of the block's policy files."""
        arrays = leaves_by_path(finished)
        self._write(block, runs, arrays, metrics=[*finished.metrics], policies=policies)

    def is_finished(self, block: str) -> bool:
        return self._path(block).exists()

    def finished_runs(self, block: str) -> RunNames:
        _, manifest = self._read(self._path(block), None, keep=False)
        return list(map(tuple, manifest["runs"]))

    def finished(self, block: str, runs: RunNames) -> tuple[Finished, list[str] | None]:
        """With the checksums of its policies, where they are known."""
        arrays, manifest = self._read(self._path(block), runs)
        metrics = {name: arrays[f"metrics/{name}"] for name in manifest["metrics"]}
        metrics = migrations.upgrade_metrics(metrics)
        info, faults = _under("eval_info/", arrays), _under("eval_mishaps/", arrays)
        best = arrays.get("best_eval_return")
        finished = Finished(metrics, arrays["finite"], arrays["eval_return"], info, faults, best)
        return finished, manifest["policies"]

    def _write(self, block: str, runs: RunNames, arrays: dict[str, Any], **facts: Any) -> None:
        manifest = {"kind": "checkpoint", "format": FORMAT, "id": self._plan["id"], "runs": runs}
        iteration = facts.get("iteration")
        self._before_write()
        write_arrays(self._path(block, iteration), arrays, manifest | facts)
        for older in self._iterations(block)[0 if iteration is None else 2 :]:
            self._path(block, older).unlink()

    def _read(
        self, path: Path, runs: RunNames | None, *, keep: bool | Callable[[str], bool] = True
    ) -> tuple[dict[str, Any], dict[str, Any]]:
        remedy = "Delete it, and those runs resume from the checkpoint before it, or start again."
        arrays, manifest = read_arrays(path, "checkpoint", FORMAT, remedy, keep=keep)
        manifest = migrations.upgrade_checkpoint(manifest, self._plan["id"], self._plan["format"])
        if manifest.get("id") != self._plan["id"]:
            raise InputError(f"{path} is a checkpoint of another run. {remedy}")
        if runs is not None and manifest["runs"] != list(map(list, runs)):
            raise damaged(path, "its runs do not match its file name", remedy)
        if path.stem.endswith("finished") == ("iteration" in manifest):
            raise damaged(path, "its stage of training does not match its file name", remedy)
        return arrays, manifest

    def _path(self, block: str, iteration: int | None = None) -> Path:
        stage = "finished" if iteration is None else f"iteration{iteration}"
        return self._folder / CHECKPOINT / f"block{block}-{stage}.safetensors"

    def _iterations(self, block: str) -> list[int]:
        """The latest first."""
        paths = (self._folder / CHECKPOINT).glob(f"block{block}-iteration*.safetensors")
        matches = (re.fullmatch(r"block\w+-iteration(\d+)", path.stem) for path in paths)
        return sorted((int(match[1]) for match in matches if match), reverse=True)


def snapshot_path(config: int, seed: int, label: str) -> str:
    stage = label if label == BEST else f"step{label}"
    return f"{SNAPSHOTS}/config{config}-seed{seed}-{stage}.safetensors"


def list_snapshots(folder: Path) -> Listing:
    listing: Listing = defaultdict(dict)
    for path in sorted((folder / SNAPSHOTS).glob("config*.safetensors")):
        if found := re.fullmatch(rf"config(\d+)-seed(\d+)-(?:step(\d+)|{BEST})", path.stem):
            listing[int(found[1]), int(found[2])][found[3] or BEST] = checksum_of(path)
    return dict(listing)


def checksum_of(path: Path) -> str:
    """A damaged snapshot must not cost a run its results. It is named when it is read."""
    try:
        return stored_checksum(path)
    except (safetensors.SafetensorError, KeyError, OSError, TypeError):
        return "unreadable"


def state_path(config: int, seed: int) -> str:
    return f"{STATES}/config{config}-seed{seed}.safetensors"


def write_states(folder: Callable[[], Path], run_id: str, runs: RunNames, batch: PyTree) -> None:
    """A file for each run, so that none depends on the block that it was trained in."""
    arrays = {name: np.asarray(x) for name, x in to_stored({"state": batch}).items()}
    make_folder(folder() / STATES)
    for index, run in enumerate(runs):
        manifest = {"kind": "state", "format": FORMAT, "id": run_id, "run": run}
        write_arrays(folder() / state_path(*run), {x: arrays[x][index] for x in arrays}, manifest)


class KeptStates(NamedTuple):
    """The states in the folder of the run with this id."""

    folder: Path
    run_id: str

    def part(self, run: tuple[int, int], wanted: Callable[[str], bool]) -> Arrays:
        """Some leaves by their path in the state. The others, such as replay, are only checked."""
        arrays, _ = self._read(run, lambda name: wanted(name.removeprefix("state/")))
        return _under("state/", arrays)

    def check(self, run: tuple[int, int]) -> None:
        self._read(run, keep=False)

    def batch(self, runs: RunNames, like: PyTree, env_steps: int) -> PyTree:
        """A batch of states such as `like`, after `env_steps`. Further rows repeat the runs."""
        width, stacked, file_format = len(jax.tree.leaves(like)[0]), {}, FORMAT
        for index, run in enumerate(runs):
            arrays, file_format = self._read(run, keep=True)
            while arrays:  # each is freed once it is copied
                name, array = arrays.popitem()
                if name not in stacked:
                    stacked[name] = np.zeros((width, *array.shape), array.dtype)
                stacked[name][index :: len(runs)] = array
        stacked = migrations.upgrade_state(stacked, {"state": like}, file_format, env_steps)
        return _restored(self.folder / state_path(*runs[0]), stacked, {"state": like})["state"]

    def _read(self, run: tuple[int, int], keep: bool | Callable[[str], bool]) -> tuple[Arrays, int]:
        """With the file's format."""
        remedy = (
            "Restore it. Without it the run cannot be extended, but its policy can start a new one."
        )
        path = located(self.folder, state_path(*run))
        arrays, manifest = read_arrays(path, "state", FORMAT, remedy, keep=keep)
        if (manifest.get("id"), manifest.get("run")) != (self.run_id, list(run)):
            raise InputError(f"{path} is the state of another run. {remedy}")
        return arrays, manifest["format"]


def write_start(folder: Path, arrays: dict[str, Any]) -> None:
    write_arrays(folder / START, arrays, {"kind": "start", "format": FORMAT})


def read_start(folder: Path) -> dict[str, np.ndarray]:
    return read_arrays(folder / START, "start", FORMAT, "Delete it to read start_from again.")[0]


def _under(prefix: str, arrays: Arrays) -> Arrays:
    return {x.removeprefix(prefix): array for x, array in arrays.items() if x.startswith(prefix)}


def _restored(path: Path, arrays: Arrays, like: PyTree) -> PyTree:
    """The arrays of the file at `path`, as a tree such as `like`."""
    arrays, expected = from_stored(arrays, like), jax.eval_shape(raw_arrays, like)
    if mismatch := shape_mismatch(arrays, expected) or _convert(arrays, like):
        raise InputError(f"{path} does not fit the agent, whose code has changed: {mismatch}.")
    return from_raw(arrays, like)


def _convert(arrays: dict[str, Any], like: PyTree) -> str | None:
    """Give each array its dtype in `like`, or else words for one whose values would change."""
    for name, leaf in leaves_by_path(like).items():
        stored = arrays[name]
        if not is_key(leaf) and stored.dtype != leaf.dtype:
            with np.errstate(invalid="ignore", over="ignore"):
                arrays[name] = stored.astype(leaf.dtype)
            if not np.array_equal(arrays[name], stored, equal_nan=True):
                return f"{name!r} is {stored.dtype}, not {leaf.dtype}"
    return None
