"""Hold methods against one another, on each task and over all of them."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from eqxrl.errors import InputError
from eqxrl.ranking import is_evaluated
from eqxrl.report import table_files
from eqxrl.report.findings import Findings, Scales
from eqxrl.report.methods import (
    RETURN,
    ByTask,
    Measure,
    Named,
    Sources,
    by_task,
    check_one_eval_env,
    describe_choice,
    match_metric,
    name_sources,
    with_names,
)
from eqxrl.report.references import Reference, read_references
from eqxrl.report.table_files import TABLES, check_output, write_output
from eqxrl.results import EVAL_RETURN, Runs
from eqxrl.settings import AbstractOptions, setting
from eqxrl.storage.loading import load_runs

if TYPE_CHECKING:
    import pandas

Plot = Literal["curves", "profiles", "settings"]

_WRITERS = {
    ".tex": table_files.as_latex,
    ".csv": table_files.as_csv,
    ".md": table_files.as_markdown,
}


class MeasureOptions(AbstractOptions):
    metric: str = setting(RETURN, "The curve to draw. A run's score is its last tenth.")
    score: Literal["greedy", "training"] = setting(
        "greedy", "Compare the final policies' returns, or those of the last tenth of training."
    )
    better: Literal["higher", "lower"] = setting("higher", "Which way the metric improves.")


class FigureOptions(AbstractOptions):
    plot: Plot = setting(
        "curves", "Learning curves, performance profiles, or score against each swept setting."
    )
    width: float | None = setting(
        None, "In inches; null is a column's 3.25, or a page's 6.75.", at_least=2, at_most=40
    )


class Comparison:
    """What `compare` found, to be printed or saved.

    Attributes:
        scores: For each method and env, each seed's score. It is NaN for a seed that has none.
    """

    scores: dict[str, dict[str, list[float]]]

    def __init__(
        self, sources: Named, options: MeasureOptions, reference: Reference | None
    ) -> None:
        sources = with_names(sources)
        self._sweeps = [(name, x if isinstance(x, Runs) else load_runs(x)) for name, x in sources]
        tasks = by_task(self._sweeps)
        measure = _measure(tasks, options)
        if measure.is_of_evaluations:
            check_one_eval_env(self._sweeps)
        scales = None if reference is None else _scales(reference, tasks, measure)
        choices = dict.fromkeys(describe_choice(name, runs) for name, runs in self._sweeps)
        self._findings = Findings(tasks, measure, scales, list(filter(None, choices)))
        self.scores = {}
        for task, methods in tasks.items():
            for method, runs in methods.items():
                self.scores.setdefault(method, {})[task] = list(map(measure.score, runs))

    def print(self) -> None:
        """Print the tables that the command prints."""
        self._findings.print()

    def to_frame(self) -> "pandas.DataFrame":
        """The rows of the CSV file, as a pandas frame."""
        import pandas

        rows = table_files.records(self._findings)
        return pandas.DataFrame(rows, columns=pandas.Index(table_files.COLUMNS))

    def save(
        self, path: str | os.PathLike[str], *, plot: Plot = "curves", width: float | None = None
    ) -> None:
        """Write the table or a figure. An existing file is replaced only if this wrote it.

        Args:
            path: A `.tex`, `.csv` or `.md` file for the table, or a `.png`, `.pdf` or `.svg` file.
            plot: Learning `curves`, performance `profiles`, or score against each of the
                `settings` that a search or a grid varied.
            width: In inches. By default it is a column's 3.25, or a page's 6.75 if that is needed.
        """
        path, options = Path(path).expanduser(), FigureOptions(plot, width)
        check_destination(path, options)
        suffix = path.suffix.lower()
        if suffix in TABLES:
            write_output(path, _WRITERS[suffix](self._findings))
        else:
            write_output(path, self._draw(suffix[1:], options))

    def _draw(self, file_format: str, options: FigureOptions) -> bytes:
        from eqxrl.report import plots

        measure, width = self._findings.measure, _inches(options)
        if options.plot == "profiles":
            return plots.draw_profiles(self._findings, file_format, width)
        if options.plot == "settings":
            return plots.draw_settings(self._sweeps, file_format, measure, width)
        panels = plots.best_first(self._findings.tasks, measure)
        return plots.draw_curves(panels, file_format, measure, width, self._findings.choices)


def _scales(reference: Reference, tasks: ByTask, measure: Measure) -> Scales:
    references, scales = read_references(reference), {}
    for task, methods in tasks.items():
        run = next(iter(methods.values()))[0]
        eval_env = run.eval_env if measure.is_of_evaluations else None
        scales[task] = references.scale(
            eval_env or task, eval_env or run.settings["env"], measure.sign
        )
    return scales


def _inches(options: FigureOptions) -> float | None:
    return None if options.width is None else round(float(options.width), 4)


def check_destination(path: Path, options: FigureOptions) -> None:
    check_output(path)
    if path.suffix.lower() in TABLES and (options.plot != "curves" or options.width is not None):
        raise InputError(f"plot and width are for a figure, and {path} is a table.")


def _measure(tasks: ByTask, options: MeasureOptions) -> Measure:
    metric = match_metric(options.metric, tasks)
    evaluated = all(is_evaluated(runs) for methods in tasks.values() for runs in methods.values())
    greedy = options.score == "greedy" and metric in (RETURN, EVAL_RETURN) and evaluated
    return Measure(metric, greedy, 1 if options.better == "higher" else -1)


def compare(
    methods: Sources | Mapping[str, Sources],
    *,
    metric: str = RETURN,
    score: Literal["greedy", "training"] = "greedy",
    better: Literal["higher", "lower"] = "higher",
    reference: Reference | None = None,
) -> Comparison:
    """Compare runs as the command `eqxrl compare` does.

    Args:
        methods: A run folder or `Runs`, a list of them, or a dict from a method's name to either.
            The first is the baseline. A search is represented by its winner's fresh seeds.
        metric: The curve to draw. A run's score is its mean in the last tenth of training.
        score: With `greedy`, a return is that of the final policy, if every run was evaluated.
        better: Which way the metric improves.
        reference: The poor and the good score of each env, which count as 0 and 1: a CSV, YAML or
            JSON file, or a dict of pairs.
    """
    return Comparison(name_sources(methods), MeasureOptions(metric, score, better), reference)
