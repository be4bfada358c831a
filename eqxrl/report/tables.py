"""Tables of results: on the terminal, and as LaTeX, Markdown or CSV."""

import collections
import csv
import io
import math
import re
import textwrap
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import rich.box
import rich.console
import rich.table

from eqxrl import stats
from eqxrl.envs.teams import describe_return
from eqxrl.errors import printable, printable_lines
from eqxrl.ranking import best_of_each_seed, is_finished_population, rank, task_of
from eqxrl.report.findings import GAP, IQM, Entry, Findings
from eqxrl.report.formatting import (
    SHARE,
    counted,
    even_format,
    for_latex,
    for_markdown,
    for_spreadsheet,
    score,
)
from eqxrl.report.methods import (
    MIXED,
    ONE_SOURCE,
    RETURN,
    TOO_FEW,
    Measure,
    Summary,
    actions_of,
    describe_curriculum,
    evaluated_on,
    recipes_of,
    steps_taken,
    summary_of,
    trained_on,
)
from eqxrl.results import (
    EVAL_INFO,
    INFO,
    INVALID,
    Run,
    Runs,
    config_labels,
    describe_config,
    share_a_source,
)

Groups = Sequence[tuple[str, list[Run]]]
Scorer = Callable[[Run], float | None]

_EVALUATION_FAULTS = {
    "invalid": "ended where the env gave NaN or infinity, so their returns are partial",
    "cut": "were cut off at the limit of steps, so their returns are partial",
    "replaced": "began with NaN or infinity, and took another's start",
    "earlier": "before the final evaluation were not played to their end",
}
_LEFT_OUT = "{} seeds are left out of these figures. A ranking gives them the worst score."
_UNFINISHED = "Unfinished seeds have no score yet, and are in no statistic or ranking."
_DEVIATION = "± gives the standard deviation over seeds."
_MOST_INFO_COLUMNS = 4
_RETURNS = Measure()

_STATUSES = ("diverged", "failed", "unfinished")
_FIRST_COLUMNS = ("method", "env", "statistic", "value", "low", "high", "envs", "runs", *_STATUSES)
COLUMNS = (*_FIRST_COLUMNS, "trained_on", "scored_on", "steps", "recipe", "warm_start", "std")
CSV_HEADERS = (",".join(COLUMNS), ",".join(_FIRST_COLUMNS))
"""Today's, and that of earlier releases."""
_MOST_METHOD_COLUMNS = 4
_FAILURES_LEFT_OUT = (
    "Each env's mean leaves out seeds that diverged or failed, but they get the worst score when "
    "the best method is chosen."
)


def print_results(title: str, runs: Runs) -> None:
    """A row per config, the best first, and then the winner's score on fresh seeds."""
    labels = [label or title for label in config_labels(runs.configs)]
    ranked = [config for ranking in rank(runs) for config in ranking]
    note = ""
    if runs.winner:
        note = "The best of many scores is partly luck. Report the one on fresh seeds, below."
    if is_finished_population(runs):
        note = "Members are named by the settings that they began with."
    groups = [(labels[config], runs[config, :]) for config in ranked]
    print_groups("run", groups, note)
    _print_info(groups)
    if winner := runs.winner:
        print()
        groups = [
            (describe_config(x) or title, winner[at, :]) for at, x in enumerate(winner.configs)
        ]
        print_groups("winner, on fresh seeds", groups)
        _print_info(groups)
    if is_finished_population(runs):
        print()
        _print_best_members(runs)


def print_findings(findings: Findings) -> None:
    """What `compare` prints: a table per task, and then the statistics over all tasks."""
    measure = findings.measure
    for task, methods in findings.tasks.items():
        print_groups(task, list(methods.items()), measure=measure)
        print()
    for note in [" ".join(findings.conditions), *findings.normalised.left_out]:
        print(f"{printable(note)}\n")

    def print_section(
        header: list[str], rows: list[tuple[list[str], list[Summary]]], note: str
    ) -> None:
        cells = [[*labels, *(_show(x, SHARE) for x in found)] for labels, found in rows]
        reasons = _spread_notes(findings, [x for _, found in rows for x in found])
        print_table(header, cells, printable(" ".join([note, *reasons])))
        print()

    def print_by_method(title: str, table: dict[str, dict[str, Summary]], note: str) -> None:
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
        rows = [([x.method, str(len(x.tasks))], [Summary.of(x.probability)]) for x in found]
        note = (
            f"The probability that a seed has a {'higher' if measure.sign > 0 else 'lower'} "
            f"{measure.basis} than a seed of {baseline}, with its 95% interval. An interval that "
            "contains 0.5 does not establish a difference."
        )
        print_section([f"against {baseline}", "envs", "probability of improvement"], rows, note)


