"""Read a run folder, finished or not."""

import functools
import inspect
import logging
import os
import re
import zlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import Shaped

from eqxrl.agent import AbstractAgent
from eqxrl.errors import InputError
from eqxrl.policy import Policy
from eqxrl.results import EVAL_INFO, EVAL_RETURN, FIRST_METRICS, Run, Runs, continued
from eqxrl.settings import without_brackets
from eqxrl.storage import migrations
from eqxrl.storage.checkpoints import (
    CHECKPOINT,
    Checkpoints,
    KeptStates,
    RunNames,
    checksum_of,
    list_snapshots,
    read_start,
    snapshot_path,
    state_path,
)
from eqxrl.storage.extensions import EXTENSION
from eqxrl.storage.files import damaged
from eqxrl.storage.metrics import Curves, read_metrics
from eqxrl.storage.records import (
    COMMITTED,
    PLAN,
    SUMMARY,
    WINNER,
    configs_of,
    has_record,
    located,
    read_record,
    read_summary,
    recipe_of,
)
from eqxrl.storage.run_folder import METRICS, policy_path, read_policy
from eqxrl.training.metrics import metrics_of, point_ends

AgentFor = AbstractAgent | Callable[[dict[str, Any]], Any]
_PolicyReaders = dict[tuple[int, int], Callable[[Any], Policy]]
"""By config and seed of an unfinished run: a function from `like` to its policy so far."""

ORIGINS = "__origins__"
"""Among the leaves of a warm start whose sources were warm starts too: the origin of each."""

_MOST_ATTEMPTS = 20


def load_runs(folder: str | os.PathLike[str], *, like: AgentFor | None = None) -> Runs:
    """Load a run folder that `run(..., out=folder)` or the command line wrote.

    ```python
    runs = eqxrl.load_runs("runs/first")
    policy = runs[0, 0].policy  # the first config's first seed

    # Files hold no code, so the policies of your own network need the agent.
    runs = eqxrl.load_runs("runs/own", like=eqxrl.PPO("CartPole-v1", network=MyNetwork))
    ```

    The folder may still be training. A run with steps left has the status `unfinished`, and the
    curves and policy of its last checkpoint.

    Args:
        folder: A run folder.
        like: The agent that trained, if it had your own network. If a sweep changed the network,
            pass a function that takes a run's settings and returns its agent. Curves and scores
            load without `like`.
    """
    folder = Path(folder)
    runs = read_runs(folder, like)
    if (folder / EXTENSION / PLAN).exists():
        logging.getLogger("eqxrl").warning(
            f"{folder} is read as it was before its extension, which has not finished. To see "
            f"the extension so far, load {folder / EXTENSION}."
        )
    return runs


def read_runs(folder: Path, like: AgentFor | None = None) -> Runs:
    """A job may replace files between two reads, so a fault counts only where none has changed."""
    for _ in range(_MOST_ATTEMPTS):
        before = _last_changes(folder)
        try:
            return _read_runs(folder, like)
        except InputError:
            if _last_changes(folder) == before:
                raise
    return _read_runs(folder, like)


def _last_changes(folder: Path) -> list[Any]:
    changes = []
    for part in (folder, folder / CHECKPOINT, folder / COMMITTED):
        try:
            changes.append((part.stat().st_mtime_ns, sorted(part.iterdir())))
        except OSError:
            changes.append(None)
    return changes


def _read_runs(folder: Path, like: AgentFor | None) -> Runs:
    if located(folder, SUMMARY).exists():
        summary = read_summary(folder)
        curves, so_far = read_metrics(located(folder, METRICS), summary), {}
    else:
        plan = read_record(folder)
        earlier = read_runs(_extended_by(folder)) if plan["extends"] else None
        summary, curves, so_far = _read_unfinished(folder, plan, earlier)
        if located(folder, SUMMARY).exists():  # just finished, and its checkpoints may have gone
            return _read_runs(folder, like)
    pairs = zip(summary["runs"], curves, strict=True)
    seeds = list(dict.fromkeys(entry["seed"] for entry in summary["runs"]))
    origins = _read_origins(folder, seeds) if summary["settings"].get("start_from") else {}
    entries = [
        _read_run(folder, summary, x, own, like, origins.get(x["seed"]), so_far) for x, own in pairs
    ]
    runs = Runs(summary["agent"], summary["configs"], entries)
    runs.winner = read_runs(folder / WINNER, like) if summary["winner"] else None
    return runs


def _extended_by(folder: Path) -> Path:
    folder = folder.resolve()
    extension = folder.parent if folder.name == WINNER else folder
    if not extension.name.startswith(EXTENSION):
        raise InputError(
            f"{folder} extends another run. Move it back into that run's folder, as {EXTENSION}/."
        )
    return folder.parents[1] / WINNER if folder.name == WINNER else folder.parent


