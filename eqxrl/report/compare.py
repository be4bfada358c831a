"""`compare`: methods against one another, on each task and over all of them."""

import os
import re
import zlib
from collections.abc import Mapping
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
    actions_of,
    by_task,
    check_one_eval_env,
    describe_choice,
    env_of,
    is_evaluation,
    match_metric,
    runs_in,
    sum_over_agents,
    usual_curve,
)
from eqxrl.report.naming import Named, Sources, load, name_sources, renamed, renamer, with_names
from eqxrl.report.references import Reference, read_references
from eqxrl.results import EVAL_INFO, EVAL_RETURN, INFO, Run
from eqxrl.settings import AbstractOptions, setting
from eqxrl.storage.files import read_bytes, write_atomically

if TYPE_CHECKING:
    import pandas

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
    metric: str | None = None,
    score: str | None = None,
    better: Literal["higher", "lower"] = "higher",
    reference: Reference | None = None,
    rename: Mapping[str, str] | None = None,
) -> "Comparison":
    """Compare runs, as the command `eqxrl compare` does.

    ```python
    comparison = eqxrl.compare({"PPO": "runs/ppo", "Ours": "runs/ours"})
    comparison.print()
    comparison.save("curves.pdf")
    comparison.save("table.tex")
    ```

    Evaluation scores come from `eval_env` if the runs have one. Runs with `eval_greedy=false` are
    never pooled with greedy ones, and are marked `(sampled)` beside them.

    Args:
        methods: A run folder, a `Runs`, or a slice such as `runs[0, :]`; a list of those; or a dict
            from a method's name to any of these. The first is the baseline. A search is scored by
            its winner on fresh seeds, even if it is narrowed to one env.
        metric: The metric to plot, and by default to score. It defaults to the metric that `score`
            names, or else to the return.
        score: How to score a run. By default, returns and `eval_info/NAME` come from the final
            evaluation, and other metrics from the last tenth of training. Pass a metric's name to
            score that metric, `"training"` to always use the last tenth, or `"greedy"` to refuse
            evaluations that sampled their actions.
        better: Whether a higher or a lower score is better.
        reference: A poor and a good score for each env, which are normalised to 0 and 1, as in
            `{"Pong": (-20.7, 14.6)}`. It may also be a CSV, YAML or JSON file.
        rename: New labels for methods or envs, as in `{"ppo lr=0.001": "Ours"}`. Whole words are
            replaced, the longest match first. References and captions keep an env's real name.
    """
    options = MeasureOptions(metric, score, better)
    return Comparison(name_sources(methods), options, reference, rename)


class MeasureOptions(AbstractOptions):
    metric: str | None = setting(
        None, "The metric to plot and score; null uses the one that score names, or the return."
    )
    score: str | None = setting(
        None,
        "How to score a run: a metric such as eval_info/is_success, training (the last tenth of "
        "training), or greedy (greedy evaluations only); null uses the final evaluation, if any.",
    )
    better: Literal["higher", "lower"] = setting(
        "higher", "Whether a higher or a lower score is better."
    )


class FigureOptions(AbstractOptions):
    plot: Plot = setting(
        "curves", "Learning curves, performance profiles, or score against each swept setting."
    )
    width: float | None = setting(
        None,
        "The figure's width in inches; null uses 3.25, or 6.75 if it needs more room.",
        at_least=2,
        at_most=40,
    )


class Comparison:
    """The result of `compare`, which you can print, or save as a table or a figure.

    Attributes:
        scores: For each method and env, each seed's score. It is NaN for a seed that has none.
    """

    scores: dict[str, dict[str, list[float]]]

    def __init__(
        self,
        sources: Named,
        options: MeasureOptions,
        reference: Reference | None,
        new_names: Mapping[str, str] | None,
    ) -> None:
        sweeps = [(name, load(source)) for name, source in with_names(sources)]
        tasks = by_task(sweeps)
        measure = _measure(tasks, options)
        if measure.is_of_evaluations or is_evaluation(measure.metric):
            check_one_eval_env(sweeps)
        rename = renamer({} if new_names is None else new_names, tasks)
        scales = None
        if reference is not None:
            scales = {rename(x): scale for x, scale in _scales(reference, tasks, measure).items()}
        tasks = renamed(tasks, rename)
        choices = dict.fromkeys(describe_choice(name, runs, rename) for name, runs in sweeps)
        self._sweeps = [(rename(name), runs) for name, runs in sweeps]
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
        """Write the table or a figure. A file is overwritten only if `compare` wrote it.

        Args:
            path: A `.tex`, `.csv` or `.md` file for the table, or a `.png`, `.pdf` or `.svg` file.
            plot: Learning `curves`, performance `profiles`, or score against each of the
                `settings` that a search or a grid varied.
            width: In inches. The default is 3.25, or 6.75 if the figure needs more room.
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
        notes = list(findings.choices)
        if measure.is_of_info and not any(measure.scored in x.metrics for x in runs_in(panels)):
            notes.append(f"A curve of {measure.scored} needs training with eval_points.")
        return plots.draw_curves(panels, file_format, measure, width, notes)


def _scales(reference: Reference, tasks: ByTask, measure: Measure) -> Scales:
    references, scales = read_references(reference), {}
    for task, methods in tasks.items():
        run = next(iter(methods.values()))[0]
        eval_env = run.eval_env if measure.is_of_evaluations else None
        scales[task] = references.scale(eval_env or task, eval_env or env_of(run), measure.sign)
    return scales


def _measure(tasks: ByTask, options: MeasureOptions) -> Measure:
    runs, word = runs_in(tasks), (options.score or "").lower()
    evaluated = all(is_evaluated(x) for methods in tasks.values() for x in methods.values())
    drawn = options.metric and match_metric(
        "metric", options.metric, tasks, final=word != "training"
    )
    if word in ("", "greedy", "training"):
        scored = drawn or RETURN
        is_return = scored in (RETURN, EVAL_RETURN)
        final = word != "training" and (evaluated if is_return else is_evaluation(scored))
    else:
        is_known = word == EVAL_RETURN and evaluated  # which needs no eval_points
        scored = word if is_known else match_metric("score", str(options.score), tasks, final=True)
        drawn, final = drawn or scored, is_evaluation(scored)
    metric = _curve_for(drawn, runs)
    sign = 1 if options.better == "higher" else -1
    measure = Measure(metric, scored, final, sign, actions_of(runs), sum_over_agents(runs))
    if word == "greedy" and measure.is_of_evaluations and measure.actions != "greedy":
        raise InputError(
            "score=greedy: some of these runs were evaluated with eval_greedy=false. Leave score "
            "out to compare the evaluations that they have, or use score=training."
        )
    return measure


def _curve_for(metric: str | None, runs: list[Run]) -> str:
    """Without `eval_points` an evaluation has no curve, so one of training stands in."""
    if not metric:
        return usual_curve(runs)
    if not is_evaluation(metric) or any(metric in run.metrics for run in runs):
        return metric
    in_training = INFO + metric.removeprefix(EVAL_INFO)
    return in_training if any(in_training in run.metrics for run in runs) else usual_curve(runs)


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
            f"{path} was not written by this version of compare, or has been changed since, so it "
            "is not overwritten. Delete it, or choose another name."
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
