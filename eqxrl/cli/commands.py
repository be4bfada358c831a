"""Every command other than an agent's own."""

from collections.abc import Callable
from typing import NamedTuple

from eqxrl.agent import AbstractAgent
from eqxrl.cli import compare, exporting, listing, playing, training
from eqxrl.experiments.options import OutputOptions


class Command(NamedTuple):
    """`run` takes the known agents and the words. Its docstring and the rest make its `--help`."""

    run: Callable[[list[type[AbstractAgent]], list[str]], None]
    usage: str
    options: type | None
    examples: dict[str, str]


COMMANDS = {
    "resume": Command(
        training.resume_command,
        "resume FOLDER [key=value ...]",
        OutputOptions,
        {
            "resume runs/a": "Finish a run that was interrupted.",
            "resume runs/a total_timesteps=2e6": "Extend one that has keep_state=true.",
        },
    ),
    "compare": Command(
        compare.compare_command,
        "compare FOLDER... [key=value ...]",
        compare.Options,
        {
            "compare runs/a runs/b out=curves.pdf": "Print statistics, and draw learning curves.",
            "compare old=runs/a new=runs/b out=t.tex": "Name the methods, and write a table.",
        },
    ),
    "evaluate": Command(
        playing.evaluate_command,
        "evaluate FOLDER|FILE [key=value ...]",
        playing.EvaluateOptions,
        {
            "evaluate runs/a": "Score each seed on the env that it trained on.",
            "evaluate runs/a env_params.gravity=20": "Score them on other physics.",
        },
    ),
    "render": Command(
        playing.render_command,
        "render FOLDER|FILE [key=value ...]",
        playing.FilmOptions,
        {"render runs/a out=film.gif": "Film the best seed."},
    ),
    "export": Command(
        exporting.export_command,
        "export FOLDER|FILE [key=value ...]",
        exporting.ExportOptions,
        {"export runs/a out=policy.onnx": "Write the best seed's policy."},
    ),
    "list": Command(
        listing.list_command,
        "list [SUITE|ENV]",
        None,
        {
            "list": "Name the agents, envs and suites.",
            "list CartPole-v1": "Show its spaces, parameters and recipes.",
        },
    ),
}
