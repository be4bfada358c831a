"""The results page, from the committed summaries."""

import json
from pathlib import Path
from typing import Any

from algorithms import machine
from algorithms.scores.experiments import SECTIONS, Experiment
from eqxrl import stats
from eqxrl.report.formatting import compact, score
from eqxrl.report.tables import summarise

HEADER = ["command", "steps", "score", "worst, best seed", "goal", "published"]
_REINFORCE = "python algorithms/reinforce/reinforce.py"
INTRODUCTION = """\
# Results

Each row is a command that you can run, and what it scored. A score is the interquartile mean, over
seeds, of the final policy's greedy return, in 128 episodes, unless the row says otherwise. From
5 seeds up, it has a 95% bootstrap interval. It links to its learning curve.

A command applies its env's tuned settings, or [recipe](command-line.md#recipes), unless it says
`recipe=none`. All tuning was done on other seeds than these. A goal is the score that eqxrl set out
to reach, and an aim a higher one. The recipes for Snake and Craftax evaluate with sampled actions,
so their commands give a greedy return only with `eval_greedy=true`.

`python scripts/scores.py` writes this page from the summaries beside the curves, and
`--train NAME...` measures them again. "Zoo" is RL Baselines3 Zoo, which gives one run of each.
"gymnax" is PPO in its README, "PureJaxRL" and "PQN" are their authors' notebooks, and "Pgx" is
PPO on that library's own MinAtar. "CleanRL" is from its docs, and "MinAtar" is that suite's own
DQN, whose figure is a training return with 10% random and 10% sticky actions, so it is lower than a
greedy score here would be. "DiscoGen" is an on-policy baseline of that project. On simple_spread, a
return is summed over the three agents. ≈ is read off a plot."""


def results_page(results: Path) -> str:
    """`results` is the folder that holds a folder per device."""
    parts = [INTRODUCTION]
    for title, experiments in SECTIONS.items():
        by_machine: dict[str, list[list[str]]] = {}
        for name, experiment in experiments.items():
            for path in sorted(results.glob(f"*/scores/{name}.json")):
                record = json.loads(path.read_bytes())
                curves = f"../algorithms/results/{path.relative_to(results).with_suffix('.png')}"
                by_machine.setdefault(record["machine"], []).extend(
                    _cells(experiment, record["words"], row, curves) for row in record["rows"]
                )
        parts.append(f"## {title}")
        for where, rows in by_machine.items():
            parts += [machine.markdown_table(HEADER, rows), f"On {where}."]
    return "\n\n".join(parts) + "\n"


def _cells(experiment: Experiment, words: str, row: dict[str, Any], curves: str) -> list[str]:
    acting = "sampled" if "sampled" in row else "greedy"
    scores = row["last_tenth" if experiment.metric else acting]
    notes = [
        experiment.metric and f"`{experiment.metric}` in the last tenth of training",
        experiment.metric and f"{acting} return {summarise(row[acting])}",
        not experiment.metric and acting == "sampled" and "with sampled actions",
        row["diverged"] and f"{row['diverged']} more diverged",
    ]
    judged = [min(scores)] if scores and experiment.by_worst else scores
    goals = [
        "for the worst seed" if experiment.by_worst else "",
        "" if row["random"] is None else f"above a random policy's {score(row['random'])}",
        "" if experiment.goal is None else _judged(judged, experiment.goal),
        "" if experiment.aim is None else f"aim {_judged(judged, experiment.aim)}",
    ]
    command = f"eqxrl {words}".replace("eqxrl reinforce", _REINFORCE)
    return [
        ": ".join(filter(None, [f"`{command}`", row["label"]])),
        compact(row["steps"]),
        ", ".join(filter(None, [f"[{summarise(scores)}]({curves})", *notes])),
        ", ".join(score(pick(scores)) for pick in (min, max) if scores),
        "; ".join(filter(None, goals)),
        experiment.published,
    ]


def _judged(scores: list[float], target: float) -> str:
    met = scores and stats.iqm(scores) >= target
    return score(target) + ("" if met else ", **missed**")
