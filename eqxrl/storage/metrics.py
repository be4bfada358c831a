"""A run folder's `metrics.csv`, which a spreadsheet may have saved again in its own way.

It is checked against the summary when it is read, so it gives the same curves or an error. Other
delimiters, decimal commas, quotes, encodings and line ends are accepted, as are reordered rows or
columns, a title, empty rows, unnamed columns, and spellings such as `1E+05`.
"""

import csv
import io
import json
import logging
import re
import zlib
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int, Shaped

from eqxrl.results import COUNTS, FIRST_METRICS, Runs
from eqxrl.storage import migrations
from eqxrl.storage.files import damaged, read_bytes
from eqxrl.storage.records import SUMMARY

Curves = dict[str, Shaped[np.ndarray, " point"]]

_WHOLE = ["config", "seed", "step", "episodes"]
_DELIMITERS = ",;\t|"
_MOST_TITLE_ROWS = 10


def metrics_csv(runs: Runs) -> str:
    text, curves = io.StringIO(), _columns(runs)
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(["config", "seed", *curves[0]])
    for run, columns in zip(runs, curves, strict=True):
        rows = zip(*map(_cells, columns.values()), strict=True)
        writer.writerows((run.config, run.seed, *row) for row in rows)
    return text.getvalue()


def metrics_checksums(runs: Runs) -> dict[str, str]:
    """One for each column, of its values and not of their spelling."""
    curves = _columns(runs)
    return {x: _checksum(_typed(x, each[x]) for each in curves) for x in curves[0]}


def read_metrics(path: Path, summary: dict[str, Any]) -> list[Curves]:
    """The steps and metrics of each of the summary's runs."""
    content = read_bytes(path)
    try:
        table = read_table(content, ["config", "seed", "step", *FIRST_METRICS])
        columns = {
            name: table.whole_numbers(name) if name in _WHOLE else table.numbers(name)
            for name in table.columns
        }
        rows = _rows_of_runs(table, columns, summary)
        del columns["config"], columns["seed"]
        curves = [{x: _typed(x, column[own]) for x, column in columns.items()} for own in rows]
        _check_values(curves, summary.get("metrics_checksums", {}))
    except (ValueError, csv.Error) as error:
        raise damaged(path, error) from None
    if "metrics_checksums" not in summary and not _is_as_written(table, curves, rows):
        logging.getLogger("eqxrl").warning(
            f"{path} has been saved again by another program, which may have rounded its digits. "
            f"Its {SUMMARY} has no checksums to verify them with."
        )
    return curves


class Table(NamedTuple):
    """`columns` is a data frame of text, indexed by line. A fault is a `ValueError`."""

    columns: Any
    decimal_mark: str

    def numbers(self, name: str) -> Float[np.ndarray, " row"]:
        """NaN where a cell is empty."""
        import pandas

        cells = self.columns[name].str.replace(self.decimal_mark, ".").replace("", "nan")
        is_text = pandas.isna(pandas.to_numeric(cells, errors="coerce")) & (
            cells.str.lower() != "nan"
        )
        self.refuse(name, is_text, "which is not a plain number")
        return cells.to_numpy(object).astype(float)  # `to_numeric` may be off in the last digit

    def whole_numbers(self, name: str) -> Int[np.ndarray, " row"]:
        is_grouped = self.columns[name].str.fullmatch(r"\d{1,3}(?:[.,]\d{3})+")
        self.refuse(name, is_grouped, "which may have a thousands separator")
        values = self.numbers(name)
        is_whole = (values == np.round(values)) & (abs(values) < 2**53)
        self.refuse(name, ~is_whole, "which is not a whole number")
        return values.astype(np.int64)

    def refuse(self, name: str, is_wrong: Bool[np.ndarray, " row"], why: str) -> None:
        for line, cell in self.columns[name][is_wrong].items():
            raise ValueError(f"line {line} has {cell[:40]!r} under {name}, {why}")


def read_table(content: bytes, needed: Sequence[str]) -> Table:
    """The rows under the first line that names the `needed` columns, in any order."""
    import pandas  # slow to import

    lines = re.split(r"\r\n?|\n", content.decode(json.detect_encoding(content)))
    first, delimiter, header = _find_header(lines, needed)
    kept = [at for at in range(first, len(lines)) if lines[at].strip(f' \t"{delimiter}')]
    for at in kept:  # pandas would fill a row that was cut short with empty cells
        if (fields := lines[at].count(delimiter) + 1) < len(header):
            raise ValueError(f"line {at + 1} has {fields} fields, and the header {len(header)}")
        lines[at] = lines[at].rstrip(f" {delimiter}")  # empty cells may run on past the header
    try:
        frame = pandas.read_csv(
            io.StringIO("\n".join(lines)),
            sep=delimiter,
            header=None,
            skiprows=sorted({*range(len(lines))} - {*kept}),
            skipinitialspace=True,
            dtype=str,
            keep_default_na=False,
        )
    except pandas.errors.ParserError as error:
        too_many = r".*Expected (\d+) fields in (line \d+), saw (\d+)\s*"
        cause = re.sub(too_many, r"\2 has \3 fields, and the header \1", str(error))
        raise ValueError(cause) from None
    frame = frame.set_axis(np.add(kept, 1)).set_axis(header, axis="columns").iloc[1:]
    frame = frame.drop(columns="", errors="ignore")  # such a column numbers the rows, or is empty
    for name in frame.columns[frame.columns.duplicated()]:
        raise ValueError(f"it has two columns named {name}")
    # Beside decimal points, a comma may mark thousands, so it is not guessed at.
    has_points = any("." in lines[at] for at in kept[1:])
    return Table(frame.fillna("").map(str.strip).astype(str), "." if has_points else ",")


