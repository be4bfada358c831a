"""Run folders. The format is described in docs/formats.md."""

import contextlib
import csv
import functools
import importlib.metadata
import io
import json
import math
import os
import platform
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np
import yaml

from eqxrl.errors import InputError
from eqxrl.results import Run, Runs
from eqxrl.storage.files import check_format, damaged, read_bytes, write_atomically
from eqxrl.storage.policies import load_policy, save_policy

FORMAT = 1
CONFIG, METRICS, SUMMARY, CURVES = "config.yaml", "metrics.csv", "summary.json", "curves.png"
POLICIES = "policies"

_FIRST_METRICS = ["episodes", "episode_return", "episode_length"]
_PACKAGES = ("eqxrl", "jax", "jaxlib", "equinox", "optax", "distrax", "gymnax")


def check_free(folder: Path) -> None:
    """Refuse a folder that holds any part of a run, or that cannot be made."""
    try:
        for name in (CONFIG, METRICS, SUMMARY, CURVES, POLICIES):
            if (folder / name).exists():
                raise _taken(folder, name)
        nearest = next(path for path in (folder, *folder.absolute().parents) if path.exists())
    except OSError as error:
        raise InputError(f"out={folder}: {error.strerror}.") from None
    if not nearest.is_dir() or not os.access(nearest, os.W_OK):
        raise InputError(f"out={folder}: {nearest} is not a folder that can be written to.")


def _taken(folder: Path, name: str) -> InputError:
    return InputError(
        f"out={folder}: already holds a run ({name}), and none is ever overwritten. "
        "Choose another folder."
    )


@contextlib.contextmanager
def claimed(folder: Path, config: dict[str, Any]) -> Iterator[None]:
    """Write the settings, and take them back if training fails, so that it can be tried again.

    Of two processes that try at once, one is refused.
    """
    try:
        folder.mkdir(parents=True, exist_ok=True)
        (folder / CONFIG).touch(exist_ok=False)
    except FileExistsError:
        raise _taken(folder, CONFIG) from None
    except OSError as error:
        raise InputError(f"out={folder}: {error.strerror}.") from None
    text = yaml.dump(config, Dumper=_ConfigDumper, sort_keys=False, allow_unicode=True)
    try:
        write_atomically(folder / CONFIG, text.encode())
        yield
    except BaseException:
        (folder / CONFIG).unlink(missing_ok=True)
        raise


class _ConfigDumper(yaml.SafeDumper):
    """Writes lists on one line, as they are typed, and never as aliases."""

    def ignore_aliases(self, data: Any) -> bool:
        return True

    def represent_sequence(self, tag: str, sequence: Any, flow_style: Any = None) -> Any:
        return super().represent_sequence(tag, sequence, flow_style=True)


def write_results(folder: Path, runs: Runs, **facts: Any) -> None:
    """Write the metrics, the policies and, last of all, the summary that marks the run as done."""
    write_atomically(folder / METRICS, _metrics_csv(runs).encode())
    for run in runs:
        save_policy(folder / _policy_path(run), run.policy)
    versions = {name: importlib.metadata.version(name) for name in _PACKAGES}
    summary = {
        "format": FORMAT,
        **facts,
        "versions": {"python": platform.python_version(), **versions},
        "devices": [device.device_kind for device in jax.devices()],
        "configs": runs.configs,
        "runs": [
            {
                "config": run.config,
                "seed": run.seed,
                "settings": run.settings,
                "steps": int(run.steps[-1]),
                "status": run.status,
                "eval_return": run.eval_return,
                "policy": _policy_path(run),
            }
            for run in runs
        ],
    }
    text = json.dumps(_spell_infinities(summary), indent=2, allow_nan=False)
    write_atomically(folder / SUMMARY, f"{text}\n".encode())


def _policy_path(run: Run) -> str:
    return f"{POLICIES}/config{run.config}-seed{run.seed}.safetensors"


