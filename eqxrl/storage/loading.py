"""Read a run folder, finished or not."""

import functools
import inspect
import logging
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from eqxrl.agent import AbstractAgent
from eqxrl.errors import InputError
from eqxrl.policy import Policy
from eqxrl.results import Run, Runs
from eqxrl.storage.checkpoints import CHECKPOINT
from eqxrl.storage.extensions import EXTENSION
from eqxrl.storage.metrics import Curves, read_metrics
from eqxrl.storage.origins import read_origins
from eqxrl.storage.records import COMMITTED, PLAN, SUMMARY, WINNER, located, read_summary, recipe_of
from eqxrl.storage.run_folder import METRICS, read_policy, read_record
from eqxrl.storage.snapshots import checksum_of, snapshot_path
from eqxrl.storage.states import KeptStates, state_path
from eqxrl.storage.unfinished import read_unfinished

AgentFor = AbstractAgent | Callable[[dict[str, Any]], Any]

_MOST_ATTEMPTS = 20


def load_runs(folder: str | os.PathLike[str], *, like: AgentFor | None = None) -> Runs:
    """Read what `run(..., out=folder)` or the command line wrote, or has written so far.

    A run with steps left has the status `unfinished`, and the curves of its last checkpoint.

    Args:
        folder: A run folder.
        like: The agent, if it had your own network, or a function from a run's settings to it.
            Only the policies need it.
    """
    folder = Path(folder)
    runs = read_runs(folder, like)
    if (folder / EXTENSION / PLAN).exists():
        logging.getLogger("eqxrl").warning(
            f"{folder} is read as it was before its extension, which has not finished. That can "
            f"be read as {folder / EXTENSION}."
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
        curves = read_metrics(located(folder, METRICS), summary)
    else:
        plan = read_record(folder)
        earlier = read_runs(_extended_by(folder)) if plan.get("extends") else None
        summary, curves = read_unfinished(folder, plan, earlier)
        if located(folder, SUMMARY).exists():  # just finished, and its checkpoints may have gone
            return _read_runs(folder, like)
    pairs = zip(summary["runs"], curves, strict=True)
    seeds = list(dict.fromkeys(entry["seed"] for entry in summary["runs"]))
    origins = read_origins(folder, seeds) if summary["settings"].get("start_from") else {}
    entries = [_read_run(folder, summary, x, own, like, origins.get(x["seed"])) for x, own in pairs]
    runs = Runs(summary["agent"], summary["configs"], entries)
    runs.winner = read_runs(folder / WINNER, like) if summary["winner"] else None
    return runs


def _extended_by(folder: Path) -> Path:
    folder = folder.resolve()
    extension = folder.parent if folder.name == WINNER else folder
    if not extension.name.startswith(EXTENSION):
        raise InputError(f"{folder} extends another run. Put it back there, as {EXTENSION}/.")
    return folder.parents[1] / WINNER if folder.name == WINNER else folder.parent


def _read_run(
    folder: Path,
    summary: dict[str, Any],
    entry: dict[str, Any],
    curves: Curves,
    like: AgentFor | None,
    origin: int | None,
) -> Run:
    def get_policy(path: str, checksum: str | None) -> Policy:
        agent = like(entry["settings"]) if inspect.isroutine(like) else like
        return read_policy(located(folder, path), checksum, agent)

    def final() -> Policy:
        """If the run has been extended since it was read, this policy has become a snapshot."""
        path, checksum = entry["policy"], entry.get("policy_checksum")
        snapshot = snapshot_path(*run, str(entry.get("steps")))
        now, kept = (checksum_of(located(folder, name)) for name in (path, snapshot))
        if now != checksum and kept == checksum:
            path = snapshot
        return get_policy(path, checksum)

    run = entry["config"], entry["seed"]
    state = functools.partial(KeptStates(folder, summary.get("id", "")).part, run)
    on_the_way = {
        label: functools.partial(get_policy, snapshot_path(*run, label), checksum)
        for label, checksum in entry.get("snapshots", {}).items()
    }
    return Run(
        *run,
        entry["settings"],
        entry["status"],
        entry["eval_return"],
        curves["step"],
        {name: curve for name, curve in curves.items() if name != "step"},
        None if entry["policy"] is None else final,
        entry.get("error"),
        recipe_of(summary, entry["config"]),
        entry.get("eval_mishaps", {}),
        _get_state=state if located(folder, state_path(*run)).exists() else None,
        _on_the_way=on_the_way,
        best_eval_return=entry.get("best_eval_return"),
        eval_env=summary["settings"].get("eval_env"),
        eval_env_params=summary["settings"].get("eval_env_params", {}),
        _env_label=entry.get("env_label"),
        _eval_env_label=entry.get("eval_env_label"),
        _hidden_params=entry.get("hidden_params", {}),
        _hidden_eval_params=entry.get("hidden_eval_params", {}),
        _origin=origin,
    )
