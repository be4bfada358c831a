"""Train many seeds in chunks, with progress and a run folder."""

import contextlib
import functools
import importlib
import math
import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path

import jax
import numpy as np

from eqxrl.agent import AbstractAgent, agent_name, describe_agent
from eqxrl.report.progress import Progress
from eqxrl.results import Run, Runs
from eqxrl.settings import plain, values_of
from eqxrl.storage import run_folder
from eqxrl.storage.files import write_atomically
from eqxrl.training.block import Program
from eqxrl.training.curves import Curves, point_ends
from eqxrl.training.options import RunOptions
from eqxrl.training.placement import Placement, place
from eqxrl.training.train import check_agent

# Long enough to hide Python's share, short enough for a lively bar and a prompt Ctrl-C.
_CHUNK_SECONDS = 0.3


def run(
    agent: AbstractAgent,
    *,
    seeds: int = 1,
    seed: int = 0,
    out: str | os.PathLike[str] | None = None,
    log_points: int = 200,
    eval_episodes: int = 128,
    progress: bool = False,
) -> Runs:
    """Train several seeds, on every core.

    Args:
        agent: The algorithm, its env and its settings.
        seeds: How many seeds to train.
        seed: The first of them. Seed `s` starts from `jax.random.key(s)`.
        out: A folder for the settings, metrics, policies and plot. One that holds a run is
            refused. With `None`, nothing is written and nothing is evaluated.
        log_points: The most points on each curve.
        eval_episodes: How many greedy episodes score each final policy.
        progress: Show progress on standard error.
    """
    check_agent(agent)
    options = RunOptions(seeds=seeds, seed=seed, log_points=log_points, eval_episodes=eval_episodes)
    folder = None if out is None else Path(out)
    if folder is None:
        options = RunOptions(**{**values_of(options), "eval_episodes": 0})
    else:
        run_folder.check_free(folder)

    began = time.perf_counter()
    name, placement = agent_name(type(agent)), place(options.seeds)
    traced = Program.trace(agent, placement.width, options)
    total_steps = options.seeds * agent.iterations * agent.steps_per_iteration
    title = f"{type(agent).__name__} on {agent.env.name}"
    config = {"agent": name, **describe_agent(agent), **values_of(options)}
    claim = contextlib.nullcontext() if folder is None else run_folder.claimed(folder, config)
    with claim, Progress(title, total_steps, enabled=progress) as display:
        program = traced.compile()
        compiled = time.perf_counter()
        display.start()
        # Slow to import, so the otherwise idle main thread does it during training.
        imports = () if folder is None else ("eqxrl.report.plots", "scipy.stats")
        runs = _train_blocks(program, agent, options, placement, display, imports)
        seconds = time.perf_counter() - compiled

    if folder is not None:
        from eqxrl.report.plots import curves_png

        timing = {
            "compile_seconds": compiled - began,
            "train_seconds": seconds,
            "steps_per_second": total_steps / seconds,
        }
        run_folder.write_results(
            folder, runs, agent=name, timing=timing, block_width=placement.width
        )
        write_atomically(folder / run_folder.CURVES, curves_png(title, {"": list(runs)}))
    return runs


def _train_blocks(
    program: Program,
    agent: AbstractAgent,
    options: RunOptions,
    placement: Placement,
    display: Progress,
    imports: tuple[str, ...],
) -> Runs:
    width, seeds = placement.width, range(options.seed, options.seed + options.seeds)
    stop = threading.Event()
    train = functools.partial(_train_block, program, agent, width, display, stop)
    with ThreadPoolExecutor(placement.workers) as pool:
        try:
            futures = [
                pool.submit(train, seeds[at : at + width]) for at in range(0, len(seeds), width)
            ]
            for module in imports:
                importlib.import_module(module)
            for future in as_completed(futures):
                future.result()
        finally:
            stop.set()
    return Runs([{}], [run for future in futures for run in future.result()])


def _train_block(
    program: Program,
    agent: AbstractAgent,
    width: int,
    display: Progress,
    stop: threading.Event,
    block: range,
) -> list[Run]:
    if stop.is_set():
        return []
    # A short last block repeats its seeds, so that it needs no program of its own.
    seeds = np.resize(np.array(block, np.int32), width)
    carry = program.start(agent, seeds)
    done, chunk = 0, 1
    while done < agent.iterations:
        if stop.is_set():
            return []
        began, last = time.perf_counter(), min(done + chunk, agent.iterations)
        carry = program.advance(agent, seeds, carry, np.int32(done), np.int32(last))
        # Copied, because a view would keep the next chunk from reusing the buffer.
        curves = jax.tree.map(lambda leaf: np.array(leaf)[: len(block)], carry.curves)
        steps = (last - done) * agent.steps_per_iteration * len(block)
        display.advance(steps, block, _latest_returns(curves))
        fitting = int(chunk * _CHUNK_SECONDS / (time.perf_counter() - began))
        done, chunk = last, max(1, min(fitting, 8 * chunk))

    outcome, curves = jax.device_get((program.finish(agent, seeds, carry), carry.curves))
    steps = point_ends(agent.iterations, curves.means.shape[1]) * agent.steps_per_iteration
    settings, runs = describe_agent(agent), []
    for index, seed in enumerate(block):
        (policy, finite, score), own = jax.tree.map(lambda x, at=index: x[at], (outcome, curves))
        status = "finished" if finite else "diverged"
        score = plain(score) if finite and math.isfinite(score) else None
        get_policy = functools.partial(jax.device_put, policy)
        runs.append(Run(0, seed, settings, status, score, steps, own.metrics(), get_policy))
    return runs


def _latest_returns(curves: Curves) -> list[float]:
    """Each seed's most recent mean return, for those that have ended an episode."""
    known = (curve[~np.isnan(curve)] for curve in curves.metrics()["episode_return"])
    return [float(curve[-1]) for curve in known if curve.size]
