"""The entry point: choose a command, and turn errors into exit statuses."""

import atexit
import contextlib
import gc
import importlib.metadata
import sys
from collections.abc import Iterator, Sequence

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
from eqxrl.cli import help, training
from eqxrl.cli.commands import COMMANDS
from eqxrl.errors import InputError, match_name
from eqxrl.terminal import printable_lines

AGENTS: list[type[AbstractAgent]] = [PPO, DQN, C51, QRDQN, IQN, Rainbow, PQN, SAC, TD3, TQC, CrossQ]


def main(agent: type[AbstractAgent] | None = None, argv: Sequence[str] | None = None) -> None:
    """Run the command line. It exits with status 2 on bad input, and 1 on any other failure.

    Args:
        agent: The class to train, your own included. With `None`, the first word names one.
        argv: The words after the program's name; by default those of `sys.argv`.
    """
    try:
        with _few_full_collections():
            _dispatch(agent, list(sys.argv[1:] if argv is None else argv))
    except (InputError, OSError) as error:
        print(printable_lines(f"error: {error}"), file=sys.stderr)
        raise SystemExit(2 if isinstance(error, InputError) else 1) from None
    except KeyboardInterrupt as interrupt:
        print(printable_lines(f"Interrupted. {interrupt}".strip()), file=sys.stderr)
        raise SystemExit(1) from None


@contextlib.contextmanager
def _few_full_collections() -> Iterator[None]:
    """Each walks all that JAX has imported and traced, which adds seconds to a short command."""
    young, middle, old = gc.get_threshold()
    gc.set_threshold(young, middle, old * 100)
    atexit.register(gc.freeze)  # Python would make several more as it exits
    try:
        yield
    finally:
        gc.set_threshold(young, middle, old)


def _dispatch(agent: type[AbstractAgent] | None, words: list[str]) -> None:
    if words == ["--version"]:
        print(f"eqxrl {importlib.metadata.version('eqxrl')}")
        return
    if words[:1] == ["help"]:
        words = [*words[1:], "--help"]
    wants_help = any(word in ("-h", "--help") for word in words)
    # Hydra needs -m to allow a sweep, so its users type that.
    words = [word for word in words if word not in ("-h", "--help", "-m", "--multirun")]
    agents = {agent_name(each): each for each in ([agent] if agent else AGENTS)}
    if agent and not (words and words[0].lower() in (*COMMANDS, *agents)):
        words.insert(0, agent_name(agent))
    if not words:
        print(help.overview(list(agents.values()), COMMANDS))
        return

    name = match_name("command", words[0], [*agents, *COMMANDS])
    if name in agents and wants_help:
        print(help.agent_help(agents[name], is_only_agent=agent is not None))
    elif name in agents:
        training.train_command(agents[name], words[1:])
    elif wants_help:
        print(help.command_help(COMMANDS[name]))
    else:
        COMMANDS[name].run(list(agents.values()), words[1:])
