"""Give each seed of a request the leaves that it takes from `start_from`."""

import dataclasses
import os

import jax
import numpy as np
from jaxtyping import PyTree

from eqxrl.errors import InputError
from eqxrl.experiments.request import Request
from eqxrl.experiments.sweep import program_of
from eqxrl.storage.checkpoints import RunNames
from eqxrl.storage.fingerprints import digest_of
from eqxrl.storage.loading import ORIGINS
from eqxrl.storage.run_folder import read_record
from eqxrl.storage.states import START, read_start
from eqxrl.training.warm_start import StateLayout, sources_of, warmed
from eqxrl.trees import leaves_by_path


def with_start(request: Request) -> Request:
    """A folder has its own copy of them, so a resume does not need the source."""
    start, folder = request.start_from, request.out
    if start is None or request.start is not None:
        return request
    is_path = isinstance(start, str | os.PathLike)
    if not (is_path and request.resume and folder and (folder / START).exists()):
        return dataclasses.replace(request, start=_from_source(request))
    arrays = read_start(folder)
    if digest_of(arrays) != read_record(folder).get("fields", {}).get("start_from"):
        raise InputError(
            f"{folder / START} is the start of another run. Delete it to read start_from again."
        )
    return dataclasses.replace(request, start=arrays)


def _from_source(request: Request) -> dict[str, np.ndarray]:
    """Each array has a row for each source. Every config must fit."""
    assert request.start_from is not None
    seeds, arrays = len(request.options.seed_list), {}
    agents = {program_of(variant.agent): variant.agent for variant in request.variants}
    places = {program: StateLayout(agent) for program, agent in agents.items()}
    first = next(iter(agents))
    sources = sources_of(request.start_from, agents[first], places[first], seeds)
    for each in places.values():
        rows = [each.take(source) for source in sources]
        most = max(rows, key=len)
        for source, row in zip(sources, rows, strict=True):
            if row.keys() != most.keys():
                raise InputError(f"start_from={source.name}: of its seeds, only some have a state.")
        arrays |= {path: np.stack([np.asarray(row[path]) for row in rows]) for path in most}
    if sources[0].origin is not None:
        arrays[ORIGINS] = np.array([source.origin for source in sources], np.uint32)
    return arrays


def warm_start_block(request: Request, runs: RunNames, fresh: PyTree) -> PyTree:
    """A block's first state. A winner's seeds may be more than the sources, and take turns."""
    assert request.start is not None
    leaves, seeds = leaves_by_path(fresh), request.options.seed_list
    lanes = len(next(iter(leaves.values())))
    places = np.resize([seeds.index(seed) for _, seed in runs], lanes)
    taken = {path: x[places % len(x)] for path, x in request.start.items() if path in leaves}
    return _warmed(fresh, taken)


_warmed = jax.jit(jax.vmap(warmed), donate_argnums=0)
