"""Settings as they are typed or saved: from `key=value` words and from YAML or JSON files.

Values stay text here. Each setting's own annotation decides what its text means.
"""

import contextlib
import json
import re
import shlex
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import json5
import yaml

from eqxrl.envs.params import is_randomizing
from eqxrl.errors import InputError
from eqxrl.settings import Setting, is_distribution, split_commas
from eqxrl.storage.files import read_bytes

Pairs = list[tuple[str, Any]]

LARGEST_FILE = 2**20
DEEPEST_NESTING = 8
LONGEST_SLOW_TEXT = 2**15  # what parsers written in Python get through in a second
_GROUP = re.compile("(eval_)?(env_params|randomize)|env_kwargs|alg|sweep", re.IGNORECASE)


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
    content = read_bytes(path, LARGEST_FILE)
    try:
        tree = _parse(content.decode(json.detect_encoding(content)), path)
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


def _parse(text: str, path: Path) -> Any:
    """JSON first, because YAML refuses its comments. JSON5 allows those, but is slow."""
    is_long = len(text) > LONGEST_SLOW_TEXT
    for parser in (json,) if is_long else (json, json5):
        with contextlib.suppress(ValueError):
            return parser.loads(text, object_pairs_hook=_Entries)
    if is_long and text.lstrip().startswith(("{", "//", "/*")):
        raise InputError(
            f"{path}: above {LONGEST_SLOW_TEXT:,} characters, settings in braces must be plain "
            "JSON, with quoted keys and no comments or trailing commas."
        )
    text = text.expandtabs(4)  # YAML refuses tabs
    loader = _QuickTextLoader if is_long else _TextLoader
    depth = 0
    for event in yaml.parse(text, loader):
        # A few lines of aliases can stand for more settings than fit in memory.
        if isinstance(event, yaml.AliasEvent):
            raise yaml.YAMLError("aliases such as *name are not supported; write the value out.")
        depth += isinstance(event, yaml.CollectionStartEvent)
        depth -= isinstance(event, yaml.CollectionEndEvent)
        if depth > DEEPEST_NESTING:  # before libyaml overflows its stack
            raise _too_deep(path)
    return yaml.load(text, loader)


def entries_of(settings: dict[str, Any]) -> Pairs:
    """What a file of these settings would give."""
    return flatten(json.loads(json.dumps(settings), object_pairs_hook=_Entries))


class _Entries(tuple[tuple[Any, Any], ...]):
    """A mapping that keeps repeated keys, so that they can be refused."""


class _TextLoader(yaml.BaseLoader):
    """Leaves scalars as text: YAML's own rules read `1e-3` as a string and `010` as eight."""

    def construct_mapping(self, node: Any, deep: bool = False) -> Any:
        return _Entries(self.construct_pairs(node, deep))


_Quickest: Any = yaml.CBaseLoader if yaml.__with_libyaml__ else yaml.BaseLoader


class _QuickTextLoader(_Quickest):
    """The same on libyaml, whose errors say less."""

    construct_mapping = _TextLoader.construct_mapping


def flatten(entries: Any, prefix: str = "") -> Pairs:
    """The entries of a file's mapping, with nested keys joined by dots."""
    pairs = []
    for key, value in entries:
        if any(isinstance(x, str) and len(x) > LONGEST_SLOW_TEXT for x in (key, value)):
            raise InputError(f"{str(key)[:40]} is over {LONGEST_SLOW_TEXT:,} characters long.")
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


# MERGED
# Which of the settings, as typed or saved, are the axes of a sweep.

_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2}(,\d{3})+(\.\d+)?")
_DECIMAL = re.compile(r"[+-]?(\d+,0\d+|0,\d+|[1-9],\d+[eE][+-]?\d+)")


def axis_of(name: str, value: Any, setting: Setting | None) -> Any:
    """The values or the distribution that `value` stands for; `None` if it is a single value."""
    if isinstance(value, list) and setting:  # a file's list, for a setting that does not take it
        with contextlib.suppress(InputError):
            setting(value)
            return None
        takes_lists = any("list" in kind.allowed for kind in setting.kinds)
        return value if not takes_lists or all(isinstance(x, list) for x in value) else None
    if not isinstance(value, str):
        return None
    if is_distribution(value) and len(split_commas(value)) == 1:
        return None if is_randomizing(name) else value
    values = split_commas(value)
    if len(values) == 1:
        return None
    _refuse_one_number(name, value.strip(), setting)
    if "" in values:
        raise InputError(f"{name}={value}: a comma lacks a value. Put no space after one.")
    return values


def refuse_bare_comma(name: str, value: Any) -> None:
    """A file has lists for its sweeps, so there `9,81` is more likely one number."""
    if isinstance(value, str) and re.fullmatch(r"[+-]?\d+,\d+", value):
        raise InputError(
            f"{name}: {value} has a comma, which is neither a decimal point nor a separator of "
            f"thousands. Write the number without it, or for a sweep choice({value})."
        )


def _refuse_one_number(name: str, text: str, setting: Setting | None) -> None:
    """A comma makes a sweep, so one that was meant as part of a number must not pass for that."""
    is_large = setting is not None and isinstance(setting.default, int) and setting.default >= 500
    if _THOUSANDS.fullmatch(text) and (is_large or ",0" in text):
        sweep = "" if ",0" in text else f", or for a sweep '{name}=choice({text})'"
        raise InputError(
            f"{name}={text}: a comma separates the values of a sweep, not thousands. Write "
            f"{name}={text.replace(',', '')}{sweep}."
        )
    if _DECIMAL.fullmatch(text) and (setting is None or setting.traced):
        first, second = text.split(",")
        sweep = "" if second.startswith("0") else f", or for a sweep {name}={first}.0,{second}"
        raise InputError(
            f"{name}={text}: a comma separates the values of a sweep, and is no decimal point. "
            f"Write {name}={first}.{second}{sweep}."
        )


# MERGED
# What the user typed to start this program, for examples and advice that can be pasted.


def program() -> str:
    script = Path(sys.argv[0])
    is_script = script.suffix == ".py" and script.name != "__main__.py"
    return f"python {shlex.quote(str(script))}" if is_script else "eqxrl"
