"""A run folder's `summary.json` and `plan.json`, checked before anything relies on them.

A folder may come from someone else, so no value in them may lead a reader out of it. A resume
holds its request against the settings that they record.
"""

import itertools
import math
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Annotated, Any, Literal, NotRequired, TypedDict

import msgspec

from eqxrl.errors import InputError
from eqxrl.results import BEST, Status
from eqxrl.settings import show
from eqxrl.storage import migrations
from eqxrl.storage.files import damaged, read_json, refuse_links

SUMMARY, PLAN, WINNER = "summary.json", "checkpoint/plan.json", "winner"
COMMITTED = ".extended"
"""Where the files of a finished extension are, until they have moved up into its run's folder."""

EXTENDED_FROM, LENGTH = "extended_from", "total_timesteps"
MOST_RUNS = 100_000

Difference = tuple[str, Any, Any]
"""A setting's name, its stored value, and its value now."""

_Finite = Annotated[float, msgspec.Meta(ge=-sys.float_info.max, le=sys.float_info.max)]
_Int32 = Annotated[int, msgspec.Meta(ge=1, le=2**31 - 1)]
_Int64 = Annotated[int, msgspec.Meta(ge=1, le=2**63 - 1)]
# These become parts of paths.
_Id = Annotated[str, msgspec.Meta(pattern=r"^\w+\Z")]
_PolicyPath = Annotated[str, msgspec.Meta(pattern=r"^policies/\w[\w.-]*\Z")]
_SnapshotLabel = Annotated[str, msgspec.Meta(pattern=rf"^(\d+|{BEST})\Z")]


class _Config(TypedDict):
    env: NotRequired[str]


class _Settings(TypedDict):
    agent: str
    env: NotRequired[str]
    env_params: NotRequired[dict]
    eval_env: NotRequired[str]
    eval_env_params: NotRequired[dict]
    eval_greedy: NotRequired[bool]
    sweep: NotRequired[dict[str, list] | list[_Config]]
    log_points: int


class _RunSettings(TypedDict):
    env: str
    env_params: dict


class _Record(TypedDict):
    id: _Id
    settings: _Settings
    built_in: bool
    versions: dict[str, str]
    devices: list[str]
    block_widths: list[int]
    recipe: str | list[str | None] | None
    fields: NotRequired[dict[str, str]]
    output: dict
    begun_in: int
    extends: str | None
    extended_from: list[int | list[int]]


class _Planned(TypedDict):
    config: _Config
    settings: _RunSettings
    env_param_hashes: NotRequired[dict[str, str]]
    eval_env_param_hashes: NotRequired[dict[str, str]]
    iterations: _Int32
    steps_per_iteration: _Int32


class _Plan(_Record):
    planned: NotRequired[list[_Planned]]


class _Run(TypedDict):
    config: int
    seed: int
    settings: _RunSettings
    env_param_hashes: dict[str, str]
    eval_env_param_hashes: dict[str, str]
    steps: _Int64
    points: NotRequired[_Int64]
    status: Status
    error: str | None
    eval_return: _Finite | None
    eval_info: dict[str, _Finite]
    eval_mishaps: dict[str, int]
    best_eval_return: _Finite | None
    env_label: str | None
    eval_env_label: str | None
    num_rewards_summed: NotRequired[_Int32]
    policy: _PolicyPath | None
    policy_checksum: str | None
    snapshots: dict[_SnapshotLabel, str]


class _Summary(_Record):
    agent: str
    timing: dict[str, _Finite]
    configs: list[_Config]
    winner: Literal["winner"] | None
    resumable: bool
    metrics_checksums: NotRequired[dict[str, str]]
    runs: list[_Run]


def read_record(folder: Path) -> dict[str, Any]:
    """The plan of a run that can be resumed, or else its summary. Both have its `settings`."""
    if is_resumable(folder):
        return _read_plan(folder)
    if not located(folder, SUMMARY).exists():
        raise InputError(f"{folder} is not a run folder: it has neither {SUMMARY} nor {PLAN}.")
    return read_summary(folder)


def is_resumable(folder: Path) -> bool:
    """Whether there is anything left to train: the run is unfinished, or some of it failed."""
    if not (folder / PLAN).exists():
        return False
    return not (folder / SUMMARY).exists() or read_summary(folder)["resumable"]


def _read_plan(folder: Path) -> dict[str, Any]:
    refuse_links(folder)
    plan = _read(folder / PLAN, migrations.upgrade_plan, _Plan)
    _check_recipe(folder / PLAN, plan, len(plan["block_widths"]))
    return plan