def _find_header(lines: list[str], needed: Sequence[str]) -> tuple[int, str, list[str]]:
    """Its index among the lines, its delimiter and its names."""
    lacking = list(needed)
    for delimiter in _DELIMITERS:
        for at, line in enumerate(lines[: _MOST_TITLE_ROWS + 1]):
            [row] = csv.reader(
                [line.rstrip(f" {delimiter}")], delimiter=delimiter, skipinitialspace=True
            )
            header = [cell.strip() for cell in row]
            lacking = min(lacking, [name for name in needed if name not in header], key=len)
            if not lacking:
                return at, delimiter, header
    raise ValueError(f"its header lacks the columns {', '.join(lacking)}")


def _rows_of_runs(
    table: Table, columns: dict[str, np.ndarray], summary: dict[str, Any]
) -> list[Int[np.ndarray, " point"]]:
    """For each run, its rows in the order of their steps."""
    by_run = table.columns.groupby([columns["config"], columns["seed"]]).indices
    found = []
    for run in summary["runs"]:
        rows = by_run.pop((run["config"], run["seed"]), np.zeros(0, int))
        rows = rows[np.argsort(columns["step"][rows])]
        if fault := _fault_in_steps(columns["step"][rows], run, summary):
            fault = f"config {run['config']}, seed {run['seed']} {fault}"
            has_exponent = table.columns["step"].str.contains("e", case=False)
            table.refuse("step", has_exponent, f"so steps may have been rounded: {fault}")
            raise ValueError(fault)
        found.append(rows)
    for (config, seed), rows in by_run.items():
        raise ValueError(
            f"line {table.columns.index[rows[0]]} is of config {config}, seed {seed}, which "
            f"{SUMMARY} does not list"
        )
    return found


def _fault_in_steps(
    steps: Int[np.ndarray, " point"], run: dict[str, Any], summary: dict[str, Any]
) -> str | None:
    if len(repeated := steps[1:][np.diff(steps) == 0]):
        return f"has step {repeated[0]} in more than one row"
    if run["steps"] not in steps:
        return f"lacks step {run['steps']}"
    points, expected = migrations.logged_steps(steps, run, summary)
    if len(steps) != points:
        return f"has {len(steps)} rows, where {SUMMARY} calls for {points}"
    if len(strange := steps[steps != expected]):
        return f"has step {strange[0]}, at which it logged nothing"
    return None


def _check_values(curves: list[Curves], checksums: dict[str, str]) -> None:
    if lost := [name for name in checksums if name not in curves[0]]:
        raise ValueError(f"it lacks the column {lost[0]}")
    changed = [x for x in checksums if _checksum(each[x] for each in curves) != checksums[x]]
    if changed:
        raise ValueError(
            f"its values of {', '.join(changed)} are not those that were written, as when a "
            "spreadsheet has rounded their digits. Restore the file, or to read it as it is, "
            f"remove metrics_checksums from {SUMMARY}"
        )


def _is_as_written(
    table: Table, curves: list[Curves], rows: list[Int[np.ndarray, " point"]]
) -> bool:
    """Spreadsheets spell numbers in their own way, such as 200 for 200.0."""
    return all(
        table.columns[name].iloc[own].tolist() == _cells(curve)
        for each, own in zip(curves, rows, strict=True)
        for name, curve in each.items()
    )


def _columns(runs: Runs) -> list[Curves]:
    others = {name for run in runs for name in run.metrics} - set(FIRST_METRICS)
    names, curves = [*FIRST_METRICS, *sorted(others)], []
    for run in runs:
        missing = np.full(len(run.steps), np.nan)
        curves.append({"step": run.steps} | {x: run.metrics.get(x, missing) for x in names})
    return curves


def _cells(curve: Shaped[np.ndarray, " point"]) -> list[str]:
    return np.where(np.isnan(curve), "", curve.astype(str)).tolist()


def _typed(name: str, curve: Shaped[np.ndarray, " point"]) -> Shaped[np.ndarray, " point"]:
    # A run that lacks such a count has NaN in its column.
    is_count = name in COUNTS and np.isfinite(curve).all() and not (curve % 1).any()
    if name in _WHOLE or is_count:
        return curve.astype(np.int64)
    with np.errstate(over="ignore"):
        return curve.astype(np.float32)


def _checksum(curves: Iterable[Shaped[np.ndarray, " point"]]) -> str:
    checksum = 0
    for curve in curves:
        values = np.where(np.isnan(curve), np.nan, curve.astype(float) + 0.0)  # one NaN, one zero
        checksum = zlib.crc32(values.astype("<f8").tobytes(), checksum)
    return f"{checksum:08x}"
