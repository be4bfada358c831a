"""A run folder's `summary.json` and `plan.json`, checked before anything relies on them."""

import json
import math
import re
import typing
from pathlib import Path
from typing import Any, NamedTuple

from eqxrl.results import BEST, Status
from eqxrl.storage.files import damaged, read_json, refuse_links

SUMMARY, PLAN, WINNER = "summary.json", "checkpoint/plan.json", "winner"
COMMITTED = ".extended"
"""Where the files of a finished extension are, until they have moved up into its run's folder."""

EXTENDED_FROM = "extended_from"
MOST_RUNS = 100_000

# What runs did before they had a setting of an agent or of `RunOptions`, where its default now does
# something else. Any other setting, and any env parameter, must by default change nothing.
FORMERLY = {"actor_obs": "all", "channels_first": False}


class _Either(NamedTuple):
    one: Any
    other: Any


# A shape is a type, None, a set of texts, a list of one shape, or a dict of shapes. There a key
# that ends in ? may be missing, and * stands for every key that is not named.
_TEXT_OR_NULL = _Either(str, None)
_CONFIG = {"env?": str}
_SETTINGS = {
    "agent": str,
    "env?": str,
    "env_params?": dict,
    "eval_env?": str,
    "eval_env_params?": dict,
    "sweep?": _Either({"*": list}, [_CONFIG]),
    "log_points": int,
}
_SHARED = {
    "settings": _SETTINGS,
    "built_in": bool,
    "versions": {"*": str},
    "devices": [str],
    "block_widths": [int],
    "recipe?": _Either(_TEXT_OR_NULL, [_TEXT_OR_NULL]),
    "fields?": {"*": str},
    "output?": dict,
    "begun_in?": int,
    "extends?": _TEXT_OR_NULL,
    f"{EXTENDED_FROM}?": [_Either(int, [int])],
}
_RUN_SETTINGS = {"env": str, "env_params": dict}
_HIDDEN = {"hidden_params?": {"*": str}, "hidden_eval_params?": {"*": str}}
_PLANNED = _HIDDEN | {
    "config": _CONFIG,
    "settings": _RUN_SETTINGS,
    "iterations": int,
    "steps_per_iteration": int,
}
_PLAN = _SHARED | {"id": str, "planned?": [_PLANNED]}
_RUN = _HIDDEN | {
    "config": int,
    "seed": int,
    "settings": _RUN_SETTINGS,
    "steps": int,
    "points?": int,
    "status": set(typing.get_args(Status)),
    "error?": _TEXT_OR_NULL,
    "eval_return": _Either(float, None),
    "eval_mishaps?": {"*": int},
    "best_eval_return?": _Either(float, None),
    "env_label?": _TEXT_OR_NULL,
    "eval_env_label?": _TEXT_OR_NULL,
    "policy": _TEXT_OR_NULL,
    "policy_checksum?": _TEXT_OR_NULL,
    "snapshots?": {"*": str},
}
_SUMMARY = _SHARED | {
    "id?": str,
    "agent": str,
    "timing": {"*": float},
    "configs": [_CONFIG],
    "winner": _Either({"winner"}, None),
    "resumable?": bool,
    "metrics_checksums?": {"*": str},
    "runs": [_RUN],
}
_WORDS = {
    bool: "true or false",
    int: "a whole number",
    float: "a finite number",
    str: "text",
    list: "a list",
    dict: "an object",
}


def located(folder: Path, name: str) -> Path:
    """The newest version of a file, which an extension may not have moved into its place yet."""
    newer = [folder / COMMITTED / name]
    if folder.name == WINNER:
        newer.append(folder.parent / COMMITTED / WINNER / name)
    return next((path for path in newer if path.exists()), folder / name)


def read_plan(folder: Path) -> dict[str, Any]:
    refuse_links(folder)
    plan = _read(folder / PLAN, _PLAN)
    _check_recipe(folder / PLAN, plan, len(plan["block_widths"]))
    for at, each in enumerate(plan.get("planned", [])):
        if not all(0 < each[name] < 2**31 for name in ("iterations", "steps_per_iteration")):
            raise damaged(folder / PLAN, f"planned[{at}] has an impossible number of steps")
    return plan


