"""Run folders. The format is described in docs/formats.md."""

import functools
import importlib.metadata
import logging
import platform
import secrets
import shutil
from pathlib import Path
from typing import Any, NamedTuple

import jax
from jaxtyping import PyTree

from eqxrl.agent import AbstractAgent
from eqxrl.envs.registry import ALL_SUITES
from eqxrl.errors import InputError, is_installed
from eqxrl.policy import Policy
from eqxrl.results import Run, Runs
from eqxrl.storage.checkpoints import CHECKPOINT, Listing, RunNames
from eqxrl.storage.differences import is_same_sweep
from eqxrl.storage.files import (
    FORMAT,
    make_folder,
    read_arrays,
    stored_checksum,
    write_atomically,
    write_json,
)
from eqxrl.storage.home import Home
from eqxrl.storage.metrics import metrics_checksums, metrics_csv
from eqxrl.storage.policies import load_policy, save_policies
from eqxrl.storage.records import PLAN, SUMMARY, WINNER, located, read_plan, read_summary
from eqxrl.storage.states import state_path, write_states

CONFIG, METRICS, CURVES = "config.yaml", "metrics.csv", "curves.png"
SETTINGS_PLOT, POPULATION_PLOT, POLICIES = "settings.png", "population.png", "policies"
CONTENTS = (CONFIG, METRICS, SUMMARY, CURVES, SETTINGS_PLOT, POLICIES, WINNER)
UPLOADS = ("wandb_mode", "wandb_project", "wandb_entity")
"""The settings that say where results are sent. They are never taken from a run folder."""

_PACKAGES = ("eqxrl", "jax", "jaxlib", "equinox", "optax", "distrax", "gymnax")


@functools.cache
def describe_platform() -> dict[str, Any]:
    installed = [name for name, suite in ALL_SUITES.items() if is_installed(suite.package)]
    suites = ["ale-py" if name == "atari" else name for name in installed]
    versions = {name: importlib.metadata.version(name) for name in (*_PACKAGES, *suites)}
    return {
        "versions": {"python": platform.python_version(), **versions},
        "devices": [device.device_kind for device in jax.devices()],
    }


class Results(NamedTuple):
    """What training has given.

    Attributes:
        policies: The checksum of each policy file, by config and seed.
        snapshots: Likewise for the policies that were kept on the way.
        resumable: Whether an exception stopped some runs, which a resume would try again.
    """

    runs: Runs
    timing: dict[str, float]
    policies: dict[tuple[int, int], str]
    snapshots: Listing
    resumable: bool


