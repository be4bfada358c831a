"""All that is known of formats 1 and 2, so that the rest of the code reads only the present one.

A run that began in an earlier format keeps that number in its plan, and as `begun_in` in its plan
and summary. It writes its other files in the newest format, and keeps its original behaviour.

Format 2 lacks:

- `mean_error` and `limit`, so observations are not clipped.
- `added`, a replay buffer's count, so the position is derived from the run's steps.
- `begun_in`, which is taken to be `format`. Such a run's actor still reads an entry `critic`, its
  replay keeps whole stacks of Gymnasium's and EnvPool's frames, and an action mask given outside
  the observation applies only to `Discrete` and `MultiDiscrete` actions.
- `action_layout` and `python_env`, so a policy gives a `Tuple` or `Dict` action as one vector, and
  does not cast observations.
- Digests of functions, so a resume compares them by name, and warns of a lambda.
- `eval_info` and `eval_greedy`, so evaluations stay greedy, and report `info` from the resume on.
- `policy/...` in checkpoints, and `extended_from`.
- Hidden keywords: `env_params` has all of a Gymnasium env's. `compare` matches such runs with later
  ones whose keywords are equal.

Format 1 also lacks:

- Dtypes and shapes in `crc32`, which covers the manifest and then each array's name and bytes.
- `id` in checkpoints and the checksums of policies, so another run's files are not noticed.
- `fields`, so a resume warns that it assumes them unchanged.
- `points` and `metrics_checksums`, so some edits of `metrics.csv` go unnoticed. A file whose
  numbers were reformatted loads with a warning.
- `actor_obs`, `critic_obs` and `reward_scale`, which a resume may not change. Policies read the
  whole observation.
- An array per weight for a small network's optimiser. Its one vector is split in field order.
- `start`, `channels_first` and `keys`, so discrete spaces start at 0, images have their channels
  last, and keys are the parts of `path`.
- `probe`, so `like=` is checked only by its shapes, with a warning.
- `invalid_steps`, so none are counted before the checkpoint.
- `planned`, so an unfinished folder is readable only if its agent is built in.
- `states/`, `snapshots/`, `eval_mishaps`, `recipe`, `error`, `resumable`, the status `failed`, and
  the mark by which `compare` recognises its figures.
"""

import math
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jaxtyping import Int, PyTree

from eqxrl.agent import AbstractAgent
from eqxrl.blocks.learner import Learner
from eqxrl.blocks.normalizers import VARIANCE_FLOOR
from eqxrl.blocks.replay import AbstractReplay, Replay
from eqxrl.blocks.restricted import Restricted
from eqxrl.envs.base import AbstractEnv
from eqxrl.envs.host.base import as_in_format_2
from eqxrl.envs.params import split_env_params
from eqxrl.envs.spaces import ALL, spaces_by_path
from eqxrl.errors import InputError
from eqxrl.results import INVALID
from eqxrl.settings import show, without_brackets
from eqxrl.storage.layouts import Arrays, join_path, split_moments
from eqxrl.trees import leaves_by_path, nodes_by_path

Record = dict[str, Any]

FORMERLY = {"actor_obs": "all", "channels_first": False}
"""What runs did before they had a setting of an agent or of `RunOptions`, where its default now
does something else. Any other setting, and any env parameter, must by default change nothing."""

# The ends of C51's and Rainbow's support in formats 1 and 2, where today's defaults are null.
_FORMER_DEFAULTS = {"v_min": -100, "v_max": 100}

