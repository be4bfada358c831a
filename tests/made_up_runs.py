"""Runs with chosen scores, which need no training."""

import dataclasses

import numpy as np

import eqxrl

POINTS = 20


def made_up(scores, configs=None, **changes):
    """A row of final scores per config, or a dict of them by env. Returns rise evenly to those."""
    if isinstance(scores, dict):
        scores, configs = list(scores.values()), [{"env": env} for env in scores]
    configs = configs or [{}]
    runs = []
    for at, (config, row) in enumerate(zip(configs, scores, strict=True)):
        params = {x.partition(".")[2]: config[x] for x in config if x.startswith("env_params.")}
        settings = {"env": "Toy", "env_params": params, "lr": 0.5} | config
        for seed, score in enumerate(row):
            metrics = {
                "episodes": np.ones(POINTS, int),
                "episode_return": np.linspace(0, score, POINTS),
                "loss": np.full(POINTS, 1 / (1 + abs(score))),
            }
            steps = 100 * np.arange(1, POINTS + 1)
            run = eqxrl.Run(at, seed, settings, "finished", score, steps, metrics, None)
            runs.append(dataclasses.replace(run, **changes))
    return eqxrl.Runs("ppo", configs, runs)


def stopped(run, points, *, padded=False):
    """The run as it was after so many points. The others are absent, or else NaN."""
    steps, metrics = run.steps[:points], {x: curve[:points] for x, curve in run.metrics.items()}
    if padded:
        rest = np.full(POINTS - points, np.nan)
        steps, metrics = run.steps, {x: np.r_[curve, rest] for x, curve in metrics.items()}
    changes = {"status": "unfinished", "eval_return": None, "steps": steps, "metrics": metrics}
    return dataclasses.replace(run, **changes)


def changed(runs, change):
    return eqxrl.Runs(runs.agent, runs.configs, [change(run) or run for run in runs])
