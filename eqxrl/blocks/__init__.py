"""What agents are made of."""

from eqxrl.blocks.actions import (
    best_value,
    draw_action_noise,
    draw_exploration,
    epsilon_greedy,
    greedy,
    mask_distribution,
    mask_values,
    sample_with_noise,
    to_env_action,
    value_of,
)
from eqxrl.blocks.clock import Clock
from eqxrl.blocks.learner import Learner, move_towards
from eqxrl.blocks.minibatches import minibatch_indices, take
from eqxrl.blocks.normalizers import ObservationNormalizer, RewardNormalizer, RunningMoments
from eqxrl.blocks.replay import Replay
from eqxrl.blocks.returns import explained_variance, gae, td_target
from eqxrl.blocks.rollout import EnvBatch, Episodes, Transition

__all__ = [
    "Clock",
    "EnvBatch",
    "Episodes",
    "Learner",
    "ObservationNormalizer",
    "Replay",
    "RewardNormalizer",
    "RunningMoments",
    "Transition",
    "best_value",
    "draw_action_noise",
    "draw_exploration",
    "epsilon_greedy",
    "explained_variance",
    "gae",
    "greedy",
    "mask_distribution",
    "mask_values",
    "minibatch_indices",
    "move_towards",
    "sample_with_noise",
    "take",
    "td_target",
    "to_env_action",
    "value_of",
]
