"""The one error that bad input raises, and the wording that such errors share.

A message may quote someone else's file, so its control characters are escaped. A terminal would
obey them.
"""

import difflib
import importlib
import importlib.util
import logging
import re
from collections.abc import Iterable
from typing import Any

# Beside the controls, those that break a line, reverse the text after them or cannot be encoded.
_CONTROLS = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")

# What other libraries call a thing, where its spelling leads to none of our names, or a wrong one.
_OTHER_LIBRARIES = {
    "learning_rate": "lr",
    "n_timesteps": "total_timesteps",
    "num_timesteps": "total_timesteps",
    "n_epochs": "update_epochs",
    "clip_range": "clip_eps",
    "clip_coef": "clip_eps",
    "discounting": "gamma",
    "env_id": "env",
    "num_seeds": "seeds",
    "steps": "total_timesteps",
    "max_steps": "total_timesteps",
    "entropy_coef": "ent_coef",
    "entropy_cost": "ent_coef",
    "net_arch": "hidden_sizes",
    "train_freq": "training_interval",
    "gradient_steps": "updates_per_step",
    "exploration_final_eps": "epsilon_finish",
    "eval": "evaluate",
    "gym": "gymnasium",
    "ale": "atari",
}


class InputError(ValueError):
    """A setting, env, network or file cannot be used. The command line exits with status 2."""

    def __str__(self) -> str:
        return printable_lines(super().__str__())


def unknown_name(kind: str, name: str, known: Iterable[str]) -> InputError:
    """The error for a misspelt name: it lists those allowed, and suggests one that is close."""
    known = list(dict.fromkeys(known))
    ours = _OTHER_LIBRARIES.get(name.lower().replace("-", "_"))
    meant = ours if ours and ours in known else name.lower()
    close = {option.lower(): option for option in known if _is_close(meant, option.lower())}
    nearest = difflib.get_close_matches(meant, close, n=1, cutoff=0)
    hint = f" Did you mean {close[nearest[0]]!r}?" if nearest else ""
    return InputError(f"Unknown {kind} {name!r}.{hint} Allowed: {', '.join(known) or 'none'}.")


def match_name(kind: str, name: str, known: Iterable[str]) -> str:
    """The entry of `known` that `name` spells, in any letter case."""
    known = list(known)
    if name in known:
        return name
    for option in known:
        if option.lower() == name.lower():
            return option
    raise unknown_name(kind, name, known)


def _is_close(typed: str, option: str) -> bool:
    """Whether `typed` has the same letters, or a typo or two, or is whole words of the option."""
    if sorted(typed) == sorted(option):
        return True
    if len(typed) > 2 and f" {_words(typed)} " in f" {_words(option)} ":
        return True
    # A suite's name, which both may begin with, says nothing of the rest.
    typed, option = typed.rpartition("/")[2], option.rpartition("/")[2]
    matcher = difflib.SequenceMatcher(None, typed, option)
    shared = sum(block.size for block in matcher.get_matching_blocks())
    return matcher.ratio() >= 0.75 and max(len(typed), len(option)) - shared <= 2


def _words(name: str) -> str:
    return re.sub(r"[\W_]+", " ", name)


def import_extra(module: str, extra: str, needed_for: str) -> Any:
    """Import an optional dependency, or say which extra installs it."""
    if not is_installed(module):
        raise InputError(
            f"{needed_for} needs the {extra} extra. In a clone of eqxrl, run: "
            f'pip install ".[{extra}]"'
        )
    return importlib.import_module(module)


def is_installed(module: str) -> bool:
    return importlib.util.find_spec(module.partition(".")[0]) is not None


def printable(label: str) -> str:
    """One line, with each control character spelt as Python spells it."""
    return _CONTROLS.sub(lambda found: ascii(found[0])[1:-1], label)


def printable_lines(message: str) -> str:
    return "\n".join(map(printable, message.split("\n")))


def _make_printable(record: logging.LogRecord) -> bool:
    record.msg, record.args = printable_lines(record.getMessage()), ()
    return True


logging.getLogger("eqxrl").addFilter(_make_printable)
