"""A comparison's table as LaTeX, Markdown or CSV."""

import csv
import io
import math
import re
import struct
import textwrap
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from eqxrl.errors import InputError, printable
from eqxrl.report.findings import Entry, Findings
from eqxrl.report.formatting import counted, for_latex, for_markdown, for_spreadsheet, score, share
from eqxrl.report.methods import evaluated_on, recipes_of, steps_taken, trained_on
from eqxrl.report.tables import UNFINISHED, describe_failures, show_estimate
from eqxrl.storage.files import read_bytes, write_atomically

_STATUSES = ("diverged", "failed", "unfinished")
_FIGURES = ("method", "env", "statistic", "value", "low", "high", "envs", "runs", *_STATUSES)
COLUMNS = (*_FIGURES, "trained_on", "scored_on", "steps", "recipe", "warm_start")
CSV_HEADERS = (",".join(COLUMNS), ",".join(_FIGURES))
"""Today's, and that of earlier releases."""
_MOST_METHOD_COLUMNS = 4
_LOST = "An env's own mean leaves out the seeds that diverged or failed."


def records(findings: Findings) -> list[list[Any]]:
    """A row of `COLUMNS` for each figure. One that is missing is NaN."""
    rows, scored_on = [], evaluated_on if findings.measure.is_of_evaluations else trained_on
    for method, task, statistic, estimate, runs, envs in findings.entries(profiles=True):
        numbers = [math.nan if x is None else float(x) for x in estimate or (None, None, None)]
        counts = [sum(run.status == status for run in runs) for status in _STATUSES]
        conditions = [
            "; ".join(dict.fromkeys(map(trained_on, runs))),
            "; ".join(dict.fromkeys(map(scored_on, runs))),
            max(map(steps_taken, runs)),
            "; ".join(recipes_of(runs)),
            any(run._origin is not None for run in runs),
        ]
        rows.append([method, task, statistic, *numbers, envs, len(runs), *counts, *conditions])
    return rows


def as_csv(findings: Findings) -> str:
    text = io.StringIO()
    # Labels are quoted, or a spreadsheet that splits at semicolons could find a formula in one.
    writer = csv.writer(text, lineterminator="\n", quoting=csv.QUOTE_NONNUMERIC)
    for row in records(findings):
        cells = (for_spreadsheet(x) if isinstance(x, str) else x for x in row)
        writer.writerow("" if isinstance(x, float) and math.isnan(x) else x for x in cells)
    table = f"{CSV_HEADERS[0]}\n{text.getvalue()}"
    return table if table.isascii() else f"\ufeff{table}"  # Excel tells UTF-8 only by this mark


def as_latex(findings: Findings) -> str:
    """A bare `tabular`, which has booktabs' rules where the document has loaded that."""
    entries = list(findings.entries(profiles=False))
    header, *sections = _layout(findings, entries, for_latex, _latex_number)
    caption = printable(_caption(findings, entries))
    lines = [f"% {line}" for line in textwrap.wrap(caption, 98, break_on_hyphens=False)]
    lines += [
        r"\begingroup",
        *(rf"\providecommand{{\{x}rule}}{{\hline}}%" for x in ("top", "mid", "bottom")),
        rf"\begin{{tabular}}{{l{'c' * (len(header[0]) - 1)}}}",
    ]
    for place, rows in enumerate([header, *sections]):
        lines.append(r"\midrule" if place else r"\toprule")
        lines += [" & ".join(row) + r" \\" for row in rows]
    return "\n".join([*lines, r"\bottomrule", r"\end{tabular}%", r"\endgroup", ""])


def as_markdown(findings: Findings) -> str:
    entries = list(findings.entries(profiles=False))
    [header], *sections = _layout(findings, entries, for_markdown, str)
    rule = ["---", *["---:"] * (len(header) - 1)]
    rows = [header, rule, *(row for section in sections for row in section)]
    table = "".join(f"| {' | '.join(row)} |\n" for row in rows)
    return f"{table}\n{for_markdown(_caption(findings, entries))}\n\n"


