"""Time whole runs with a MinGRU against those with a GRU of the same width."""

from typing import Any

import eqxrl
from algorithms.benchmark.whole_runs import compared, traced

# By agent: its class, and the steps of a run. All other settings are its defaults.
AGENTS: dict[str, tuple[Any, int]] = {"ppo": (eqxrl.PPO, 10_240), "pqn": (eqxrl.PQN, 2048)}


def rows(name: str, rounds: int) -> list[list[str]]:
    agent_class, steps = AGENTS[name]
    programs = {}
    for memory in ("gru", "mingru"):
        agent = agent_class("CartPole-v1", memory=memory, total_timesteps=steps)
        programs[memory] = traced(agent, seeds=1).lower().compile()
    return [[name.upper(), str(rounds), *row] for row in compared(programs, 1, steps, rounds)]