def _read_run(
    folder: Path,
    summary: dict[str, Any],
    entry: dict[str, Any],
    curves: Curves,
    like: AgentFor | None,
    origin: int | None,
    so_far: _PolicyReaders,
) -> Run:
    def agent() -> Any:
        return like(entry["settings"]) if inspect.isroutine(like) else like

    def get_policy(path: str, checksum: str | None) -> Policy:
        return read_policy(located(folder, path), checksum, agent())

    def final() -> Policy:
        """If the run has been extended since it was read, this policy has become a snapshot."""
        path, checksum = entry["policy"], entry["policy_checksum"]
        snapshot = snapshot_path(*run, str(entry["steps"]))
        now, kept = (checksum_of(located(folder, name)) for name in (path, snapshot))
        if now != checksum and kept == checksum:
            path = snapshot
        return get_policy(path, checksum)

    run = entry["config"], entry["seed"]
    checkpointed = (lambda: so_far[run](agent())) if run in so_far else None
    state = functools.partial(KeptStates(folder, summary["id"]).part, run)
    on_the_way = {
        label: functools.partial(get_policy, snapshot_path(*run, label), checksum)
        for label, checksum in entry["snapshots"].items()
    }
    return Run(
        *run,
        entry["settings"],
        entry["status"],
        entry["eval_return"],
        curves["step"],
        {name: curve for name, curve in curves.items() if name != "step"},
        checkpointed if entry["policy"] is None else final,
        entry["error"],
        recipe_of(summary, entry["config"]),
        entry["eval_mishaps"],
        _get_state=state if located(folder, state_path(*run)).exists() else None,
        _on_the_way=on_the_way,
        best_eval_return=entry["best_eval_return"],
        eval_info=entry["eval_info"],
        eval_greedy=summary["settings"].get("eval_greedy", True),
        eval_env=without_brackets(summary["settings"].get("eval_env", "")) or None,
        eval_env_params=summary["settings"].get("eval_env_params", {}),
        _env_label=entry["env_label"],
        _eval_env_label=entry["eval_env_label"],
        _num_rewards_summed=entry.get("num_rewards_summed"),
        _env_param_hashes=entry["env_param_hashes"],
        _eval_env_param_hashes=entry["eval_env_param_hashes"],
        _origin=origin,
    )


def _read_unfinished(
    folder: Path, plan: dict[str, Any], earlier: Runs | None
) -> tuple[dict[str, Any], list[Curves], _PolicyReaders]:
    """A summary and curves, from the plan and checkpoints. `earlier` is what the folder extends."""
    reader = _CheckpointReader(folder, plan, earlier)
    for block in _blocks(folder):
        reader.read_block(block)
    summary = plan | {
        "agent": plan["settings"]["agent"],
        "configs": [each["config"] for each in reader.planned],
        "winner": WINNER if has_record(folder / WINNER) else None,
        "runs": list(reader.entries.values()),
    }
    return summary, list(reader.curves.values()), reader.policies


def _blocks(folder: Path) -> list[str]:
    """Those with a checkpoint. The halves of one that failed come after it, and are further on."""
    names = (path.name for path in (folder / CHECKPOINT).glob("block*.safetensors"))
    matches = (re.match(r"block(\d+[ab]*)-", name) for name in names)
    return sorted({match[1] for match in matches if match})


