"""Read a table of numbers, in any form in which a spreadsheet may have saved it."""

import csv
import io
import itertools
import json
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float, Int

_DELIMITERS = ",;\t|"
_MOST_TITLE_ROWS = 10
_GROUPED = re.compile(r"\d{1,3}([.,]\d{3})+")


class Table(NamedTuple):
    """Text, by column. A fault is a `ValueError` that names its line."""

    lines: Sequence[int]
    columns: dict[str, Sequence[str]]
    decimal_mark: str

    def numbers(self, name: str) -> Float[np.ndarray, " row"]:
        """NaN where a cell is empty."""
        values = np.empty(len(self.lines))
        for row, cell in enumerate(self.columns[name]):
            try:
                values[row] = float(cell.replace(self.decimal_mark, ".") or "nan")
            except ValueError:
                raise self.fault(name, row, "which is not a plain number") from None
        return values

    def whole_numbers(self, name: str) -> Int[np.ndarray, " row"]:
        for row, cell in enumerate(self.columns[name]):
            if _GROUPED.fullmatch(cell):
                raise self.fault(name, row, "which may have a thousands separator")
        values = self.numbers(name)
        if not (whole := (values == np.round(values)) & (abs(values) < 2**53)).all():
            raise self.fault(name, int(np.argmin(whole)), "which is not a whole number")
        return values.astype(np.int64)

    def fault(self, name: str, row: int, why: str) -> ValueError:
        cell = self.columns[name][row][:40]
        return ValueError(f"line {self.lines[row]} has {cell!r} under {name}, {why}")


def read_table(content: bytes, needed: Sequence[str]) -> Table:
    """The rows under the first line that names the `needed` columns, in any order."""
    text = content.decode(json.detect_encoding(content))
    reader, header = _find_header(text, needed)
    lines, rows = [], []
    for row in reader:
        if not "".join(row).strip():
            continue
        if len(row) < len(header) or any(row[len(header) :]):
            raise ValueError(
                f"line {reader.line_num} has {len(row)} fields, and the header {len(header)}"
            )
        lines.append(reader.line_num)
        rows.append(row)
    names = [name for name in header if name]  # one with no name numbers the rows, or is empty
    if twice := [name for name in names if names.count(name) > 1]:
        raise ValueError(f"it has two columns named {twice[0]}")
    columns = {name: [row[at].strip() for row in rows] for at, name in enumerate(header) if name}
    # Beside decimal points, a comma may mark thousands, so it is not guessed at.
    has_points = any("." in cell for cells in columns.values() for cell in cells)
    return Table(lines, dict(columns), "." if has_points else ",")


def _find_header(text: str, needed: Sequence[str]) -> tuple[Any, list[str]]:
    lacking = list(needed)
    for delimiter in _DELIMITERS:
        reader = csv.reader(io.StringIO(text, None), delimiter=delimiter, skipinitialspace=True)
        for row in itertools.islice(reader, _MOST_TITLE_ROWS + 1):
            header = [cell.strip() for cell in row]
            while header and not header[-1]:
                header.pop()
            lacking = min(lacking, [name for name in needed if name not in header], key=len)
            if not lacking:
                return reader, header
    raise ValueError(f"its header lacks the columns {', '.join(lacking)}")
