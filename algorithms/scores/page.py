"""The results page, from the committed summaries."""

import json
from pathlib import Path
from typing import Any

from algorithms import machine
from algorithms.scores.experiments import SECTIONS, Experiment
from eqxrl.report.formatting import compact, score
from eqxrl.report.tables import summarise

HEADER = ["command", "steps", "score", "worst, best seed", "published", "notes"]
_REINFORCE = "python algorithms/reinforce/reinforce.py"
INTRODUCTION = """\
# Results

Each row is a command that you can run. Its score is the final policy's greedy return over 128
episodes, unless the row says otherwise, and links to the learning curve. Scores are interquartile
means over seeds, which below 4 seeds are plain means. From 5 seeds up, a 95% bootstrap interval
follows in brackets. With 5 seeds, that is their whole range.

Commands use the env's [recipe](command-line.md#recipes), if it has one, unless they say
`recipe=none`. Tuning used other seeds. The recipes for Snake and Craftax evaluate with sampled
actions, so add `eval_greedy=true` to get their greedy return. On simple_spread, returns are summed
over the three agents.

A published score names its source, and its training steps where they are known. ≈ marks a score
read off a plot. The sources are:

- Zoo: RL Baselines3 Zoo, which reports a single run.
- gymnax: PPO, from its README.
- Pgx: PPO, on that library's own implementation of MinAtar.
- PureJaxRL, PQN: their authors' notebooks.
- CleanRL: its documentation.
- MinAtar: that suite's DQN. This is a training return with 10% random and 10% sticky actions, so it
  is lower than a greedy score would be.
- DiscoGen: that project's on-policy baseline.
- JaxMARL: VDN, from a figure in its repository that does not name the task.

`python scripts/scores.py` writes this page, and `--train NAME...` measures scores again. `--help`
lists the names."""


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
            parts += [f"On {where}:", machine.markdown_table(HEADER, rows)]
    return "\n\n".join(parts) + "\n"


def _cells(experiment: Experiment, words: str, row: dict[str, Any], curves: str) -> list[str]:
    acting = "sampled" if "sampled" in row else "greedy"
    scores = row["last_tenth" if experiment.metric else acting]
    notes = [
        experiment.metric and f"scored by `{experiment.metric}` in the last tenth of training",
        experiment.metric and f"{acting} return {summarise(row[acting])}",
        not experiment.metric and acting == "sampled" and "with sampled actions",
        row["diverged"] and f"{row['diverged']} more diverged",
        row["random"] is not None and f"a random policy scores {score(row['random'])}",
    ]
    command = f"eqxrl {words}".replace("eqxrl reinforce", _REINFORCE)
    return [
        ": ".join(filter(None, [f"`{command}`", row["label"]])),
        compact(row["steps"]),
        f"[{summarise(scores)}]({curves})",
        ", ".join(score(pick(scores)) for pick in (min, max) if scores),
        experiment.published,
        "; ".join(filter(None, notes)),
    ]