def _layout(
    findings: Findings,
    entries: list[Entry],
    text: Callable[[str], str],
    number: Callable[[str], str],
) -> list[list[list[str]]]:
    """The header's row, and then each section's rows. Methods are columns, unless they are many."""
    on_tasks: dict[str, dict[str, str]] = {}
    overall: dict[str, dict[str, str]] = {}
    for entry in entries:
        cells = (on_tasks if entry.task else overall).setdefault(entry.task or entry.statistic, {})
        cells[entry.method] = _cell(findings, entry, number)
    header = ["", *map(text, findings.methods)]
    sections = [
        [
            [text(name), *(cells.get(x, "") for x in findings.methods)]
            for name, cells in rows.items()
        ]
        for rows in (on_tasks, overall)
        if rows
    ]
    if len(findings.methods) <= max(_MOST_METHOD_COLUMNS, len(on_tasks) + len(overall)):
        return [[header], *sections]
    rows = [header, *(row for section in sections for row in section)]
    first, *others = map(list, zip(*rows, strict=True))
    return [[first], others]


def _cell(findings: Findings, entry: Entry, number: Callable[[str], str]) -> str:
    show = score if entry.task else share
    cell = show_estimate(entry.estimate, lambda x: number(show(x))) if entry.estimate else ""
    marks = ", ".join(filter(None, _marks(findings, entry)))
    return f"{cell} ({marks})".strip() if marks else cell


def _marks(findings: Findings, entry: Entry) -> Iterator[str]:
    """What a figure leaves out. One over several tasks counts lost seeds as the worst."""
    if not entry.task:
        if entry.envs < len(findings.tasks):
            yield f"on {counted(entry.envs, 'env')}"
        yield describe_failures([run for run in entry.runs if run.status == "unfinished"])
        return
    yield describe_failures(entry.runs)
    finished = [run for run in entry.runs if run.status == "finished"]
    if unscored := sum(math.isnan(findings.measure.score(run)) for run in finished):
        yield f"{unscored} with no score"
    kinds = ("cut", "invalid") if findings.measure.greedy else ()
    if partial := sum(run.eval_mishaps.get(kind, 0) for run in finished for kind in kinds):
        yield counted(partial, "partial episode")


def _latex_number(text: str) -> str:
    """In maths, for a true minus sign."""
    powered = re.sub(r"e(-?)\+?0*(\d+)", r"\\times10^{\1\2}", text)
    return f"${powered}$"


def _caption(findings: Findings, entries: list[Entry]) -> str:
    sizes = [len(entry.runs) for entry in entries if entry.task]
    seeds = counted(max(sizes), "seed")
    if min(sizes) < max(sizes):
        seeds = f"{min(sizes)} to {seeds}"
    estimates = [entry.estimate for entry in entries if entry.estimate]
    statuses = {run.status for entry in entries for run in entry.runs}
    sentences = [
        f"On each env, the interquartile mean of the {findings.measure.basis}, over {seeds}.",
        *findings.conditions,
        "Lower is better." if findings.measure.sign < 0 else "",
        "Brackets hold 95% intervals." if any(x.low is not None for x in estimates) else "",
        *findings.why_no_interval(estimates),
        _LOST if statuses & {"diverged", "failed"} else "",
        UNFINISHED if "unfinished" in statuses else "",
        f"Normalised scores are {findings.normalised.scale}" if findings.overall else "",
        *findings.normalised.left_out,
    ]
    return " ".join(filter(None, sentences))


# MERGED
# Write a table or a figure in place of an earlier one, but never in place of any other file.

FIGURES, TABLES = (".png", ".pdf", ".svg"), (".tex", ".csv", ".md")
CREATOR = "eqxrl figure"
"""In the metadata of every figure."""

