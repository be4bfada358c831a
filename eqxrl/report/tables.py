"""Tables of results: on the terminal, and as LaTeX, Markdown or CSV."""

import collections
import csv
import io
import math
import re
import textwrap
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import rich.box
import rich.console
import rich.table

from eqxrl import stats
from eqxrl.errors import printable, printable_lines
from eqxrl.ranking import best_of_each_seed, is_finished_population, rank
from eqxrl.report.findings import Entry, Findings
from eqxrl.report.formatting import counted, for_latex, for_markdown, for_spreadsheet, score, share
from eqxrl.report.methods import (
    ONE_SOURCE,
    RETURN,
    TOO_FEW,
    evaluated_on,
    if_independent,
    recipes_of,
    steps_taken,
    trained_on,
)
from eqxrl.results import INFO, INVALID, Run, Runs, config_labels, describe_config, share_a_source

_EVALUATION_FAULTS = {
    "invalid": "ended where the env gave NaN or infinity, so their returns are partial",
    "cut": "were cut off at the limit of steps, so their returns are partial",
    "replaced": "began with NaN or infinity, and took another's start",
    "earlier": "before the final evaluation were not played to their end",
}
_LEFT_OUT = "{} seeds are left out of these figures. A ranking gives them the worst score."
_UNFINISHED = "Unfinished seeds have no score yet, and are in no statistic or ranking."
_MOST_INFO_COLUMNS = 4

_STATUSES = ("diverged", "failed", "unfinished")
_FIRST_COLUMNS = ("method", "env", "statistic", "value", "low", "high", "envs", "runs", *_STATUSES)
COLUMNS = (*_FIRST_COLUMNS, "trained_on", "scored_on", "steps", "recipe", "warm_start")
CSV_HEADERS = (",".join(COLUMNS), ",".join(_FIRST_COLUMNS))
"""Today's, and that of earlier releases."""
_MOST_METHOD_COLUMNS = 4
_FAILURES_LEFT_OUT = "An env's own mean leaves out the seeds that diverged or failed."


def print_results(title: str, runs: Runs) -> None:
    """A row per config, the best first, and then the winner's score on fresh seeds."""
    labels = [label or title for label in config_labels(runs.configs)]
    ranked = [config for ranking in rank(runs) for config in ranking]
    note = ""
    if runs.winner:
        note = "The best of many scores is partly luck. Report the one on fresh seeds, below."
    if is_finished_population(runs):
        note = "Members are named by the settings that they began with."
    print_groups("run", [(labels[config], runs[config, :]) for config in ranked], note)
    _print_info([(labels[config], runs[config, :]) for config in ranked])
    if winner := runs.winner:
        print()
        groups = [
            (describe_config(x) or title, winner[at, :]) for at, x in enumerate(winner.configs)
        ]
        print_groups("winner, on fresh seeds", groups)
    if is_finished_population(runs):
        print()
        _print_best_members(runs)


def print_findings(findings: Findings) -> None:
    """What `compare` prints: a table per task, and then the statistics over all tasks."""
    measure = findings.measure
    for task, methods in findings.tasks.items():
        print_groups(
            task, list(methods.items()), metric=RETURN if measure.greedy else measure.metric
        )
        print()
    for note in [" ".join(findings.conditions), *findings.normalised.left_out]:
        print(f"{printable(note)}\n")

    def print_section(
        header: list[str], rows: list[tuple[list[str], list[stats.Estimate]]], note: str
    ) -> None:
        cells = [[*labels, *(_show_estimate(x, share) for x in found)] for labels, found in rows]
        reasons = findings.why_no_interval([x for _, found in rows for x in found])
        print_table(header, cells, printable(" ".join([note, *reasons])))
        print()

    def print_by_method(title: str, table: dict[str, dict[str, stats.Estimate]], note: str) -> None:
        rows = [([method], list(estimates.values())) for method, estimates in table.items()]
        print_section([title, *next(iter(table.values()))], rows, note)

    if findings.overall:
        tasks = next(iter(findings.normalised.scores.values()))
        note = (
            f"Scores are {findings.normalised.scale} The gap is the mean shortfall from 1. The 95% "
            "intervals resample seeds within each env."
        )
        print_by_method(f"over {counted(len(tasks), 'env')}", findings.overall, note)
    if findings.profiles:
        note = "The share of runs whose normalised score is above each threshold."
        print_by_method("performance profile", findings.profiles, note)
    for baseline in dict.fromkeys(each.baseline for each in findings.improvements):
        found = [each for each in findings.improvements if each.baseline == baseline]
        rows = [([x.method, str(len(x.tasks))], [x.probability]) for x in found]
        note = (
            f"The probability that a seed has a {'higher' if measure.sign > 0 else 'lower'} "
            f"{measure.basis} than a seed of {baseline}, with its 95% interval. One that holds 0.5 "
            "does not establish a difference."
        )
        print_section([f"against {baseline}", "envs", "probability of improvement"], rows, note)


