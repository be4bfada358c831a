"""The programs that are compiled."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from jaxtyping import PRNGKeyArray

import eqxrl
from algorithms.parity import cases, contenders

Train = Callable[[PRNGKeyArray], Any]


class Raced(NamedTuple):
    """Both sides, built as the throughput level builds them."""

    case: cases.Case

    def agent(self) -> eqxrl.AbstractAgent:
        return self.case.eqxrl_agent()

    def sides(self) -> dict[str, Train]:
        return {side: contenders.trainer(side, self.case) for side in ("eqxrl", "Linen")}


class Alone(NamedTuple):
    """An agent that has no reference, so that only its waits are judged."""

    agent: Callable[[], eqxrl.AbstractAgent]

    def sides(self) -> dict[str, Train]:
        return {"eqxrl": functools.partial(eqxrl.train, self.agent())}


_PPO, _BREAKOUT = Raced(cases.CASES["ppo-CartPole-v1"]), Raced(cases.CASES["ppo-Breakout-MinAtar"])
# Short, because Linen keeps a number for each vector step, which would count against it.
_SHORT = cases.CASES["dqn-CartPole-v1"].config | {"TOTAL_TIMESTEPS": 40_000}
_DQN = Raced(cases.Case("dqn", _SHORT))
_DROQ: Any = {"dropout": 0.01, "layer_norm": True, "updates_per_step": 20, "policy_delay": 20}

# By name: a program, and how many seeds it is mapped over.
CASES: dict[str, tuple[Raced | Alone, int]] = {
    "ppo-CartPole-v1-x1": (_PPO, 1),
    "ppo-CartPole-v1-x1024": (_PPO, 1024),
    "dqn-CartPole-v1-x1": (_DQN, 1),
    "dqn-CartPole-v1-x1024": (_DQN, 1024),
    "ppo-Breakout-MinAtar-x1": (_BREAKOUT, 1),
    "ppo-Breakout-MinAtar-x1024": (_BREAKOUT, 1024),
    "ppo-gru-CartPole-v1-x16": (Alone(lambda: eqxrl.PPO("CartPole-v1", memory="gru")), 16),
    "pqn-CartPole-v1-x16": (Alone(lambda: eqxrl.PQN("CartPole-v1")), 16),
    "sac-Pendulum-v1-x16": (Alone(lambda: eqxrl.SAC("Pendulum-v1")), 16),
    "td3-Pendulum-v1-x16": (Alone(lambda: eqxrl.TD3("Pendulum-v1")), 16),
    "pqn-gru-CartPole-v1-x16": (Alone(lambda: eqxrl.PQN("CartPole-v1", memory="gru")), 16),
    "ppo-mingru-CartPole-v1-x16": (Alone(lambda: eqxrl.PPO("CartPole-v1", memory="mingru")), 16),
    "pqn-mingru-CartPole-v1-x16": (Alone(lambda: eqxrl.PQN("CartPole-v1", memory="mingru")), 16),
    "c51-CartPole-v1-x16": (Alone(lambda: eqxrl.C51("CartPole-v1")), 16),
    "qrdqn-CartPole-v1-x16": (Alone(lambda: eqxrl.QRDQN("CartPole-v1")), 16),
    "iqn-CartPole-v1-x16": (Alone(lambda: eqxrl.IQN("CartPole-v1")), 16),
    "rainbow-CartPole-v1-x16": (Alone(lambda: eqxrl.Rainbow("CartPole-v1")), 16),
    "sac-CartPole-v1-x16": (Alone(lambda: eqxrl.SAC("CartPole-v1")), 16),
    "droq-Pendulum-v1-x16": (Alone(lambda: eqxrl.SAC("Pendulum-v1", **_DROQ)), 16),
    "tqc-Pendulum-v1-x16": (Alone(lambda: eqxrl.TQC("Pendulum-v1")), 16),
    "crossq-Pendulum-v1-x16": (Alone(lambda: eqxrl.CrossQ("Pendulum-v1")), 16),
}
