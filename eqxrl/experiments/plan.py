"""Everything that a request will train, checked and cut into blocks before any of it starts.

Configs that differ only in traced values form a group, which shares a compiled program. A group's
runs are cut into blocks, as wide as suits the device, and each block trains in one `vmap`.
"""

import collections
import contextlib
import functools
import itertools
import math
import os
import re
import traceback
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec, SingleDeviceSharding
from jaxtyping import Int

from eqxrl.agent import AbstractAgent
from eqxrl.envs.check import check_categories
from eqxrl.envs.host.callbacks import raising_env_errors
from eqxrl.envs.params import ENV_PARAMS
from eqxrl.errors import InputError
from eqxrl.experiments.footprint import (
    Footprint,
    check_fits,
    device_bytes,
    footprint_of,
    host_bytes,
    largest_array,
    size_of,
)
from eqxrl.experiments.meshes import own_meshes, processes_per_run
from eqxrl.experiments.program import BlockInputs, Program
from eqxrl.experiments.request import Request, RunOptions
from eqxrl.experiments.sweep import Variant, program_of
from eqxrl.settings import show
from eqxrl.storage.files import damaged
from eqxrl.storage.fingerprints import env_param_hashes
from eqxrl.storage.records import SUMMARY, recipe_of
from eqxrl.training.metrics import point_steps
from eqxrl.training.sharded_state import put_on
from eqxrl.trees import traced_values

# A wider block gains nothing on a CPU, and its matrix products must stay near a core's cache.
_WIDEST_CPU_BLOCK = 4
_CPU_CACHE_BYTES = 2**21
_SIZES = ("num_envs", "num_steps", "buffer_size", "batch_size", "hidden_sizes")
_LONGEST_MESSAGE = 500

Result = TypeVar("Result")