def print_groups(
    heading: str,
    groups: Sequence[tuple[str, list[Run]]],
    note: str = "",
    metric: str = RETURN,
) -> None:
    """A row for each labelled group of seeds."""
    header = [heading, "seeds", "steps", f"{metric}, last tenth"]
    if metric == RETURN:
        header[-1:] = ["return, last tenth", "greedy return"]
        if any(run.best_eval_return is not None for _, runs in groups for run in runs):
            header.append("best snapshot, played anew")
    rows, finished_groups = [], []
    for label, runs in groups:
        finished = [run for run in runs if run.status == "finished"]
        seeds = (
            f"{len(runs)} ({failures})" if (failures := describe_failures(runs)) else str(len(runs))
        )
        columns = [
            [run.last_tenth(metric) for run in finished],
            [run.eval_return for run in finished],
            [run.best_eval_return for run in finished],
        ]
        row = [label, seeds, _steps(runs)]
        rows.append(row + [summarise(x, runs) for x in columns[: len(header) - len(row)]])
        finished_groups.append(finished)
    notes = [
        _interval_note(finished_groups),
        *_left_out_notes({run.status for _, runs in groups for run in runs}),
        *(_eval_env_notes(groups) if metric == RETURN else ()),
        *(_invalid_note(*group) for group in groups),
        *(_evaluation_note(*group) for group in groups),
        note,
    ]
    print_table(header, rows, "\n".join(map(printable, filter(None, notes))))


