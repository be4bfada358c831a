"""A run folder's `metrics.csv`, which is held against its summary when it is read."""

import csv
import io
import itertools
import json
import logging
import math
import re
import zlib
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float, Int, Shaped

from eqxrl.results import COUNTS, FIRST_METRICS, Runs
from eqxrl.storage.files import damaged, read_bytes
from eqxrl.storage.records import SUMMARY

Curves = dict[str, Shaped[np.ndarray, " point"]]

_WHOLE = ["config", "seed", "step", "episodes"]
# In format 1, the steps that each env of an agent with replay took in one iteration.
_FORMAT_1_REPLAY_STEPS = 50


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


def _columns(runs: Runs) -> list[Curves]:
    others = {name for run in runs for name in run.metrics} - set(FIRST_METRICS)
    names, curves = [*FIRST_METRICS, *sorted(others)], []
    for run in runs:
        missing = np.full(len(run.steps), np.nan)
        curves.append({"step": run.steps} | {x: run.metrics.get(x, missing) for x in names})
    return curves


def _cells(curve: Shaped[np.ndarray, " point"]) -> list[str]:
    return np.where(np.isnan(curve), "", curve.astype(str)).tolist()


def _checksum(curves: Iterable[Shaped[np.ndarray, " point"]]) -> str:
    checksum = 0
    for curve in curves:
        values = np.where(np.isnan(curve), np.nan, curve.astype(float) + 0.0)  # one NaN, one zero
        checksum = zlib.crc32(values.astype("<f8").tobytes(), checksum)
    return f"{checksum:08x}"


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
            f"Its {SUMMARY} has no checksums that would tell."
        )
    return curves


def _typed(name: str, curve: Shaped[np.ndarray, " point"]) -> Shaped[np.ndarray, " point"]:
    # A run that was trained before there was such a count has none.
    is_count = name in COUNTS and np.isfinite(curve).all() and not (curve % 1).any()
    if name in _WHOLE or is_count:
        return curve.astype(np.int64)
    with np.errstate(over="ignore"):
        return curve.astype(np.float32)


def _rows_of_runs(
    table: Table, columns: dict[str, np.ndarray], summary: dict[str, Any]
) -> list[Int[np.ndarray, " point"]]:
    """For each run, its rows in the order of their steps."""
    configs, seeds, steps = (columns[name].tolist() for name in ("config", "seed", "step"))
    by_run = defaultdict(list)
    for row in np.argsort(steps, kind="stable").tolist():
        by_run[configs[row], seeds[row]].append(row)
    found = []
    for entry in summary["runs"]:
        rows = np.array(by_run.pop((entry["config"], entry["seed"]), []), int)
        if fault := _fault_in_steps(columns["step"][rows], entry, summary):
            for row in map(int, rows):
                if "e" in table.columns["step"][row].lower():
                    fault += f", and {table.fault('step', row, 'so steps may have been rounded')}"
                    break
            raise ValueError(f"config {entry['config']}, seed {entry['seed']} {fault}")
        found.append(rows)
    for (config, seed), rows in by_run.items():
        raise ValueError(
            f"line {table.lines[rows[0]]} is of config {config}, seed {seed}, which {SUMMARY} "
            "does not list"
        )
    return found


def _fault_in_steps(
    steps: Int[np.ndarray, " point"], entry: dict[str, Any], summary: dict[str, Any]
) -> str | None:
    if len(repeated := steps[1:][np.diff(steps) == 0]):
        return f"has step {repeated[0]} in more than one row"
    if entry["steps"] not in steps:
        return f"lacks step {entry['steps']}"
    if "points" in entry:
        points, expected = entry["points"], steps  # the checksum vouches for their values
    else:
        expected = _steps_in_format_1(steps, entry, summary)
        points = len(expected)
    if len(steps) != points:
        return f"has {len(steps)} rows, where {SUMMARY} calls for {points}"
    if len(strange := steps[steps != expected]):
        return f"has step {strange[0]}, at which it logged nothing"
    return None


def _steps_in_format_1(
    found: Int[np.ndarray, " point"], entry: dict[str, Any], summary: dict[str, Any]
) -> Int[np.ndarray, " point"]:
    """That format has no count of points. They are spread evenly over whole iterations."""
    settings, iteration = entry["settings"], int(np.gcd.reduce(found))
    if summary["built_in"]:
        iteration = format_1_iteration(settings) or iteration
    iterations = entry["steps"] // iteration
    points = max(1, min(iterations, summary["settings"]["log_points"]))
    return np.arange(1, points + 1) * iterations // points * iteration


def format_1_iteration(settings: dict[str, Any]) -> int | None:
    """The env steps of an iteration, as the agents of that format's release took them."""
    sizes = [settings.get("num_envs"), settings.get("num_steps", _FORMAT_1_REPLAY_STEPS)]
    return math.prod(sizes) if all(type(size) is int and size > 0 for size in sizes) else None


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
        [table.columns[name][row] for row in own] == _cells(curve)
        for each, own in zip(curves, rows, strict=True)
        for name, curve in each.items()
    )


# MERGED
# Read a table of numbers, in any form in which a spreadsheet may have saved it.

_DELIMITERS = ",;\t|"
_MOST_TITLE_ROWS = 10
_GROUPED = re.compile(r"\d{1,3}([.,]\d{3})+")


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
