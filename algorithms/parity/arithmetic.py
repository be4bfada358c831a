"""Level 1: from the same weights and data, the real agents compute what the references do."""

from typing import Any, NamedTuple

import jax
import numpy as np

from algorithms.parity import arithmetic_dqn, arithmetic_ppo
from algorithms.parity.cases import Case
from algorithms.parity.digests import digest

# Sums over a few hundred float32 terms, taken in another order, differ by up to about 1e-5.
TOLERANCE = 1e-4

# Short episodes put terminations and time limits in the data, and large rates make clipping bite.
_PPO = {"NUM_STEPS": 32, "TOTAL_TIMESTEPS": 512, "UPDATE_EPOCHS": 2, "LR": 3e-3}
_SHORT = {"ENV_NAME": "CartPole-v1", "ENV_PARAMS": {"max_steps_in_episode": 18}}
CASES = {
    "ppo-discrete": Case("ppo", {**_PPO, **_SHORT}),
    "ppo-continuous": Case(
        "ppo",
        {
            **_PPO,
            "ENV_NAME": "Pendulum-v1",
            "ENV_PARAMS": {"max_steps_in_episode": 18},
            "NORMALIZE_ENV": True,
            "ANNEAL_LR": False,
            "GAMMA": 0.9,
            "ACTIVATION": "relu",
        },
    ),
    "dqn-rare-updates": Case(
        "dqn",
        {
            **_SHORT,
            "TOTAL_TIMESTEPS": 1000,
            "LEARNING_STARTS": 500,
            "TRAINING_INTERVAL": 20,
            "TARGET_UPDATE_INTERVAL": 150,
            "LR": 3e-3,
            "LR_LINEAR_DECAY": True,
            "BUFFER_SIZE": 200,
        },
    ),
    "dqn": Case(
        "dqn",
        {
            **_SHORT,
            "TOTAL_TIMESTEPS": 600,
            "NUM_ENVS": 6,
            "BUFFER_SIZE": 200,
            "LEARNING_STARTS": 490,
            "TRAINING_INTERVAL": 4,
            "TARGET_UPDATE_INTERVAL": 25,
            "TAU": 0.7,
            "EPSILON_ANNEAL_TIME": 400,
            "LR": 3e-3,
            "LR_LINEAR_DECAY": True,
        },
    ),
}


class Check(NamedTuple):
    case: str
    quantity: str
    error: float
    passed: bool


def check_case(name: str, agent: Any = None) -> list[Check]:
    """Compare one case. `agent` stands in for the one that its config describes."""
    pairs = _lower(CASES[name], agent).compile()(jax.random.key(0))
    errors = {quantity: _relative_error(*pair) for quantity, pair in pairs.items()}
    return [Check(name, quantity, error, error <= TOLERANCE) for quantity, error in errors.items()]


def digest_case(name: str) -> str:
    return digest(_lower(CASES[name]), CASES[name].config, TOLERANCE)


def _lower(case: Case, agent: Any = None) -> jax.stages.Lowered:
    compare = {"ppo": arithmetic_ppo.compare, "dqn": arithmetic_dqn.compare}[case.agent]
    agent = agent or case.eqxrl_agent()
    with jax.default_matmul_precision("highest"):  # a GPU multiplies in TF32 otherwise
        return jax.jit(lambda key: compare(agent, case.config, key)).lower(jax.random.key(0))


def _relative_error(ours: Any, reference: Any) -> float:
    """`‖ours − reference‖ / ‖reference‖`, over all leaves."""
    ours, reference = jax.device_get((ours, reference))
    differences = jax.tree.leaves(jax.tree.map(np.subtract, ours, reference))
    norms = [
        np.hypot.reduce([np.linalg.norm(x) for x in xs])
        for xs in (differences, jax.tree.leaves(reference))
    ]
    return float(norms[0] / norms[1])
