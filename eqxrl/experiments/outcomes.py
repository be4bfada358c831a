"""Keep what each block came to, in memory and in the run folder, and make runs of it."""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
from jaxtyping import PyTree

from eqxrl.annealing import annealed
from eqxrl.envs.teams import num_rewards_summed
from eqxrl.experiments.plan import Plan, RunBlock
from eqxrl.policy import Policy
from eqxrl.ranking import task_of
from eqxrl.report.methods import env_label
from eqxrl.results import COUNTS, FIRST_METRICS, Run, Status, final_env_params
from eqxrl.storage.checkpoints import (
    Finished,
    KeptStates,
    Listing,
    RunNames,
    list_snapshots,
    snapshot_path,
)
from eqxrl.storage.fingerprints import env_param_hashes
from eqxrl.storage.loading import origins_of
from eqxrl.storage.run_folder import RunFolder, policy_path, read_policy


class Outcomes:
    """The blocks of a plan that have finished or failed.

    Attributes:
        errors: For each block that an exception stopped, by name, what it said.
        checksums: Those of the policy files, by config and seed.
        snapshots: Those of the snapshots in the folder, once `runs` has been called.
    """

    def __init__(self, plan: Plan, folder: RunFolder | None) -> None:
        self._plan, self._folder = plan, folder
        self.checkpoints = folder and folder.checkpoints
        # A block's policies are in memory only if this process trained them.
        self._kept: dict[str, tuple[Finished, Policy | None]] = {}
        self.errors: dict[str, str] = {}
        self.checksums: dict[tuple[int, int], str] = {}
        self.snapshots: Listing = {}
        self._snapshots_in_memory: dict[tuple[int, int], dict[str, Callable[[], Policy]]] = {}

    def add_snapshots(self, runs: RunNames, label: str, batch: Policy) -> None:
        """With a folder they go straight there, so memory does not grow with their number."""
        if self._folder:
            self._folder.write_policies([snapshot_path(*run, label) for run in runs], batch)
            return
        for index, run in enumerate(runs):
            getter = functools.partial(_policy_at, batch, index)
            self._snapshots_in_memory.setdefault(run, {})[label] = getter

    def add_states(self, block: RunBlock, states: PyTree) -> None:
        if self._folder:
            self._folder.write_states(block.runs, states)

    def add(self, block: RunBlock, finished: Finished, policies: Policy) -> None:
        if self._folder:
            checksums = self._folder.write_policies(
                [policy_path(*run) for run in block.runs], policies
            )
            self._folder.checkpoints.save_finished(block.name, block.runs, finished, checksums)
            self.checksums |= zip(block.runs, checksums, strict=True)
        self._kept[block.name] = finished, policies

    def load_finished(self, block: RunBlock) -> Finished | None:
        """What another process made of this block, if it finished it."""
        folder = self._folder
        if not (folder and folder.checkpoints.is_finished(block.name)):
            return None
        lacks_states = self._plan.request.output.keep_state and not folder.has_states(block.runs)
        if lacks_states or not folder.has_policies(block.runs):
            return None
        finished, expected = folder.checkpoints.finished(block.name, block.runs)
        checksums = folder.check_policies(block.runs, expected)
        self.checksums |= zip(block.runs, checksums, strict=True)
        self._kept[block.name] = finished, None
        return finished

    def runs(self) -> list[Run]:
        """Every run of the plan, those that other processes trained included."""
        if self._folder:
            self.snapshots = list_snapshots(self._folder.path)
        blocks = [part for block in self._plan.blocks() for part in self._parts(block)]
        runs = [run for x in blocks if x.name not in self.errors for run in self._finished_runs(x)]
        names = dict.fromkeys(name for run in runs for name in run.metrics)
        runs += [
            run for x in blocks if x.name in self.errors for run in self._failed_runs(x, names)
        ]
        by_name = {(run.config, run.seed): run for run in runs}
        configs, seeds = range(len(self._plan.variants)), self._plan.options.seed_list
        return list(self._with_conditions([by_name[x, seed] for x in configs for seed in seeds]))

    def statuses(self, block: RunBlock, finished: Finished) -> list[Status]:
        env, steps = self._plan.agent_of(block).env.name, self._plan.point_steps(block)[-1]
        return [finished.outcome(index, env, steps).status for index in range(len(block.runs))]

    def _with_conditions(self, runs: list[Run]) -> Iterator[Run]:
        request, shared = self._plan.request, {}
        if env := request.eval_env:
            params = request.settings()["eval_env_params"]
            label = env_label(env, params)
            shared = {"eval_env": env.name, "eval_env_params": params, "_eval_env_label": label}
        variants = {task_of(run): request.variants[run.config] for run in runs}
        labels = {
            task: env_label(annealed(variant.agent).env, final_env_params(variant.settings))
            for task, variant in variants.items()
        }
        origins = origins_of(request.start, request.options.seed_list) if request.start else {}
        for run in runs:
            yield dataclasses.replace(
                run,
                recipe=request.variants[run.config].recipe,
                eval_greedy=request.options.eval_greedy,
                _env_label=labels[task_of(run)],
                _num_rewards_summed=num_rewards_summed(request.variants[run.config].agent.env),
                _env_param_hashes=env_param_hashes(request.variants[run.config].agent.env),
                _eval_env_param_hashes=env_param_hashes(request.eval_env),
                _origin=origins.get(run.seed),
                **shared,
            )

    def _parts(self, block: RunBlock) -> Iterator[RunBlock]:
        """The block, or what it was split into when it failed."""
        if block.name in self.errors and (halves := block.halves()):
            for half in halves:
                yield from self._parts(half)
        else:
            yield block

    def _finished_runs(self, block: RunBlock) -> Iterator[Run]:
        if block.name not in self._kept and self.load_finished(block) is None:
            raise FileNotFoundError(f"What another process wrote of block {block.name} has gone")
        finished, policies = self._kept[block.name]
        steps = self._plan.point_steps(block)
        for index, run in enumerate(block.runs):
            variant = self._plan.variants[run[0]]
            yield Run(
                *run,
                variant.settings,
                steps=steps.copy(),
                metrics={name: curves[index] for name, curves in finished.metrics.items()},
                **finished.outcome(index, variant.settings["env"], steps[-1])._asdict(),
                _get_policy=self._policy_getter(block, index, policies),
                _get_state=self._state_getter(run),
                _on_the_way=self._snapshot_getters(run),
            )

    def _failed_runs(self, block: RunBlock, names: dict[str, None]) -> Iterator[Run]:
        """They have the steps that were planned and the metrics of the others, with no values."""
        steps = self._plan.point_steps(block)
        for config, seed in block.runs:
            metrics = {
                name: np.zeros_like(steps) if name in COUNTS else np.full(len(steps), np.nan, "f4")
                for name in (*FIRST_METRICS, *names)
            }
            settings, error = self._plan.variants[config].settings, self.errors[block.name]
            yield Run(config, seed, settings, "failed", None, steps.copy(), metrics, None, error)

    def _policy_getter(
        self, block: RunBlock, index: int, batch: Policy | None
    ) -> Callable[[], Policy]:
        if batch is not None:
            return functools.partial(_policy_at, batch, index)
        run = block.runs[index]
        return self._file_getter(run, policy_path(*run), self.checksums[run])

    def _state_getter(self, run: tuple[int, int]) -> Any:
        if not (self._folder and self._plan.request.output.keep_state):
            return None
        states = KeptStates(self._folder.path, self._folder.record["id"])
        return functools.partial(states.part, run)

    def _snapshot_getters(self, run: tuple[int, int]) -> dict[str, Callable[[], Policy]]:
        if not self._folder:
            return self._snapshots_in_memory.get(run, {})
        return {
            label: self._file_getter(run, snapshot_path(*run, label), checksum)
            for label, checksum in self.snapshots.get(run, {}).items()
        }

    def _file_getter(self, run: tuple[int, int], name: str, checksum: str) -> Callable[[], Policy]:
        assert self._folder
        agent = self._plan.variants[run[0]].agent
        return functools.partial(read_policy, self._folder.path / name, checksum, agent)


def _policy_at(batch: Policy, index: int) -> Policy:
    return jax.device_put(jax.tree.map(lambda leaf: leaf[index], batch))