# The order of the fields of format 1's networks.
_FORMAT_1_FIELDS = (
    *("actor_torso", "torso", "encoder", "cell", "actor", "critic_torso", "critic", "head"),
    *("actions", "filters", "norm", "rest", "layers", "norms", "from_input", "from_memory"),
    *("decay", "frequency", "log_step", "into_state", "from_state", "passthrough", "gate"),
    *("weight", "bias", "scale", "shift"),
)
# The settings of a format 1 folder that are not those of its agent.
_FORMAT_1_RUN_OPTIONS = (
    *("agent", "sweep", "eval_env", "eval_env_params", "seeds", "seed", "log_points"),
    *("eval_episodes", "eval_points", "winner_seeds", "block_width"),
)
# The steps that each env of a format 1 agent with replay took in one iteration.
_FORMAT_1_REPLAY_STEPS = 50


# Files of arrays


def checksum_label(name: str, array: np.ndarray, file_format: int) -> str:
    """What a checksum covers of an array, beside its bytes. In format 1, only its name."""
    return name if file_format == 1 else f"{name} {array.dtype.name} {list(array.shape)}"


def upgrade_arrays(arrays: Arrays, manifest: Record) -> Arrays:
    """Before format 3 nothing clipped observations, and 1e-8 was added to each variance."""
    if manifest["format"] >= 3 or manifest["kind"] == "start":  # a plan has a start's digest
        return arrays
    added = {}
    for name, mean in arrays.items():
        found = re.fullmatch(r"((?:.*/)?moments(?:/\d+)?)/mean", name)
        if found and (count := arrays.get(f"{found[1]}/count")) is not None:
            variance = f"{found[1]}/variance"
            added[variance] = np.asarray(arrays[variance] + np.float32(1e-8 - VARIANCE_FLOOR))
            added[f"{found[1]}/mean_error"] = np.zeros_like(mean)
            added[f"{found[1]}/limit"] = np.full_like(count, np.finfo(np.float32).max)
    return arrays | added


def upgrade_policy(manifest: Record) -> Record:
    """A policy's manifest, with what each key that was added later then stood for."""
    if manifest["format"] >= 3:
        return manifest
    later = {"actor_obs": None, "action_layout": None, "python_env": False}
    later |= {"frame_stack": 1, "categorical": False}
    observations = [
        {"keys": str(entry["path"]).split("/") if entry["path"] else [], "start": 0} | entry
        for entry in manifest["observations"]
    ]
    return (later | manifest) | {
        "observations": observations,
        "actions": {"start": 0} | manifest["actions"],
        "network": {"channels_first": False} | manifest["network"],
    }


# Checkpoints and kept states


def upgrade_checkpoint(manifest: Record, plan_id: str, plan_format: int) -> Record:
    """Format 1 names neither a checkpoint's run nor its policies. Only such a run accepts one."""
    if manifest["format"] == plan_format == 1:
        return manifest | {"id": plan_id, "policies": None}
    return manifest


def upgrade_metrics(metrics: Arrays) -> Arrays:
    """A finished block of format 1 counted no invalid steps."""
    return metrics if INVALID in metrics else metrics | {INVALID: 0 * metrics["episodes"]}


def upgrade_state(arrays: Arrays, like: PyTree, file_format: int, env_steps: int) -> Arrays:
    """The stored arrays of a tree such as `like`, whose runs had taken `env_steps`."""
    if file_format >= 3:
        return arrays
    arrays = without_wrappers(arrays, like)
    evaluations = {name: like[name] for name in ("eval_partial", "best") if name in like}
    arrays = leaves_by_path(evaluations) | _with_replay_positions(arrays, like, env_steps)
    if file_format == 1:
        for name, leaf in leaves_by_path(like).items():
            if name.endswith("/invalid"):  # its transitions have no such flag
                arrays.setdefault(name, np.zeros(leaf.shape, leaf.dtype))
        for path, learner in nodes_by_path(like, Learner).items():  # it stored whole vectors
            arrays = split_moments(arrays, path, dict(_in_format_1_order(learner.weights())))
    return arrays


