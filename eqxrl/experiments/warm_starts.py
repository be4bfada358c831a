"""Warm starts in `run`: a source for each seed, and a copy of them in the run folder."""

import dataclasses
import os

import jax
import numpy as np
from jaxtyping import PyTree

from eqxrl.errors import InputError
from eqxrl.experiments.request import Request
from eqxrl.experiments.sweep import program_of
from eqxrl.storage.checkpoints import START, RunNames, read_start
from eqxrl.storage.fingerprints import digest_of
from eqxrl.storage.loading import ORIGINS
from eqxrl.storage.migrations import without_wrappers
from eqxrl.storage.records import read_record
from eqxrl.training.warm_start import StateLayout, read_sources, warm_start
from eqxrl.trees import leaves_by_path

_warm_start_all = jax.jit(jax.vmap(warm_start), donate_argnums=0)


def with_start(request: Request) -> Request:
    """The request with the arrays that its seeds start from. A resume reads the folder's copy."""
    start, folder = request.start_from, request.out
    if start is None or request.start is not None:
        return request
    is_path = isinstance(start, str | os.PathLike)
    if not (is_path and request.resume and folder and (folder / START).exists()):
        return dataclasses.replace(request, start=_start_arrays(request))
    arrays = read_start(folder)
    if digest_of(arrays) != read_record(folder).get("fields", {}).get("start_from"):
        raise InputError(
            f"{folder / START} is the start of another run. Delete it to read start_from again."
        )
    return dataclasses.replace(request, start=arrays)


def _start_arrays(request: Request) -> dict[str, np.ndarray]:
    """Each array has a row for each source. Every config must fit."""
    assert request.start_from is not None
    seeds, arrays = len(request.options.seed_list), {}
    agents = {program_of(variant.agent): variant.agent for variant in request.variants}
    layouts = {program: StateLayout(agent) for program, agent in agents.items()}
    first = next(iter(agents))
    sources = read_sources(request.start_from, agents[first], layouts[first], seeds)
    for layout in layouts.values():
        rows = [layout.take(source) for source in sources]
        most = max(rows, key=len)
        for source, row in zip(sources, rows, strict=True):
            if row.keys() != most.keys():
                raise InputError(
                    f"start_from={source.name}: only some of its seeds have a saved state."
                )
        arrays |= {path: np.stack([np.asarray(row[path]) for row in rows]) for path in most}
    if sources[0].origin is not None:
        arrays[ORIGINS] = np.array([source.origin for source in sources], np.uint32)
    return arrays


def warm_start_block(request: Request, runs: RunNames, fresh: PyTree) -> PyTree:
    """A block's first state. A winner's seeds may be more than the sources, and take turns."""
    assert request.start is not None
    leaves, seeds = leaves_by_path(fresh), request.options.seed_list
    width = len(next(iter(leaves.values())))
    rows = np.resize([seeds.index(seed) for _, seed in runs], width)
    start = without_wrappers(request.start, fresh)
    taken = {path: x[rows % len(x)] for path, x in start.items() if path in leaves}
    return _warm_start_all(fresh, taken)
