"""Stable-Baselines3's PPO at its defaults. Its arguments are ENV STEPS SEEDS EPISODES."""
# pyright: reportMissingImports=false

import json
import sys

import torch
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy


def main(env: str, steps: int, seeds: int, episodes: int) -> None:
    torch.set_num_threads(1)  # which is quicker for so small a network
    returns = []
    for seed in range(seeds):
        model = PPO("MlpPolicy", env, seed=seed).learn(steps)
        mean, _ = evaluate_policy(model, make_vec_env(env, 8, seed=1000 + 8 * seed), episodes)
        returns.append(float(mean))
    print(json.dumps(returns))


if __name__ == "__main__":
    main(sys.argv[1], *map(int, sys.argv[2:]))
