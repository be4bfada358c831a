"""The parity suite's verdict and its parts, through `main`, with scripted measurements."""

import contextlib
import itertools
import json
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from typing import NamedTuple

import jax
import numpy as np
import pytest

from algorithms import machine
from algorithms.benchmark.serving import peak_mebibytes
from algorithms.parity import (
    arithmetic,
    command,
    flops,
    gpu_counts,
    levels,
    lock_step,
    main,
    returns,
)
from algorithms.parity import throughput as timing
from algorithms.parity.cases import CASES, QUICK_CASES
from algorithms.parity.equivalence import compare_sides
from algorithms.parity.races import CPU_RACES, GPU_RACES
from eqxrl.purejaxrl.make_train import agent_from_config

RACE = "ppo-CartPole-v1-x1"
can_pin = pytest.mark.skipif(
    len(getattr(os, "sched_getaffinity", lambda _: [])(0)) < 2, reason="needs cores to choose from"
)
on_cpu = pytest.mark.skipif(jax.default_backend() != "cpu", reason="about the CPU's figures")


class Check(NamedTuple):
    case: str
    quantity: str = "weights"
    error: float = 0.0
    limit: float = 1.0
    passed: bool = True


def script_runners(monkeypatch, speeds, memories=(1.0,)):
    """eqxrl's speed in each round and its memory in each process, as multiples of Linen's."""
    speeds, memories = itertools.cycle(speeds), itertools.cycle(memories)
    linen = timing.Runner(1.0, lambda: 0.1, lambda: 100.0)
    ours = timing.Runner(1.0, lambda: 0.1 / next(speeds), lambda: 100 * next(memories))

    # On one core, Linen is as fast as on all of them, and eqxrl half as fast as that.
    pinned = timing.Runner(1.0, lambda: 0.2, lambda: 200.0)

    def start(case, entries):
        runners = {x: linen if x.side == "Linen" else pinned if x.pinned else ours for x in entries}
        return contextlib.nullcontext(runners)

    monkeypatch.setattr(timing, "start_runners", start)


def script_returns(monkeypatch, change):
    def check_case(case, linen_path):
        linen = CASES["ppo-CartPole-v1"].original[: case.seeds]
        curves = {"eqxrl": change(linen), "Linen": linen}
        return {
            "config": case.config,
            "steps": list(range(10)),
            "curves": {side: values.tolist() for side, values in curves.items()},
            "verdicts": [{"sides": x, **each._asdict()} for x, each in compare_sides(curves)],
        }

    monkeypatch.setattr(returns, "check_case", check_case)


@pytest.fixture
def suite(monkeypatch, tmp_path, capsys):
    """`suite("--levels returns") -> (status, last line)`, where every measurement passes."""
    monkeypatch.setattr(levels, "digest_part", lambda *_: "first")
    monkeypatch.setattr(main, "CASES", QUICK_CASES)
    for level in (arithmetic, lock_step):
        monkeypatch.setattr(level, "CASES", {"small": None})
        monkeypatch.setattr(level, "check_case", lambda name: [Check(name)])
    monkeypatch.setattr(gpu_counts, "is_available", lambda: False)
    monkeypatch.setattr(flops, "flops_per_step", lambda case: 1e4)
    monkeypatch.setattr(flops, "product_flops_per_second", lambda: 1e11)
    monkeypatch.setattr(command, "_timed", lambda words, cache: 1.0)
    monkeypatch.setattr("algorithms.parity.resampling.REPEATS", 10)
    for name, level in main.LEVELS.items():
        monkeypatch.setitem(main.LEVELS, name, level._replace(plot=None))
    script_runners(monkeypatch, [1.0])
    script_returns(monkeypatch, lambda curves: curves)

    def call(line=""):
        status = main.main([*line.split(), "--out", str(tmp_path)])
        return status, capsys.readouterr().out.splitlines()[-1]

    return call


@pytest.mark.parametrize(
    ("speeds", "memories", "verdict", "rounds"),
    [
        ([0.96], [1.09], "pass", 12),
        ([0.94], [1.0], "fail", 12),
        ([0.5, 0.6] + [1.2] * 46, [1.0], "pass", 24),
        ([1.2, 1.3] + [0.9] * 46, [1.0], "fail", 24),
        ([0.7, 1.1], [1.0], "inconclusive", 48),
        ([2.0], [1.11], "fail", 12),
        ([1.0], [1.2, 1.0, 1.0], "pass", 12),
    ],
    ids=["close", "slower", "passes late", "fails late", "noisy", "larger", "one high peak"],
)
def test_a_race_goes_on_until_it_is_decided(
    suite, monkeypatch, tmp_path, speeds, memories, verdict, rounds
):
    script_runners(monkeypatch, speeds, memories)
    status, said = suite(f"--levels throughput --races {RACE}")
    row, *_ = json.loads((tmp_path / "throughput.json").read_text())["results"]
    assert (row["verdict"], row["ratio"]["rounds"]) == (verdict, rounds)
    assert status == (verdict == "fail")
    assert (f"Failed: throughput ({RACE})" in said) == (verdict == "fail")
    assert (f"Inconclusive: throughput ({RACE})" in said) == (verdict == "inconclusive")
    page = (tmp_path / "parity.md").read_text("utf-8")
    assert ("**FAIL** on memory" in page) == (memories == [1.11])


