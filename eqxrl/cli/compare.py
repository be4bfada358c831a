"""The `compare` command."""

from pathlib import Path
from typing import Literal

from eqxrl.agent import AbstractAgent
from eqxrl.cli.arguments import parse_words
from eqxrl.cli.gather import canonical
from eqxrl.errors import InputError
from eqxrl.report.comparison import by_task, check_scored_alike, print_comparison
from eqxrl.settings import setting, settings_of
from eqxrl.storage.files import write_atomically
from eqxrl.storage.run_folder import load_runs, read_record
from eqxrl.training.options import AbstractOptions


class Options(AbstractOptions):
    out: str = setting("compare.png", "The figure: a PNG, PDF or SVG file.")
    score: Literal["greedy", "training"] = setting(
        "greedy", "Compare the final policies' returns, or those of the last tenth of training."
    )


def compare_command(_: list[type[AbstractAgent]], words: list[str]) -> None:
    """Compare run folders and their configs, with intervals, and draw their curves.

    The first is the baseline. A search is represented by its winner's fresh seeds.
    """
    from eqxrl.report.plots import draw_curves

    paths = [x for x in words if "=" not in x or Path(x).expanduser().is_dir()]
    typed = parse_words(word for word in words if word not in paths)
    options = Options(**canonical(typed, list(settings_of(Options))))
    out, folders = Path(options.out).expanduser(), [Path(path).expanduser() for path in paths]
    if not folders:
        raise InputError("compare needs one run folder or more. See --help.")
    if len({folder.resolve() for folder in folders}) < len(folders):
        raise InputError("compare was given the same folder twice.")
    if out.suffix.lower() not in (".png", ".pdf", ".svg"):
        raise InputError(f"out={out}: must end in .png, .pdf or .svg.")

    names = [folder.resolve().name for folder in folders]
    named = dict(zip(names if len(set(names)) == len(names) else paths, folders, strict=True))
    tasks = by_task({name: load_runs(folder) for name, folder in named.items()})
    if options.score == "greedy":
        check_scored_alike({name: read_record(x)["settings"] for name, x in named.items()})
    print_comparison(tasks, greedy=options.score == "greedy")
    out.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(out, draw_curves(tasks, out.suffix[1:].lower()))
    print(f"Saved in {out}")
