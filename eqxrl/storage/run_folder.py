"""Run folders. The format is described in docs/formats.md."""

import functools
import importlib.metadata
import inspect
import os
import platform
import shutil
from pathlib import Path
from typing import Any, NamedTuple

import jax

from eqxrl.envs.registry import SUITES
from eqxrl.errors import InputError
from eqxrl.extras import is_installed
from eqxrl.policy import Policy
from eqxrl.results import Run, Runs
from eqxrl.storage.checkpoints import CHECKPOINT
from eqxrl.storage.files import FORMAT, damaged, read_json, write_atomically, write_json
from eqxrl.storage.metrics import metrics_csv, read_metrics
from eqxrl.storage.policies import load_policy, save_policies

CONFIG, METRICS, SUMMARY, CURVES = "config.yaml", "metrics.csv", "summary.json", "curves.png"
POLICIES, WINNER = "policies", "winner"
CONTENTS = (CONFIG, METRICS, SUMMARY, CURVES, POLICIES, WINNER)
PLAN = f"{CHECKPOINT}/plan.json"

_PACKAGES = ("eqxrl", "jax", "jaxlib", "equinox", "optax", "distrax", "gymnax")


@functools.cache
def describe_platform() -> dict[str, Any]:
    suites = [name for name, suite in SUITES.items() if is_installed(suite.package)]
    versions = {name: importlib.metadata.version(name) for name in (*_PACKAGES, *suites)}
    return {
        "versions": {"python": platform.python_version(), **versions},
        "devices": [device.device_kind for device in jax.devices()],
    }


class RunFolder(NamedTuple):
    path: Path

    def write_policies(self, runs: list[tuple[int, int]], batch: Policy) -> None:
        (self.path / POLICIES).mkdir(exist_ok=True)
        save_policies([self.path / _policy_path(*run) for run in runs], batch)

    def has_policies(self, runs: list[tuple[int, int]]) -> bool:
        return all((self.path / _policy_path(*run)).exists() for run in runs)

    def read_policy(self, config: int, seed: int, like: Any) -> Policy:
        return load_policy(self.path / _policy_path(config, seed), like=like)

    def write_results(self, runs: Runs, plot: bytes, timing: dict[str, float]) -> None:
        """The summary comes last and marks the run as done. Only then does the checkpoint go."""
        plan = read_json(self.path / PLAN, FORMAT, ["settings", "built_in", "block_widths"])
        write_atomically(self.path / METRICS, metrics_csv(runs).encode())
        write_atomically(self.path / CURVES, plot)
        summary = {
            "format": FORMAT,
            "agent": runs.agent,
            "built_in": plan["built_in"],
            "settings": plan["settings"],
            **describe_platform(),
            "timing": timing,
            "configs": runs.configs,
            "block_widths": plan["block_widths"],
            "winner": WINNER if runs.winner else None,
            "runs": [
                {
                    "config": run.config,
                    "seed": run.seed,
                    "settings": run.settings,
                    "steps": int(run.steps[-1]),
                    "status": run.status,
                    "eval_return": run.eval_return,
                    "policy": _policy_path(run.config, run.seed),
                }
                for run in runs
            ],
        }
        write_json(self.path / SUMMARY, summary)
        shutil.rmtree(self.path / CHECKPOINT, ignore_errors=True)


def _policy_path(config: int, seed: int) -> str:
    return f"{POLICIES}/config{config}-seed{seed}.safetensors"


def read_record(folder: Path) -> dict[str, Any]:
    """The summary of a finished run or the plan of an unfinished one. Both have its `settings`."""
    for name in (SUMMARY, PLAN):
        if (folder / name).exists():
            return read_json(folder / name, FORMAT, ["settings"])
    raise InputError(f"{folder} is not a run folder: it has neither {SUMMARY} nor {PLAN}.")


def load_runs(folder: str | os.PathLike[str], *, like: Any = None) -> Runs:
    """Read what `run(..., out=folder)` or the command line wrote.

    Args:
        folder: A run folder.
        like: The agent, if it had your own network, or a function from a run's settings to it.
            Only the policies need it.
    """
    folder = Path(folder)
    summary = read_record(folder)
    if not (folder / SUMMARY).exists():
        raise InputError(f"{folder} holds a run that has not finished. Resume it first.")
    try:
        curves = read_metrics(folder / METRICS)
        entries = [_read_run(folder, entry, curves, like) for entry in summary["runs"]]
        runs = Runs(summary["agent"], summary["configs"], entries)
        runs.winner = load_runs(folder / WINNER, like=like) if summary["winner"] else None
    except InputError:
        raise
    except (IndexError, KeyError, TypeError, ValueError) as error:
        raise damaged(folder / SUMMARY, error) from None
    return runs


def _read_run(folder: Path, entry: dict[str, Any], curves: dict[Any, Any], like: Any) -> Run:
    config, seed, settings = entry["config"], entry["seed"], entry["settings"]
    metrics = dict(curves.get((config, seed), {}))
    steps = metrics.pop("step", [None])
    if steps[-1] != entry["steps"]:
        raise damaged(folder / METRICS, f"config {config}, seed {seed} lacks step {entry['steps']}")
    path = folder / entry["policy"]

    def get_policy() -> Policy:
        return load_policy(path, like=like(settings) if inspect.isroutine(like) else like)

    return Run(
        config, seed, settings, entry["status"], entry["eval_return"], steps, metrics, get_policy
    )
