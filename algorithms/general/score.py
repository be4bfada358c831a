"""Score the general recipes on the held-out envs, beside the agents' defaults, and write a page.

Each cell is kept as it ends, and is trained again only when its settings change.
"""

import argparse
import json
import subprocess
from pathlib import Path
from typing import Any

import filelock
import numpy as np

import eqxrl
from algorithms import machine
from algorithms.general.envs import HELD_OUT, random_return, suits
from eqxrl import stats

AGENTS = ("PPO", "PQN", "DQN", "SAC")
GENERAL, DEFAULTS, SB3 = "general", "defaults", "Stable-Baselines3"
SEEDS, EPISODES = 5, 64
_SAC_STEPS = 30_000  # in place of its recipe's, since its defaults take minutes a seed

Cells = dict[str, dict[str, Any]]
"""By `agent task side`: the `settings` that were trained, and each seed's greedy `returns`."""


def settings_for(agent: str, task: str, side: str) -> dict[str, Any]:
    """Every side takes the same steps."""
    recipe = eqxrl.load_recipe(getattr(eqxrl, agent), HELD_OUT[task].env(), general=True)
    steps = {"total_timesteps": _SAC_STEPS if agent == "SAC" else recipe["total_timesteps"]}
    return recipe | steps if side == GENERAL else steps


def train(agent: str, task: str, settings: dict[str, Any]) -> list[float | None]:
    made = getattr(eqxrl, agent)(HELD_OUT[task].env(), **settings)
    return [run.eval_return for run in eqxrl.run(made, seeds=SEEDS, eval_episodes=EPISODES)]


def train_sb3(python: str, task: str, steps: int) -> list[float | None]:
    name = HELD_OUT[task].name.removeprefix("gymnasium/")
    words = [python, "-m", "algorithms.general.sb3", name, steps, SEEDS, EPISODES]
    output = subprocess.check_output(list(map(str, words)), cwd=machine.ROOT, text=True)
    return json.loads(output.splitlines()[-1])


def measure(path: Path, agent: str, task: str, side: str, sb3: str | None) -> None:
    settings, name = settings_for(agent, task, side), f"{agent} {task} {side}"
    if _read(path).get(name, {}).get("settings") == settings:
        return
    if side != SB3:
        returns = train(agent, task, settings)
    elif sb3 and agent == "PPO" and HELD_OUT[task].name.startswith("gymnasium/"):
        returns = train_sb3(sb3, task, settings["total_timesteps"])
    else:
        return
    cell = {"settings": settings, "returns": returns, "random": random_return(HELD_OUT[task].name)}
    with filelock.FileLock(path.with_suffix(".lock")):  # so that each core can take some cells
        cells = _read(path) | {name: cell | {"machine": machine.describe_machine()}}
        path.write_text(json.dumps(cells, sort_keys=True) + "\n")
        path.with_suffix(".md").write_text(page(cells), "utf-8")


def _read(path: Path) -> Cells:
    return json.loads(path.read_bytes()) if path.exists() else {}


def scores_of(cells: Cells, name: str) -> np.ndarray:
    """From 0 for a random policy, or a run that failed, to 1 for the best known."""
    task, random = name.split()[1], cells[name]["random"]
    returns = _returns(cells[name], task)
    return (np.nan_to_num(returns, nan=random) - random) / (best_known(cells, task) - random)


def best_known(cells: Cells, task: str) -> float:
    """The best in docs/results.md, or the best seed on this page if that is higher."""
    same_env = [x for x in cells if HELD_OUT[x.split()[1]].name == HELD_OUT[task].name]
    found = np.concatenate([_returns(cells[name], name.split()[1]) for name in same_env])
    return float(np.nanmax([*found, HELD_OUT[task].best]))


def _returns(cell: dict[str, Any], task: str) -> np.ndarray:
    """In the plain env's units."""
    return np.array(cell["returns"], float) / HELD_OUT[task].units.get("reward_scale", 1)


def page(cells: Cells) -> str:
    parts = [
        "# The general recipes on held-out envs",
        f"None of [these envs](../../general/envs.py) was used for tuning. A seed's score is its "
        f"greedy return over {EPISODES} episodes, scaled from 0 for a random policy to 1 for the "
        "best return known here, which is that in [Results](../../../docs/results.md) or of the "
        f"best seed on this page. A cell is the interquartile mean of {SEEDS} seeds, with the "
        "lowest and highest. A dash marks one that has not been trained. The settings of PQN and "
        "DQN for images were tuned further after low scores here, though only on the tuning envs, "
        "so their rows for spaceinvaders and doorkey are not first attempts.",
    ]
    for agent in AGENTS:
        if any(name.startswith(agent) for name in cells):
            parts += [f"## {agent}", _table(cells, agent)]
    machines = " and ".join(sorted({cell["machine"] for cell in cells.values()}))
    return "\n\n".join(
        [*parts, f"Written by `python -m algorithms.general.score` on {machines}.\n"]
    )


def _table(cells: Cells, agent: str) -> str:
    sides = [GENERAL, DEFAULTS, *([SB3] if agent == "PPO" else [])]
    tasks = [task for task in HELD_OUT if suits(agent, HELD_OUT[task])]
    by_side: dict[str, list[np.ndarray]] = {side: [] for side in sides}
    rows = []
    for task in tasks:
        names = {side: f"{agent} {task} {side}" for side in sides}
        if not (first := next((cells[x] for x in names.values() if x in cells), None)):
            rows.append([task, *["–"] * (2 + len(sides))])
            continue
        scale = f"{first['random']:.4g} to {best_known(cells, task):.4g}"
        rows.append([task, f"{first['settings']['total_timesteps']:,}", scale])
        for side, name in names.items():
            if name in cells:
                by_side[side].append(scores := scores_of(cells, name))
                spread = f"({scores.min():.2f} to {scores.max():.2f})"
                rows[-1].append(f"**{stats.iqm(scores):.2f}** {spread}")
            else:
                rows[-1].append("–")
    overall = [
        f"**{stats.iqm(np.concatenate(each)):.2f}**" if len(each) == len(tasks) else "–"
        for each in by_side.values()
    ]
    header = ["env", "steps", "returns for 0 and 1", *sides]
    return machine.markdown_table(header, [*rows, ["all", "", "", *overall]])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--agents", nargs="+", choices=AGENTS, default=AGENTS)
    add("--envs", nargs="+", choices=HELD_OUT, default=list(HELD_OUT))
    add("--sides", nargs="+", choices=(GENERAL, DEFAULTS, SB3), default=(GENERAL, DEFAULTS, SB3))
    add("--sb3", metavar="PYTHON", help="an interpreter with stable-baselines3 and Box2D")
    add("--out", type=Path, help="default: algorithms/results/DEVICE")
    arguments = parser.parse_args()
    path = (arguments.out or machine.results_folder()) / "general.json"
    for side in arguments.sides:
        for agent in arguments.agents:
            for task in arguments.envs:
                if suits(agent, HELD_OUT[task]):
                    measure(path, agent, task, side, arguments.sb3)


if __name__ == "__main__":
    main()
