"""What a folder's plan and checkpoints tell of its runs, in the form of a summary."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from eqxrl.envs.params import split_env_params
from eqxrl.errors import InputError
from eqxrl.results import EVAL_RETURN, FIRST_METRICS, Runs, continued
from eqxrl.storage.checkpoints import CHECKPOINT, Checkpoints, RunNames
from eqxrl.storage.differences import configs_of
from eqxrl.storage.files import damaged
from eqxrl.storage.home import Home
from eqxrl.storage.metrics import Curves, format_1_iteration
from eqxrl.storage.records import PLAN, SUMMARY, WINNER
from eqxrl.storage.run_folder import policy_path
from eqxrl.storage.snapshots import list_snapshots
from eqxrl.training.curves import metrics_of, point_ends

# The settings of a folder that are not those of its agent, from before plans told them apart.
_OF_THE_RUN = (
    *("agent", "sweep", "eval_env", "eval_env_params", "seeds", "seed", "log_points"),
    *("eval_episodes", "eval_points", "winner_seeds", "block_width"),
)


def read_unfinished(
    folder: Path, plan: dict[str, Any], earlier: Runs | None
) -> tuple[dict[str, Any], list[Curves]]:
    """A summary, and the curves of each of its runs. `earlier` is what the folder extends."""
    reader = _Reader(folder, plan, earlier)
    for block in _blocks(folder):
        reader.read_block(block)
    has_winner = (folder / WINNER / PLAN).exists() or (folder / WINNER / SUMMARY).exists()
    summary = plan | {
        "agent": plan["settings"]["agent"],
        "configs": [each["config"] for each in reader.planned],
        "winner": WINNER if has_winner else None,
        "runs": list(reader.entries.values()),
    }
    return summary, list(reader.curves.values())


def _blocks(folder: Path) -> list[str]:
    """Those with a checkpoint. The halves of one that failed come after it, and are further on."""
    names = (path.name for path in (folder / CHECKPOINT).glob("block*.safetensors"))
    matches = (re.match(r"block(\d+[ab]*)-", name) for name in names)
    return sorted({match[1] for match in matches if match})


class _Reader:
    def __init__(self, folder: Path, plan: dict[str, Any], earlier: Runs | None) -> None:
        self._folder, self._settings = folder, plan["settings"]
        self._earlier = {(run.config, run.seed): run for run in earlier or ()}
        home = Home(folder)
        home.run_id = plan["id"]
        self._store = Checkpoints(home, plan["format"])
        self.planned = plan.get("planned") or list(_planned_before(folder, plan))
        self.entries: dict[tuple[int, int], dict[str, Any]] = {}
        self.curves: dict[tuple[int, int], Curves] = {}
        snapshots = list_snapshots(folder)
        for config, planned in enumerate(self.planned):
            for seed in _seeds(folder, self._settings):
                self.entries[config, seed] = {
                    "config": config,
                    "seed": seed,
                    "settings": planned["settings"],
                    "hidden_params": planned.get("hidden_params", {}),
                    "hidden_eval_params": planned.get("hidden_eval_params", {}),
                    "status": "unfinished",
                    "eval_return": None,
                    "policy": None,
                    "snapshots": snapshots.get((config, seed), {}),
                }
                no_points = dict.fromkeys(FIRST_METRICS, np.zeros(0, np.float32))
                self._add_curves((config, seed), no_points, 0)

    def read_block(self, block: str) -> None:
        if self._store.is_finished(block):
            return self._read_finished(block)
        runs, iteration, arrays = self._store.curves(block)
        columns: dict[str, dict[str, np.ndarray]] = {}
        for path in (name for name in arrays if name.startswith("curves/")):
            name, _, part = path.removeprefix("curves/").rpartition("/")
            columns.setdefault(name, {})[part] = arrays[path]
        metrics = metrics_of(columns)
        if self._settings.get("eval_points"):
            metrics[EVAL_RETURN] = arrays["eval_returns"]
        metrics |= {x.removeprefix("points/"): arrays[x] for x in arrays if x.startswith("points/")}
        for lane, run in self._lanes(block, runs):
            self._add_curves(run, {name: x[lane] for name, x in metrics.items()}, iteration)
        return None

    def _read_finished(self, block: str) -> None:
        runs = self._store.finished_runs(block)
        finished, checksums = self._store.finished(block, runs)
        for lane, run in self._lanes(block, runs):
            steps = self._steps(run[0], self.planned[run[0]]["iterations"])
            if before := self._earlier.get(run):
                steps = np.concatenate([before.steps, steps[steps > before.steps[-1]]])
            self.curves[run] = {"step": steps} | {x: y[lane] for x, y in finished.metrics.items()}
            env = self.entries[run]["settings"]["env"]
            self.entries[run] |= finished.outcome(lane, env, int(steps[-1]))._asdict()
            self.entries[run]["policy"] = policy_path(*run)
            self.entries[run]["policy_checksum"] = checksums and checksums[lane]

    def _lanes(self, block: str, runs: RunNames) -> Iterator[tuple[int, tuple[int, int]]]:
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


def _planned_before(folder: Path, plan: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """The first release's plans have only the sweep, and no size of an iteration."""
    stored = plan["settings"]
    shared = {name: value for name, value in stored.items() if name not in _OF_THE_RUN}
    for config in configs_of(stored.get("sweep")) or [{}]:
        params, own = split_env_params(config)
        settings = shared | own | {"env_params": shared.get("env_params", {}) | params}
        size, total = format_1_iteration(settings), settings.get("total_timesteps")
        if size is None or not plan["built_in"] or type(total) is not int:
            raise InputError(
                f"{folder} has not finished, and its plan does not say how long an iteration is. "
                "Resume it first."
            )
        sizes = {"iterations": total // size, "steps_per_iteration": size}
        yield {"config": config, "settings": settings, **sizes}
