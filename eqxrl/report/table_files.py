"""A comparison's table as LaTeX, Markdown or CSV."""

import csv
import io
import math
import re
import textwrap
from collections.abc import Callable, Iterator
from typing import Any

from eqxrl.report.conditions import evaluated_on, recipes_of, steps_taken, trained_on
from eqxrl.report.escaping import for_latex, for_markdown, for_spreadsheet
from eqxrl.report.findings import Entry, Findings
from eqxrl.report.numbers import counted, score, share
from eqxrl.report.tables import UNFINISHED, losses, show_estimate
from eqxrl.terminal import printable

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
        yield losses([run for run in entry.runs if run.status == "unfinished"])
        return
    yield losses(entry.runs)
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