class _CheckpointReader:
    def __init__(self, folder: Path, plan: dict[str, Any], earlier: Runs | None) -> None:
        self._folder, self._settings = folder, plan["settings"]
        self._earlier = {(run.config, run.seed): run for run in earlier or ()}
        self._store = Checkpoints(folder, plan)
        configs = configs_of(self._settings.get("sweep")) or [{}]
        self.planned = migrations.planned_configs(folder, plan, configs)
        self.entries: dict[tuple[int, int], dict[str, Any]] = {}
        self.curves: dict[tuple[int, int], Curves] = {}
        self.policies: _PolicyReaders = {}
        snapshots = list_snapshots(folder)
        for config, planned in enumerate(self.planned):
            for seed in _seeds(folder, self._settings):
                self.entries[config, seed] = {
                    "config": config,
                    "seed": seed,
                    "settings": planned["settings"],
                    "env_param_hashes": planned["env_param_hashes"],
                    "eval_env_param_hashes": planned["eval_env_param_hashes"],
                    "status": "unfinished",
                    "eval_info": {},
                    "eval_mishaps": {},
                    **dict.fromkeys(["steps", "error", "eval_return", "best_eval_return"]),
                    **dict.fromkeys(["policy", "policy_checksum", "env_label", "eval_env_label"]),
                    "snapshots": snapshots.get((config, seed), {}),
                }
                no_points = dict.fromkeys(FIRST_METRICS, np.zeros(0, np.float32))
                self._add_curves((config, seed), no_points, 0)

    def read_block(self, block: str) -> None:
        if self._store.is_finished(block):
            return self._read_finished(block)
        arrays, manifest = self._store.curves(block)
        runs, iteration = list(map(tuple, manifest["runs"])), manifest["iteration"]
        columns: dict[str, dict[str, np.ndarray]] = {}
        for path in (name for name in arrays if name.startswith("curves/")):
            name, _, part = path.removeprefix("curves/").rpartition("/")
            columns.setdefault(name, {})[part] = arrays[path]
        metrics = metrics_of(columns)
        if self._settings.get("eval_points"):
            metrics[EVAL_RETURN] = arrays["eval_returns"]
            metrics |= {name: arrays[name] for name in arrays if name.startswith(EVAL_INFO)}
        metrics |= {x.removeprefix("points/"): arrays[x] for x in arrays if x.startswith("points/")}
        for index, run in self._enumerate(block, runs):
            self._add_curves(run, {name: x[index] for name, x in metrics.items()}, iteration)
        if manifest.get("policy"):  # which earlier formats lack
            self._add_policies(block, runs)
        return None

    def _add_policies(self, block: str, runs: RunNames) -> None:
        """They are read on first use, and by then the block may have gone on, or finished."""
        latest = functools.cache(functools.partial(self._store.policies, block, runs))

        def read(index: int, like: Any) -> Policy:
            if build := latest():
                return build(index, like)
            return read_policy(self._folder / policy_path(*runs[index]), None, like)

        self.policies |= {run: functools.partial(read, index) for index, run in enumerate(runs)}

    def _read_finished(self, block: str) -> None:
        runs = self._store.finished_runs(block)
        finished, checksums = self._store.finished(block, runs)
        for index, run in self._enumerate(block, runs):
            steps = self._steps(run[0], self.planned[run[0]]["iterations"])
            if before := self._earlier.get(run):
                steps = np.concatenate([before.steps, steps[steps > before.steps[-1]]])
            self.curves[run] = {"step": steps} | {x: y[index] for x, y in finished.metrics.items()}
            env = self.entries[run]["settings"]["env"]
            self.entries[run] |= finished.outcome(index, env, int(steps[-1]))._asdict()
            self.entries[run]["policy"] = policy_path(*run)
            self.entries[run]["policy_checksum"] = checksums and checksums[index]

    def _enumerate(self, block: str, runs: RunNames) -> Iterator[tuple[int, tuple[int, int]]]:
        if not set(runs) <= set(self.entries):
            raise InputError(
                f"{self._folder / CHECKPOINT}/block{block}-* holds runs that {PLAN} does not list."
            )
        return enumerate(runs)

    def _add_curves(self, run: tuple[int, int], metrics: Curves, iteration: int) -> None:
        """Only the points that were complete at that iteration."""
        steps = self._steps(run[0], iteration)
        metrics = {name: curve[: len(steps)] for name, curve in metrics.items()}
        if before := self._earlier.get(run):
            steps, metrics = continued(before.steps, before.metrics, steps, metrics)
        self.curves[run] = {"step": steps} | metrics

    def _steps(self, config: int, iteration: int) -> np.ndarray:
        planned = self.planned[config]
        ends = point_ends(planned["iterations"], self._settings["log_points"])
        return ends[ends <= iteration] * planned["steps_per_iteration"]


def _seeds(folder: Path, settings: dict[str, Any]) -> list[int]:
    seeds, first = settings.get("seeds"), settings.get("seed")
    if type(seeds) is int and type(first) is int:
        seeds = list(range(first, first + seeds))
    if not (isinstance(seeds, list) and seeds and all(type(seed) is int for seed in seeds)):
        raise damaged(folder / PLAN, "its settings do not say which seeds it trains")
    return seeds


def origins_of(
    start: dict[str, Shaped[np.ndarray, "source ..."]], seeds: Sequence[int]
) -> dict[int, int]:
    """For each seed, a checksum of the weights that it goes back to. Sources take turns.

    Runs that began from the same weights are no independent samples.
    """
    if ORIGINS in start:
        origins = start[ORIGINS].tolist()
    else:
        rows = zip(*(start[path] for path in sorted(start)), strict=True)
        origins = [zlib.crc32(b"".join(leaf.tobytes() for leaf in row)) for row in rows]
    return {seed: origins[place % len(origins)] for place, seed in enumerate(seeds)}


def _read_origins(folder: Path, seeds: Sequence[int]) -> dict[int, int]:
    """Those of a warm start's folder. With its copy of the sources gone, they may all be one."""
    try:
        return origins_of(read_start(folder), seeds)
    except (InputError, IndexError, ValueError, ZeroDivisionError):
        return dict.fromkeys(seeds, 0)