def print_table(header: Sequence[str], rows: Sequence[Sequence[str]], note: str = "") -> None:
    table = rich.table.Table(box=rich.box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for name in header:
        table.add_column(printable(name), overflow="fold")
    for row in rows:
        table.add_row(*map(printable, row))
    console = rich.console.Console(markup=False, highlight=False, emoji=False)
    if not console.is_terminal:
        console.width = 10_000  # a file or a pipe gets each row on one line
    console.print(table)
    if note:
        console.print(printable_lines(note), style="dim", soft_wrap=True)


def describe_failures(runs: Sequence[Run]) -> str:
    """The seeds that did not finish, as in `2 diverged, 1 failed`."""
    counts = collections.Counter(run.status for run in runs if run.status != "finished")
    return ", ".join(f"{count} {status}" for status, count in sorted(counts.items()))


def summarise(scores: Sequence[float | None], runs: Sequence[Run] = ()) -> str:
    """The IQM and its interval. `runs` are those that the scores came from."""
    known = [each for each in scores if each is not None and np.isfinite(each)]
    if not known:
        return score(None)
    missing = f" ({len(known)} of {len(scores)})" if len(known) < len(scores) else ""
    return _show_estimate(if_independent(stats.iqm_interval(known), [runs])) + missing


def _show_estimate(estimate: stats.Estimate, show: Callable[[float], str] = score) -> str:
    value, low, high = estimate
    if low is None or high is None:
        return show(float(value))
    return f"{show(float(value))} [{show(float(low))}, {show(float(high))}]"


def _print_info(groups: Sequence[tuple[str, list[Run]]]) -> None:
    """The entries of the env's `info`. For a larger sweep, that is left to the metrics."""
    names = sorted({x for _, runs in groups for x in runs[0].metrics if x.startswith(INFO)})
    if not names or len(groups) > _MOST_INFO_COLUMNS:
        return

    def cell(name: str, runs: list[Run]) -> str:
        known = [run for run in runs if run.status == "finished" and name in run.metrics]
        return summarise([run.last_tenth(name) for run in known], runs)

    print()
    rows = [[name, *(cell(name, runs) for _, runs in groups)] for name in names]
    print_table(["last tenth", *(label for label, _ in groups)], rows)


def _print_best_members(runs: Runs) -> None:
    rows = []
    for run in best_of_each_seed(runs):
        schedule = runs.schedule(run)
        first, last = ({name: schedule[name][at] for name in schedule} for at in (0, -1))
        settings = describe_config(first), describe_config(last)
        scores = (summarise([x]) for x in (run.last_tenth(), run.eval_return))
        rows.append([f"seed {run.seed}: config {run.config}", *settings, *scores])
    header = ["best member", "its lineage began", "ended", "return, last tenth", "greedy return"]
    print_table(header, rows, "These returns are of other episodes than those that chose each.")


def _steps(runs: list[Run]) -> str:
    most = max(map(steps_taken, runs))
    return f"{most:,} so far" if all(run.status == "unfinished" for run in runs) else f"{most:,}"


def _interval_note(groups: list[list[Run]]) -> str:
    if len(groups) == 1 and len(groups[0]) <= 1:
        return ""
    apart = [len(runs) for runs in groups if not share_a_source(runs)]
    has_some = any(seeds >= stats.FEWEST_SEEDS for seeds in apart)
    intervals = ", with 95% bootstrap intervals" if has_some else ""
    few = f" {TOO_FEW}" if any(seeds < stats.FEWEST_SEEDS for seeds in apart) else ""
    shared = f" {ONE_SOURCE}" if len(apart) < len(groups) else ""
    return f"Interquartile means over seeds{intervals}.{few}{shared}"


def _eval_env_notes(groups: Sequence[tuple[str, list[Run]]]) -> Iterator[str]:
    """Say so where greedy returns are not those of the env that was trained on."""
    by_env = collections.defaultdict(list)
    for label, (run, *_) in groups:
        if run.eval_env:
            by_env[evaluated_on(run)].append(label)
    for env, labels in by_env.items():
        whose = "" if len(labels) == len(groups) else f" of {', '.join(labels)}"
        yield f"Greedy returns{whose} are on eval_env={env}"


def _left_out_notes(statuses: set[str]) -> Iterator[str]:
    if failures := sorted(statuses - {"finished", "unfinished"}):
        yield _LEFT_OUT.format(" and ".join(failures).capitalize())
    if "unfinished" in statuses:
        yield _UNFINISHED


def _invalid_note(label: str, runs: list[Run]) -> str:
    invalid = sum(int(np.nansum(run.metrics.get(INVALID, 0))) for run in runs)
    if not invalid:
        return ""
    percent = 100 * invalid / sum(map(steps_taken, runs))
    return (
        f"Warning: {label} had invalid_steps={invalid} ({percent:.2g}% of its steps). The env "
        "gave NaN or infinity there, which ended those episodes early."
    )


def _evaluation_note(label: str, runs: list[Run]) -> str:
    counts = sum((collections.Counter(run.eval_mishaps) for run in runs), collections.Counter())
    found = [
        f"{counts[kind]:,} {words}" for kind, words in _EVALUATION_FAULTS.items() if counts[kind]
    ]
    return f"Warning: of {label}'s evaluation episodes, {'; '.join(found)}." if found else ""


# Files


def records(findings: Findings) -> list[list[Any]]:
    """A row of `COLUMNS` for each statistic. A missing number is NaN."""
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
        cells[entry.method] = _file_cell(findings, entry, number)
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


def _file_cell(findings: Findings, entry: Entry, number: Callable[[str], str]) -> str:
    show = score if entry.task else share
    cell = _show_estimate(entry.estimate, lambda x: number(show(x))) if entry.estimate else ""
    marks = ", ".join(filter(None, _marks(findings, entry)))
    return f"{cell} ({marks})".strip() if marks else cell


def _marks(findings: Findings, entry: Entry) -> Iterator[str]:
    """What a statistic leaves out. One over several tasks counts failed seeds as the worst."""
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
        _FAILURES_LEFT_OUT if statuses & {"diverged", "failed"} else "",
        _UNFINISHED if "unfinished" in statuses else "",
        f"Normalised scores are {findings.normalised.scale}" if findings.overall else "",
        *findings.normalised.left_out,
    ]
    return " ".join(filter(None, sentences))
