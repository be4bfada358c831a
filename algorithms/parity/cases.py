"""What is compared. Configs are in PureJaxRL's keys, and both sides are built from the same one."""

import json
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float

PUREJAXRL_CURVES = Path(__file__).parent / "purejaxrl_curves"


class Case(NamedTuple):
    agent: str
    config: dict[str, Any]
    seeds: int = 32
    original: Float[np.ndarray, "seed tenth"] | None = None
    """What PureJaxRL itself returned with this config, where that was measured."""
    sources: tuple[dict[str, Any], ...] = ()
    """Where those curves have several sources: each in order, with its number of rows."""
    first_seed: int = 0
    first_linen_seed: int = 1000
    """Apart from eqxrl's seeds, so that the two samples are independent."""

    def eqxrl_agent(self, **changes: Any) -> Any:
        """With Linen's schedules where the config has none, since eqxrl would shorten its own."""
        from algorithms.dqn.linen import DEFAULTS
        from eqxrl.purejaxrl.make_train import agent_from_config

        names = ("LEARNING_STARTS", "EPSILON_ANNEAL_TIME") if self.agent == "dqn" else ()
        schedules = {name: DEFAULTS[name] for name in names}
        return agent_from_config(schedules | self.config | changes)


def _measured(name: str, seeds: int, **first_seeds: int) -> Case:
    record = json.loads((PUREJAXRL_CURVES / f"{name}.json").read_bytes())
    original, sources = np.array(record["returns"]), tuple(record.get("sources", ()))
    return Case(name.split("-")[0], record["config"], seeds, original, sources, **first_seeds)


# Short runs that leave few settings at their defaults.
QUICK_CASES = {
    "ppo-Catch-bsuite": Case(
        "ppo",
        {
            "ENV_NAME": "Catch-bsuite",
            "TOTAL_TIMESTEPS": 15_360,
            "NUM_ENVS": 16,
            "NUM_STEPS": 16,
            "UPDATE_EPOCHS": 2,
            "NUM_MINIBATCHES": 2,
            "LR": 5e-3,
            "GAMMA": 0.95,
            "GAE_LAMBDA": 0.8,
            "ACTIVATION": "relu",
            "HIDDEN_SIZES": [32],
        },
    ),
    "dqn-Catch-bsuite": Case(
        "dqn",
        {
            "ENV_NAME": "Catch-bsuite",
            "TOTAL_TIMESTEPS": 16_000,
            "NUM_ENVS": 16,
            "BUFFER_SIZE": 2000,
            "BUFFER_BATCH_SIZE": 32,
            "LEARNING_STARTS": 500,
            "TRAINING_INTERVAL": 12,
            "TARGET_UPDATE_INTERVAL": 100,
            "TAU": 0.5,
            "EPSILON_ANNEAL_TIME": 8000,
            "LR": 5e-3,
            "LR_LINEAR_DECAY": True,
            "HIDDEN_SIZES": [32],
        },
    ),
}

CASES = {
    "ppo-CartPole-v1": _measured("ppo-CartPole-v1", 32),
    "ppo-Acrobot-v1": _measured("ppo-Acrobot-v1", 32),
    "ppo-Pendulum-v1": _measured("ppo-Pendulum-v1", 64),  # with 16, rounding flips verdicts
    # Seeds that nobody had trained when this design was fixed. The usual ones had been seen.
    "ppo-Breakout-MinAtar": _measured(
        "ppo-Breakout-MinAtar", 48, first_seed=10_000, first_linen_seed=20_000
    ),
    "dqn-CartPole-v1": _measured("dqn-CartPole-v1", 32),
    "dqn-Acrobot-v1": Case(
        "dqn",
        {"ENV_NAME": "Acrobot-v1", "TOTAL_TIMESTEPS": 150_000, "EPSILON_ANNEAL_TIME": 75_000},
    ),
    **QUICK_CASES,
}
