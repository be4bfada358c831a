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
from eqxrl.cli import compare, listing, playing, training
from eqxrl.cli.help import Command, agent_help, command_help, overview
from eqxrl.errors import InputError, match_name, printable_lines
from eqxrl.experiments.request import OutputOptions

AGENTS: list[type[AbstractAgent]] = [PPO, DQN, C51, QRDQN, IQN, Rainbow, PQN, SAC, TD3, TQC, CrossQ]

# Every command other than an agent's own.
COMMANDS = {
    "resume": Command(
        training.resume_command,
        "resume FOLDER [key=value ...]",
        OutputOptions,
        {
            "resume runs/a": "Finish a run that was interrupted.",
            "resume runs/a total_timesteps=2e6": "Extend a run that had keep_state=true.",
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
            "evaluate runs/a": "Evaluate each seed on its training env.",
            "evaluate runs/a env_params.gravity=20": "Evaluate with an env parameter changed.",
        },
    ),
    "render": Command(
        playing.render_command,
        "render FOLDER|FILE [key=value ...]",
        playing.RenderCommandOptions,
        {"render runs/a out=video.gif": "Record the best seed."},
    ),
    "export": Command(
        playing.export_command,
        "export FOLDER|FILE [key=value ...]",
        playing.ExportOptions,
        {"export runs/a out=policy.onnx": "Write the best seed's policy."},
    ),
    "list": Command(
        listing.list_command,
        "list [SUITE|ENV]",
        None,
        {
            "list": "Name the agents, envs and suites.",
            "list CartPole-v1": "Show an env's spaces, parameters and recipes.",
        },
    ),
}


def main(agent: type[AbstractAgent] | None = None, argv: Sequence[str] | None = None) -> None:
    """Run the command line. It exits with status 2 on bad input, and 1 on any other failure.

    This script takes the same settings as `eqxrl ppo`, as in `python train.py seeds=4 lr=1e-3`:

    ```python
    import eqxrl

    eqxrl.main(eqxrl.PPO)
    ```

    Args:
        agent: The agent class to train, which may be your own. With `None`, the first argument
            names a built-in agent or a command, as in `eqxrl ppo`.
        argv: The command-line arguments, without the program's name. The default is `sys.argv[1:]`.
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
        print(overview(list(agents.values()), COMMANDS))
        return

    name = match_name("command", words[0], [*agents, *COMMANDS])
    if name in agents and wants_help:
        print(agent_help(agents[name], COMMANDS, is_only_agent=agent is not None))
    elif name in agents:
        training.train_command(agents[name], words[1:])
    elif wants_help:
        print(command_help(COMMANDS[name]))
    else:
        COMMANDS[name].run(list(agents.values()), words[1:])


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