class RunBlock(NamedTuple):
    """Runs that one call of a compiled program trains side by side, each as (config, seed).

    Attributes:
        name: Its number, and for a half of a block, that block's name with `a` or `b`.
    """

    name: str
    runs: list[tuple[int, int]]
    half_of: "RunBlock | None" = None

    def halves(self) -> list["RunBlock"]:
        """Each with half of its configs. A block of one config has none."""
        configs = list(dict.fromkeys(config for config, _ in self.runs))
        if len(configs) == 1:
            return []
        cut = [config for config, _ in self.runs].index(configs[len(configs) // 2])
        parts = {"a": self.runs[:cut], "b": self.runs[cut:]}
        return [RunBlock(self.name + letter, runs, self) for letter, runs in parts.items()]

    def lineage(self) -> list["RunBlock"]:
        """This block, and then each that it was split from."""
        return [self, *(self.half_of.lineage() if self.half_of else [])]


class Group(NamedTuple):
    """Configs that differ only in traced values, and so share a compiled program.

    Attributes:
        footprint: `None` if they cannot be traced.
    """

    configs: list[int]
    swept: tuple[bool, ...]
    footprint: Footprint | None


class Plan:
    """The groups and blocks of a request. What cannot fit in memory is refused.

    Args:
        stands_for: How many configs there are, if the request has only a sample of them.

    Attributes:
        widths: For each config, the width of its blocks. Results depend on it, so a resumed run
            keeps the widths that it began with.
        errors: What tracing a group raised, by its first config. Such a group fails alone.
    """

    def __init__(self, request: Request, stands_for: int | None = None) -> None:
        self.request, variants = request, request.variants
        self._configs = stands_for or len(variants)
        self._devices_per_run = request.output.devices_per_run
        self.processes_per_run = processes_per_run(self._devices_per_run)
        self.errors: dict[int, Exception] = {}
        by_program = defaultdict(list)
        for config, variant in enumerate(variants):
            by_program[program_of(variant.agent)].append(config)
        self._groups = [self._group(configs) for configs in by_program.values()]
        self._refuse_unread_axes()
        self.group_of = {config: group for group in self._groups for config in group.configs}
        widths = {group.configs[0]: self._width(group) for group in self._groups}
        self.widths = [widths[self.group_of[config].configs[0]] for config in range(len(variants))]
        self._check_fits()
        if earlier := request.extends:
            self.keep_to(earlier.summary, earlier.folder / SUMMARY)

    @property
    def variants(self) -> list[Variant]:
        return self.request.variants

    @property
    def options(self) -> RunOptions:
        return self.request.options

    def agent_of(self, block: RunBlock) -> AbstractAgent:
        """That of its first run. The others differ only in traced values."""
        return self.variants[block.runs[0][0]].agent

    def record(self) -> dict[str, Any]:
        """What a folder needs in order to resume alike, and to be read before it has finished."""
        recipes = [variant.recipe for variant in self.variants]
        planned = [
            {
                "config": variant.config,
                "settings": variant.settings,
                "env_param_hashes": env_param_hashes(variant.agent.env),
                "eval_env_param_hashes": env_param_hashes(self.request.eval_env),
                "iterations": variant.agent.iterations,
                "steps_per_iteration": variant.agent.steps_per_iteration,
            }
            for variant in self.variants
        ]
        recipe = recipes[0] if len(set(recipes)) == 1 else recipes
        return {"recipe": recipe, "block_widths": self.widths, "planned": planned}

    def keep_to(self, record: dict[str, Any], source: Path) -> None:
        """Take up the recipes and the widths that a run began with, perhaps on a larger device."""
        widths = record["block_widths"]
        if len(widths) != len(self.widths) or not all(type(x) is int and x > 0 for x in widths):
            raise damaged(source, f"its block_widths are {show(widths)[:200]}")
        recipes = [recipe_of(record, config) for config in range(len(widths))]
        self.request = self.request.with_recipes(recipes)
        if widths != self.widths:
            self.widths = widths
            self._check_fits()

    def blocks(self) -> list[RunBlock]:
        parts = []
        for group in self._groups:
            runs = [(config, seed) for config in group.configs for seed in self.options.seed_list]
            width = self.widths[group.configs[0]]
            parts += [runs[at : at + width] for at in range(0, len(runs), width)]
        return [RunBlock(str(number), runs) for number, runs in enumerate(parts)]

    @property
    def writes_here(self) -> bool:
        """Of the processes that share a mesh, the first saves and logs what it trains."""
        return jax.process_index() % self.processes_per_run == 0

    def own_blocks(self) -> list[RunBlock]:
        """This process's share. Processes that share a mesh have the same."""
        index, count = jax.process_index(), jax.process_count()
        return self.blocks()[index // self.processes_per_run :: count // self.processes_per_run]

    def workers(self) -> Sequence[jax.sharding.Sharding]:
        if self._devices_per_run > 1:
            return [NamedSharding(x, PartitionSpec()) for x in own_meshes(self._devices_per_run)]
        footprints = {
            group.configs[0]: group.footprint for group in self._groups if group.footprint
        }
        return _workers(list(footprints.values()), [self.widths[first] for first in footprints])

    def inputs(self, runs: list[tuple[int, int]], place: jax.sharding.Sharding) -> BlockInputs:
        """A short block repeats its runs, so that it needs no program of its own."""
        first = runs[0][0]
        configs, seeds = np.resize(runs, (self.widths[first], 2)).T
        distinct, choices = np.unique(configs, return_inverse=True)
        agents = [self.variants[config].agent for config in distinct]
        swept, mesh = self.group_of[first].swept, mesh_at(place)
        inputs = BlockInputs.of(agents, choices, seeds, self.request.eval_env, swept, mesh)
        return jax.device_put(inputs, place) if mesh is None else put_on(mesh, inputs)

    def steps(self, block: RunBlock, iterations: int | None = None) -> int:
        """The env steps that a block takes in so many iterations, or in all."""
        agent = self.agent_of(block)
        iterations = agent.iterations if iterations is None else iterations
        return len(block.runs) * iterations * agent.steps_per_iteration

    def point_steps(self, block: RunBlock) -> Int[np.ndarray, " point"]:
        """The env steps at each point. An extension's follow those of the run that it extends."""
        steps = point_steps(self.agent_of(block), self.options.log_points)
        if earlier := self.request.extends:
            before = earlier.runs[block.runs[0][0], 0].steps
            return np.concatenate([before, steps[steps > before[-1]]])
        return steps

    def trace(self, inputs: BlockInputs) -> Program:
        options = self.options
        return Program.trace(inputs, options.log_points, options.eval_episodes, options.eval_greedy)

    def _width(self, group: Group) -> int:
        runs = len(group.configs) * len(self.options.seed_list)
        slots = _slots() * jax.process_count()
        if self._devices_per_run > 1:
            slots = len(self.workers()) * jax.process_count() // self.processes_per_run
        fitting = _block_width(runs, group.footprint, slots) if group.footprint else 1
        return min(runs, self.options.block_width or fitting)

    def _group(self, configs: list[int]) -> Group:
        variants = [self.variants[config] for config in configs]
        columns = zip(*(traced_values(each.agent).values() for each in variants), strict=True)
        swept = tuple(map(_varies, columns))
        if (footprint := self._traced(configs, lambda: footprint_of(variants[0].agent))) is None:
            return Group(configs, swept, None)
        footprint, settings = footprint.on_each(self._devices_per_run), variants[0].settings
        sizes = [f"{name}={show(settings[name])}" for name in _SIZES if name in settings]
        advice = f"Its sizes are {' '.join(sizes)}." if sizes else "Make it smaller."
        check_fits("One run", footprint.at_least, device_bytes(), advice)
        check_categories(*(each.agent.env for each in variants))
        return Group(configs, swept, footprint)

    def _refuse_unread_axes(self) -> None:
        """One group that reads an axis is enough, as where a switch is swept with it."""
        swept, read = [], set()
        for group in self._groups:
            if group.footprint is None:  # it might read any
                return
            paths = traced_values(self.variants[group.configs[0]].agent)
            names = [
                ENV_PARAMS + path.rpartition("/")[2] if path.startswith("env/") else path
                for path in paths
            ]
            swept += itertools.compress(names, group.swept)
            read.update(itertools.compress(names, group.footprint.reads))
        if unread := [name for name in swept if name not in read]:
            raise InputError(f"{unread[0]} is swept, but nothing reads it.")

    def _traced(self, configs: list[int], trace: Callable[[], Result]) -> Result | None:
        """Bad input is refused for the whole sweep. Any other error fails only these configs."""
        try:
            with config_at_fault():
                return trace()
        except ConfigError as error:
            self.errors[configs[0]] = error.original
        return None

    def _trace_first(self, group: Group) -> Program:
        return self.trace(self.inputs([(group.configs[0], 0)], self.workers()[0]))

    def _check_fits(self) -> None:
        available, points = device_bytes(), 0
        for group in self._groups:
            if group.footprint is None:
                continue
            width = self.widths[group.configs[0]]
            block = f"block_width={width}"
            check_fits(block, width * group.footprint.at_least, available, "Lower it.")

            program = self._traced(group.configs, functools.partial(self._trace_first, group))
            if program is None:
                continue
            scoring = f"eval_episodes={self.options.eval_episodes}"
            check_fits(scoring, largest_array(program.score), available, "Lower it.")
            curves = jax.tree.leaves(program.start.out_info.curves)
            runs = len(group.configs) * len(self.options.seed_list)
            points += runs * sum(map(size_of, curves)) // width
        if len(self.errors) == len(self._groups):
            raise next(iter(self.errors.values()))
        curves = f"Keeping log_points={self.options.log_points} for every run"
        check_fits(curves, points * self._configs // len(self.variants), host_bytes(), "Lower it.")


def mesh_at(place: jax.sharding.Sharding) -> Any:
    """A worker's mesh, or `None` if it has a single device."""
    return place.mesh if isinstance(place, NamedSharding) else None


def _varies(column: Sequence[np.ndarray]) -> bool:
    """Configs often share one large array, such as a dataset, which need not be read."""
    return any(each is not column[0] and (each != column[0]).any() for each in column)


def _workers(footprints: Sequence[Footprint], widths: Sequence[int]) -> list[SingleDeviceSharding]:
    """A place for each thread that trains blocks.

    Runs never communicate, so each device takes whole blocks as it becomes free. On a CPU each
    core does, because XLA's own threads do little for products this small.
    """
    devices = jax.local_devices()
    if jax.default_backend() == "cpu":
        largest = max(each.at_most * width for each, width in zip(footprints, widths, strict=True))
        count = max(1, min(_slots(), device_bytes() // largest))
        devices = [devices[index % len(devices)] for index in range(count)]
    return [SingleDeviceSharding(device) for device in devices]


def _block_width(runs: int, footprint: Footprint, slots: int) -> int:
    """The width that keeps every worker busy, fits in memory, and leaves little padding."""
    if jax.default_backend() == "cpu":
        widest = min(_WIDEST_CPU_BLOCK, _CPU_CACHE_BYTES // max(footprint.largest_product, 1))
        widest = min(widest, device_bytes() // (_slots() * footprint.at_most))
    else:
        widest = device_bytes() // footprint.at_most
    rounds = math.ceil(runs / (slots * max(widest, 1)))
    return math.ceil(runs / (slots * rounds))


def describe_devices() -> str:
    """What the whole job trains on, such as `the CPU` or `4 x NVIDIA H100`."""
    processes = jax.process_count()
    if jax.default_backend() == "cpu":
        described = "the CPU"
    else:
        kinds = collections.Counter(device.device_kind for device in jax.devices())
        described = " and ".join(f"{count} x {kind}" for kind, count in kinds.items())
    return f"{described} in {processes} processes" if processes > 1 else described


def _slots() -> int:
    if jax.default_backend() != "cpu":
        return jax.local_device_count()
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return max(cores or 1, jax.local_device_count())


class ConfigError(Exception):
    """An error in tracing, compiling or running a config's program. It stops no other config."""

    def __init__(self, original: Exception) -> None:
        super().__init__(_one_line(original))
        self.original = original

    def free_arrays(self) -> None:
        """Free the arrays that its traceback holds, which the other configs may need room for."""
        traceback.clear_frames(self.__traceback__)
        traceback.clear_frames(self.original.__traceback__)


@contextlib.contextmanager
def config_at_fault() -> Iterator[None]:
    """Goes around a config's own work, and never around a callback or a write to the disk."""
    try:
        with raising_env_errors():
            yield
    except InputError:
        raise
    except Exception as error:
        raise ConfigError(error) from error


def _one_line(error: Exception) -> str:
    """JAX quotes the whole traceback of a host callback, whose cause comes at its end."""
    text = str(error).strip()
    quoted = re.findall(r"^[\w.]+(?:Error|Exception): .*", text, re.MULTILINE)
    first = text.partition("\n")[0]
    line = quoted[-1] if quoted else f"{type(error).__name__}: {first}".removesuffix(": ")
    return line[:_LONGEST_MESSAGE]
