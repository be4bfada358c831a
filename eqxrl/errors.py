"""The one error that bad input raises."""

import difflib
from collections.abc import Iterable


class InputError(ValueError):
    """A setting, env, network or file cannot be used. The command line exits with status 2."""


def unknown_name(kind: str, name: str, known: Iterable[str]) -> InputError:
    """The error for a misspelt name: it suggests the nearest one, and lists them all."""
    by_lower_case = {option.lower(): option for option in known}
    nearest = difflib.get_close_matches(name.lower(), by_lower_case, n=1, cutoff=0.5)
    hint = f" Did you mean {by_lower_case[nearest[0]]!r}?" if nearest else ""
    allowed = ", ".join(by_lower_case.values()) or "none"
    return InputError(f"Unknown {kind} {name!r}.{hint} Allowed: {allowed}.")


def match_name(kind: str, name: str, known: Iterable[str]) -> str:
    """The entry of `known` that `name` spells, in any letter case."""
    known = list(known)
    if name in known:
        return name
    for option in known:
        if option.lower() == name.lower():
            return option
    raise unknown_name(kind, name, known)
