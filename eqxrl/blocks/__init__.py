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
from eqxrl.blocks.calls import Network, apply, apply_in_training, is_plain
from eqxrl.blocks.clock import Clock
from eqxrl.blocks.collector import Collector
from eqxrl.blocks.critics import critic_loss, critic_values
from eqxrl.blocks.derivatives import safe_sqrt
from eqxrl.blocks.frame_replay import FrameReplay
from eqxrl.blocks.judging import Judged, judge, read_output, state_values
from eqxrl.blocks.learner import Learner, move_towards, name_metrics
from eqxrl.blocks.loops import Metrics, repeat, scan, when
from eqxrl.blocks.memory import forward, unroll
from eqxrl.blocks.minibatches import flatten, minibatch_indices, take, valid_mean
from eqxrl.blocks.normalizers import ObservationNormalizer, RewardNormalizer
from eqxrl.blocks.randomness import spare_keys
from eqxrl.blocks.replay import Replay, ReplayPlan
from eqxrl.blocks.returns import explained_variance, gae, lambda_returns, td_target
from eqxrl.blocks.rollout import EnvBatch
from eqxrl.blocks.squashing import sample_squashed, with_noise
from eqxrl.blocks.transitions import Episodes, ReplayBatch, Transition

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
    "Replay",
    "ReplayBatch",
    "ReplayPlan",
    "RewardNormalizer",
    "Transition",
    "apply",
    "apply_in_training",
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
    "is_plain",
    "judge",
    "lambda_returns",
    "mask_distribution",
    "minibatch_indices",
    "move_towards",
    "name_metrics",
    "read_output",
    "repeat",
    "safe_sqrt",
    "sample_squashed",
    "sample_with_noise",
    "scan",
    "spare_keys",
    "state_values",
    "take",
    "td_target",
    "uniform_like",
    "unroll",
    "valid_mean",
    "value_of",
    "when",
    "with_noise",
]
