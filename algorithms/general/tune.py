"""Search an agent's floats on the tuning envs, around its general recipe as it stands.

Every env gets the same trials, and they are ranked by their mean score.
"""

import argparse
from typing import Any

import numpy as np

import eqxrl
from algorithms import machine
from algorithms.general.envs import TUNING, random_return, suits
from eqxrl.envs.host.base import AbstractHostedEnv

SEED = 100  # the scores use the seeds from 0
_GAMMA = "uniform(0.97,0.998)"
# Each with the share of its recipe's steps that a trial takes.
SEARCHES: dict[str, tuple[float, dict[str, Any]]] = {
    "PPO": (
        0.5,
        {"lr": "loguniform(5e-4,8e-3)", "gamma": _GAMMA, "gae_lambda": "uniform(0.75,0.98)"}
        | {"ent_coef": "loguniform(3e-4,3e-2)"},
    ),
    "PQN": (
        0.6,
        {"lr": "loguniform(3e-4,6e-3)", "gamma": _GAMMA, "q_lambda": "uniform(0.5,0.95)"}
        | {"epsilon_finish": "loguniform(0.01,0.2)"}
        | {"epsilon_anneal_fraction": "loguniform(0.02,0.4)"},
    ),
    "DQN": (
        0.5,
        {"lr": "loguniform(4e-4,6e-3)", "gamma": _GAMMA, "epsilon_finish": "loguniform(0.01,0.2)"}
        | {"epsilon_anneal_time": "loguniform(2e3,4e4)"},
    ),
    "SAC": (
        0.15,
        {"lr": "loguniform(5e-4,6e-3)", "gamma": _GAMMA, "tau": "loguniform(0.005,0.05)"}
        | {"initial_temperature": "loguniform(0.003,0.3)"},
    ),
}


def search(name: str, tasks: list[str], trials: int) -> str:
    agent_class, (share, sweep) = getattr(eqxrl, name), SEARCHES[name]
    scores, configs = {}, []
    for task in tasks:
        if not suits(name, TUNING[task]):
            continue
        env, best, random = TUNING[task].env(), TUNING[task].best, random_return(TUNING[task].name)
        recipe = eqxrl.load_recipe(agent_class, env, general=True)
        steps = share * recipe["total_timesteps"]
        if name == "PPO" and isinstance(env, AbstractHostedEnv):
            steps /= 4  # or it would take longer than all the others together
        agent = agent_class(env, **recipe | {"total_timesteps": round(steps)})
        options: Any = {"trials": trials, "seed": SEED, "winner_seeds": 0, "eval_episodes": 16}
        runs = eqxrl.run(agent, sweep=sweep, **options)
        returns = np.array([random if x.eval_return is None else x.eval_return for x in runs])
        scores[task], configs = (returns - random) / (best - random), runs.configs
    means, rows = np.mean(list(scores.values()), axis=0), []
    for trial in np.argsort(-means):
        figures = [f"{each[trial]:.2f}" for each in (means, *scores.values())]
        rows.append([*(f"{value:.3g}" for value in configs[trial].values()), *figures])
    return machine.markdown_table([*sweep, "mean", *scores], rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("agent", choices=SEARCHES)
    parser.add_argument("--envs", nargs="+", choices=TUNING, default=list(TUNING))
    parser.add_argument("--trials", type=int, default=12)
    arguments = parser.parse_args()
    print(search(arguments.agent, arguments.envs, arguments.trials))
