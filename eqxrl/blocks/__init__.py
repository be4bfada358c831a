"""What agents are made of."""

from eqxrl.blocks.actions import (
    best_value,
    check_bounded,
    draw_action_noise,
    draw_exploration,
    epsilon_greedy,
    greedy,
    mask_distribution,
    mask_values,
    sample_with_noise,
    uniform_like,
    value_of,
)
from eqxrl.blocks.calls import Network, apply, apply_in_training, is_plain
from eqxrl.blocks.clock import Clock
from eqxrl.blocks.collector import Collector
from eqxrl.blocks.critics import (
    critic_loss,
    critic_values,
    critic_values_in_training,
    lowest,
    squared_errors,
)
from eqxrl.blocks.derivatives import held_constant, safe_sqrt
from eqxrl.blocks.distributional import (
    action_scores,
    categorical_loss,
    check_support,
    midpoints,
    project,
    quantile_huber_loss,
    row_of,
    support_warnings,
)
from eqxrl.blocks.frame_replay import FrameReplay
from eqxrl.blocks.judging import Judged, judge, read_output, state_values
from eqxrl.blocks.learner import Learner, move_towards, name_metrics
from eqxrl.blocks.loops import Metrics, repeat, scan, scan_until, when
from eqxrl.blocks.memory import after_action, forward, unroll
from eqxrl.blocks.minibatches import flatten, minibatch_indices, rows_to_shuffle, take, valid_mean
from eqxrl.blocks.normalizers import ObservationNormalizer, RewardNormalizer
from eqxrl.blocks.priorities import PrioritizedReplay, importance_weights
from eqxrl.blocks.randomness import spare_keys
from eqxrl.blocks.replay import Replay, ReplayPlan
from eqxrl.blocks.returns import explained_variance, gae, lambda_returns, td_target
from eqxrl.blocks.rollout import EnvBatch
from eqxrl.blocks.schedules import Schedule, adapt_rate, learning_rate, with_adaptive_rate
from eqxrl.blocks.squashing import sample_squashed, with_noise
from eqxrl.blocks.surrogates import (
    clipped_surrogate_loss,
    clipped_value_loss,
    drift_loss,
    standardized,
)
from eqxrl.blocks.transitions import Episodes, ReplayBatch, Transition
from eqxrl.envs.hosted.calls import close_envs

__all__ = [
    "Clock",
    "Collector",
    "EnvBatch",
    "Episodes",
    "FrameReplay",
    "Judged",
    "Learner",
    "Metrics",
    "Network",
    "ObservationNormalizer",
    "PrioritizedReplay",
    "Replay",
    "ReplayBatch",
    "ReplayPlan",
    "RewardNormalizer",
    "Schedule",
    "Transition",
    "action_scores",
    "adapt_rate",
    "after_action",
    "apply",
    "apply_in_training",
    "best_value",
    "categorical_loss",
    "check_bounded",
    "check_support",
    "clipped_surrogate_loss",
    "clipped_value_loss",
    "close_envs",
    "critic_loss",
    "critic_values",
    "critic_values_in_training",
    "draw_action_noise",
    "draw_exploration",
    "drift_loss",
    "epsilon_greedy",
    "explained_variance",
    "flatten",
    "forward",
    "gae",
    "greedy",
    "held_constant",
    "importance_weights",
    "is_plain",
    "judge",
    "lambda_returns",
    "learning_rate",
    "lowest",
    "mask_distribution",
    "mask_values",
    "midpoints",
    "minibatch_indices",
    "move_towards",
    "name_metrics",
    "project",
    "quantile_huber_loss",
    "read_output",
    "repeat",
    "row_of",
    "rows_to_shuffle",
    "safe_sqrt",
    "sample_squashed",
    "sample_with_noise",
    "scan",
    "scan_until",
    "spare_keys",
    "squared_errors",
    "standardized",
    "state_values",
    "support_warnings",
    "take",
    "td_target",
    "uniform_like",
    "unroll",
    "valid_mean",
    "value_of",
    "when",
    "with_adaptive_rate",
    "with_noise",
]