def read_summary(folder: Path) -> dict[str, Any]:
    refuse_links(folder)
    path = located(folder, SUMMARY)
    summary = _read(path, _SUMMARY)
    configs, runs = range(len(summary["configs"])), summary["runs"]
    _check_recipe(path, summary, len(configs))
    seeds = dict.fromkeys(run["seed"] for run in runs)
    grid = [(config, seed) for config in configs for seed in seeds]
    if not runs or [(run["config"], run["seed"]) for run in runs] != grid:
        raise damaged(path, "its runs are not each seed of each config, once and in order")
    for at, run in enumerate(runs):
        if run["policy"] is None and run["status"] != "failed":
            raise damaged(path, f"runs[{at}].policy is null, though that run did not fail")
        if run["policy"] is not None and not re.fullmatch(r"policies/\w[\w.-]*", run["policy"]):
            raise damaged(path, f"runs[{at}].policy is no file of its policies folder")
        if min(run["steps"], run.get("points", 1)) < 1 or run["steps"] >= 2**63:
            raise damaged(path, f"runs[{at}] has an impossible number of steps or points")
        if not all(x == BEST or x.isdecimal() for x in run.get("snapshots", {})):
            raise damaged(path, f"runs[{at}].snapshots has a label that is no step")
    return summary


def recipe_of(record: dict[str, Any], config: int) -> str | None:
    recipe = record.get("recipe")
    return recipe[config] if isinstance(recipe, list) else recipe


def _read(path: Path, shape: dict[str, Any]) -> dict[str, Any]:
    record = read_json(path)
    if fault := _fault(record, shape, ""):
        raise damaged(path, fault)
    if "eval_env" in record["settings"] and "eval_env_params" not in record["settings"]:
        raise damaged(path, "it lacks settings.eval_env_params")
    if not re.fullmatch(r"\w+", record.get("id", "none")):  # it goes into the names of folders
        raise damaged(path, "its id is not made of letters and digits")
    if _count_runs(record["settings"]) > MOST_RUNS:
        raise damaged(path, f"its settings make over {MOST_RUNS:,} runs")
    return record


def _count_runs(settings: dict[str, Any]) -> int:
    sweep, seeds = settings.get("sweep", {}), settings.get("seeds")
    configs = math.prod(map(len, sweep.values())) if isinstance(sweep, dict) else len(sweep)
    return max(configs, 1) * max(seeds if type(seeds) is int else 1, 1)


def _check_recipe(path: Path, record: dict[str, Any], configs: int) -> None:
    if isinstance(record.get("recipe"), list) and len(record["recipe"]) != configs:
        raise damaged(path, "its recipe does not have an entry for each config")


def _fault(value: Any, shape: Any, where: str) -> str | None:
    """Words for the first part of `value` that does not have its shape."""
    if not _is_kind(value, shape):
        return f"{where} is {json.dumps(value)[:60]}, and must be {_describe(shape)}"
    parts = []
    if isinstance(shape, _Either):
        parts = [(value, next(each for each in shape if _is_kind(value, each)), where)]
    elif isinstance(shape, list):
        parts = [(item, shape[0], f"{where}[{at}]") for at, item in enumerate(value)]
    elif isinstance(shape, dict):
        prefix = where and f"{where}."
        if missing := [key for key in shape if key[-1] not in "?*" and key not in value]:
            return f"it lacks {prefix}{missing[0]}"
        shapes = {key.removesuffix("?"): each for key, each in shape.items()}
        known = [key for key in value if key in shapes or "*" in shapes]
        parts = [(value[key], shapes.get(key, shapes.get("*")), prefix + key) for key in known]
    return next(filter(None, (_fault(*part) for part in parts)), None)


def _is_kind(value: Any, shape: Any) -> bool:
    """Whether `value` has this shape on the outside."""
    if isinstance(shape, _Either):
        return any(_is_kind(value, each) for each in shape)
    if isinstance(shape, set):
        return isinstance(value, str) and value in shape
    if shape is float:
        return type(value) in (int, float) and abs(value) < math.inf
    return type(value) is (shape if isinstance(shape, type) else type(shape))


def _describe(shape: Any) -> str:
    if isinstance(shape, _Either):
        return " or ".join(map(_describe, shape))
    if isinstance(shape, set):
        return " or ".join(map(json.dumps, sorted(shape)))
    return "null" if shape is None else _WORDS[shape if isinstance(shape, type) else type(shape)]