class RunFolder(NamedTuple):
    """The folder of a job that is under way, with the content of its `plan.json`."""

    home: Home
    record: dict[str, Any]

    def write_policies(self, names: list[str], batch: Policy) -> list[str]:
        """The first of the batch, under these paths within the folder. Gives their checksums."""

        def write(folder: Path) -> list[str]:
            paths = [folder / name for name in names]
            make_folder(paths[0].parent)
            save_policies(paths, batch)
            return list(map(stored_checksum, paths))

        return self.home.write(write)

    def write_states(self, runs: RunNames, batch: PyTree) -> None:
        self.home.write(lambda folder: write_states(folder, self.record["id"], runs, batch))

    def has_states(self, runs: RunNames) -> bool:
        folder = self.home.path
        return all((folder / state_path(*run)).exists() for run in runs)

    def has_policies(self, runs: RunNames) -> bool:
        folder = self.home.path
        return all((folder / policy_path(*run)).exists() for run in runs)

    def check_policies(self, runs: RunNames, expected: list[str] | None) -> list[str]:
        """Name one that is damaged or another run's, and give their checksums."""
        remedy, folder = "Delete it, and its block is trained again.", self.home.path
        checksums = []
        for at, run in enumerate(runs):
            path = folder / policy_path(*run)
            read_arrays(path, "policy", FORMAT, remedy, keep=False)
            checksums.append(stored_checksum(path))
            if expected and checksums[at] != expected[at]:
                raise InputError(f"{path} is not the policy that this run wrote. {remedy}")
        return checksums

    def read_policy(self, name: str, checksum: str, like: AbstractAgent) -> Policy:
        return read_policy(self.home.path / name, checksum, like)

    def make_way_for_winner(self, settings: dict[str, Any]) -> None:
        """A config that failed, and has been tried again, may beat the one that had won."""
        winner = self.home.path / WINNER
        if (winner / SUMMARY).exists() or (winner / PLAN).exists():
            earlier = read_record(winner)["settings"]
            if not is_same_sweep(earlier.get("sweep"), settings.get("sweep")):
                aside = f"{WINNER}-earlier-{secrets.token_hex(2)}"
                self.home.write(lambda folder: (folder / WINNER).rename(folder / aside))

    def write_results(self, results: Results, figures: dict[str, bytes]) -> None:
        """The summary comes last and marks the run as done. Only then does the checkpoint go."""
        metrics, summary = metrics_csv(results.runs).encode(), self._summary(results)

        def write(folder: Path) -> None:
            resumable = results.resumable or (folder / WINNER / PLAN).exists()
            write_atomically(folder / METRICS, metrics)
            for name, content in figures.items():
                write_atomically(folder / name, content)
            write_json(folder / SUMMARY, summary | {"resumable": resumable})
            if not resumable:
                shutil.rmtree(folder / CHECKPOINT, ignore_errors=True)

        self.home.write(write)

    def _summary(self, results: Results) -> dict[str, Any]:
        runs = results.runs
        return {
            "format": FORMAT,
            "agent": runs.agent,
            **{name: self.record[name] for name in ("id", "built_in", "recipe", "settings")},
            "begun_in": self.record["begun_in"],
            **{x: self.record[x] for x in ("fields", "output", "extends", "extended_from")},
            **describe_platform(),
            "timing": results.timing,
            "configs": runs.configs,
            "block_widths": self.record["block_widths"],
            "winner": WINNER if runs.winner else None,
            "metrics_checksums": metrics_checksums(runs),
            "runs": [_entry(run, results) for run in runs],
        }


def _entry(run: Run, results: Results) -> dict[str, Any]:
    policy_checksum = results.policies.get((run.config, run.seed))
    return {
        "config": run.config,
        "seed": run.seed,
        "settings": run.settings,
        "steps": int(run.steps[-1]),
        "points": len(run.steps),
        "status": run.status,
        "error": run.error,
        "eval_return": run.eval_return,
        "eval_mishaps": run.eval_mishaps,
        "best_eval_return": run.best_eval_return,
        "env_label": run._env_label,
        "eval_env_label": run._eval_env_label,
        "hidden_params": run._hidden_params,
        "hidden_eval_params": run._hidden_eval_params,
        "policy": policy_checksum and policy_path(run.config, run.seed),
        "policy_checksum": policy_checksum,
        "snapshots": results.snapshots.get((run.config, run.seed), {}),
    }


def policy_path(config: int, seed: int) -> str:
    return f"{POLICIES}/config{config}-seed{seed}.safetensors"


def read_policy(path: Path, checksum: str | None, like: Any) -> Policy:
    policy = load_policy(path, like=like)
    if checksum and stored_checksum(path) != checksum:  # no error, since a user may replace one
        logging.getLogger("eqxrl").warning(
            f"{path} is not the policy that this run wrote, so the run's figures are not its own."
        )
    return policy


def can_go_on(folder: Path) -> bool:
    """Whether there is anything left to train: the run is unfinished, or some of it failed."""
    if not (folder / PLAN).exists():
        return False
    return not (folder / SUMMARY).exists() or read_summary(folder).get("resumable", False)


def read_record(folder: Path) -> dict[str, Any]:
    """The plan of a run that can go on, or else its summary. Both have its `settings`."""
    if can_go_on(folder):
        return read_plan(folder)
    if not located(folder, SUMMARY).exists():
        raise InputError(f"{folder} is not a run folder: it has neither {SUMMARY} nor {PLAN}.")
    return read_summary(folder)
