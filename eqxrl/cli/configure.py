"""From a settings file and the command line to an agent and the options of its run."""

import logging
from pathlib import Path
from typing import Any, NamedTuple

from eqxrl.agent import AbstractAgent, agent_name
from eqxrl.cli.arguments import Pairs, read_settings_file
from eqxrl.envs.registry import make_env
from eqxrl.errors import InputError, match_name
from eqxrl.purejaxrl.keys import translate
from eqxrl.settings import setting, settings_of, show, without_repeats
from eqxrl.training.options import AbstractOptions, RunOptions

ENV_PARAMS = "env_params."


class CommandOptions(AbstractOptions):
    env: str = setting("CartPole-v1", "A name from `eqxrl list`.")
    config: str | None = setting(None, "A YAML or JSON file of settings; the command line wins.")
    out: str | None = setting(None, "The run folder; null is a new one under runs/.")
    compilation_cache: bool = setting(True, "Keep compiled programs in the user's cache folder.")


class Request(NamedTuple):
    agent: AbstractAgent
    run_options: dict[str, Any]
    command: CommandOptions


def configure(agent_class: type[AbstractAgent], typed: Pairs) -> Request:
    owners = (agent_class, RunOptions, CommandOptions)
    known = [name for owner in owners for name in settings_of(owner)]
    values = canonical(typed, known)
    if config := settings_of(CommandOptions)["config"](values.get("config")):
        values = _add_file(Path(config).expanduser(), agent_class, known, values)

    settings, run_options, command_options = (
        {
            name: convert(values[name])
            for name, convert in settings_of(owner).items()
            if name in values
        }
        for owner in owners
    )
    command = CommandOptions(**command_options)
    agent = agent_class(make_env(command.env, **env_params_of(values)), **settings)
    return Request(agent, run_options, command)


def env_params_of(values: dict[str, Any]) -> dict[str, Any]:
    return {
        key.removeprefix(ENV_PARAMS): values[key] for key in values if key.startswith(ENV_PARAMS)
    }


def canonical(pairs: Pairs, known: list[str]) -> dict[str, Any]:
    """Each key as its setting spells it. Env parameters are matched once the env is known."""

    def spell(key: str) -> str:
        if key.lower().startswith(ENV_PARAMS):
            return key.lower()
        if key.lower() == "env_params":
            raise InputError("env_params takes a name and a value, as in env_params.gravity=5.")
        return match_name("setting", key, known)

    return without_repeats([(spell(key), value) for key, value in translate(pairs, known)])


def _add_file(
    path: Path, agent_class: type[AbstractAgent], known: list[str], typed: dict[str, Any]
) -> dict[str, Any]:
    pairs = read_settings_file(path)
    # A record of a run may keep its settings under `config`, beside its results.
    nested = [(key[len("config.") :], x) for key, x in pairs if key.lower().startswith("config.")]
    pairs = nested or pairs
    try:
        for key, value in pairs:
            if key.lower() == "agent" and show(value).lower() != agent_name(agent_class):
                raise InputError(
                    f"its settings are for {show(value)}, not {agent_name(agent_class)}."
                )
        values = canonical(pairs, [*(name for name in known if name != "config"), "agent"])
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    values |= typed
    if "ENV_NAME" in dict(pairs) and "bootstrap_truncation" in set(known) - set(values):
        logging.getLogger("eqxrl").warning(
            "Time limits are bootstrapped. Add bootstrap_truncation=false to match PureJaxRL."
        )
    return values