def print_groups(heading: str, groups: Groups, note: str = "", measure: Measure = _RETURNS) -> None:
    """A row for each labelled group of seeds."""
    everyone = [run for _, runs in groups for run in runs]
    measure = measure._replace(actions=actions_of(everyone))
    is_of_returns = measure.scored == RETURN or (measure.final and not measure.is_of_info)
    scorers: dict[str, Scorer] = {}
    if is_of_returns:
        scorers["return, last tenth"] = Run.last_tenth
        scorers[f"{measure.actions} return"] = lambda run: run.eval_return
        if any(run.best_eval_return is not None for run in everyone):
            scorers["best snapshot, on new episodes"] = lambda run: run.best_eval_return
    else:
        scorers[measure.basis if measure.final else f"{measure.scored}, last tenth"] = measure.score
    columns = [_aligned(_cells(groups, scorer)) for scorer in scorers.values()]
    rows = []
    for (label, runs), *cells in zip(groups, *columns, strict=True):
        failures = describe_failures(runs)
        seeds = f"{len(runs)} ({failures})" if failures else str(len(runs))
        rows.append([label, seeds, _steps(runs), *cells])
    notes = [
        _interval_note([_finished(runs) for _, runs in groups]),
        _DEVIATION if any("±" in cell for column in columns for cell in column) else "",
        describe_return({run._num_rewards_summed for run in everyone}) if is_of_returns else "",
        *_left_out_notes({run.status for run in everyone}),
        *(_eval_notes(groups) if is_of_returns or measure.is_of_evaluations else ()),
        *(_invalid_note(*group) for group in groups),
        *(_evaluation_note(*group) for group in groups),
        note,
    ]
    header = [heading, "seeds", "steps", *scorers]
    print_table(header, rows, "\n".join(map(printable, filter(None, notes))))


