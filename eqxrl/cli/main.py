"""The entry point: choose a command, and turn errors into exit statuses."""

import sys
from collections.abc import Sequence

from eqxrl.agent import AbstractAgent, agent_name
from eqxrl.agents.c51 import C51
from eqxrl.agents.crossq import CrossQ
from eqxrl.agents.dqn import DQN
from eqxrl.agents.iqn import IQN
from eqxrl.agents.ppo import PPO
from eqxrl.agents.pqn import PQN
from eqxrl.agents.qrdqn import QRDQN
from eqxrl.agents.rainbow import Rainbow
from eqxrl.agents.sac import SAC
from eqxrl.agents.td3 import TD3
from eqxrl.agents.tqc import TQC
from eqxrl.cli import compare, exporting, help, listing, playing, training
from eqxrl.errors import InputError, match_name
from eqxrl.experiments.options import OutputOptions
from eqxrl.settings import settings_of

AGENTS: list[type[AbstractAgent]] = [PPO, DQN, C51, QRDQN, IQN, Rainbow, PQN, SAC, TD3, TQC, CrossQ]
COMMANDS = {
    "resume": (training.resume_command, "resume FOLDER [key=value ...]", OutputOptions),
    "compare": (compare.compare_command, "compare FOLDER... [key=value ...]", compare.Options),
    "evaluate": (
        playing.evaluate_command,
        "evaluate FOLDER|FILE [key=value ...]",
        playing.EvaluateOptions,
    ),
    "render": (playing.render_command, "render FOLDER|FILE [key=value ...]", playing.FilmOptions),
    "export": (
        exporting.export_command,
        "export FOLDER|FILE [key=value ...]",
        exporting.ExportOptions,
    ),
    "list": (listing.list_command, "list [SUITE|ENV]", None),
}


def main(agent: type[AbstractAgent] | None = None, argv: Sequence[str] | None = None) -> None:
    """Run the command line. It exits with status 2 on bad input, and 1 on any other failure.

    Args:
        agent: The class to train, your own included. With `None`, the first word names one.
        argv: The words after the program's name; by default those of `sys.argv`.
    """
    try:
        _dispatch(agent, list(sys.argv[1:] if argv is None else argv))
    except (InputError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        raise SystemExit(2 if isinstance(error, InputError) else 1) from None
    except KeyboardInterrupt as interrupt:
        print(f"Interrupted. {interrupt}".strip(), file=sys.stderr)
        raise SystemExit(1) from None


def _dispatch(agent: type[AbstractAgent] | None, words: list[str]) -> None:
    # Hydra needs -m to allow a sweep, so its users type that.
    wants_help = any(word in ("-h", "--help") for word in words)
    words = [word for word in words if word not in ("-h", "--help", "-m", "--multirun")]
    agents = {agent_name(each): each for each in ([agent] if agent else AGENTS)}
    if agent and not (words and words[0].lower() in (*COMMANDS, *agents)):
        words.insert(0, agent_name(agent))
    if not words:
        print(help.overview(agents.values(), {name: each[0] for name, each in COMMANDS.items()}))
        return

    name = match_name("command", words[0], [*agents, *COMMANDS])
    if name in agents and wants_help:
        print(help.agent_help(agents[name]))
    elif name in agents:
        training.train_command(agents[name], words[1:])
    else:
        command, usage, options = COMMANDS[name]
        if wants_help:
            print(
                help.command_help(usage, command, settings_of(options).values() if options else [])
            )
        else:
            command(list(agents.values()), words[1:])
