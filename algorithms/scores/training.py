"""Train an experiment, and keep a summary and its curves."""

import shutil
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp

import eqxrl
from algorithms import machine
from algorithms.reinforce.reinforce import Reinforce
from algorithms.scores.experiments import Experiment
from eqxrl.results import config_labels
from eqxrl.storage.files import write_json
from eqxrl.storage.run_folder import SUMMARY


def train(experiment: Experiment, run_folder: Path, summary: Path) -> None:
    """An interrupted experiment goes on from its checkpoint in `run_folder`.

    A finished one is refused, because its figures may be those of other code.
    """
    unfinished = not (run_folder / SUMMARY).exists()
    words = [*experiment.words.split(), f"out={run_folder}", f"resume={unfinished}"]
    eqxrl.main(Reinforce if words[0] == "reinforce" else None, words)
    runs = eqxrl.load_runs(run_folder)
    rows = [
        _row(experiment, label, runs[config, :])
        for config, label in enumerate(config_labels(runs.configs))
    ]
    record = {"words": experiment.words, "machine": machine.describe_machine(), "rows": rows}
    summary.parent.mkdir(parents=True, exist_ok=True)
    write_json(summary, record)
    shutil.copyfile(run_folder / "curves.png", summary.with_suffix(".png"))


def _row(experiment: Experiment, label: str, runs: list[eqxrl.Run]) -> dict[str, Any]:
    metric, settings = experiment.metric or "episode_return", runs[0].settings
    finished = [run for run in runs if run.status == "finished"]
    return {
        "label": label,
        "settings": settings,
        "steps": int(runs[0].steps[-1]),
        "seeds": [run.seed for run in finished],
        "diverged": len(runs) - len(finished),
        "greedy" if runs[0].eval_greedy else "sampled": [run.eval_return for run in finished],
        "last_tenth": [run.last_tenth(metric) for run in finished],
        "random": _random_return(settings["env"]) if experiment.against_random else None,
    }


def _random_return(name: str) -> float:
    env: Any = eqxrl.make_env(name)
    spaces = (env.observation_space, env.action_space)
    policy = eqxrl.Policy(lambda _: jnp.zeros(env.action_space.n), *spaces, exploration=1)
    return float(eqxrl.evaluate(policy, env, jax.random.key(0), greedy=False).mean())