def test_looking_several_times_seldom_fails_a_race_that_is_at_the_limit():
    rng = np.random.default_rng(0)
    failures = 0
    for ratios in timing.LEAST_SPEED * rng.lognormal(0, 0.2, (500, timing.LOOKS[-1])):
        looks = [timing.judge_speed(timing.speed_interval(ratios[:n])) for n in timing.LOOKS]
        failures += next((x for x in looks if x != "inconclusive"), None) == "fail"
    assert failures / 500 < 0.025


@on_cpu
def test_speeds_are_shown_as_shares_of_the_peak(suite, tmp_path):
    status, said = suite()
    assert (status, said.split()[0]) == (0, "Passed.")
    page = (tmp_path / "parity.md").read_text("utf-8")
    assert "| 768k / 768k | 0.01 | 8% / 8% of 100 GFLOP/s |" in page


@on_cpu
@can_pin
def test_pinned_rows_give_the_gain_from_cores_and_fail_nothing(suite, monkeypatch, tmp_path):
    script_runners(monkeypatch, [1.5])
    status, said = suite("--levels throughput --races ppo-CartPole-v1-x16")
    assert (status, "Inconclusive" in said) == (0, False)
    page = (tmp_path / "parity.md").read_text("utf-8")
    gains = "**3.00** (3.00 to 3.00) | **1.00** (1.00 to 1.00)"
    for mode in ("vmap", "run"):
        assert f"`{mode}` 16 | all | **1.50** (1.50 to 1.50) | 12 | 1.00 | pass |" in page
        assert f"`{mode}` 16 | 1 | **0.50** (0.50 to 0.50) | 10 | 2.00 |  | {gains} |" in page


@can_pin
def test_only_a_pinned_process_is_kept_to_one_core():
    with timing.own_process(pinned=True) as pinned, timing.own_process(pinned=False) as free:
        assert len(pinned.submit(os.sched_getaffinity, 0).result()) == 1
        assert free.submit(os.sched_getaffinity, 0).result() == os.sched_getaffinity(0)


def test_inconclusive_returns_are_named_and_fail_nothing(suite, monkeypatch):
    script_returns(monkeypatch, lambda curves: curves + np.linspace(-200, 200, 32)[:, None])
    status, said = suite()
    assert status == 0
    assert said.startswith("Passed. Inconclusive: returns (ppo-Catch-bsuite, dqn-Catch-bsuite).")


@pytest.mark.parametrize("level", ["lock_step", "returns"])
def test_nothing_is_timed_after_a_difference_even_in_a_later_command(
    suite, monkeypatch, tmp_path, level
):
    monkeypatch.setattr(lock_step, "check_case", lambda name: [Check(name, passed=False)])
    script_returns(monkeypatch, lambda curves: curves / 2)
    assert suite(f"--levels {level}")[0] == 1
    status, said = suite("--levels throughput command")
    assert status == 1
    assert said.startswith(f"Failed: {level} (")
    assert [path.name for path in tmp_path.glob("*.json")] == [f"{level}.json"]


def test_parts_add_up_to_one_verdict(suite):
    status, said = suite("--levels arithmetic returns --cases ppo-Catch-bsuite")
    assert (status, said.split()[0]) == (0, "Incomplete,")
    assert "Missing: lock_step, returns (dqn-Catch-bsuite), throughput, command." in said
    suite("--levels lock_step returns command --cases dqn-Catch-bsuite")
    status, said = suite("--report")
    assert (status, "Missing: throughput." in said) == (1, True)
    assert suite("--levels throughput")[1].startswith("Passed.")
    assert suite("--report")[0] == 0


def test_an_interrupted_run_keeps_its_finished_parts_and_resumes(suite, monkeypatch):
    run_race, started = timing.run_race, []

    def interrupted_once(race):
        started.append(race)
        if len(started) == 3:
            raise KeyboardInterrupt
        return run_race(race)

    monkeypatch.setattr(timing, "run_race", interrupted_once)
    with pytest.raises(KeyboardInterrupt):
        suite()
    assert suite("--resume")[1].startswith("Passed.")
    assert len(started) == len(CPU_RACES) + 1


@pytest.mark.parametrize(
    ("owner", "name"), [(levels, "digest_part"), (machine, "describe_machine")]
)
def test_parts_from_other_programs_or_machines_are_not_counted(
    suite, monkeypatch, tmp_path, owner, name
):
    suite()
    monkeypatch.setattr(owner, name, lambda *_: "other")
    said = suite("--levels arithmetic lock_step returns command")[1]
    assert said.startswith("Incomplete")
    assert "from other programs or another machine: throughput." in said
    assert (tmp_path / "parity.md").read_text("utf-8").count("**Not counted**") == 1


