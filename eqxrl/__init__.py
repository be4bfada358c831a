"""Fast reinforcement learning in pure JAX, on Equinox."""

from eqxrl import blocks, nn, stats
from eqxrl.agent import AbstractAgent, Report
from eqxrl.agents.c51 import C51
from eqxrl.agents.crossq import CrossQ
from eqxrl.agents.dqn import DQN, AbstractQAgent
from eqxrl.agents.iqn import IQN
from eqxrl.agents.off_policy import AbstractOffPolicyAgent, Moment
from eqxrl.agents.ppo import PPO
from eqxrl.agents.pqn import PQN
from eqxrl.agents.qrdqn import QRDQN
from eqxrl.agents.rainbow import Rainbow
from eqxrl.agents.sac import SAC, AbstractSoftAgent, SoftLearners
from eqxrl.agents.td3 import TD3
from eqxrl.agents.tqc import TQC
from eqxrl.cli.main import main
from eqxrl.envs.base import AbstractEnv, EnvStep
from eqxrl.envs.check import check_env
from eqxrl.envs.registry import make_env, randomize
from eqxrl.envs.spaces import Box, Discrete, MultiDiscrete, Space
from eqxrl.errors import InputError
from eqxrl.experiments.run import run
from eqxrl.exporting.export import export_policy
from eqxrl.policy import Policy
from eqxrl.purejaxrl.make_train import make_train
from eqxrl.recipes import load_recipe
from eqxrl.report.compare import Comparison, compare
from eqxrl.report.video import render
from eqxrl.results import Chunk, Run, Runs, TrainResult
from eqxrl.settings import setting
from eqxrl.storage.loading import load_runs
from eqxrl.storage.policies import load_policy, save_policy
from eqxrl.training.evaluate import evaluate
from eqxrl.training.train import train

__all__ = [
    "C51",
    "DQN",
    "IQN",
    "PPO",
    "PQN",
    "QRDQN",
    "SAC",
    "TD3",
    "TQC",
    "AbstractAgent",
    "AbstractEnv",
    "AbstractOffPolicyAgent",
    "AbstractQAgent",
    "AbstractSoftAgent",
    "Box",
    "Chunk",
    "Comparison",
    "CrossQ",
    "Discrete",
    "EnvStep",
    "InputError",
    "Moment",
    "MultiDiscrete",
    "Policy",
    "Rainbow",
    "Report",
    "Run",
    "Runs",
    "SoftLearners",
    "Space",
    "TrainResult",
    "blocks",
    "check_env",
    "compare",
    "evaluate",
    "export_policy",
    "load_policy",
    "load_recipe",
    "load_runs",
    "main",
    "make_env",
    "make_train",
    "nn",
    "randomize",
    "render",
    "run",
    "save_policy",
    "setting",
    "stats",
    "train",
]
