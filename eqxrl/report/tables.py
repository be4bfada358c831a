"""Tables of results, for standard output."""

import collections
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import rich.box
import rich.console
import rich.table

from eqxrl import stats
from eqxrl.errors import printable, printable_lines
from eqxrl.ranking import best_of_each_seed, has_bred, rank
from eqxrl.report.formatting import score
from eqxrl.report.methods import ONE_SOURCE, TOO_FEW, evaluated_on, if_independent, steps_taken
from eqxrl.results import INFO, INVALID, Run, Runs, config_labels, describe_config, share_a_source

_MISHAPS = {
    "invalid": "ended where the env gave NaN or infinity, so their returns are partial",
    "cut": "were cut off at the limit of steps, so their returns are partial",
    "replaced": "began with NaN or infinity, and took another's start",
    "earlier": "before the final evaluation were not played to their end",
}
_LEFT_OUT = "{} seeds are left out of these figures. A ranking gives them the worst score."
UNFINISHED = "Unfinished seeds have no score yet, and are in no statistic or ranking."
_MOST_INFO_COLUMNS = 4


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


def print_results(title: str, runs: Runs) -> None:
    """A row per config, the best first, and then the winner's score on fresh seeds."""
    labels = [label or title for label in config_labels(runs.configs)]
    ranked = [config for ranking in rank(runs) for config in ranking]
    note = ""
    if runs.winner:
        note = "The best of many scores is partly luck. Report the one on fresh seeds, below."
    if has_bred(runs):
        note = "Members are named by the settings that they began with."
    print_groups("run", [(labels[config], runs[config, :]) for config in ranked], note)
    _print_info([(labels[config], runs[config, :]) for config in ranked])
    if winner := runs.winner:
        print()
        groups = [
            (describe_config(x) or title, winner[at, :]) for at, x in enumerate(winner.configs)
        ]
        print_groups("winner, on fresh seeds", groups)
    if has_bred(runs):
        print()
        _print_best_members(runs)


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


def print_groups(
    heading: str,
    groups: Sequence[tuple[str, list[Run]]],
    note: str = "",
    metric: str = "episode_return",
) -> None:
    """A row for each labelled group of seeds."""
    header = [heading, "seeds", "steps", f"{metric}, last tenth"]
    if metric == "episode_return":
        header[-1:] = ["return, last tenth", "greedy return"]
        if any(run.best_eval_return is not None for _, runs in groups for run in runs):
            header.append("best snapshot, played anew")
    rows, finished_groups = [], []
    for label, runs in groups:
        finished = [run for run in runs if run.status == "finished"]
        seeds = f"{len(runs)} ({lost})" if (lost := describe_failures(runs)) else str(len(runs))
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
        *(_eval_env_notes(groups) if metric == "episode_return" else ()),
        *(_invalid_note(*group) for group in groups),
        *(_evaluation_note(*group) for group in groups),
        note,
    ]
    print_table(header, rows, "\n".join(map(printable, filter(None, notes))))


def _steps(runs: list[Run]) -> str:
    most = max(map(steps_taken, runs))
    return f"{most:,} so far" if all(run.status == "unfinished" for run in runs) else f"{most:,}"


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
    if lost := sorted(statuses - {"finished", "unfinished"}):
        yield _LEFT_OUT.format(" and ".join(lost).capitalize())
    if "unfinished" in statuses:
        yield UNFINISHED


def _invalid_note(label: str, runs: list[Run]) -> str:
    invalid = sum(int(np.nansum(run.metrics.get(INVALID, 0))) for run in runs)
    if not invalid:
        return ""
    share = invalid / sum(map(steps_taken, runs))
    return (
        f"Warning: {label} had invalid_steps={invalid} ({100 * share:.2g}% of its steps). The env "
        "gave NaN or infinity there, which ended those episodes early."
    )


def _evaluation_note(label: str, runs: list[Run]) -> str:
    counts = sum((collections.Counter(run.eval_mishaps) for run in runs), collections.Counter())
    found = [f"{counts[kind]:,} {words}" for kind, words in _MISHAPS.items() if counts[kind]]
    return f"Warning: of {label}'s evaluation episodes, {'; '.join(found)}." if found else ""


def describe_failures(runs: Sequence[Run]) -> str:
    """The seeds that did not finish, as in `2 diverged, 1 failed`."""
    counts = collections.Counter(run.status for run in runs if run.status != "finished")
    return ", ".join(f"{count} {status}" for status, count in sorted(counts.items()))


def _print_info(groups: Sequence[tuple[str, list[Run]]]) -> None:
    """What the env told of its episodes. For a larger sweep, that is left to the metrics."""
    names = sorted({x for _, runs in groups for x in runs[0].metrics if x.startswith(INFO)})
    if not names or len(groups) > _MOST_INFO_COLUMNS:
        return

    def cell(name: str, runs: list[Run]) -> str:
        known = [run for run in runs if run.status == "finished" and name in run.metrics]
        return summarise([run.last_tenth(name) for run in known], runs)

    print()
    rows = [[name, *(cell(name, runs) for _, runs in groups)] for name in names]
    print_table(["last tenth", *(label for label, _ in groups)], rows)


def summarise(scores: Sequence[float | None], runs: Sequence[Run] = ()) -> str:
    """The IQM and its interval. `runs` are those that the scores came from."""
    known = [each for each in scores if each is not None and np.isfinite(each)]
    if not known:
        return score(None)
    missing = f" ({len(known)} of {len(scores)})" if len(known) < len(scores) else ""
    return show_estimate(if_independent(stats.iqm_interval(known), [runs])) + missing


def show_estimate(estimate: stats.Estimate, show: Callable[[float], str] = score) -> str:
    value, low, high = estimate
    if low is None or high is None:
        return show(float(value))
    return f"{show(float(value))} [{show(float(low))}, {show(float(high))}]"


def _interval_note(groups: list[list[Run]]) -> str:
    if len(groups) == 1 and len(groups[0]) <= 1:
        return ""
    apart = [len(runs) for runs in groups if not share_a_source(runs)]
    has_some = any(seeds >= stats.FEWEST_SEEDS for seeds in apart)
    intervals = ", with 95% bootstrap intervals" if has_some else ""
    few = f" {TOO_FEW}" if any(seeds < stats.FEWEST_SEEDS for seeds in apart) else ""
    shared = f" {ONE_SOURCE}" if len(apart) < len(groups) else ""
    return f"Interquartile means over seeds{intervals}.{few}{shared}"
