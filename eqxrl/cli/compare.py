"""The `compare` command."""

from pathlib import Path

from eqxrl.agent import AbstractAgent
from eqxrl.cli.arguments import parse_words
from eqxrl.cli.gather import canonical
from eqxrl.errors import printable
from eqxrl.report.compare import Comparison, FigureOptions, MeasureOptions, check_destination
from eqxrl.report.methods import Named
from eqxrl.settings import setting, settings_of


class Options(FigureOptions, MeasureOptions):
    reference: str | None = setting(
        None, "A CSV, YAML or JSON file of each env's poor and good score, which count as 0 and 1."
    )
    out: str = setting(
        "compare.png", "A PNG, PDF or SVG file for a figure, or a .tex, .csv or .md for the table."
    )


def compare_command(_: list[type[AbstractAgent]], words: list[str]) -> None:
    """Compare run folders and their configs, with intervals, and write a figure or a table.

    The first is the baseline. NAME=FOLDER,FOLDER makes one method of several, such as one per env.
    A search is represented by its winner's fresh seeds.
    """
    known = list(settings_of(Options))
    methods = [word for word in words if _folders_of(word, known)]
    options = Options(**canonical(parse_words(x for x in words if x not in methods), known))
    out = Path(options.out).expanduser()
    check_destination(out, options)
    sources: Named = [pair for word in methods for pair in _folders_of(word, known)]
    comparison = Comparison(sources, options, options.reference)
    comparison.print()
    comparison.save(out, plot=options.plot, width=options.width)
    print(printable(f"Saved in {out}"))


def _folders_of(word: str, settings: list[str]) -> list[tuple[str, Path]]:
    """The folders that a word names, each with the name that it gives. A setting names none."""
    if "=" not in word or Path(word).expanduser().is_dir():
        return [("", Path(word).expanduser())]
    name, _, paths = word.partition("=")
    folders = [Path(path).expanduser() for path in paths.split(",") if path]
    is_method = name.lower() not in settings and any(map(Path.is_dir, folders))
    return [(name, folder) for folder in folders] if is_method else []
