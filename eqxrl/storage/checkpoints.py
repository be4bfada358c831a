"""The checkpoints of a run's blocks. The format is described in docs/formats.md."""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import safetensors
from jaxtyping import Bool, Float, Int, PyTree, Shaped

from eqxrl.blocks.learner import Learner
from eqxrl.blocks.rollout import EnvBatch
from eqxrl.envs.guard import describe_invalid, is_hopeless
from eqxrl.errors import InputError
from eqxrl.results import BEST, INVALID, Status
from eqxrl.settings import plain
from eqxrl.storage.files import FORMAT, damaged, read_arrays, stored_checksum, write_arrays
from eqxrl.storage.home import Home
from eqxrl.storage.migrations import with_replay_positions
from eqxrl.trees import is_key, leaves_by_path, nodes_by_path, shape_mismatch

CHECKPOINT = "checkpoint"

RunNames = list[tuple[int, int]]


class Outcome(NamedTuple):
    """How one run ended, as in `Run`."""

    status: Status
    eval_return: float | None
    error: str | None
    eval_mishaps: dict[str, int]
    best_eval_return: float | None


class Finished(NamedTuple):
    """All that is kept of a finished block, beside its policies."""

    metrics: dict[str, Shaped[np.ndarray, "run point"]]
    finite: Bool[np.ndarray, " run"]
    eval_return: Float[np.ndarray, " run"]
    eval_mishaps: dict[str, Int[np.ndarray, " run"]]
    best_eval_return: Float[np.ndarray, " run"] | None = None

    def outcome(self, lane: int, env: str, steps: int) -> Outcome:
        score, invalid = self.eval_return[lane], self.metrics[INVALID][lane].sum()
        error = describe_invalid(env, invalid, steps) if is_hopeless(invalid, steps) else None
        status = "failed" if error else "finished" if self.finite[lane] else "diverged"
        counts = {kind: int(each[lane]) for kind, each in sorted(self.eval_mishaps.items())}
        mishaps = counts if any(counts[kind] for kind in counts if kind != "episodes") else {}
        best = math.nan if self.best_eval_return is None else self.best_eval_return[lane]
        score, best = (plain(each) if math.isfinite(each) else None for each in (score, best))
        return Outcome(status, score, error, mishaps, best)


class Checkpoints:
    """Each block keeps its latest two, so that one damaged file does not lose it all.

    Args:
        begun_in: The format that the run began in. Checkpoints of format 1 do not name their run.
    """

    def __init__(self, home: Home, begun_in: int = FORMAT) -> None:
        self._home, self._begun_in = home, begun_in

    def save(self, block: str, runs: RunNames, iteration: int, tree: PyTree) -> None:
        self._write(block, runs, to_stored(tree), iteration=iteration)

    def latest_iteration(self, block: str) -> int:
        return max(_iterations(self._home.path, block), default=0)

    def shared_iteration(self, blocks: Iterable[str]) -> int:
        """The latest at which each of these blocks has a checkpoint, or 0."""
        found = [set(_iterations(self._home.path, block)) for block in blocks]
        return max(set.intersection(*found), default=0) if found else 0

    def forget_after(self, block: str, iteration: int) -> None:
        for later in (x for x in _iterations(self._home.path, block) if x > iteration):
            _path(self._home.path, block, later).unlink()

    def check(self, block: str, runs: RunNames) -> None:
        """Name a damaged checkpoint now, and not when its block's turn comes."""
        if iteration := self.latest_iteration(block):
            self._read(_path(self._home.path, block, iteration), runs, keep=False)

    def latest(
        self, block: str, runs: RunNames, like: PyTree, steps_per_iteration: int
    ) -> tuple[int, PyTree] | None:
        """The iteration and content of a block's latest checkpoint, if it has one.

        A curve that it lacks is taken from `like`.
        """
        if not (iteration := self.latest_iteration(block)):
            return None
        path = _path(self._home.path, block, iteration)
        arrays, manifest = self._read(path, runs)
        arrays = with_replay_positions(arrays, like, manifest["iteration"] * steps_per_iteration)
        return manifest["iteration"], restored(path, arrays, like, manifest["format"])

    def curves(self, block: str) -> tuple[RunNames, int, dict[str, np.ndarray]]:
        """The runs, iteration and curves of a block's latest checkpoint, without its state."""
        path = _path(self._home.path, block, self.latest_iteration(block))
        arrays, manifest = self._read(
            path, None, keep=lambda x: not x.startswith(("state", "best"))
        )
        return list(map(tuple, manifest["runs"])), manifest["iteration"], arrays

    def save_finished(
        self, block: str, runs: RunNames, finished: Finished, policies: list[str]
    ) -> None:
        """`policies` are the checksums of the block's policy files."""
        arrays = leaves_by_path(finished)
        self._write(block, runs, arrays, metrics=[*finished.metrics], policies=policies)

    def is_finished(self, block: str) -> bool:
        return _path(self._home.path, block).exists()

    def finished_runs(self, block: str) -> RunNames:
        _, manifest = self._read(_path(self._home.path, block), None, keep=False)
        return list(map(tuple, manifest["runs"]))

    def finished(self, block: str, runs: RunNames) -> tuple[Finished, list[str] | None]:
        """With the checksums of its policies, which format 1 lacks."""
        arrays, manifest = self._read(_path(self._home.path, block), runs)
        metrics = {name: arrays[f"metrics/{name}"] for name in manifest["metrics"]}
        metrics.setdefault(INVALID, np.zeros_like(metrics["episodes"]))  # which format 1 lacks
        names = [name for name in arrays if name.startswith("eval_mishaps/")]
        mishaps = {name.partition("/")[2]: arrays[name] for name in names}
        best = arrays.get("best_eval_return")
        finished = Finished(metrics, arrays["finite"], arrays["eval_return"], mishaps, best)
        return finished, manifest.get("policies")

    def _write(self, block: str, runs: RunNames, arrays: dict[str, Any], **facts: Any) -> None:
        manifest = {"kind": "checkpoint", "format": FORMAT, "id": self._home.run_id, "runs": runs}
        iteration = facts.get("iteration")

        def write(folder: Path) -> None:
            write_arrays(_path(folder, block, iteration), arrays, manifest | facts)
            for older in _iterations(folder, block)[0 if iteration is None else 2 :]:
                _path(folder, block, older).unlink()

        self._home.write(write)

    def _read(
        self, path: Path, runs: RunNames | None, *, keep: bool | Callable[[str], bool] = True
    ) -> tuple[dict[str, Any], dict[str, Any]]:
        remedy = "Delete it, and those runs go on from the checkpoint before it, or start again."
        arrays, manifest = read_arrays(path, "checkpoint", FORMAT, remedy, keep=keep)
        has_no_id = manifest["format"] == self._begun_in == 1
        if not has_no_id and manifest.get("id") != self._home.run_id:
            raise InputError(f"{path} is a checkpoint of another run. {remedy}")
        if runs is not None and manifest["runs"] != list(map(list, runs)):
            raise damaged(path, "it holds other runs than its name says", remedy)
        if path.stem.endswith("finished") == ("iteration" in manifest):
            raise damaged(path, "it holds another stage of training than its name says", remedy)
        return arrays, manifest


