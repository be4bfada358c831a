"""Which training runs are timed, and how long they are."""

from typing import NamedTuple

from algorithms.parity.cases import CASES, QUICK_CASES, Case
from algorithms.parity.contenders import Side


class Race(NamedTuple):
    name: str
    case: Case
    sides: tuple[Side, ...] = ("eqxrl",)
    """Those that are held against Linen."""
    judged: bool = True
    pinned: bool = False
    """Whether every side is also timed on one core."""


def _by_name(*races: Race) -> dict[str, Race]:
    return {f"{race.name}-x{race.case.seeds}": race for race in races}


def _race(name: str, seeds: int, steps: int) -> Race:
    """A shorter run of a case, with DQN's warm-up and exploration shrunk in proportion."""
    agent, config, *_ = CASES[name]
    share = steps / config["TOTAL_TIMESTEPS"]
    keys = {"TOTAL_TIMESTEPS", "LEARNING_STARTS", "EPSILON_ANNEAL_TIME"} & config.keys()
    case = Case(agent, config | {key: round(config[key] * share) for key in keys}, seeds)
    return Race(name, case, ("eqxrl", "eqxrl.run") if seeds > 1 else ("eqxrl",))


# A round is short, so that there can be many and both sides meet the same load on the machine.
# Those with `run` are longer, or its fixed cost per call would be most of what is measured.
_ON_CPU = (
    _race("ppo-CartPole-v1", 1, 76_800),
    _race("ppo-CartPole-v1", 16, 20_480),
    _race("dqn-CartPole-v1", 1, 25_000),
    _race("dqn-CartPole-v1", 16, 7500),
    _race("ppo-Breakout-MinAtar", 1, 49_152),
    _race("ppo-Breakout-MinAtar", 8, 16_384),
)
CPU_RACES = _by_name(*(race._replace(pinned=True) for race in _ON_CPU))

# Sized from estimates, not from timings: 0.1 to 0.2 ms per vector step on one seed, where launches
# set the pace, and 0.2 to 0.7 ms on many, where memory traffic does. Compiling costs more than the
# rounds, so only the narrowest and the widest block are raced.
GPU_RACES = _by_name(
    _race("ppo-CartPole-v1", 1, 12_800),
    _race("ppo-CartPole-v1", 1024, 30_720),
    _race("dqn-CartPole-v1", 1, 20_000),
    _race("dqn-CartPole-v1", 1024, 25_000),
    _race("ppo-Breakout-MinAtar", 1, 131_072),
    _race("ppo-Breakout-MinAtar", 128, 196_608),
)

_CATCH = QUICK_CASES["ppo-Catch-bsuite"]._replace(seeds=1)
QUICK_RACES = _by_name(Race("ppo-Catch-bsuite", _CATCH, judged=False))
