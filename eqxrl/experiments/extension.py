"""Tell a request that extends a finished run, and say how its schedules go on."""

import dataclasses
import logging
from pathlib import Path
from typing import Any

import jax
import numpy as np

from eqxrl.agent import AbstractAgent
from eqxrl.errors import InputError
from eqxrl.experiments.request import Earlier, Request
from eqxrl.experiments.sweeps.variants import dormant_settings, make_variants, program_of
from eqxrl.settings import show
from eqxrl.storage.checkpoints import CHECKPOINT
from eqxrl.storage.differences import LENGTH, first_difference, without_length
from eqxrl.storage.extensions import EXTENSION
from eqxrl.storage.files import make_folder, read_bytes, write_atomically
from eqxrl.storage.loading import read_runs
from eqxrl.storage.records import EXTENDED_FROM, PLAN, SUMMARY, WINNER, read_summary
from eqxrl.storage.run_folder import can_go_on, read_record
from eqxrl.storage.snapshots import SNAPSHOTS, snapshot_path
from eqxrl.storage.states import STATES
from eqxrl.training import loop
from eqxrl.trees import Packed, for_jit


def is_extension(request: Request) -> bool:
    """Whether it resumes a finished run with another number of steps."""
    folder = request.out
    if not (request.resume and folder and (folder / SUMMARY).exists()) or can_go_on(folder):
        return False
    if request.extends:  # it trains one
        return False
    stored = {run["config"]: run["settings"].get(LENGTH) for run in read_summary(folder)["runs"]}
    pairs = zip(stored.values(), request.variants, strict=False)
    return any(length != variant.settings.get(LENGTH) for length, variant in pairs)


def extension_of(request: Request, folder: Path) -> Request:
    """The request that trains the further steps. What cannot be extended is refused."""
    earlier = Earlier(folder, read_summary(folder), read_runs(folder))
    for config, variant in enumerate(request.variants):
        before, agent = earlier.runs[config, 0], variant.agent
        begun = (
            f"{folder} was begun with {LENGTH}={show(before.settings.get(LENGTH))}, not "
            f"{agent.total_timesteps}."
        )
        if agent.iterations * agent.steps_per_iteration <= before.steps[-1]:
            least = before.steps[-1] + agent.steps_per_iteration
            raise InputError(f"{begun} An extension needs at least {LENGTH}={least}.")
        if request.options.pbt_rounds or not (folder / STATES).is_dir():
            cause = (
                "A run with pbt_rounds"
                if request.options.pbt_rounds
                else "A run that finished without keep_state=true"
            )
            raise InputError(
                f"{begun} {cause} cannot be extended, but start_from={folder} begins a new run "
                "from its policies."
            )
    out = folder / EXTENSION
    if (out / PLAN).exists() or (out / SUMMARY).exists():
        _check_same_length(out, request)
    elif others := [path for path in out.glob("[!.]*") if path.name != CHECKPOINT]:
        raise InputError(f"{others[0]} is in the way: an extension needs {out} to itself.")
    else:
        for run in earlier.runs:
            earlier.states.check((run.config, run.seed))
    return dataclasses.replace(request, out=out, extends=earlier)


def in_stages(request: Request, lengths: Any) -> list[Request]:
    """What repeats a run that finished at each of these lengths, and was then extended.

    An unbroken run would differ, since schedules span the length that is being trained.
    """
    if not isinstance(lengths, list):
        raise InputError(f"{EXTENDED_FROM}={show(lengths)}: must be a list of {LENGTH}.")
    if not lengths:
        return [request]
    output = dataclasses.replace(request.output, keep_state=True)
    request = dataclasses.replace(request, output=output)
    first, *later = (*(_at_length(request, length) for length in lengths), request)
    stages = [first, *(dataclasses.replace(stage, resume=True) for stage in later)]
    if request.resume and request.out and (request.out / SUMMARY).exists():
        passed = len(read_summary(request.out).get(EXTENDED_FROM, []))
        return stages[min(passed, len(lengths)) :]
    return stages


def _at_length(request: Request, length: Any) -> Request:
    agent, variants = request.agent, request.variants
    configs = [{x: each.changes[x] for x in each.changes if x != LENGTH} for each in variants]
    if not isinstance(length, list):
        agent = dataclasses.replace(agent, total_timesteps=length)
    elif len(length) == len(configs):
        configs = [config | {LENGTH: own} for config, own in zip(configs, length, strict=True)]
    else:
        raise InputError(f"{EXTENDED_FROM}: {show(length)} must have an entry for each config.")
    shorter = make_variants(agent, configs, dormant_settings(request.agent, variants))
    request = dataclasses.replace(request, agent=agent, variants=shorter)
    return request.with_recipes([variant.recipe for variant in variants])


def _check_same_length(out: Path, request: Request) -> None:
    stored = read_record(out)["settings"]
    if stored.get(LENGTH) != request.settings().get(LENGTH):
        raise InputError(
            f"{out} holds an unfinished extension to {LENGTH}={show(stored.get(LENGTH))}. Resume "
            "with that, or delete that folder."
        )


def earlier_winner(search: Earlier | None, winner: Request) -> Earlier | None:
    """The same winner is extended too. A new one trains from its start."""
    if not (search and search.runs.winner and (search.folder / WINNER / STATES).is_dir()):
        return None
    folder = search.folder / WINNER
    summary = read_summary(folder)
    then, now = without_length(summary["settings"]), without_length(winner.settings())
    if first_difference(then, now, winner.unrecorded()):
        return None
    return Earlier(folder, summary, search.runs.winner)


def keep_final_policies(earlier: Earlier, folder: Path) -> None:
    """As snapshots, since more steps may make a policy worse."""
    make_folder(folder / SNAPSHOTS)
    for run in earlier.summary["runs"]:
        final = earlier.folder / run["policy"]
        copy = folder / snapshot_path(run["config"], run["seed"], str(run["steps"]))
        if final.exists() and not copy.exists():
            write_atomically(copy, read_bytes(final))


def tell_of_schedules(request: Request, earlier: Earlier) -> None:
    """A schedule that spans the run shows as a difference between the two lengths' programs."""
    programs = {program_of(x.agent): config for config, x in enumerate(request.variants)}
    for config in programs.values():
        agent, before = request.variants[config].agent, earlier.runs[config, 0]
        shorter = dataclasses.replace(agent, total_timesteps=before.settings[LENGTH])
        if _step_as_text(shorter) != _step_as_text(agent):
            logging.getLogger("eqxrl").warning(
                f"{type(agent).__name__} has a schedule that spans {LENGTH}, as with anneal_lr. It "
                f"goes on as in a run of {agent.total_timesteps:,} steps, from "
                f"{shorter.iterations / agent.iterations:.0%} of the way. So what had decayed "
                "rises again, and the result is not that of an unbroken run."
            )
            return


def _step_as_text(agent: AbstractAgent) -> str:
    def step(packed: Packed[AbstractAgent], iteration: Any) -> Any:
        agent, key = packed.unpack(), jax.random.key(iteration)
        return loop.step(agent, loop.initial_state(agent, key), iteration, key)

    return jax.jit(step).lower(for_jit(agent), np.int32(0)).as_text()
