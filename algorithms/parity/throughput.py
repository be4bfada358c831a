"""Steps per second and peak memory against Linen's, in rounds that go on until they decide."""

import contextlib
import multiprocessing
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Float

from algorithms.benchmark.serving import peak_mebibytes
from algorithms.parity import contenders, flops
from algorithms.parity.cases import Case
from algorithms.parity.contenders import Side
from algorithms.parity.digests import digest
from algorithms.parity.races import Race
from algorithms.parity.run_digest import run_digest
from algorithms.rounds import Median, alternate, median_interval

LEAST_SPEED = 0.95
MOST_MEMORY = 1.10
LOOKS = (12, 24, 48)
"""After how many rounds a race is judged. It ends at the first of them that decides it."""
# A race whose rounds have taken this many seconds does not go on to another look.
_CPU_PATIENCE, _GPU_PATIENCE = 90, 20
PINNED_ROUNDS = 10
"""In how many of the first rounds the pinned sides take their turns too."""


class Entry(NamedTuple):
    """A side, on all the cores or pinned to one."""

    side: Side
    pinned: bool = False


Seconds = dict[Entry, Float[np.ndarray, " round"]]
_LINEN = Entry("Linen")


class Runner(NamedTuple):
    """One entry, compiled and waiting in its own process."""

    compile_seconds: float
    seconds: Callable[[], float]
    peak_mebibytes: Callable[[], float]


def own_process(pinned: bool) -> ProcessPoolExecutor:
    spawn = multiprocessing.get_context("spawn")
    if not pinned:
        return ProcessPoolExecutor(1, spawn)
    # Before JAX is imported, which sizes its threads by the cores. It is the same for every side.
    core = max(os.sched_getaffinity(0))
    return ProcessPoolExecutor(1, spawn, initializer=os.sched_setaffinity, initargs=(0, {core}))


@contextlib.contextmanager
def start_runners(case: Case, entries: Sequence[Entry]) -> Iterator[dict[Entry, Runner]]:
    """The processes start together. After that, only one works at a time."""

    def runner(pool: ProcessPoolExecutor) -> Runner:
        return Runner(
            pool.submit(contenders.warm_up).result(),
            lambda: pool.submit(contenders.race).result(),
            lambda: pool.submit(peak_mebibytes).result(),
        )

    with contextlib.ExitStack() as stack:
        pools = {entry: stack.enter_context(own_process(entry.pinned)) for entry in entries}
        for built in [pool.submit(contenders.build, x.side, case) for x, pool in pools.items()]:
            built.result()
        yield {entry: runner(pool) for entry, pool in pools.items()}


def run_race(race: Race) -> list[dict[str, Any]]:
    """A row for each of eqxrl's sides, and then one with no verdict for each that is pinned."""
    with start_runners(race.case, _entries(race)) as runners:
        peaks = {entry: runner.peak_mebibytes() for entry, runner in runners.items()}
        seconds, peak_flops = _time_until_decided(race, runners)
    steps = race.case.config["TOTAL_TIMESTEPS"]
    flops_per_step = flops.flops_per_step(race.case)
    rows = []
    for entry in [entry for entry in runners if entry.side != "Linen"]:
        pair = {"eqxrl": entry, "Linen": Entry("Linen", entry.pinned)}
        times = {name: seconds[each][: len(seconds[entry])] for name, each in pair.items()}
        rates = {name: steps * race.case.seeds / float(np.median(x)) for name, x in times.items()}
        mode = "run" if entry.side == "eqxrl.run" else "vmap" if race.case.seeds > 1 else "jit"
        row = {
            "case": race.name,
            "mode": mode,
            "seeds": race.case.seeds,
            "steps": steps,
            "seconds": {name: x.tolist() for name, x in times.items()},
            "steps_per_second": rates,
            "flops_per_step": flops_per_step,
            "peak_flops_per_second": None if entry.pinned else peak_flops,
            "compile_seconds": {name: runners[x].compile_seconds for name, x in pair.items()},
            "peak_mebibytes": {name: peaks[x] for name, x in pair.items()},
            "memory_ratio": peaks[entry] / peaks[pair["Linen"]],
            "verdict": None,
        }
        if entry.pinned:
            row["ratio"] = median_interval(times["Linen"] / times["eqxrl"])
            row["gain_from_cores"] = {name: _gain(seconds, x) for name, x in pair.items()}
        else:
            row["ratio"] = _speed_ratio(seconds, entry)
            if race.judged:
                row |= _judge(race.case, entry, row["ratio"], row["memory_ratio"])
        rows.append(row)
    return rows


