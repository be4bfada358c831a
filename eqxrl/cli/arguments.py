"""The syntax of settings: `key=value` words, and YAML or JSON files.

Values stay text here. Each setting's own annotation decides what its text means.
"""

import contextlib
import json
import re
import shlex
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from eqxrl.errors import InputError
from eqxrl.settings import Pairs
from eqxrl.storage.documents import LONGEST_SLOW_TEXT, Entries, read_document

# The keys that hold other keys, and so may be empty.
_GROUP = re.compile("(eval_)?(env_params|randomize)|env_kwargs|alg|sweep|anneal", re.IGNORECASE)


def parse_words(words: Iterable[str]) -> Pairs:
    pairs = []
    for word in words:
        key, equals, value = word.lstrip("+").partition("=")  # Hydra's +key=value
        if not equals or not key or key.startswith("-"):
            raise InputError(
                f"{word!r}: settings are written key=value, as in lr=1e-3. See --help."
            )
        pairs.append((key, value))
    return pairs


def read_settings_file(path: Path) -> Pairs:
    """Read YAML or JSON, in UTF-8 or UTF-16, up to 1 MiB and nested up to 8 deep.

    Comments and tabs are allowed, and `1e-3`, `"1e-3"`, `5_120`, `5120.0` and `No` are read as they
    are meant. A repeated key or a YAML alias is an error.
    """
    entries = read_document(path)
    if not isinstance(entries, Entries):
        raise InputError(f"{path}: must hold settings, one `key: value` to a line.")
    with errors_about(path):
        return flatten(entries)


def entries_of(settings: dict[str, Any]) -> Pairs:
    """What a file of these settings would give."""
    return flatten(json.loads(json.dumps(settings), object_pairs_hook=Entries))


def flatten(entries: Entries, prefix: str = "") -> Pairs:
    """The entries of a file's mapping, with nested keys joined by dots."""
    pairs = []
    for key, value in entries:
        if any(isinstance(x, str) and len(x) > LONGEST_SLOW_TEXT for x in (key, value)):
            raise InputError(f"{str(key)[:40]} is over {LONGEST_SLOW_TEXT:,} characters long.")
        if str(key).isdigit():  # the rest of a number, cut off at its comma
            raise InputError(f"A number ends in ,{key}. Write it without a comma.")
        if isinstance(value, Entries) and not value and not _GROUP.fullmatch(str(key)):
            raise InputError(f"{prefix}{key} has no value, only {{}}.")
        if isinstance(value, Entries):
            pairs += flatten(value, f"{prefix}{key}.")
        else:
            pairs.append((f"{prefix}{key}".strip(), value))
    return pairs


def refuse_bare_comma(name: str, value: Any) -> None:
    """A file has lists for its sweeps, so there `9,81` is more likely one number."""
    if isinstance(value, str) and re.fullmatch(r"[+-]?\d+,\d+", value):
        raise InputError(
            f"{name}: {value} has a comma, which is neither a decimal point nor a separator of "
            f"thousands. Write the number without it, or for a sweep choice({value})."
        )


@contextlib.contextmanager
def errors_about(source: Path | None) -> Iterator[None]:
    """Name the file that the settings came from, if any, in each error about them."""
    try:
        yield
    except InputError as error:
        if source is None:
            raise
        raise InputError(f"{source}: {error}") from None


def program() -> str:
    """What the user typed to start this program, for examples and advice that can be pasted."""
    script = Path(sys.argv[0])
    is_script = script.suffix == ".py" and script.name != "__main__.py"
    return f"python {shlex.quote(str(script))}" if is_script else "eqxrl"
