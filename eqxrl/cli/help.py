"""`--help`, drawn from the same declarations that parse and check the settings."""

import dataclasses
import inspect
import shutil
import textwrap
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from eqxrl.agent import AbstractAgent, agent_name
from eqxrl.cli.arguments import program
from eqxrl.cli.configure import OPTIONS, usual_env
from eqxrl.settings import Setting, settings_of, show

_INDENT = 34

# An agent's settings that no group names come second, under the agent's name.
GROUPS = {
    "Common": "env total_timesteps lr gamma num_envs hidden_sizes seeds seed out recipe config",
    "Network": "network activation critic_hidden_sizes memory memory_size layer_norm dropout norm "
    "initial_std state_dependent_std squash",
    "Optimiser": "anneal_lr lr_schedule max_grad_norm optimizer",
    "Observations and rewards": "normalize_obs scale_images normalize_input normalize_reward "
    "reward_scale frame_stack channels_first actor_obs critic_obs bootstrap_truncation",
    "Env": "env_params.NAME randomize.NAME randomize.privileged",
    "Annealing": "anneal.NAME anneal.env_params.NAME anneal",
    "Evaluation": "eval_episodes eval_greedy eval_points eval_env eval_env_params.NAME "
    "eval_randomize.NAME",
    "Tuning": "trials winner_seeds pbt_rounds",
    "Saving and resuming": "resume checkpoint_seconds keep_state snapshots start_from",
    "Logging": "log_points tensorboard wandb_mode wandb_project wandb_entity",
    "Devices and machines": "devices_per_run block_width compilation_cache cluster "
    "coordinator_address num_processes process_id coordinator_bind_address",
}
# The keys that have a dot, and so are no field of any class: their defaults and meanings.
DOTTED = {
    "env_params.NAME": ("", "Set an env parameter; `eqxrl list ENV` names them."),
    "randomize.NAME": ("", "Resample an env parameter each episode, as from uniform(5,15)."),
    "randomize.privileged": ("false", "Give the randomised env parameters to the critic."),
    "anneal.NAME": ("", "Anneal a float setting linearly to this final value."),
    "anneal.env_params.NAME": ("", "Anneal an env parameter linearly to this final value."),
    "eval_env_params.NAME": ("", "Set a parameter of the evaluation env."),
    "eval_randomize.NAME": ("", "Resample a parameter of the evaluation env each episode."),
}


class Command(NamedTuple):
    """`run` takes the known agents and the words. Its docstring and the rest make its `--help`."""

    run: Callable[[list[type[AbstractAgent]], list[str]], None]
    usage: str
    options: type | None
    examples: dict[str, str]


def overview(agents: Sequence[type[AbstractAgent]], commands: dict[str, Command]) -> str:
    first = agent_name(agents[0])
    examples = {
        f"{first} seeds=4 out=runs/a": "Train four seeds, and keep them in a folder.",
        "evaluate runs/a": "Evaluate the policies in that folder.",
        "compare runs/a out=a.pdf": "Draw their learning curves.",
        f"{first} --help": "Show a command's examples and settings.",
    }
    training = [_row(agent_name(agent), first_line(agent), 12) for agent in agents]
    others = [_row(name, first_line(command.run), 12) for name, command in commands.items()]
    sections = _section("Train", training), _section("Other commands", others)
    return _page("COMMAND [key=value ...]", examples, *sections)


def agent_help(
    agent_class: type[AbstractAgent], commands: Iterable[str], *, is_only_agent: bool
) -> str:
    """A script with one agent need not be told its name, and this is all the help that it has."""
    name = "" if is_only_agent else f"{agent_name(agent_class)} "
    rows = {key: _row(f"{key}={default}", meaning) for key, (default, meaning) in DOTTED.items()}
    for owner in (agent_class, *OPTIONS):
        rows |= {key: _setting_row(each) for key, each in settings_of(owner).items()}
    sections = []
    for title, keys in GROUPS.items():
        sections.append(_section(title, [rows.pop(key) for key in keys.split() if key in rows]))
    sections.insert(1, _section(agent_class.__name__, list(rows.values())))

    examples = {
        f"{name}env={usual_env(agent_class)}": "Train, evaluate and save a policy.",
        f"{name}seeds=8 out=runs/a": "Train eight seeds, and name their folder.",
    }
    if "lr" in settings_of(agent_class):
        examples[f"{name}lr=1e-4,1e-3"] = "A sweep: train with each value."
    about = (
        f"{first_line(agent_class)} Training is a loop of iterations, each of which collects "
        "experience and then learns. The values below are the defaults. A recipe (tuned settings "
        "for an env) overrides them, and the command `list ENV` shows it. null means not set."
    )
    others = f"Other commands, each with a --help of its own: {', '.join(commands)}."
    return _page(f"{name}[key=value ...]", examples, _filled(about), *sections, _filled(others))


def command_help(command: Command) -> str:
    settings = settings_of(command.options).values() if command.options else []
    rows = _section("Settings", [_setting_row(each) for each in settings])
    return _page(command.usage, command.examples, inspect.getdoc(command.run) or "", rows)


def _page(usage: str, examples: dict[str, str], *parts: str) -> str:
    width = max(map(len, examples))
    lines = [f"  {program()} {words:{width}}  # {meaning}" for words, meaning in examples.items()]
    heading = f"usage: {program()} {usage}"
    return "\n\n".join(filter(None, [heading, _section("Examples", lines), *parts]))


def _section(title: str, rows: list[str]) -> str:
    return "\n".join([f"{title}:", *rows]) if rows else ""


def _setting_row(each: Setting) -> str:
    default = "(required)" if each.default is dataclasses.MISSING else show(each.default)
    return _row(f"{each.name}={default}", meaning_of(each))


def meaning_of(each: Setting) -> str:
    choices = [kind.allowed for kind in each.kinds if kind.is_choice]
    meaning = each.meaning
    if choices and "," in choices[0]:  # a lone word is in the meaning already
        meaning += f" One of: {choices[0]}."
    return meaning.strip() or each.allowed


def _row(left: str, right: str, indent: int = _INDENT) -> str:
    first = f"  {left}  ".ljust(indent)
    return _filled(right, first, " " * indent) or first


def _filled(text: str, first: str = "", later: str = "") -> str:
    width = max(shutil.get_terminal_size((100, 24)).columns, 2 * _INDENT)
    return textwrap.fill(text, width, initial_indent=first, subsequent_indent=later)


def first_line(documented: object) -> str:
    return (documented.__doc__ or "").strip().partition("\n")[0]
