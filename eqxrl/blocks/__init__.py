"""What agents are made of."""

from eqxrl.blocks.actions import (
    best_value,
    check_bounded,
    draw_action_noise,
    draw_exploration,
    epsilon_greedy,
    greedy,
    mask_distribution,
    sample_with_noise,
    uniform_like,
    value_of,
)
from eqxrl.blocks.clock import Clock
from eqxrl.blocks.collector import Collector
from eqxrl.blocks.critics import critic_loss, critic_values
from eqxrl.blocks.learner import Learner, move_towards, name_metrics
from eqxrl.blocks.loops import repeat, scan, when
from eqxrl.blocks.memory import forward, unroll
from eqxrl.blocks.minibatches import flatten, minibatch_indices, take, valid_mean
from eqxrl.blocks.normalizers import ObservationNormalizer, RewardNormalizer
from eqxrl.blocks.replay import Replay, ReplayPlan
from eqxrl.blocks.returns import explained_variance, gae, lambda_returns, td_target
from eqxrl.blocks.rollout import EnvBatch
from eqxrl.blocks.transitions import Episodes, Transition

__all__ = [
    "Clock",
    "Collector",
    "EnvBatch",
    "Episodes",
    "Learner",
    "ObservationNormalizer",
    "Replay",
    "ReplayPlan",
    "RewardNormalizer",
    "Transition",
    "best_value",
    "check_bounded",
    "critic_loss",
    "critic_values",
    "draw_action_noise",
    "draw_exploration",
    "epsilon_greedy",
    "explained_variance",
    "flatten",
    "forward",
    "gae",
    "greedy",
    "lambda_returns",
    "mask_distribution",
    "minibatch_indices",
    "move_towards",
    "name_metrics",
    "repeat",
    "sample_with_noise",
    "scan",
    "take",
    "td_target",
    "uniform_like",
    "unroll",
    "valid_mean",
    "value_of",
    "when",
]