def without_wrappers(arrays: Arrays, like: PyTree) -> Arrays:
    """In format 2, a network that was kept from some entries was a wrapper's field `network`.

    The arrays may be some of a state such as `like`. Those of a later format stay as they are.
    """
    networks = nodes_by_path(like, Restricted)
    for path, learner in nodes_by_path(like, Learner).items():  # moments that it keeps as vectors
        for vector in leaves_by_path({"optimizer_state": learner.optimizer_state}):
            for place, weights in nodes_by_path(learner.weights(), Restricted).items():
                networks[join_path(join_path(path, vector), place)] = weights
    renamed = {}
    for path, network in networks.items():
        names = [x for x in leaves_by_path(network) if not x.startswith("critic_statistics/")]
        wrapped = {f"{path}/network/{name}": f"{path}/{name}" for name in names}
        if wrapped.keys() <= arrays.keys():
            renamed |= wrapped
    return {renamed.get(name, name): array for name, array in arrays.items()}


def _with_replay_positions(arrays: Arrays, like: PyTree, env_steps: int) -> Arrays:
    """A buffer had no count of its own: it had taken one vector step for each of its run's."""
    arrays = dict(arrays)
    for path, ring in nodes_by_path(like, Replay).items():
        steps = env_steps // ring.num_envs
        added = min(steps, ring.rows + steps % ring.rows)
        arrays[f"{path}/added"] = np.full(ring.added.shape, added, np.uint32)
    for path in nodes_by_path(like, AbstractReplay):
        for name in ("filled", "position", "steps/position"):  # which that count now gives
            arrays.pop(f"{path}/{name}", None)
    return arrays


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
        yield from _in_format_1_order(children[name], join_path(path, name))


# Plans and summaries. These have not been checked yet when they are upgraded.


def upgrade_plan(plan: Record) -> Record:
    """One of format 1 still lacks `fields` and `planned`, until it is resumed."""
    later = {"recipe": None, "output": {}, "extends": None, "extended_from": []}
    return plan | _missing(plan, later | {"begun_in": plan["format"]})


def upgrade_summary(summary: Record) -> Record:
    """One of format 1 still lacks `fields`, `metrics_checksums` and each run's `points`."""
    summary = upgrade_plan(summary) | _missing(summary, {"id": "none", "resumable": False})
    runs = summary.get("runs")
    for run in runs if isinstance(runs, list) else ():
        if isinstance(run, dict):
            nulls = ("error", "best_eval_return", "policy_checksum", "env_label", "eval_env_label")
            empty = (
                "eval_info",
                "eval_mishaps",
                "snapshots",
                "env_param_hashes",
                "eval_env_param_hashes",
            )
            run |= _missing(run, dict.fromkeys(nulls) | {name: {} for name in empty})
    return summary


def _missing(record: Record, defaults: Record) -> Record:
    return {name: value for name, value in defaults.items() if name not in record}


def upgrade_settings(settings: Record, configs: Sequence[Record] = ()) -> Record:
    """Rainbow stored its support even if no config was `distributional`, which is now refused.

    The values may be a record's data or a settings file's text.
    """
    switches = [(settings | config).get("distributional") for config in configs or [{}]]
    if any(show(switch).lower() != "false" for switch in switches):
        return settings
    return settings | {
        name: None
        for name, default in _FORMER_DEFAULTS.items()
        if show(settings.get(name)).removesuffix(".0") == show(default)
    }


def planned_configs(folder: Path, plan: Record, configs: list[Record]) -> list[Record]:
    """A plan's `planned`. Format 1 has only the sweep's `configs`, and no size of an iteration."""
    planned = plan.get("planned") or [_planned_in_format_1(folder, plan, x) for x in configs]
    return [{"env_param_hashes": {}, "eval_env_param_hashes": {}} | each for each in planned]


