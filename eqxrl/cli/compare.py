"""The `compare` command."""

from pathlib import Path
from typing import Literal

from eqxrl.agent import AbstractAgent
from eqxrl.cli.arguments import parse_words
from eqxrl.cli.gather import canonical
from eqxrl.errors import InputError
from eqxrl.report.comparison import by_task, check_scored_alike, print_comparison
from eqxrl.report.tables import print_eval_env
from eqxrl.settings import AbstractOptions, setting, settings_of
from eqxrl.storage.files import write_atomically
from eqxrl.storage.run_folder import load_runs, read_record


class Options(AbstractOptions):
    out: str = setting("compare.png", "The figure: a PNG, PDF or SVG file.")
    score: Literal["greedy", "training"] = setting(
        "greedy", "Compare the final policies' returns, or those of the last tenth of training."
    )


def compare_command(_: list[type[AbstractAgent]], words: list[str]) -> None:
    """Compare run folders and their configs, with intervals, and draw their curves.

    The first is the baseline. NAME=FOLDER,FOLDER makes one method of several, such as one per env.
    A search is represented by its winner's fresh seeds.
    """
    from eqxrl.report.plots import best_in_colour, draw_curves

    known = list(settings_of(Options))
    methods = [word for word in words if _folders_of(word, known)]
    options = Options(**canonical(parse_words(x for x in words if x not in methods), known))
    out, greedy = Path(options.out).expanduser(), options.score == "greedy"
    named = _name([pair for word in methods for pair in _folders_of(word, known)])
    if out.suffix.lower() not in (".png", ".pdf", ".svg"):
        raise InputError(f"out={out}: must end in .png, .pdf or .svg.")

    tasks = by_task([(name, load_runs(folder)) for name, folder in named])
    settings = {str(folder): read_record(folder)["settings"] for _, folder in named}
    if greedy:
        check_scored_alike(settings)
    print_comparison(tasks, greedy=greedy)
    print_eval_env(settings[str(named[0][1])] if greedy else {})
    panels = {task: best_in_colour(groups) for task, groups in tasks.items()}
    out.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(out, draw_curves(panels, out.suffix[1:].lower()))
    print(f"Saved in {out}")


def _folders_of(word: str, settings: list[str]) -> list[tuple[str, Path]]:
    """The folders that a word names, each with the name that it gives. A setting names none."""
    if "=" not in word or Path(word).expanduser().is_dir():
        return [("", Path(word).expanduser())]
    name, _, paths = word.partition("=")
    folders = [Path(path).expanduser() for path in paths.split(",") if path]
    is_method = name.lower() not in settings and any(map(Path.is_dir, folders))
    return [(name, folder) for folder in folders] if is_method else []


def _name(given: list[tuple[str, Path]]) -> list[tuple[str, Path]]:
    """A folder with no name goes by its own, or by its path where that is not enough."""
    if not given:
        raise InputError("compare needs one run folder or more. See --help.")
    if len({folder.resolve() for _, folder in given}) < len(given):
        raise InputError("compare was given the same folder twice.")
    own = [folder.resolve().name for name, folder in given if not name]
    distinct = len(set(own)) == len(own)
    return [(name or (x.resolve().name if distinct else str(x)), x) for name, x in given]