def read_summary(folder: Path) -> dict[str, Any]:
    refuse_links(folder)
    path = located(folder, SUMMARY)
    summary = _read(path, migrations.upgrade_summary, _Summary)
    configs, runs = range(len(summary["configs"])), summary["runs"]
    _check_recipe(path, summary, len(configs))
    seeds = dict.fromkeys(run["seed"] for run in runs)
    grid = [(config, seed) for config in configs for seed in seeds]
    if not runs or [(run["config"], run["seed"]) for run in runs] != grid:
        raise damaged(path, "its runs are not each seed of each config, once and in order")
    for at, run in enumerate(runs):
        if run["policy"] is None and run["status"] != "failed":
            raise damaged(path, f"runs[{at}].policy is null, though that run did not fail")
    return summary


def located(folder: Path, name: str) -> Path:
    """The newest version of a file, which an extension may not have moved into its place yet."""
    newer = [folder / COMMITTED / name]
    if folder.name == WINNER:
        newer.append(folder.parent / COMMITTED / WINNER / name)
    return next((path for path in newer if path.exists()), folder / name)


def has_record(folder: Path) -> bool:
    return (folder / PLAN).exists() or (folder / SUMMARY).exists()


def recipe_of(record: dict[str, Any], config: int) -> str | None:
    recipe = record["recipe"]
    return recipe[config] if isinstance(recipe, list) else recipe


def first_difference(
    stored: dict[str, Any], settings: dict[str, Any], unrecorded: dict[str, Any]
) -> Difference | None:
    """A setting or env parameter that was added later is not in `stored`, and is left out.

    `unrecorded` has the env parameters that `settings` leaves out.
    """
    for name, then, now in _pairs(stored, settings):
        if show(then) != show(now) and not migrations.was_recorded_as(name, then, now, unrecorded):
            return name, then, now
    return None


def is_same_sweep(one: Any, other: Any) -> bool:
    """Whether two records give the same configs in the same order, however they spell them."""
    return _configs(one) == _configs(other)


def configs_of(sweep: Any) -> list[dict[str, Any]]:
    """Of a recorded sweep, which is a grid's axes, a list of configs, or nothing."""
    if not isinstance(sweep, dict):
        return sweep or []
    return [dict(zip(sweep, values, strict=True)) for values in itertools.product(*sweep.values())]


def without_length(settings: dict[str, Any]) -> dict[str, Any]:
    """All that an extension must keep."""

    def without(values: dict[str, Any]) -> dict[str, Any]:
        return {name: value for name, value in values.items() if name != LENGTH}

    configs = configs_of(settings.get("sweep"))
    if any(LENGTH in config for config in configs):
        settings = settings | {"sweep": list(map(without, configs))}
    return without(settings)


def _read(path: Path, upgrade: Callable[[Any], Any], schema: type) -> dict[str, Any]:
    record = upgrade(read_json(path))
    try:
        msgspec.convert(record, schema)  # its result would lack the keys that a schema leaves out
    except (msgspec.ValidationError, UnicodeError) as error:
        raise damaged(path, error) from None
    if "eval_env" in record["settings"] and "eval_env_params" not in record["settings"]:
        raise damaged(path, "it lacks settings.eval_env_params")
    if _count_runs(record["settings"]) > MOST_RUNS:
        raise damaged(path, f"its settings make over {MOST_RUNS:,} runs")
    configs = configs_of(record["settings"].get("sweep"))
    return record | {"settings": migrations.upgrade_settings(record["settings"], configs)}


def _count_runs(settings: dict[str, Any]) -> int:
    sweep, seeds = settings.get("sweep", {}), settings.get("seeds")
    configs = math.prod(map(len, sweep.values())) if isinstance(sweep, dict) else len(sweep)
    return max(configs, 1) * max(seeds if type(seeds) is int else 1, 1)


def _check_recipe(path: Path, record: dict[str, Any], configs: int) -> None:
    if isinstance(record["recipe"], list) and len(record["recipe"]) != configs:
        raise damaged(path, "its recipe does not have an entry for each config")


def _pairs(stored: dict[str, Any], settings: dict[str, Any]) -> Iterator[Difference]:
    then, now = stored.get("sweep"), settings.get("sweep")
    if not is_same_sweep(then, now):
        if isinstance(then, dict) and isinstance(now, dict) and list(then) == list(now):
            yield from ((f"sweep.{axis}", then[axis], now[axis]) for axis in then)
        yield "sweep", then, now
    for name in ("eval_env", *stored):
        then, now = stored.get(name), settings.get(name)
        if name == "sweep":
            continue
        if isinstance(then, dict) and isinstance(now, dict) and name != "anneal":
            yield from ((f"{name}.{key}", then[key], now.get(key)) for key in then)
        else:
            yield name, then, now


def _configs(sweep: Any) -> list[dict[str, str]]:
    return [{name: show(value) for name, value in config.items()} for config in configs_of(sweep)]