def _planned_in_format_1(folder: Path, plan: Record, config: Record) -> Record:
    shared = {x: value for x, value in plan["settings"].items() if x not in _FORMAT_1_RUN_OPTIONS}
    params, own = split_env_params(config)
    settings = shared | own | {"env_params": shared.get("env_params", {}) | params}
    size, total = _format_1_iteration(settings), settings.get("total_timesteps")
    if size is None or not plan["built_in"] or type(total) is not int:
        raise InputError(
            f"{folder} has not finished, and its plan does not say how long an iteration is. "
            "Resume it first."
        )
    sizes = {"iterations": total // size, "steps_per_iteration": size}
    return {"config": config, "settings": settings, **sizes}


def logged_steps(
    found: Int[np.ndarray, " row"], run: Record, summary: Record
) -> tuple[int, Int[np.ndarray, " point"]]:
    """How many points a run logged and at which steps, to hold those that were `found` against.

    Format 1 has no count and no checksums, but spread its points evenly over whole iterations.
    """
    if "points" in run:
        return run["points"], found  # a checksum vouches for their values
    iteration = int(np.gcd.reduce(found))
    if summary["built_in"]:
        iteration = _format_1_iteration(run["settings"]) or iteration
    iterations = run["steps"] // iteration
    points = max(1, min(iterations, summary["settings"]["log_points"]))
    return points, np.arange(1, points + 1) * iterations // points * iteration


def _format_1_iteration(settings: Record) -> int | None:
    """The env steps of an iteration, as the built-in agents took them."""
    sizes = [settings.get("num_envs"), settings.get("num_steps", _FORMAT_1_REPLAY_STEPS)]
    return math.prod(sizes) if all(type(size) is int and size > 0 for size in sizes) else None


# Resuming a run that began in an earlier format


def former_settings(record: Record, agents: Sequence[AbstractAgent]) -> Record:
    """Before format 3, an actor by default read an entry `critic` beside an entry `actor`."""
    if record["begun_in"] < 3 and any(map(_hides_critic, agents)):
        return {"actor_obs": record["settings"].get("actor_obs") or ALL}
    return {}


def _hides_critic(agent: AbstractAgent) -> bool:
    if getattr(agent, "actor_obs", ALL) is not None:
        return False
    paths = spaces_by_path(agent.env.observation_space)
    return {"actor", "critic"} <= {path.partition("/")[0] for path in paths}


def former_env(env: AbstractEnv, begun_in: int) -> AbstractEnv:
    """Before format 3 a Python env was read differently, and stored states have those shapes."""
    return as_in_format_2(env) if begun_in < 3 else env


def former_defaults(stored: Record, settings: Record) -> list[str]:
    """The settings that are null today, and were stored with the default that they had before."""
    return [
        name
        for name, default in _FORMER_DEFAULTS.items()
        if settings.get(name, default) is None and stored.get(name) == default
    ]


def fitted_length(total_timesteps: Any, begun_in: int) -> Record:
    """What a run's default schedules were fitted to. Before format 3, none was shortened."""
    return {"total_timesteps": total_timesteps} if begun_in >= 3 else {}


def was_recorded_as(name: str, stored: Any, value: Any, unrecorded: Record) -> bool:
    """Whether an earlier format would have written `stored` for a setting that is `value` today.

    It had null for an actor that read everything, and it had the `unrecorded` keywords of an env.
    It had no brackets around the name that an env object gave itself.
    """
    if name in ("env", "eval_env") and show(value).startswith("<"):
        return without_brackets(show(stored)) == without_brackets(value)
    if name in unrecorded:
        return show(stored) == show(unrecorded[name])
    return (name, stored, value) == ("actor_obs", None, ALL)


def unchecked_on_resume(folder: Path, record: Record, fields: dict[str, str]) -> Iterator[str]:
    """A warning for each thing that a resume cannot compare, since the record lacks its digest."""
    if "fields" not in record and fields:
        yield (
            f"{folder} has no record of fields that are not settings, so {next(iter(fields))} and "
            "any others are taken to be unchanged."
        )
    if record["format"] < 3 and "<lambda>" in repr(record["settings"]):
        yield f"{folder} has no record of its lambda, which is taken to be unchanged."
