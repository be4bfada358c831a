"""Keep what each block came to, in memory and in the run folder, and make runs of it."""

import functools
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Int

from eqxrl.envs.guard import describe_invalid, is_hopeless
from eqxrl.experiments.placement import RunBlock
from eqxrl.experiments.plan import Plan
from eqxrl.policy import Policy
from eqxrl.results import COUNTS, FIRST_METRICS, INVALID, Run, Status
from eqxrl.settings import plain
from eqxrl.storage.checkpoints import Checkpoints, Finished
from eqxrl.storage.run_folder import RunFolder
from eqxrl.training.curves import point_steps


class _Kept(NamedTuple):
    """`policies` are in memory only if this process trained them."""

    block: RunBlock
    finished: Finished
    policies: Policy | None


class Outcomes:
    """
    Attributes:
        errors: For each block that an exception stopped, by name, what it said.
        checksums: Those of the policy files, by config and seed.
    """

    def __init__(self, plan: Plan, folder: RunFolder | None) -> None:
        self._plan, self._folder = plan, folder
        self.store = folder and Checkpoints(folder.home, folder.record["format"])
        self._kept: dict[str, _Kept] = {}
        self.errors: dict[str, str] = {}
        self.checksums: dict[tuple[int, int], str] = {}

    def add(self, block: RunBlock, finished: Finished, policies: Policy) -> None:
        if self._folder and self.store:
            checksums = self._folder.write_policies(block.runs, policies)
            self.store.save_finished(block.name, block.runs, finished, checksums)
            self.checksums |= zip(block.runs, checksums, strict=True)
        self._kept[block.name] = _Kept(block, finished, policies)

    def take_up(self, block: RunBlock) -> Finished | None:
        """What another process made of this block, if it finished it."""
        if not (self._folder and self.store and self._is_stored(block)):
            return None
        finished, expected = self.store.finished(block.name, block.runs)
        checksums = self._folder.check_policies(block.runs, expected)
        self.checksums |= zip(block.runs, checksums, strict=True)
        self._kept[block.name] = _Kept(block, finished, None)
        return finished

    def store_again(self) -> list[RunBlock]:
        """Write what has gone from the folder, and give the blocks that are not in memory."""
        lost = []
        for block, finished, policies in list(self._kept.values()) if self._folder else []:
            if self._is_stored(block):
                continue
            if policies is None:
                lost.append(block)
            else:
                self.add(block, finished, policies)
        return lost

    def runs(self) -> list[Run]:
        """Every run of the plan, those that other processes trained included."""
        blocks = [part for block in self._plan.blocks() for part in self._parts(block)]
        runs = [run for x in blocks if x.name not in self.errors for run in self._finished_runs(x)]
        names = dict.fromkeys(name for run in runs for name in run.metrics)
        runs += [
            run for x in blocks if x.name in self.errors for run in self._failed_runs(x, names)
        ]
        by_name = {(run.config, run.seed): run for run in runs}
        configs, seeds = range(len(self._plan.variants)), self._plan.options.seed_list
        return [by_name[config, seed] for config in configs for seed in seeds]

    def statuses(self, block: RunBlock, finished: Finished) -> list[Status]:
        hopeless = is_hopeless(finished.metrics[INVALID].sum(axis=1), self._steps(block)[-1])
        return [
            "failed" if failed else "finished" if finite else "diverged"
            for failed, finite in zip(hopeless, finished.finite, strict=True)
        ]

    def _is_stored(self, block: RunBlock) -> bool:
        assert self._folder
        assert self.store
        return self.store.is_finished(block.name) and self._folder.has_policies(block.runs)

    def _parts(self, block: RunBlock) -> Iterator[RunBlock]:
        """The block, or what it was split into when it failed."""
        if block.name in self.errors and (halves := block.halves()):
            for half in halves:
                yield from self._parts(half)
        else:
            yield block

    def _finished_runs(self, block: RunBlock) -> Iterator[Run]:
        if block.name not in self._kept and self.take_up(block) is None:
            raise FileNotFoundError(f"What another process wrote of block {block.name} has gone")
        _, finished, policies = self._kept[block.name]
        steps = self._steps(block)
        for lane, status in enumerate(self.statuses(block, finished)):
            (config, seed), score = block.runs[lane], finished.eval_return[lane]
            env, invalid = self._plan.variants[config].settings["env"], finished.metrics[INVALID]
            error = describe_invalid(env, invalid[lane].sum(), steps[-1])
            yield Run(
                config,
                seed,
                self._plan.variants[config].settings,
                status,
                plain(score) if math.isfinite(score) else None,
                steps.copy(),
                {name: curves[lane] for name, curves in finished.metrics.items()},
                self._policy_getter(block, lane, policies),
                error if status == "failed" else None,
                self._plan.variants[config].recipe,
                _mishaps_at(finished, lane),
            )

    def _failed_runs(self, block: RunBlock, names: dict[str, None]) -> Iterator[Run]:
        """They have the steps that were planned and the metrics of the others, with no values."""
        steps = self._steps(block)
        for config, seed in block.runs:
            metrics = {
                name: np.zeros_like(steps) if name in COUNTS else np.full(len(steps), np.nan, "f4")
                for name in (*FIRST_METRICS, *names)
            }
            settings, error = self._plan.variants[config].settings, self.errors[block.name]
            recipe = self._plan.variants[config].recipe
            yield Run(
                config, seed, settings, "failed", None, steps.copy(), metrics, None, error, recipe
            )

    def _steps(self, block: RunBlock) -> Int[np.ndarray, " point"]:
        return point_steps(self._plan.agent_of(block), self._plan.options.log_points)

    def _policy_getter(
        self, block: RunBlock, lane: int, batch: Policy | None
    ) -> Callable[[], Policy]:
        if batch is not None:
            return functools.partial(_policy_at, batch, lane)
        assert self._folder
        run = block.runs[lane]
        agent = self._plan.variants[run[0]].agent
        return functools.partial(self._folder.read_policy, *run, self.checksums[run], agent)


def _mishaps_at(finished: Finished, lane: int) -> dict[str, int]:
    counts = {kind: int(each[lane]) for kind, each in sorted(finished.eval_mishaps.items())}
    return counts if any(counts[kind] for kind in counts if kind != "episodes") else {}


def _policy_at(batch: Policy, lane: int) -> Policy:
    return jax.device_put(jax.tree.map(lambda leaf: leaf[lane], batch))