def digest_race(race: Race) -> str:
    def program(side: Side) -> jax.stages.Lowered | str:
        if side == "eqxrl.run":
            return run_digest(contenders.timed_agent(race.case), seeds=race.case.seeds)
        return contenders.lower(contenders.trainer(side, race.case), contenders.keys_of(race.case))

    programs = [program(side) for side in ("Linen", *race.sides)]
    rule = (LEAST_SPEED, MOST_MEMORY, LOOKS, _CPU_PATIENCE, _GPU_PATIENCE, PINNED_ROUNDS)
    return digest(programs, race.case.config, _entries(race), race.judged, rule)


def speed_interval(ratios: Float[np.ndarray, " round"]) -> Median:
    """Each look spends an equal share of 5%, so the interval holds at 95% wherever a race ends."""
    return median_interval(ratios, 1 - 0.05 / len(LOOKS))


def judge_speed(ratio: Median) -> str:
    if ratio["low"] is not None and ratio["low"] >= LEAST_SPEED:
        return "pass"
    if ratio["high"] is not None and ratio["high"] < LEAST_SPEED:
        return "fail"
    return "inconclusive"


def _entries(race: Race) -> list[Entry]:
    entries = [_LINEN, *map(Entry, race.sides)]
    can_pin = hasattr(os, "sched_getaffinity") and len(os.sched_getaffinity(0)) > 1
    if race.pinned and can_pin:
        entries += [Entry(entry.side, pinned=True) for entry in entries]
    return entries


def _time_until_decided(race: Race, runners: dict[Entry, Runner]) -> tuple[Seconds, float | None]:
    """Each entry's seconds, and on a CPU the peak FLOP/s between them. A decided one drops out."""
    on_cpu = jax.default_backend() == "cpu"
    probe = {"peak": flops.product_flops_per_second} if on_cpu else {}
    seconds: Seconds = {entry: np.empty(0) for entry in runners}
    rates = []

    def take_turns(entries: list[Entry], until: int) -> None:
        sides = {entry: runners[entry].seconds for entry in entries}
        answers: dict[Any, Any] = alternate({**probe, **sides}, until - len(seconds[_LINEN]))
        rates.extend(answers.pop("peak", []))
        for entry, more in answers.items():
            seconds[entry] = np.append(seconds[entry], more)

    looks = LOOKS if race.judged else [2]
    take_turns(list(runners), until=min(PINNED_ROUNDS, looks[0]))
    undecided = [Entry(side) for side in race.sides]
    for rounds in looks:
        take_turns([_LINEN, *undecided], until=rounds)
        undecided = [
            x for x in undecided if judge_speed(_speed_ratio(seconds, x)) == "inconclusive"
        ]
        spent = sum(each.sum() for entry, each in seconds.items() if not entry.pinned)
        if not undecided or spent > (_CPU_PATIENCE if on_cpu else _GPU_PATIENCE):
            break
    return seconds, max(rates, default=None)


def _speed_ratio(seconds: Seconds, entry: Entry) -> Median:
    return speed_interval(seconds[_LINEN][: len(seconds[entry])] / seconds[entry])


def _gain(seconds: Seconds, pinned: Entry) -> Median:
    """A side's speed on all the cores as a multiple of that on one, round by round."""
    return median_interval(seconds[pinned] / seconds[Entry(pinned.side)][: len(seconds[pinned])])


def _judge(case: Case, entry: Entry, ratio: Median, memory: float) -> dict[str, Any]:
    if memory > MOST_MEMORY:
        # A process's peak scatters, so one high reading is not enough to fail.
        memory = float(np.median([memory, *(_memory_ratio(case, entry) for _ in range(2))]))
    verdict = "fail" if memory > MOST_MEMORY else judge_speed(ratio)
    return {"memory_ratio": memory, "verdict": verdict}


def _memory_ratio(case: Case, entry: Entry) -> float:
    with start_runners(case, [_LINEN, entry]) as runners:
        return runners[entry].peak_mebibytes() / runners[_LINEN].peak_mebibytes()
