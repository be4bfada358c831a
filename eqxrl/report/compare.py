"""`compare`: methods against one another, on each task and over all of them."""

import os
import re
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from eqxrl.errors import InputError
from eqxrl.ranking import is_evaluated
from eqxrl.report import tables
from eqxrl.report.findings import Findings, Scales
from eqxrl.report.formatting import CREATOR
from eqxrl.report.methods import (
    RETURN,
    ByTask,
    Measure,
    Named,
    by_task,
    check_one_eval_env,
    describe_choice,
    env_of,
    match_metric,
)
from eqxrl.report.references import Reference, read_references
from eqxrl.results import EVAL_RETURN, Runs
from eqxrl.settings import AbstractOptions, setting
from eqxrl.storage.files import read_bytes, write_atomically
from eqxrl.storage.loading import load_runs

if TYPE_CHECKING:
    import pandas

Source = Runs | str | os.PathLike[str]
Sources = Source | Sequence[Source]
Plot = Literal["curves", "profiles", "settings"]

_TABLE_WRITERS = {".tex": tables.as_latex, ".csv": tables.as_csv, ".md": tables.as_markdown}
# Where each format of figure names its creator. A paper that includes the figure has it elsewhere.
_FIGURE_MARKS = {
    ".png": rb"\A\x89PNG.{0,200}tEXtSoftware\0%s",
    ".pdf": rb"/Creator \(%s\)[^>]*>>\s*endobj\s*xref[^>]*>>[^>]*\Z",
    ".svg": rb"\A.{0,1500}<dc:title>%s</dc:title>",
}
# People edit these by hand, which a checksum in the last line tells.
_SIGNATURES = {".tex": "% Written by eqxrl, {:08x}\n", ".md": "<!-- Written by eqxrl, {:08x} -->\n"}


def compare(
    methods: Sources | Mapping[str, Sources],
    *,
    metric: str = RETURN,
    score: Literal["greedy", "training"] = "greedy",
    better: Literal["higher", "lower"] = "higher",
    reference: Reference | None = None,
) -> "Comparison":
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
    return Comparison(_name_sources(methods), MeasureOptions(metric, score, better), reference)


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
        sources = _with_names(sources)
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
        tables.print_findings(self._findings)

    def to_frame(self) -> "pandas.DataFrame":
        """The rows of the CSV file, as a pandas frame."""
        import pandas

        rows = tables.records(self._findings)
        return pandas.DataFrame(rows, columns=pandas.Index(tables.COLUMNS))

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
        if suffix in _TABLE_WRITERS:
            content = _signed(_TABLE_WRITERS[suffix](self._findings), suffix).encode()
        else:
            content = self._draw(suffix[1:], options)
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, content)

    def _draw(self, file_format: str, options: FigureOptions) -> bytes:
        from eqxrl.report import plots  # matplotlib is slow to import

        findings, measure = self._findings, self._findings.measure
        width = None if options.width is None else round(float(options.width), 4)  # a float32
        if options.plot == "profiles":
            return plots.draw_profiles(findings, file_format, width)
        if options.plot == "settings":
            return plots.draw_settings(self._sweeps, file_format, measure, width)
        panels = plots.best_first(findings.tasks, measure)
        return plots.draw_curves(panels, file_format, measure, width, findings.choices)


def _scales(reference: Reference, tasks: ByTask, measure: Measure) -> Scales:
    references, scales = read_references(reference), {}
    for task, methods in tasks.items():
        run = next(iter(methods.values()))[0]
        eval_env = run.eval_env if measure.is_of_evaluations else None
        scales[task] = references.scale(eval_env or task, eval_env or env_of(run), measure.sign)
    return scales


def _measure(tasks: ByTask, options: MeasureOptions) -> Measure:
    metric = match_metric(options.metric, tasks)
    evaluated = all(is_evaluated(runs) for methods in tasks.values() for runs in methods.values())
    greedy = options.score == "greedy" and metric in (RETURN, EVAL_RETURN) and evaluated
    return Measure(metric, greedy, 1 if options.better == "higher" else -1)


def _name_sources(methods: Sources | Mapping[str, Sources]) -> Named:
    """Each folder or `Runs` with the name that it was given, if any."""
    by_name = methods if isinstance(methods, Mapping) else {"": methods}
    named: Named = []
    for name, sources in by_name.items():
        for source in sources if isinstance(sources, list | tuple) else [sources]:
            if isinstance(source, Runs):
                named.append((str(name), source))
            elif isinstance(source, str | os.PathLike):
                named.append((str(name), Path(source).expanduser()))
            else:
                raise InputError(f"compare takes run folders and Runs, not {source!r:.60}.")
    return named


def _with_names(given: Named) -> Named:
    """A folder with no name goes by its own, and `Runs` by their agent's, where that is enough."""
    if not given:
        raise InputError("compare needs one run folder or more.")
    if len({x.resolve() if isinstance(x, Path) else id(x) for _, x in given}) < len(given):
        raise InputError("compare was given the same folder or Runs twice.")

    def own_name(source: Runs | Path) -> str:
        return source.resolve().name if isinstance(source, Path) else source.agent

    own = [own_name(source) for name, source in given if not name]
    named: Named = []
    for place, (name, source) in enumerate(given):
        if not name and len(set(own)) < len(own):
            name = str(source) if isinstance(source, Path) else f"{source.agent} #{place}"
        named.append((name or own_name(source), source))
    return named


# Files. An earlier table or figure is replaced, but never any other file.


def check_destination(path: Path, options: FigureOptions) -> None:
    suffix = path.suffix.lower()
    if suffix not in _FIGURE_MARKS | _TABLE_WRITERS:
        raise InputError(
            f"out={path}: must end in .png, .pdf or .svg for a figure, or in .tex, .csv or .md "
            "for the table."
        )
    if path.exists() and not _is_replaceable(read_bytes(path), suffix):
        raise InputError(
            f"{path} was not written by this eqxrl's compare, or has been changed since, so it is "
            "left as it is. Delete it, or choose another name."
        )
    if suffix in _TABLE_WRITERS and (options.plot != "curves" or options.width is not None):
        raise InputError(f"plot and width are for a figure, and {path} is a table.")


def _is_replaceable(content: bytes, suffix: str) -> bool:
    if not content:
        return True
    if suffix in _FIGURE_MARKS:
        return bool(re.search(_FIGURE_MARKS[suffix] % CREATOR.encode(), content, re.DOTALL))
    lines = content.decode("utf-8-sig", "replace").replace("\r\n", "\n").splitlines(keepends=True)
    if suffix == ".csv":
        return "".join(lines[:1]).removesuffix("\n") in tables.CSV_HEADERS
    return "".join(lines) == _signed("".join(lines[:-1]), suffix)


def _signed(text: str, suffix: str) -> str:
    return text + _SIGNATURES.get(suffix, "").format(zlib.crc32(text.encode()))
