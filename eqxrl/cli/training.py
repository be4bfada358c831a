"""The commands that train: one per agent, and `resume`."""

import datetime
import re
import secrets
import shlex
import sys
from pathlib import Path

from eqxrl.agent import AbstractAgent, agent_name
from eqxrl.cli.arguments import entries_of, parse_words
from eqxrl.cli.cache import use_compilation_cache
from eqxrl.cli.cards import unused_card
from eqxrl.cli.configure import CommandOptions, configure, given, known_settings
from eqxrl.cli.distributed import HostOptions, join
from eqxrl.cli.gather import Values, canonical, from_file, gather
from eqxrl.errors import InputError
from eqxrl.report.tables import print_eval_env, print_results
from eqxrl.results import Runs
from eqxrl.settings import settings_of
from eqxrl.storage.run_folder import PLAN, SUMMARY, load_runs, read_record
from eqxrl.training import hosts
from eqxrl.training.options import OutputOptions
from eqxrl.training.run import run

CHANGEABLE = [*settings_of(OutputOptions), *settings_of(HostOptions), "compilation_cache"]


def train_command(agent_class: type[AbstractAgent], words: list[str]) -> None:
    values = gather(agent_name(agent_class), known_settings(agent_class), parse_words(words))
    _train(agent_class, values)


def _train(agent_class: type[AbstractAgent], values: Values) -> None:
    command = CommandOptions(**given(CommandOptions, values))
    join(HostOptions(**given(HostOptions, values)))
    agent, arguments = configure(agent_class, values)
    if arguments.get("resume") and not command.out:
        raise InputError("resume=true needs out, the folder of the run.")
    if advice := unused_card():
        print(advice, file=sys.stderr)
    use_compilation_cache(command.compilation_cache)
    out = Path(command.out or hosts.lead_does(lambda: _new_folder(agent))).expanduser()
    try:
        runs = run(agent, out=out, progress=True, **arguments)
    except (KeyboardInterrupt, OSError) as error:
        if not (out / PLAN).exists():
            raise
        advice = f"To go on from the last checkpoint: resume {shlex.quote(str(out))}"
        if isinstance(error, OSError):
            raise OSError(f"{error}. {advice}") from None
        raise KeyboardInterrupt(advice) from None
    if hosts.is_lead():
        _report(runs, out)


def resume_command(agents: list[type[AbstractAgent]], words: list[str]) -> None:
    """Go on with a run from its last checkpoint.

    The settings below may change, and the folder keeps their new values. Those for several
    machines may change too.
    """
    if not words:
        raise InputError("resume needs a run folder. See --help.")
    folder = Path(words[0]).expanduser()
    record, changes = read_record(folder), _changes(words[1:])
    settings = record["settings"]
    if (folder / SUMMARY).exists():
        print(f"{folder} had finished, so nothing was trained.", file=sys.stderr)
        return _report(load_runs(folder), folder)
    agent_class = next((x for x in agents if agent_name(x) == settings["agent"]), None)
    if agent_class is None:
        raise InputError(
            f"{folder} trains the agent {settings['agent']}, which this program does not have. "
            "Give `resume` to the script that began it."
        )
    if labels := re.findall(r"'(<[^']*>)'", repr(settings)):
        raise InputError(
            f"{folder} uses {labels[0]}, which only Python can supply. Call eqxrl.run as before, "
            "with resume=True."
        )
    stored = entries_of(settings | record.get("output", {}))
    values = from_file(settings["agent"], known_settings(agent_class), stored)
    own = {"out": str(folder), "resume": True, "recipe": None}
    return _train(agent_class, values | changes | own)


def _changes(words: list[str]) -> Values:
    try:
        return canonical(parse_words(words), CHANGEABLE)
    except InputError as error:
        raise InputError(f"A resumed run keeps all that decides its results. {error}") from None


def _new_folder(agent: AbstractAgent) -> str:
    """The random part keeps apart commands that start in the same second."""
    time = f"{datetime.datetime.now():%Y%m%d-%H%M%S}"
    name = f"{agent_name(type(agent))}-{agent.env.name}-{time}-{secrets.token_hex(2)}"
    return str(Path("runs", re.sub(r"[^\w.-]", "_", name)))


def _report(runs: Runs, out: Path) -> None:
    print_results(f"{runs.agent.upper()} on {runs[0, 0].settings['env']}", runs)
    print_eval_env(read_record(out)["settings"])
    print(f"Saved in {out}")