def test_a_changed_program_voids_only_its_own_part(suite, monkeypatch):
    suite()
    monkeypatch.setattr(levels, "digest_part", lambda _, __, x: "other" if x == RACE else "first")
    status, said = suite("--report")
    assert (status, f"another machine: throughput ({RACE})." in said) == (1, True)


def test_parts_run_one_at_a_time_and_add_up(suite, monkeypatch, tmp_path):
    lowered = []
    monkeypatch.setattr(levels, "digest_part", lambda _, *part: lowered.append(part) or "first")
    plan = main.all_parts(main.parse_arguments([]))
    parts = [(level, part) for level in plan if level != "gpu_counts" for part in plan[level]]
    for level, part in parts:
        status, said = suite(f"--parts {level}/{part}")
        assert (status, said.startswith("These parts alone: Passed.")) == (0, True)
    assert lowered == parts
    assert not (tmp_path / "parity.md").exists()
    assert suite("--report")[0] == 0


def test_a_part_that_fails_alone_stops_the_races_until_its_program_changes(suite, monkeypatch):
    script_returns(monkeypatch, lambda curves: curves / 2)
    assert suite("--parts returns/ppo-Catch-bsuite")[0] == 1
    assert suite(f"--parts lock_step/small throughput/{RACE}")[0] == 1
    monkeypatch.setattr(levels, "digest_part", lambda *_: "other")
    assert suite(f"--parts throughput/{RACE}")[0] == 0


@pytest.mark.parametrize(
    ("words", "complaint"),
    [("returns/Catch", "none of arithmetic/small, "), ("command/ppo --report", "with --report")],
)
def test_parts_that_cannot_be_run_are_refused(suite, capsys, words, complaint):
    with pytest.raises(SystemExit):
        suite(f"--parts {words}")
    assert complaint in capsys.readouterr().err


def test_the_fingerprint_follows_the_source(monkeypatch, tmp_path):
    monkeypatch.setattr(machine, "ROOT", tmp_path)
    source = tmp_path / "eqxrl/agents/ppo.py"
    source.parent.mkdir(parents=True)
    source.write_text("gamma = 0.99")
    before = machine.fingerprint()
    source.with_suffix(".md").write_text("Docs.")
    assert machine.fingerprint() == before
    source.write_text("gamma = 0.98")
    assert machine.fingerprint() != before


def test_gpu_counts_are_skipped_without_their_extra_unless_asked_for(suite, capsys):
    assert "Skipped because its extra is not installed: gpu_counts." in suite()[1]
    with pytest.raises(SystemExit, match="2"):
        suite("--levels gpu_counts")
    assert "pip install -e '.[gpu-counts]'" in capsys.readouterr().err


def test_gpu_counts_can_fail_the_suite_but_are_not_in_its_quick_form(suite, monkeypatch):
    monkeypatch.setattr(gpu_counts, "is_available", lambda: True)
    monkeypatch.setattr(gpu_counts, "CASES", {"small": None})
    monkeypatch.setattr(gpu_counts, "check_case", lambda name: {"passed": False})
    monkeypatch.setitem(main.LEVELS, "gpu_counts", main.LEVELS["gpu_counts"]._replace(section=str))
    assert suite("--quick")[0] == 0
    status, said = suite()
    assert status == 1
    assert said.startswith("Failed: gpu_counts (small). Results")


def test_both_sides_of_every_race_take_exactly_its_steps():
    for race in [*CPU_RACES.values(), *GPU_RACES.values()]:
        config, agent = race.case.config, agent_from_config(race.case.config)
        assert agent.iterations * agent.steps_per_iteration == config["TOTAL_TIMESTEPS"]
        assert config["TOTAL_TIMESTEPS"] % (config["NUM_ENVS"] * config.get("NUM_STEPS", 1)) == 0


def test_flops_are_counted_from_the_layer_sizes():
    forward, first = 2 * (2 * 4 * 64 + 2 * 64 * 64 + 64 * 3), 2 * 2 * 4 * 64
    assert flops.flops_per_step(CASES["ppo-CartPole-v1"]) == forward + 4 * (3 * forward - first)
    forward, first = 2 * (4 * 120 + 120 * 84 + 84 * 2), 2 * 4 * 120
    expected = forward + 0.98 * 12.8 * (4 * forward - first)
    assert flops.flops_per_step(CASES["dqn-CartPole-v1"]) == pytest.approx(expected)


@on_cpu
def test_a_contender_s_peak_memory_is_not_its_parent_s():
    ballast = np.ones(2**29, np.uint8)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        assert 50 < pool.submit(peak_mebibytes).result() < ballast.nbytes / 2**20
