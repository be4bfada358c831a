"""Which training runs are timed, how long they are, and the speed that each aims for."""

from typing import NamedTuple

from algorithms.parity.cases import CASES, QUICK_CASES, Case
from algorithms.parity.contenders import Side


class Race(NamedTuple):
    name: str
    case: Case
    goals: dict[Side, float | None]
    """The multiple of Linen's speed that is hoped for, for each side that takes part."""
    judged: bool = True


def _by_name(*races: Race) -> dict[str, Race]:
    return {f"{race.name}-x{race.case.seeds}": race for race in races}


def _race(name: str, seeds: int, steps: int, goal: float, run_goal: float | None = None) -> Race:
    """A shorter run of a case, with DQN's warm-up and exploration shrunk in proportion."""
    agent, config, *_ = CASES[name]
    share = steps / config["TOTAL_TIMESTEPS"]
    keys = {"TOTAL_TIMESTEPS", "LEARNING_STARTS", "EPSILON_ANNEAL_TIME"} & config.keys()
    case = Case(agent, config | {key: round(config[key] * share) for key in keys}, seeds)
    return Race(name, case, {"eqxrl": goal, "eqxrl.run": run_goal} if run_goal else {"eqxrl": goal})


# A round is short, so that there can be many and both sides meet the same load on the machine.
# Those with `run` are longer, or its fixed cost per call would be most of what is measured.
CPU_RACES = _by_name(
    _race("ppo-CartPole-v1", 1, 76_800, 1.05),
    _race("ppo-CartPole-v1", 16, 20_480, 1.15, 1.5),
    _race("dqn-CartPole-v1", 1, 25_000, 1.05),
    _race("dqn-CartPole-v1", 16, 7500, 1.15, 1.6),
    _race("ppo-Breakout-MinAtar", 1, 49_152, 1.1),
    _race("ppo-Breakout-MinAtar", 8, 16_384, 1.05, 1.4),
)

# Sized from estimates, not from timings: 0.1 to 0.2 ms per vector step on one seed, where launches
# set the pace, and 0.2 to 0.7 ms on many, where memory traffic does. Compiling costs more than the
# rounds, so only the narrowest and the widest block are raced.
GPU_RACES = _by_name(
    _race("ppo-CartPole-v1", 1, 12_800, 1.0),
    _race("ppo-CartPole-v1", 1024, 30_720, 1.0, 1.0),
    _race("dqn-CartPole-v1", 1, 20_000, 1.0),
    _race("dqn-CartPole-v1", 1024, 25_000, 1.0, 1.0),
    _race("ppo-Breakout-MinAtar", 1, 131_072, 1.0),
    _race("ppo-Breakout-MinAtar", 128, 196_608, 1.0, 1.0),
)

_CATCH = QUICK_CASES["ppo-Catch-bsuite"]._replace(seeds=1)
QUICK_RACES = _by_name(Race("ppo-Catch-bsuite", _CATCH, {"eqxrl": None}, judged=False))
