"""Tables of results, for standard output."""

from collections.abc import Sequence

import numpy as np
import rich.box
import rich.console
import rich.table

from eqxrl import stats
from eqxrl.report.numbers import score
from eqxrl.results import Run


def print_table(header: Sequence[str], rows: Sequence[Sequence[str]], note: str = "") -> None:
    table = rich.table.Table(box=rich.box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for name in header:
        table.add_column(name, overflow="fold")
    for row in rows:
        table.add_row(*row)
    console = rich.console.Console(markup=False, highlight=False, emoji=False)
    if not console.is_terminal:
        console.width = 10_000  # a file or a pipe gets each row on one line
    console.print(table)
    if note:
        console.print(note, style="dim", soft_wrap=True)


def print_results(groups: dict[str, list[Run]]) -> None:
    """A row for each labelled group of seeds."""
    rows = []
    for label, runs in groups.items():
        finished = [run for run in runs if run.status == "finished"]
        diverged = f" ({len(runs) - len(finished)} diverged)" if len(finished) < len(runs) else ""
        training = summarise([run.final_return for run in finished])
        evaluation = summarise([run.eval_return for run in finished])
        rows.append(
            [label, f"{len(runs)}{diverged}", f"{runs[0].steps[-1]:,}", training, evaluation]
        )
    header = ["run", "seeds", "steps", "return, last tenth", "greedy return"]
    print_table(header, rows, interval_note(max(map(len, groups.values()))))


def summarise(scores: Sequence[float | None]) -> str:
    known = [each for each in scores if each is not None and np.isfinite(each)]
    if not known:
        return score(None)
    value, low, high = stats.iqm_interval(known)
    if low is None or high is None:
        return score(float(value))
    return f"{score(float(value))} [{score(float(low))}, {score(float(high))}]"


def interval_note(seeds: int) -> str:
    if seeds >= stats.FEWEST_SEEDS:
        return "Interquartile means over seeds, with 95% bootstrap intervals."
    few = f"Interquartile means over seeds. An interval needs at least {stats.FEWEST_SEEDS} seeds."
    return few if seeds > 1 else ""
