"""Steps per second and peak memory against Linen's, in rounds that go on until they decide."""

import contextlib
import multiprocessing
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Float

from algorithms.benchmark.serving import peak_mebibytes
from algorithms.parity import contenders, flops
from algorithms.parity.cases import Case
from algorithms.parity.contenders import Side
from algorithms.parity.races import Race
from algorithms.rounds import Median, alternate, median_interval

LEAST_SPEED = 0.95
MOST_MEMORY = 1.10
LOOKS = (12, 24, 48)
"""After how many rounds a race is judged. It ends at the first of them that decides it."""
# A race whose rounds have taken this many seconds does not go on to another look.
_CPU_PATIENCE, _GPU_PATIENCE = 90, 20


class Runner(NamedTuple):
    """One side, compiled and waiting in its own process."""

    compile_seconds: float
    seconds: Callable[[], float]
    peak_mebibytes: Callable[[], float]


@contextlib.contextmanager
def start_runners(case: Case, sides: list[Side]) -> Iterator[dict[Side, Runner]]:
    """The processes start together. After that, only one works at a time."""

    def runner(pool: ProcessPoolExecutor) -> Runner:
        return Runner(
            pool.submit(contenders.warm_up).result(),
            lambda: pool.submit(contenders.race).result(),
            lambda: pool.submit(peak_mebibytes).result(),
        )

    spawn = multiprocessing.get_context("spawn")
    with contextlib.ExitStack() as stack:
        pools: dict[Side, ProcessPoolExecutor] = {
            side: stack.enter_context(ProcessPoolExecutor(1, spawn)) for side in sides
        }
        for built in [pool.submit(contenders.build, side, case) for side, pool in pools.items()]:
            built.result()
        yield {side: runner(pool) for side, pool in pools.items()}


def run_race(race: Race) -> list[dict[str, Any]]:
    """A row for each of eqxrl's sides."""
    with start_runners(race.case, ["Linen", *race.goals]) as runners:
        peaks = {side: runner.peak_mebibytes() for side, runner in runners.items()}
        seconds, peak_flops = _time_until_decided(race, runners)
    steps = race.case.config["TOTAL_TIMESTEPS"]
    flops_per_step = flops.flops_per_step(race.case)
    rows = []
    for side, goal in race.goals.items():
        pair: dict[str, Side] = {"eqxrl": side, "Linen": "Linen"}
        times = {name: seconds[each][: len(seconds[side])] for name, each in pair.items()}
        rates = {name: steps * race.case.seeds / float(np.median(x)) for name, x in times.items()}
        ratio, memory = _speed_ratio(seconds, side), peaks[side] / peaks["Linen"]
        if race.judged and memory > MOST_MEMORY:
            # A process's peak scatters, so one high reading is not enough to fail.
            again = [_memory_ratio(race.case, side) for _ in range(2)]
            memory = float(np.median([memory, *again]))
        verdict = "fail" if memory > MOST_MEMORY else judge_speed(ratio)
        rows.append(
            {
                "case": race.name,
                "mode": "run" if side == "eqxrl.run" else "vmap" if race.case.seeds > 1 else "jit",
                "seeds": race.case.seeds,
                "steps": steps,
                "seconds": {name: x.tolist() for name, x in times.items()},
                "steps_per_second": rates,
                "flops_per_step": flops_per_step,
                "peak_flops_per_second": peak_flops,
                "compile_seconds": {name: runners[x].compile_seconds for name, x in pair.items()},
                "peak_mebibytes": {name: peaks[x] for name, x in pair.items()},
                "ratio": ratio,
                "memory_ratio": memory,
                "goal": goal,
                "verdict": verdict if race.judged else None,
            }
        )
    return rows


def speed_interval(ratios: Float[np.ndarray, " round"]) -> Median:
    """Each look spends an equal share of 5%, so the interval holds at 95% wherever a race ends."""
    return median_interval(ratios, 1 - 0.05 / len(LOOKS))


def judge_speed(ratio: Median) -> str:
    if ratio["low"] is not None and ratio["low"] >= LEAST_SPEED:
        return "pass"
    if ratio["high"] is not None and ratio["high"] < LEAST_SPEED:
        return "fail"
    return "inconclusive"


def _time_until_decided(
    race: Race, runners: dict[Side, Runner]
) -> tuple[dict[Side, Float[np.ndarray, " round"]], float | None]:
    """Each side's seconds, and on a CPU the peak FLOP/s between them. A decided side drops out."""
    on_cpu = jax.default_backend() == "cpu"
    probe = {"peak": flops.product_flops_per_second} if on_cpu else {}
    seconds: dict[Side, Any] = {side: np.empty(0) for side in runners}
    undecided: list[Side] = list(race.goals)
    rates = []
    for rounds in LOOKS if race.judged else [2]:
        sides = {side: runners[side].seconds for side in runners if side in ("Linen", *undecided)}
        answers: dict[Any, Any] = alternate({**probe, **sides}, rounds - len(seconds["Linen"]))
        rates.extend(answers.pop("peak", []))
        for side, more in answers.items():
            seconds[side] = np.append(seconds[side], more)
        undecided = [
            side for side in undecided if judge_speed(_speed_ratio(seconds, side)) == "inconclusive"
        ]
        spent = sum(each.sum() for each in seconds.values())
        if not undecided or spent > (_CPU_PATIENCE if on_cpu else _GPU_PATIENCE):
            break
    return seconds, max(rates, default=None)


def _speed_ratio(seconds: dict[Side, Float[np.ndarray, " round"]], side: Side) -> Median:
    return speed_interval(seconds["Linen"][: len(seconds[side])] / seconds[side])


def _memory_ratio(case: Case, side: Side) -> float:
    with start_runners(case, ["Linen", side]) as runners:
        return runners[side].peak_mebibytes() / runners["Linen"].peak_mebibytes()