def restored(path: Path, arrays: dict[str, Any], like: PyTree, file_format: int = FORMAT) -> PyTree:
    """The arrays of a file as a tree. Curves, and what earlier versions lack, default to `like`."""
    optional = {name: like[name] for name in ("curves", "eval_partial", "best") if name in like}
    arrays = leaves_by_path(optional) | from_stored(arrays, like)
    expected = jax.eval_shape(raw_arrays, like)
    if file_format == 1:  # its transitions have no such flag
        flags = {name: x for name, x in expected.items() if name.endswith("/invalid")}
        arrays = {name: np.zeros(x.shape, x.dtype) for name, x in flags.items()} | arrays
    if mismatch := shape_mismatch(arrays, expected) or _convert(arrays, like):
        raise InputError(f"{path} does not fit the agent, whose code has changed: {mismatch}.")
    return from_raw(arrays, like)


def from_raw(arrays: dict[str, Any], like: PyTree) -> PyTree:
    """Undo `raw_arrays`. `like` may hold only shapes."""
    leaves = []
    for name, leaf in leaves_by_path(like).items():
        if jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key):
            impl = jax.random.key_impl(jnp.zeros((), leaf.dtype))
            leaves.append(jax.random.wrap_key_data(jnp.asarray(arrays[name]), impl=impl))
        else:
            leaves.append(arrays[name])
    return jax.tree.unflatten(jax.tree.structure(like), leaves)


def _path(folder: Path, block: str, iteration: int | None = None) -> Path:
    stage = "finished" if iteration is None else f"iteration{iteration}"
    return folder / CHECKPOINT / f"block{block}-{stage}.safetensors"


def _iterations(folder: Path, block: str) -> list[int]:
    paths = (folder / CHECKPOINT).glob(f"block{block}-iteration*.safetensors")
    matches = (re.fullmatch(r"block\w+-iteration(\d+)", path.stem) for path in paths)
    return sorted((int(match[1]) for match in matches if match), reverse=True)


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


# MERGED
# Convert between a state as it is stored, and as it is laid out for speed.
#
# A small network's optimiser keeps each of its moments as one vector, in the order of the network's
# fields, and only an env with large starts has a pool of them. A file must depend on neither
# choice, so it holds an array for each weight, by name, and a pool is taken or left.

Arrays = dict[str, Any]

