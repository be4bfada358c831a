"""Read a YAML or JSON file that a person wrote, and that may come from someone else.

The file's size, depth and parsing time are bounded, and no tag or alias is followed.
"""

import contextlib
import json
from pathlib import Path
from typing import Any

import json5
import yaml

from eqxrl.errors import InputError
from eqxrl.storage.files import read_bytes

LARGEST_FILE = 2**20
LONGEST_SLOW_TEXT = 2**15  # what parsers written in Python get through in a second
_DEEPEST_NESTING = 8
_TOO_DEEP = f"values may be nested at most {_DEEPEST_NESTING} deep"


class Entries(tuple[tuple[Any, Any], ...]):
    """A mapping as its pairs in order. It keeps repeated keys, so that they can be refused."""


def read_document(path: Path) -> Any:
    """The content of a file in UTF-8 or UTF-16, as `parse_document` gives it."""
    content = read_bytes(path, LARGEST_FILE)
    try:
        text = content.decode(json.detect_encoding(content))
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 or UTF-16: {error}.") from None
    return parse_document(text, path)


def parse_document(text: str, path: Path) -> Any:
    """Nested `Entries` and lists. YAML's scalars stay text. Errors name `path`."""
    try:
        tree = _parse(text)
        if _depth(tree) > _DEEPEST_NESTING:
            raise InputError(_TOO_DEEP)
    except RecursionError:
        raise InputError(f"{path}: {_TOO_DEEP}.") from None
    except InputError as error:
        raise InputError(f"{path}: {error}.") from None
    except yaml.YAMLError as error:
        cause = " ".join(str(error).replace('in "<unicode string>", ', "at ").split())
        raise InputError(f"{path} is not valid YAML or JSON: {cause}") from None
    return tree


def _parse(text: str) -> Any:
    """JSON first, because YAML refuses its comments. JSON5 allows those, but is slow."""
    is_long = len(text) > LONGEST_SLOW_TEXT
    for parser in (json,) if is_long else (json, json5):
        with contextlib.suppress(ValueError):
            return parser.loads(text, object_pairs_hook=Entries)
    if is_long and text.lstrip().startswith(("{", "//", "/*")):
        raise InputError(
            f"above {LONGEST_SLOW_TEXT:,} characters, a file in braces must be plain JSON, with "
            "quoted keys and no comments or trailing commas"
        )
    text = text.expandtabs(4)  # YAML refuses tabs
    loader = _QuickTextLoader if is_long else _TextLoader
    depth = 0
    for event in yaml.parse(text, loader):
        # A few lines of aliases can stand for more values than fit in memory.
        if isinstance(event, yaml.AliasEvent):
            raise InputError("aliases such as *name are not supported; write the value out")
        depth += isinstance(event, yaml.CollectionStartEvent)
        depth -= isinstance(event, yaml.CollectionEndEvent)
        if depth > _DEEPEST_NESTING:  # before libyaml overflows its stack
            raise InputError(_TOO_DEEP)
    return yaml.load(text, loader)


def _depth(tree: Any) -> int:
    if isinstance(tree, Entries):
        tree = [value for _, value in tree]
    return 1 + max(map(_depth, tree), default=0) if isinstance(tree, list) else 0


class _TextLoader(yaml.BaseLoader):
    """Leaves scalars as text: YAML's own rules read `1e-3` as a string and `010` as eight."""

    def construct_mapping(self, node: Any, deep: bool = False) -> Any:
        return Entries(self.construct_pairs(node, deep))


_QuickLoader: Any = yaml.CBaseLoader if yaml.__with_libyaml__ else yaml.BaseLoader


class _QuickTextLoader(_QuickLoader):
    """The same on libyaml, whose errors say less."""

    construct_mapping = _TextLoader.construct_mapping