def print_table(header: Sequence[str], rows: Sequence[Sequence[str]], note: str = "") -> None:
    table = rich.table.Table(box=rich.box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for name in header:
        table.add_column(printable(name), overflow="fold")
    console = rich.console.Console(markup=False, highlight=False, emoji=False)
    plus_minus = "+/-" if console.options.ascii_only else "±"
    for row in rows:
        table.add_row(*(printable(cell).replace("±", plus_minus) for cell in row))
    if not console.is_terminal:
        console.width = 10_000  # a file or a pipe gets each row on one line
    console.print(table)
    if note:
        console.print(printable_lines(note).replace("±", plus_minus), style="dim", soft_wrap=True)


def describe_failures(runs: Sequence[Run]) -> str:
    """The seeds that did not finish, as in `2 diverged, 1 failed`."""
    counts = collections.Counter(run.status for run in runs if run.status != "finished")
    return ", ".join(f"{count} {status}" for status, count in sorted(counts.items()))


def summarise(scores: Sequence[float | None], runs: Sequence[Run] = ()) -> str:
    """The IQM and its interval, for a sentence. `runs` are those that the scores came from."""
    if not (found := summary_of(scores, runs)):
        return score(None)
    interval = "" if found.low is None else f" [{score(found.low)}, {score(found.high)}]"
    return f"{score(found.value)}{interval}{_count_known(scores)}"


def _count_known(scores: Sequence[float | None]) -> str:
    known = sum(each is not None and math.isfinite(each) for each in scores)
    return f" ({known} of {len(scores)})" if known < len(scores) else ""


def _finished(runs: Sequence[Run]) -> list[Run]:
    return [run for run in runs if run.status == "finished"]


def _cells(groups: Groups, scorer: Scorer) -> list[str]:
    """Each group's IQM and spread. Those on one task have the same decimals."""
    found, by_task = [], collections.defaultdict(list)
    for _, runs in groups:
        scores = list(map(scorer, _finished(runs)))
        task, summary = task_of(runs[0]), summary_of(scores, runs)
        found.append((task, summary, _count_known(scores)))
        by_task[task].append(summary)
    # A search over an env's parameters gives each config a task of its own.
    if len(by_task) == len(groups) and len({runs[0].settings["env"] for _, runs in groups}) == 1:
        formats = dict.fromkeys(by_task, _format_of(summary for _, summary, _ in found))
    else:
        formats = {task: _format_of(summaries) for task, summaries in by_task.items()}
    return [_show(x, formats[task]) + known if x else score(None) for task, x, known in found]


def _aligned(cells: list[str]) -> list[str]:
    """With their first numbers ending in one column."""
    widths = [len(cell.split()[0]) for cell in cells]
    widest = max(widths)
    return [" " * (widest - width) + cell for width, cell in zip(widths, cells, strict=True)]


def _format_of(summaries: Iterable[Summary | None]) -> str:
    return even_format(x for each in summaries if each for x in (each.value, *each.spread))


def _show(
    summary: Summary,
    spec: str,
    number: Callable[[str], str] = str,
    bold: Callable[[str], str] | None = None,
) -> str:
    """As `value [low, high]`, `value ± std` or `value`."""
    value = (bold or number)(format(summary.value, spec))
    spread = [number(format(x, spec)) for x in summary.spread]
    return f"{value} [{', '.join(spread)}]" if len(spread) > 1 else " ± ".join([value, *spread])


def _spread_notes(findings: Findings, summaries: Sequence[Summary]) -> list[str]:
    deviation = [_DEVIATION] if any(len(each.spread) == 1 for each in summaries) else []
    return [*findings.why_no_interval(summaries), *deviation]


def _print_info(groups: Groups) -> None:
    """The entries of the env's `info`. For a larger sweep, that is left to `compare`."""
    if len(groups) > _MOST_INFO_COLUMNS:
        return
    everyone = [run for _, runs in groups for run in runs]
    in_training = {x for run in everyone for x in run.metrics if x.startswith(INFO)}
    in_evaluation = {EVAL_INFO + x for run in everyone for x in run.eval_info}

    def scorer(name: str) -> Scorer:
        if name in in_evaluation:
            return Measure(scored=name, final=True).score
        return lambda run: run.last_tenth(name) if name in run.metrics else None

    tables = {"last tenth": in_training, f"{actions_of(everyone)} evaluation": in_evaluation}
    for heading, names in tables.items():
        if names:
            print()
            rows = [[name, *_cells(groups, scorer(name))] for name in sorted(names)]
            print_table([heading, *(label for label, _ in groups)], rows)


def _print_best_members(runs: Runs) -> None:
    rows, members = [], [("", [run]) for run in best_of_each_seed(runs)]
    columns = [_aligned(_cells(members, x)) for x in (Run.last_tenth, lambda run: run.eval_return)]
    for (_, [run]), *scores in zip(members, *columns, strict=True):
        schedule = runs.schedule(run)
        first, last = ({name: schedule[name][at] for name in schedule} for at in (0, -1))
        settings = describe_config(first), describe_config(last)
        rows.append([f"seed {run.seed}: config {run.config}", *settings, *scores])
    returns = "return, last tenth", f"{actions_of(runs)} return"
    header = ["best member", "its lineage began", "ended", *returns]
    print_table(
        header, rows, "These returns are from new episodes, not those that chose the members."
    )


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


def _eval_notes(groups: Groups) -> Iterator[str]:
    """Say so where evaluations were on another env, or only some of them were greedy."""
    by_env = collections.defaultdict(list)
    for label, (run, *_) in groups:
        if run.eval_env:
            by_env[evaluated_on(run)].append(label)
    for env, labels in by_env.items():
        whose = "" if len(labels) == len(groups) else f" of {', '.join(labels)}"
        yield f"Evaluations{whose} are on eval_env={env}"
    sampled = [label for label, runs in groups if not runs[0].eval_greedy]
    if 0 < len(sampled) < len(groups):
        yield f"Evaluations of {', '.join(sampled)} sampled their actions. The others were greedy."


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


class _Markup(NamedTuple):
    """How a kind of file spells a label, a number and the best number."""

    text: Callable[[str], str]
    number: Callable[[str], str]
    bold: Callable[[str], str]


def _with_powers(number: str) -> str:
    return re.sub(r"e(-?)\+?0*(\d+)", r"\\times10^{\1\2}", number)


# Numbers are in maths, for a true minus sign.
_LATEX = _Markup(
    for_latex, lambda x: f"${_with_powers(x)}$", lambda x: rf"$\mathbf{{{_with_powers(x)}}}$"
)
_MARKDOWN = _Markup(for_markdown, str, lambda x: f"**{x}**")


def records(findings: Findings) -> list[list[Any]]:
    """A row of `COLUMNS` for each statistic. A missing number is NaN."""
    rows, scored_on = [], evaluated_on if findings.measure.is_of_evaluations else trained_on
    for method, task, statistic, estimate, runs, envs, _ in findings.entries(profiles=True):
        *numbers, std = (math.nan if x is None else x for x in estimate or Summary(math.nan))
        counts = [sum(run.status == status for run in runs) for status in _STATUSES]
        conditions = [
            "; ".join(dict.fromkeys(trained_on(run) + describe_curriculum(run) for run in runs)),
            "; ".join(dict.fromkeys(map(scored_on, runs))),
            max(map(steps_taken, runs)),
            "; ".join(recipes_of(runs)),
            any(run._origin is not None for run in runs),
        ]
        rows.append([method, task, statistic, *numbers, envs, len(runs), *counts, *conditions, std])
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
    header, *sections = _layout(findings, entries, _LATEX)
    caption = printable(_caption(findings, entries)).replace("±", r"$\pm$")
    lines = [f"% {line}" for line in textwrap.wrap(caption, 98, break_on_hyphens=False)]
    lines += [
        r"\begingroup",
        *(rf"\providecommand{{\{x}rule}}{{\hline}}%" for x in ("top", "mid", "bottom")),
        rf"\begin{{tabular}}{{l{'r' * (len(header[0]) - 1)}}}",
    ]
    for place, rows in enumerate([header, *sections]):
        lines.append(r"\midrule" if place else r"\toprule")
        lines += [" & ".join(row).replace("$ ± $", r" \pm ") + r" \\" for row in rows]
    return "\n".join([*lines, r"\bottomrule", r"\end{tabular}%", r"\endgroup", ""])


def as_markdown(findings: Findings) -> str:
    entries = list(findings.entries(profiles=False))
    [header], *sections = _layout(findings, entries, _MARKDOWN)
    rule = ["---", *["---:"] * (len(header) - 1)]
    rows = [header, rule, *(row for section in sections for row in section)]
    table = "".join(f"| {' | '.join(row)} |\n" for row in rows)
    return f"{table}\n{for_markdown(_caption(findings, entries))}\n\n"


def _layout(findings: Findings, entries: list[Entry], markup: _Markup) -> list[list[list[str]]]:
    """The header's row, and then each section's rows. Methods are columns, unless they are many."""
    header, on_tasks, overall = ["", *map(markup.text, findings.methods)], [], []
    for row in _rows_of(entries):
        first, spec, best = row[0], _format_of_row(row), _best_of(row)
        cells = dict.fromkeys(findings.methods, "")
        for entry in row:
            bold = markup.bold if entry.method in best else None
            cell = _show(entry.estimate, spec, markup.number, bold) if entry.estimate else ""
            marks = ", ".join(filter(None, _marks(findings, entry)))
            cells[entry.method] = f"{cell} ({marks})".strip() if marks else cell
        name = first.task or first.statistic
        if first.statistic in (IQM, GAP) and first.envs < len(findings.tasks):
            name += f" (on {counted(first.envs, 'env')})"
        (on_tasks if first.task else overall).append([markup.text(name), *cells.values()])
    if len(findings.methods) <= max(_MOST_METHOD_COLUMNS, len(on_tasks) + len(overall)):
        return [[header], *filter(None, [on_tasks, overall])]
    titles, *others = map(list, zip(header, *on_tasks, *overall, strict=True))
    return [[titles], others]


def _rows_of(entries: list[Entry]) -> list[list[Entry]]:
    """The methods' entries for each task, and for each statistic over tasks."""
    rows = collections.defaultdict(list)
    for entry in entries:
        rows[entry.task, "" if entry.task else entry.statistic].append(entry)
    return list(rows.values())


def _format_of_row(row: list[Entry]) -> str:
    return _format_of(entry.estimate for entry in row) if row[0].task else SHARE


def _best_of(row: list[Entry]) -> list[str]:
    """The best method, and any that ties with it as printed. None is best unless one is worse."""
    spec, highest = _format_of_row(row), max(entry.merit for entry in row)
    best = [entry.method for entry in row if format(entry.merit, spec) == format(highest, spec)]
    return best if len(best) < len(row) and highest > -math.inf else []


def _marks(findings: Findings, entry: Entry) -> Iterator[str]:
    """What a statistic leaves out. One over several tasks counts failed seeds as the worst."""
    if not entry.task:
        if entry.envs < len(findings.tasks) and entry.statistic not in (IQM, GAP):
            yield f"on {counted(entry.envs, 'env')}"
        yield describe_failures([run for run in entry.runs if run.status == "unfinished"])
        return
    yield describe_failures(entry.runs)
    finished = [run for run in entry.runs if run.status == "finished"]
    if unscored := sum(math.isnan(findings.measure.score(run)) for run in finished):
        yield f"{unscored} with no score"
    rivals = [runs[0] for runs in findings.tasks[entry.task].values()]
    if findings.measure.is_of_evaluations and actions_of(rivals) == MIXED:
        yield "" if entry.runs[0].eval_greedy else "sampled"
    kinds = ("cut", "invalid") if findings.measure.final else ()
    if partial := sum(run.eval_mishaps.get(kind, 0) for run in finished for kind in kinds):
        yield counted(partial, "partial episode")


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
        *_spread_notes(findings, estimates),
        "The best is in bold." if any(_best_of(row) for row in _rows_of(entries)) else "",
        _FAILURES_LEFT_OUT if statuses & {"diverged", "failed"} else "",
        _UNFINISHED if "unfinished" in statuses else "",
        f"Normalised scores are {findings.normalised.scale}" if findings.overall else "",
        *findings.normalised.left_out,
    ]
    return " ".join(filter(None, sentences))