# Format 1 stored the vectors as they were. Its networks had their fields in this order.
_FORMAT_1_FIELDS = (
    *("actor_torso", "torso", "encoder", "cell", "actor", "critic_torso", "critic", "head"),
    *("actions", "filters", "norm", "rest", "layers", "norms", "from_input", "from_memory"),
    *("decay", "frequency", "log_step", "into_state", "from_state", "passthrough", "gate"),
    *("weight", "bias", "scale", "shift"),
)


def raw_arrays(tree: PyTree) -> Arrays:
    leaves = leaves_by_path(tree)
    return {name: jax.random.key_data(x) if is_key(x) else x for name, x in leaves.items()}


def to_stored(tree: PyTree) -> Arrays:
    arrays = raw_arrays(tree)
    for path, learner in nodes_by_path(tree, Learner).items():
        arrays = _parted(arrays, path, leaves_by_path(learner.weights()))
    unstored = _env_marks(tree)
    return {name: array for name, array in arrays.items() if name not in unstored}


def from_stored(arrays: Arrays, like: PyTree) -> Arrays:
    """The arrays in the layout of `like`, a fresh state. What does not fit is left as it is."""
    wanted = leaves_by_path(like)
    for path, learner in nodes_by_path(like, Learner).items():
        arrays = _parted(arrays, path, dict(_in_format_1_order(learner.weights())))
        weights = leaves_by_path(learner.weights())
        for name in _vectors(wanted, path, weights):
            arrays = _joined(arrays, name, wanted[name].shape[:-1], weights)
    for path, envs in nodes_by_path(like, EnvBatch).items():
        pool = f"{path}/pool/"
        if envs.pool is None:
            arrays = {name: x for name, x in arrays.items() if not name.startswith(pool)}
        elif not any(name.startswith(pool) for name in arrays):
            arrays = arrays | {pool + name: x for name, x in raw_arrays(envs.pool).items()}
    return arrays | _env_marks(like)


def _env_marks(tree: PyTree) -> Arrays:
    """Only `train` sets them. A folder knows its env by its settings."""
    return {
        _within(path, "_env_marks"): envs._env_marks
        for path, envs in nodes_by_path(tree, EnvBatch).items()
        if envs._env_marks is not None
    }


def _vectors(arrays: Arrays, learner: str, weights: Arrays) -> Iterator[str]:
    """The names of the optimiser's arrays whose last axis runs through all of the weights."""
    endings = tuple(f"/{path}" for path in weights)
    total = sum(weight.size for weight in weights.values())
    for name, array in arrays.items():
        if not f"{name}/".startswith(f"{learner}/optimizer_state/") or name.endswith(endings):
            continue
        lanes = array.shape[:-1]
        shares_lanes = all(weight.shape[: len(lanes)] == lanes for weight in weights.values())
        if lanes and shares_lanes and array.size == total:
            yield name


def _parted(arrays: Arrays, learner: str, weights: Arrays) -> Arrays:
    parted = dict(arrays)
    for name in _vectors(arrays, learner, weights):
        vector, start = np.asarray(parted.pop(name)), 0
        for path, weight in weights.items():
            end = start + math.prod(weight.shape[vector.ndim - 1 :])
            parted[_within(name, path)] = vector[..., start:end].reshape(weight.shape)
            start = end
    return parted


def _joined(arrays: Arrays, name: str, lanes: tuple[int, ...], weights: Arrays) -> Arrays:
    shapes = {_within(name, path): weight.shape for path, weight in weights.items()}
    if any(part not in arrays or arrays[part].shape != shapes[part] for part in shapes):
        return arrays
    vector = np.concatenate([arrays[part].reshape(*lanes, -1) for part in shapes], axis=-1)
    return {other: x for other, x in arrays.items() if other not in shapes} | {name: vector}


def _within(name: str, path: str) -> str:
    """Weights that are one bare array have no path."""
    return f"{name}/{path}".strip("/")


def _in_format_1_order(node: PyTree, path: str = "") -> Iterator[tuple[str, Any]]:
    """The leaves by path. Only today's order is known of a class that is not eqxrl's."""
    if jax.tree_util.all_leaves([node]):
        yield path, node
        return
    children = leaves_by_path(node, lambda child: child is not node)
    names = list(children)
    if type(node).__module__.startswith("eqxrl."):
        places = {field: place for place, field in enumerate(_FORMAT_1_FIELDS)}
        names.sort(key=lambda name: places.get(name, len(places)))
    for name in names:
        yield from _in_format_1_order(children[name], _within(path, name))


# MERGED
# The policies that a run keeps on its way.

SNAPSHOTS = "snapshots"

Listing = dict[tuple[int, int], dict[str, str]]
"""By config and seed: each snapshot's label, which is its step or `best`, and its checksum."""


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
