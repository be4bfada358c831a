"""What only the command line may say, since a file or a run folder may be someone else's."""

import logging
import re
import shlex
from collections import defaultdict
from pathlib import Path
from typing import Any

from eqxrl.cli.distributed import HostOptions
from eqxrl.envs.params import ENV_PARAMS
from eqxrl.errors import InputError
from eqxrl.settings import settings_of, show
from eqxrl.settings.converting import split_commas
from eqxrl.storage.records import PLAN, SUMMARY
from eqxrl.storage.run_folder import CONFIG, UPLOADS

Values = dict[str, Any]

_DESTINATIONS = {*UPLOADS, *settings_of(HostOptions), "out", "resume", "compilation_cache"}


def is_of_a_run(path: Path) -> bool:
    """Whether this settings file is a run folder's record of itself."""
    return path.name == CONFIG and any((path.parent / name).exists() for name in (SUMMARY, PLAN))


def without_destinations(stored: Values, typed: Values) -> Values:
    """A run folder says what to train, but not where its results go."""
    if show(stored.get("wandb_mode", "disabled")) != "disabled" and "wandb_mode" not in typed:
        logging.getLogger("eqxrl").warning(
            "Nothing goes to Weights & Biases unless you type it. The folder's run had: "
            f"{upload_words(stored)}"
        )
    return {name: value for name, value in stored.items() if name not in _DESTINATIONS}


def upload_words(values: Values) -> str:
    given = {name: show(values.get(name)) for name in UPLOADS}
    return shlex.join(f"{x}={given[x]}" for x in given if given[x] not in ("null", "disabled"))


def to_be_typed(stored: Values, *, of_a_run: bool) -> dict[str, list[str]]:
    """The settings that would import a module or lead out of a run folder, with their values."""
    texts = defaultdict(list)
    for config in (stored, *stored.get("sweep", [])):
        for key, value in config.items():
            texts[key.removeprefix("sweep.")] += listed(value) if key != "sweep" else []
    return {
        name: list(dict.fromkeys(values))
        for name, values in texts.items()
        if any(_names_a_module(name, x) or (of_a_run and _names_a_place(name, x)) for x in values)
    }


def refuse_untyped(untyped: dict[str, list[str]]) -> None:
    if not untyped:
        return
    words = shlex.join(f"{name}={','.join(values)}" for name, values in untyped.items())
    imports = untyped.keys() & {"env", "eval_env"}
    cause = "imports no module that a file names" if imports else "opens no path that a run names"
    raise InputError(f"eqxrl {cause}. If you trust it, add to the command: {words}")


def listed(value: Any) -> list[str]:
    """The values of an axis as text, or else the one value."""
    return list(map(show, value)) if isinstance(value, list) else split_commas(show(value))


def _names_a_module(name: str, text: str) -> bool:
    """As `gymnasium/MODULE:NAME` does."""
    return name in ("env", "eval_env") and ":" in text


def _names_a_place(name: str, text: str) -> bool:
    """An env's constructor may open a path or an address, such as MuJoCo's `xml_file`."""
    if name == "start_from":
        return text != "null" and not re.fullmatch(r"<\w+>", text)
    return name.removeprefix("eval_").startswith(ENV_PARAMS) and bool(re.search(r"[/\\:]", text))
