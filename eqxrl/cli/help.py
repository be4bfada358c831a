"""`--help`, drawn from the same declarations that parse and check the settings."""

import dataclasses
import inspect
import shutil
import textwrap
from collections.abc import Iterable

from eqxrl.agent import AbstractAgent, agent_name
from eqxrl.cli.configure import RUN_OPTIONS, CommandOptions, EnvOptions
from eqxrl.cli.distributed import HostOptions
from eqxrl.settings import Setting, settings_of, show

_INDENT = 34


def overview(agents: Iterable[type[AbstractAgent]], commands: dict[str, object]) -> str:
    rows = [_row(agent_name(agent), _first_line(agent)) for agent in agents]
    others = [_row(name, _first_line(command)) for name, command in commands.items()]
    usage = "usage: eqxrl COMMAND [key=value ...]"
    hint = "`eqxrl COMMAND --help` lists the settings of a command."
    return "\n".join([usage, "", "Train:", *rows, "", "Other commands:", *others, "", hint])


def agent_help(agent_class: type[AbstractAgent]) -> str:
    def rows(*owners: type) -> list[str]:
        return setting_rows(each for owner in owners for each in settings_of(owner).values())

    env, eval_env = rows(EnvOptions)
    params = _row("env_params.NAME=", "See `eqxrl list ENV`.")
    drawn = [
        _row("randomize.NAME=", "Draw a parameter anew for each episode, as from uniform(5,15)."),
        _row("randomize.privileged=false", "Show the drawn values to the critic."),
    ]
    likewise = [_row(f"eval_{group}.NAME=", "Likewise.") for group in ("env_params", "randomize")]
    sections = {
        "Env": [env, params, *drawn, eval_env, *likewise],
        agent_class.__name__: rows(agent_class),
        "Run": rows(*RUN_OPTIONS, CommandOptions),
        "Several machines": rows(HostOptions),
    }
    lines = [
        f"usage: eqxrl {agent_name(agent_class)} [key=value ...]",
        "",
        _first_line(agent_class),
        "A comma list, as in lr=1e-4,1e-3, sweeps the env or a setting of the agent.",
    ]
    for title, section in sections.items():
        lines += ["", f"{title}:", *section]
    return "\n".join(lines)


def command_help(usage: str, command: object, settings: Iterable[Setting]) -> str:
    rows = setting_rows(settings)
    return "\n".join(
        [f"usage: eqxrl {usage}", "", inspect.getdoc(command) or "", "", *rows]
    ).strip()


def setting_rows(settings: Iterable[Setting]) -> list[str]:
    rows = []
    for each in settings:
        default = "(required)" if each.default is dataclasses.MISSING else show(each.default)
        choices = [kind.allowed for kind in each.kinds if kind.is_choice]
        meaning = f"{each.meaning} One of: {choices[0]}." if choices else each.meaning
        rows.append(_row(f"{each.name}={default}", meaning.strip() or each.allowed))
    return rows


def _row(left: str, right: str) -> str:
    width = max(shutil.get_terminal_size((100, 24)).columns, 2 * _INDENT)
    first = f"  {left}  ".ljust(_INDENT)
    return (
        textwrap.fill(right, width, initial_indent=first, subsequent_indent=" " * _INDENT) or first
    )


def _first_line(documented: object) -> str:
    return (documented.__doc__ or "").strip().partition("\n")[0]
