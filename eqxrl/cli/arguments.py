"""Settings as they are typed or saved: from `key=value` words and from YAML or JSON files.

Values stay text here. Each setting's own annotation decides what its text means.
"""

import contextlib
import json
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import json5
import yaml

from eqxrl.errors import InputError
from eqxrl.storage.files import read_bytes

Pairs = list[tuple[str, Any]]

LARGEST_FILE = 2**20
DEEPEST_NESTING = 8
_GROUP = re.compile("(eval_)?env_params|sweep", re.IGNORECASE)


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
    """The entries of a file in order, repeats included. Nested keys are joined by dots."""
    if path.exists() and path.stat().st_size > LARGEST_FILE:
        raise InputError(f"{path}: a settings file may hold at most {LARGEST_FILE:,} bytes.")
    content = read_bytes(path)
    try:
        tree = _parse(content.decode(json.detect_encoding(content)))
        if not isinstance(tree, _Entries):
            raise InputError(f"{path}: must hold settings, one `key: value` to a line.")
        if _depth(tree) > DEEPEST_NESTING:
            raise _too_deep(path)
    except RecursionError:
        raise _too_deep(path) from None
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 or UTF-16: {error}.") from None
    except yaml.YAMLError as error:
        cause = " ".join(str(error).replace('in "<unicode string>", ', "at ").split())
        raise InputError(f"{path} is not valid YAML or JSON: {cause}") from None
    try:
        return flatten(tree)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None


def _parse(text: str) -> Any:
    """JSON first, because YAML refuses its comments. JSON5 allows those, but is slow."""
    for parser in (json, json5):
        with contextlib.suppress(ValueError):
            return parser.loads(text, object_pairs_hook=_Entries)
    return yaml.load(text.expandtabs(4), _TextLoader)  # it refuses tabs


def entries_of(settings: dict[str, Any]) -> Pairs:
    """What a file of these settings would give."""
    return flatten(json.loads(json.dumps(settings), object_pairs_hook=_Entries))


class _Entries(tuple[tuple[Any, Any], ...]):
    """A mapping that keeps repeated keys, so that they can be refused."""


class _TextLoader(yaml.BaseLoader):
    """Leaves scalars as text: YAML's own rules read `1e-3` as a string and `010` as eight."""

    def compose_node(self, parent: Any, index: Any) -> Any:
        # A few lines of aliases can stand for more settings than fit in memory.
        if self.check_event(yaml.AliasEvent):
            raise yaml.YAMLError("aliases such as *name are not supported; write the value out.")
        return super().compose_node(parent, index)

    def construct_mapping(self, node: Any, deep: bool = False) -> Any:
        return _Entries(self.construct_pairs(node, deep))


def flatten(entries: Any, prefix: str = "") -> Pairs:
    """The entries of a file's mapping, with nested keys joined by dots."""
    pairs = []
    for key, value in entries:
        if str(key).isdigit():  # the rest of a number, cut off at its comma
            raise InputError(f"A number ends in ,{key}. Write it without a comma.")
        if isinstance(value, _Entries) and not value and not _GROUP.fullmatch(str(key)):
            raise InputError(f"{prefix}{key} has no value, only {{}}.")
        if isinstance(value, _Entries):
            pairs += flatten(value, f"{prefix}{key}.")
        else:
            pairs.append((f"{prefix}{key}".strip(), value))
    return pairs


def _depth(tree: Any) -> int:
    if isinstance(tree, _Entries):
        tree = [value for _, value in tree]
    return 1 + max(map(_depth, tree), default=0) if isinstance(tree, list) else 0


def _too_deep(path: Path) -> InputError:
    return InputError(f"{path}: settings may be nested at most {DEEPEST_NESTING} deep.")
