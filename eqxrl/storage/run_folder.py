"""What a job writes into its run folder. The format is described in docs/formats.md."""

import functools
import importlib.metadata
import logging
import platform
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import jax
from jaxtyping import PyTree

from eqxrl.envs.registry import ALL_SUITES
from eqxrl.errors import InputError, is_installed
from eqxrl.policy import Policy
from eqxrl.results import Run, Runs
from eqxrl.storage.checkpoints import (
    CHECKPOINT,
    Checkpoints,
    Listing,
    RunNames,
    state_path,
    write_states,
)
from eqxrl.storage.extensions import set_aside
from eqxrl.storage.files import (
    FORMAT,
    make_folder,
    read_arrays,
    stored_checksum,
    write_atomically,
    write_json,
)
from eqxrl.storage.metrics import metrics_checksums, metrics_csv
from eqxrl.storage.policies import load_policy, save_policies
from eqxrl.storage.records import (
    PLAN,
    SUMMARY,
    WINNER,
    has_record,
    is_same_sweep,
    read_record,
)

CONFIG, METRICS, CURVES = "config.yaml", "metrics.csv", "curves.png"
SETTINGS_PLOT, POPULATION_PLOT, POLICIES = "settings.png", "population.png", "policies"
CONTENTS = (CONFIG, METRICS, SUMMARY, CURVES, SETTINGS_PLOT, POLICIES, WINNER)
UPLOADS = ("wandb_mode", "wandb_project", "wandb_entity")
"""The settings that say where results are sent. They are never taken from a run folder."""

_PACKAGES = ("eqxrl", "jax", "jaxlib", "equinox", "optax", "distrax", "gymnax")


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


class RunFolder:
    """The folder of a job that is under way. Any thread may use it.

    Args:
        path: Where the folder is.
        record: The content of its `plan.json`.
        confirm_lock: Raises if another job has taken the folder's lock.
    """

    def __init__(
        self, path: Path, record: dict[str, Any], confirm_lock: Callable[[], object]
    ) -> None:
        self.path, self.record, self._confirm_lock = path.absolute(), record, confirm_lock
        self.checkpoints = Checkpoints(self.path, record, self.writable)

    def writable(self) -> Path:
        """The path, for one write. It is refused once the folder there is no longer this run's."""
        try:
            with (self.path / PLAN).open("rb") as plan:
                is_own = f'"{self.record["id"]}"'.encode() in plan.read(256)  # the id comes first
        except (FileNotFoundError, NotADirectoryError):
            is_own = False
        if not is_own:
            raise moved_error(self.path)
        self._confirm_lock()
        return self.path

    def write_policies(self, names: list[str], batch: Policy) -> list[str]:
        """The first of the batch, under these paths within the folder. Gives their checksums."""
        make_folder((self.writable() / names[0]).parent)
        save_policies((self.writable() / name for name in names), batch)
        return [stored_checksum(self.path / name) for name in names]

    def write_states(self, runs: RunNames, batch: PyTree) -> None:
        write_states(self.writable, self.record["id"], runs, batch)

    def has_states(self, runs: RunNames) -> bool:
        return all((self.path / state_path(*run)).exists() for run in runs)

    def has_policies(self, runs: RunNames) -> bool:
        return all((self.path / policy_path(*run)).exists() for run in runs)

    def check_policies(self, runs: RunNames, expected: list[str] | None) -> list[str]:
        """Name one that is damaged or another run's, and give their checksums."""
        remedy, checksums = "Delete it, and its block is trained again.", []
        for at, run in enumerate(runs):
            path = self.path / policy_path(*run)
            read_arrays(path, "policy", FORMAT, remedy, keep=False)
            checksums.append(stored_checksum(path))
            if expected and checksums[at] != expected[at]:
                raise InputError(f"{path} is not the policy that this run wrote. {remedy}")
        return checksums

    def make_way_for_winner(self, settings: dict[str, Any]) -> None:
        """A config that failed, and has been tried again, may beat the one that had won."""
        winner = self.writable() / WINNER
        if has_record(winner):
            earlier = read_record(winner)["settings"]
            if not is_same_sweep(earlier.get("sweep"), settings.get("sweep")):
                set_aside(winner)

    def write_results(self, results: Results, figures: dict[str, bytes]) -> None:
        """The summary comes last and marks the run as done. Only then does the checkpoint go."""
        files = {METRICS: metrics_csv(results.runs).encode(), **figures}
        resumable = results.resumable or (self.path / WINNER / PLAN).exists()
        summary = self._summary(results) | {"resumable": resumable}
        for name, content in files.items():
            write_atomically(self.writable() / name, content)
        write_json(self.writable() / SUMMARY, summary)
        if not resumable:
            shutil.rmtree(self.path / CHECKPOINT, ignore_errors=True)

    def _summary(self, results: Results) -> dict[str, Any]:
        runs = results.runs
        return {
            "format": FORMAT,
            "agent": runs.agent,
            **{name: self.record[name] for name in ("id", "built_in", "recipe", "settings")},
            **{name: self.record[name] for name in ("begun_in", "fields", "output")},
            **{name: self.record[name] for name in ("extends", "extended_from")},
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
        "eval_info": run.eval_info,
        "eval_mishaps": run.eval_mishaps,
        "best_eval_return": run.best_eval_return,
        "env_label": run._env_label,
        "eval_env_label": run._eval_env_label,
        **({"num_rewards_summed": run._num_rewards_summed} if run._num_rewards_summed else {}),
        "env_param_hashes": run._env_param_hashes,
        "eval_env_param_hashes": run._eval_env_param_hashes,
        "policy": policy_checksum and policy_path(run.config, run.seed),
        "policy_checksum": policy_checksum,
        "snapshots": results.snapshots.get((run.config, run.seed), {}),
    }


@functools.cache
def describe_platform() -> dict[str, Any]:
    installed = [name for name, suite in ALL_SUITES.items() if is_installed(suite.package)]
    suites = ["ale-py" if name == "atari" else name for name in installed]
    versions = {name: importlib.metadata.version(name) for name in (*_PACKAGES, *suites)}
    return {
        "versions": {"python": platform.python_version(), **versions},
        "devices": [device.device_kind for device in jax.devices()],
    }


def moved_error(folder: Path) -> InputError:
    return InputError(
        f"{folder} has been moved or deleted, so its job has stopped. A folder that was moved can "
        "be resumed where it is now."
    )


def policy_path(config: int, seed: int) -> str:
    return f"{POLICIES}/config{config}-seed{seed}.safetensors"


def read_policy(path: Path, checksum: str | None, like: Any) -> Policy:
    policy = load_policy(path, like=like)
    if checksum and stored_checksum(path) != checksum:  # no error, since a user may replace one
        logging.getLogger("eqxrl").warning(
            f"{path} is not the policy that this run wrote, so the run's figures are not its own."
        )
    return policy