# Where each format keeps that. A paper that merely includes the figure has it elsewhere.
_FIGURE_MARKS = {
    ".png": rb"\A\x89PNG.{0,200}tEXtSoftware\0%s",
    ".pdf": rb"/Creator \(%s\)[^>]*>>\s*endobj\s*xref[^>]*>>[^>]*\Z",
    ".svg": rb"\A.{0,1500}<dc:title>%s</dc:title>",
}
_MATPLOTLIB_SIZES = {
    ".png": rb"\A\x89PNG.{8}IHDR(.{8}).{0,200}tEXtSoftware\0Matplotlib.{0,200}pHYs(.{4})",
    ".pdf": rb"/MediaBox \[ 0 0 (\d+\.?\d*) (\d+\.?\d*) \].*/Creator \(Matplotlib[^>]*>>"
    rb"\s*endobj\s*xref[^>]*>>[^>]*\Z",
    ".svg": rb'\A.{0,400}width="(\d+\.?\d*)pt" height="(\d+\.?\d*)pt".{0,1500}<dc:title>Matplotlib',
}
# People edit these by hand, which a checksum in the last line tells.
_SIGNATURES = {".tex": "% Written by eqxrl, {:08x}\n", ".md": "<!-- Written by eqxrl, {:08x} -->\n"}


def check_output(path: Path) -> None:
    if path.suffix.lower() not in (*FIGURES, *TABLES):
        raise InputError(
            f"out={path}: must end in .png, .pdf or .svg for a figure, or in .tex, .csv or .md "
            "for the table."
        )
    if path.exists() and not _is_replaceable(read_bytes(path), path.suffix.lower()):
        raise InputError(
            f"{path} was not written by this eqxrl's compare, or has been changed since, so it is "
            "left as it is. Delete it, or choose another name."
        )


def write_output(path: Path, content: bytes | str) -> None:
    if isinstance(content, str):
        content = _signed(content, path.suffix.lower()).encode()
    path.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(path, content)


def _signed(text: str, suffix: str) -> str:
    return text + _SIGNATURES.get(suffix, "").format(zlib.crc32(text.encode()))


def _is_replaceable(content: bytes, suffix: str) -> bool:
    if not content:
        return True
    if suffix in FIGURES:
        is_marked = re.search(_FIGURE_MARKS[suffix] % CREATOR.encode(), content, re.DOTALL)
        return bool(is_marked) or _is_of_first_release(content, suffix)
    lines = content.decode("utf-8-sig", "replace").replace("\r\n", "\n").splitlines(keepends=True)
    if suffix == ".csv":
        return "".join(lines[:1]).removesuffix("\n") in CSV_HEADERS
    return "".join(lines) == _signed("".join(lines[:-1]), suffix)


def _is_of_first_release(content: bytes, suffix: str) -> bool:
    """Its figures have only Matplotlib's mark, but one of few sizes, none of them usual."""
    if (size := _inches(content, suffix)) is None:
        return False
    for panels in range(1, 100):
        columns, rows = min(panels, 3), (panels + 2) // 3
        for legend_lines in range(1, 9):
            width, height = 4.8 * columns, (3 + 0.16 * legend_lines) * rows
            if abs(size[0] - width) < 0.011 and abs(size[1] - height) < 0.011:  # a pixel
                return True
    return False


def _inches(content: bytes, suffix: str) -> tuple[float, float] | None:
    """The size of a figure that Matplotlib wrote. A PNG must be at 250 or 100 dots an inch."""
    if not (found := re.search(_MATPLOTLIB_SIZES[suffix], content, re.DOTALL)):
        return None
    if suffix != ".png":
        return float(found[1]) / 72, float(found[2]) / 72
    width, height, per_metre = struct.unpack(">III", found[1] + found[2])
    dpi = round(per_metre * 0.0254)
    return (width / dpi, height / dpi) if dpi in (100, 250) else None
