"""The runs. Short episodes, small rings and large rates fit every kind of event into them."""

from typing import Any, NamedTuple

from algorithms.dqn import linen as dqn
from algorithms.ppo import linen as ppo

SEEDS = 8


class Case(NamedTuple):
    agent: str
    config: dict[str, Any]
    """In PureJaxRL's keys, and complete."""
    vmap: bool
    """Whether eqxrl trains the seeds under `vmap` or one by one, which takes other branches."""
    events: tuple[str, ...]
    """What must happen in each run, besides what the config makes certain."""


_PPO = ppo.DEFAULTS | {
    "NUM_ENVS": 8,
    "NUM_STEPS": 32,
    "TOTAL_TIMESTEPS": 5 * 8 * 32,
    "UPDATE_EPOCHS": 3,
    "NUM_MINIBATCHES": 4,
    "LR": 3e-3,
    "HIDDEN_SIZES": (32,),
}
# The envs divide no interval. The ring fills during learning, and then wraps twice.
_DQN = dqn.DEFAULTS | {
    "NUM_ENVS": 6,
    "TOTAL_TIMESTEPS": 900,
    "BUFFER_SIZE": 400,
    "BUFFER_BATCH_SIZE": 64,
    "LEARNING_STARTS": 130,
    "TARGET_UPDATE_INTERVAL": 70,
    "EPSILON_ANNEAL_TIME": 500,
    "LR": 1e-3,
    "LR_LINEAR_DECAY": True,
    "HIDDEN_SIZES": (32,),
}
_CARTPOLE = {"ENV_NAME": "CartPole-v1", "ENV_PARAMS": {"max_steps_in_episode": 18}}
_PENDULUM = {"ENV_NAME": "Pendulum-v1", "ENV_PARAMS": {"max_steps_in_episode": 100}}
# As long as the default rollout, with a trace that reaches across its episodes.
_LONG = {"NUM_ENVS": 4, "NUM_STEPS": 128, "TOTAL_TIMESTEPS": 4 * 4 * 128, "GAE_LAMBDA": 0.98}
_BREAKOUT = {"ENV_NAME": "Breakout-MinAtar", "ENV_PARAMS": {"max_steps_in_episode": 13}}
# The usual networks. On 400 inputs, they are too large for the optimiser to run on one flat vector.
# Over 10 envs, a step's observations are also too large to be stored with its other values.
_BREAKOUT_PPO = {"HIDDEN_SIZES": (64, 64), "ACTIVATION": "relu", "NUM_ENVS": 16, "NUM_STEPS": 16}
_BREAKOUT_DQN = {"HIDDEN_SIZES": (120, 84), "TRAINING_INTERVAL": 8}

_ENDS = ("termination", "time limit")
CASES = {
    "ppo-discrete": Case(
        "ppo",
        _PPO | _CARTPOLE | {"HIDDEN_SIZES": (32, 16)},
        vmap=False,
        events=_ENDS,
    ),
    "ppo-continuous": Case(
        "ppo",
        _PPO | _PENDULUM | _LONG | {"NORMALIZE_ENV": True, "GAMMA": 0.97},
        vmap=True,
        events=("time limit",),
    ),
    "ppo-Breakout": Case(
        "ppo", _PPO | _BREAKOUT | _BREAKOUT_PPO, vmap=True, events=(*_ENDS, "refill")
    ),
    "dqn": Case(
        "dqn",
        _DQN | _CARTPOLE | {"TRAINING_INTERVAL": 4, "TARGET_UPDATE_INTERVAL": 5, "TAU": 0.1},
        vmap=True,
        events=_ENDS,
    ),
    "dqn-Breakout": Case(
        "dqn", _DQN | _BREAKOUT | _BREAKOUT_DQN, vmap=False, events=(*_ENDS, "refill")
    ),
}