def _spell_infinities(data: Any) -> Any:
    """Strict JSON has no infinity, which `max_grad_norm` may be. It is written as text."""
    if isinstance(data, dict):
        return {name: _spell_infinities(value) for name, value in data.items()}
    if isinstance(data, list):
        return [_spell_infinities(value) for value in data]
    return str(data) if isinstance(data, float) and not math.isfinite(data) else data


def _read_infinities(entries: dict[str, Any]) -> dict[str, Any]:
    return {name: float(x) if x in ("inf", "-inf") else x for name, x in entries.items()}


def _metrics_csv(runs: Runs) -> str:
    others = {name for run in runs for name in run.metrics} - set(_FIRST_METRICS)
    text = io.StringIO()
    columns = ["config", "seed", "step", *_FIRST_METRICS, *sorted(others)]
    writer = csv.DictWriter(text, columns, lineterminator="\n")
    writer.writeheader()
    for run in runs:
        for point, step in enumerate(run.steps):
            values = {name: curve[point] for name, curve in run.metrics.items()}
            known = {name: str(value) for name, value in values.items() if not np.isnan(value)}
            writer.writerow({"config": run.config, "seed": run.seed, "step": step, **known})
    return text.getvalue()


def load_runs(folder: str | os.PathLike[str], *, like: Any = None) -> Runs:
    """Read what `run(..., out=folder)` or the command line wrote.

    Args:
        folder: A run folder.
        like: The agent, if it had your own network. Only the policies need it.
    """
    folder = Path(folder)
    if not (folder / SUMMARY).exists():
        unfinished = (folder / CONFIG).exists()
        cause = "holds a run that has not finished" if unfinished else "is not a run folder"
        raise InputError(f"{folder} {cause}: it has no {SUMMARY}.")
    content = read_bytes(folder / SUMMARY)
    try:
        summary = json.loads(content, object_hook=_read_infinities)
        check_format(folder / SUMMARY, summary["format"], FORMAT)
        curves = _read_metrics(folder / METRICS)
        runs = [_read_run(folder, entry, curves, like) for entry in summary["runs"]]
        return Runs(summary["configs"], runs)
    except InputError:
        raise
    except (IndexError, KeyError, TypeError, ValueError) as error:
        raise damaged(folder / SUMMARY, error) from None


def _read_run(folder: Path, entry: dict[str, Any], curves: dict[Any, Any], like: Any) -> Run:
    config, seed = entry["config"], entry["seed"]
    metrics = dict(curves.get((config, seed), {}))
    steps = metrics.pop("step", [None])
    if steps[-1] != entry["steps"]:
        raise damaged(folder / METRICS, f"config {config}, seed {seed} lacks step {entry['steps']}")
    get_policy = functools.partial(load_policy, folder / entry["policy"], like=like)
    outcome = (entry["status"], entry["eval_return"])
    return Run(config, seed, entry["settings"], *outcome, steps, metrics, get_policy)


def _read_metrics(path: Path) -> dict[tuple[int, int], dict[str, np.ndarray]]:
    content = read_bytes(path)
    dtypes = {"step": np.int64, "episodes": np.int32}
    try:
        header, *rows = filter(any, csv.reader(io.StringIO(content.decode("utf-8-sig"))))
        needed = ["config", "seed", "step", *_FIRST_METRICS]
        if header[: len(needed)] != needed:
            raise ValueError(f"its header must begin with {','.join(needed)}")
        by_run = defaultdict(list)
        for row in rows:
            if len(row) != len(header):
                raise ValueError(f"a row has {len(row)} fields, and the header {len(header)}")
            by_run[int(row[0]), int(row[1])].append([float(cell or "nan") for cell in row[2:]])
    except (ValueError, csv.Error) as error:
        raise damaged(path, error) from None
    return {
        run: {
            name: column.astype(dtypes.get(name, np.float32))
            for name, column in zip(header[2:], np.array(table).T, strict=True)
        }
        for run, table in by_run.items()
    }
