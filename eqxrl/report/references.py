"""Reference scores: for each env, a poor one that counts as 0 and a good one that counts as 1.

A table's columns may come in any order and letter case, under any of the names below, and others
are ignored. An entry such as `CartPole-v1 length=2.0` takes precedence over the env's own. Scores
on an `eval_env` use that env's entry.
"""

import csv
import json
import math
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from eqxrl.errors import InputError
from eqxrl.settings import without_brackets
from eqxrl.storage.documents import LARGEST_FILE, Entries, parse_document
from eqxrl.storage.files import read_bytes
from eqxrl.storage.metrics import read_table

Reference = str | os.PathLike[str] | Mapping[str, Any]

_ENV = ("env", "environment", "task", "game", "name")
_POOR = ("poor", "random", "min", "low", "worst")
_GOOD = ("good", "human", "expert", "max", "high", "best")
_MAYBE_THOUSANDS = re.compile(r"-?[1-9]\d{0,2}[.,]\d{3}")


class References(NamedTuple):
    """The poor and the good score of each env, by its name in lower case."""

    source: str
    scores: dict[str, tuple[float, float]]

    def scale(self, task: str, env: str, sign: int) -> tuple[float, float]:
        """The task's own entry, or else its env's, with or without the suite. Times `sign`."""
        names = [name.lower() for name in (task, env, env.rpartition("/")[2])]
        found = [self.scores[name] for name in names if name in self.scores]
        if not found:
            raise InputError(f"{self.source} has no reference scores for {env}.")
        poor, good = found[0]
        if not (math.isfinite(poor) and math.isfinite(good)) or poor == good:
            raise InputError(f"{self.source}: {env} needs two scores, finite and different.")
        if sign * poor > sign * good:
            raise InputError(
                f"{self.source}: {env} has the poor score {poor:g} and the good score {good:g}. "
                f"Swap them, or use better={'lower' if sign > 0 else 'higher'}."
            )
        return sign * poor, sign * good


def read_references(reference: Reference) -> References:
    """From a mapping, a YAML or JSON file, or a table as a spreadsheet saves it."""
    if isinstance(reference, Mapping):
        try:
            return References("reference", _by_env(reference.items()))
        except ValueError as error:
            raise InputError(f"reference: {error}.") from None
    path = Path(reference).expanduser()
    try:
        return References(str(path), _by_env(_entries(path)))
    except InputError:
        raise
    except (ValueError, csv.Error) as error:
        raise InputError(f"{path} cannot be read as reference scores: {error}.") from None


def _entries(path: Path) -> Any:
    content = read_bytes(path, LARGEST_FILE)
    # Excel's plain CSV is in a local code page, which changes no number and no env's name.
    text = content.decode(json.detect_encoding(content), "replace").replace("−", "-")
    if "\0" in text:
        raise ValueError("it is not text. Save a workbook as CSV")
    if path.suffix.lower() not in (".json", ".json5", ".yaml", ".yml"):
        return _rows(text)
    if not isinstance(entries := parse_document(text, path), Entries):
        raise ValueError("it must map each env to two scores, as in `Pong: [-20.7, 14.6]`")
    return entries


def _rows(text: str) -> list[tuple[str, Any]]:
    header, (env, *ends) = _header(text)
    table = read_table(text.encode(), [env, *ends])
    # Only the scores tell the decimal mark, since a name may hold a point too.
    marked = [cell for name in ends for cell in table.columns[name] if re.search("[.,]", cell)]
    mark = "." if any("." in cell for cell in marked) else ","
    if (mark == "," or ";" in header) and marked and all(map(_MAYBE_THOUSANDS.fullmatch, marked)):
        raise ValueError(f"{marked[0]} may have a thousands separator. Write it without one")
    poor, good = (table._replace(decimal_mark=mark).numbers(name) for name in ends)
    return list(zip(table.columns[env], zip(poor, good, strict=True), strict=True))


def _header(text: str) -> tuple[str, list[str]]:
    """The first line that names the three columns, and how it spells them."""
    for line in text.splitlines():
        cells = [cell.strip(' "') for cell in re.split(r"[,;\t|]", line)]
        names = [_spelling(synonyms, cells) for synonyms in (_ENV, _POOR, _GOOD)]
        if all(names):
            return line, names
    raise ValueError("it needs a header with the columns env, poor and good")


def _spelling(synonyms: Sequence[str], names: Sequence[Any]) -> str:
    return next((x for word in synonyms for x in names if str(x).lower() == word), "")


def _by_env(entries: Any) -> dict[str, tuple[float, float]]:
    scores = {}
    for env, given in entries:
        name = without_brackets(str(env).strip()).lower()
        if name in scores:
            raise ValueError(f"it lists {env} twice")
        try:
            scores[name] = _pair(given)
        except (KeyError, OverflowError, TypeError, ValueError):
            raise ValueError(f"{env!s:.60} needs two numbers, a poor and a good score") from None
    return scores


def _pair(given: Any) -> tuple[float, float]:
    if isinstance(given, Entries | Mapping):
        named = dict(given)
        given = [named[_spelling(synonyms, list(named))] for synonyms in (_POOR, _GOOD)]
    poor, good = [given] if isinstance(given, str) else given
    return float(poor), float(good)
