"""The `compare` command."""

import re
from pathlib import Path

from eqxrl.agent import AbstractAgent
from eqxrl.cli.arguments import parse_words
from eqxrl.cli.gather import canonical
from eqxrl.envs.params import ENV_PARAMS
from eqxrl.errors import InputError, match_name, printable
from eqxrl.report.compare import Comparison, FigureOptions, MeasureOptions, check_destination
from eqxrl.report.naming import parts_of
from eqxrl.results import Runs, end_values, setting_of
from eqxrl.settings import ANNEAL, Pairs, setting, settings_of, show, split_commas, without_brackets
from eqxrl.storage.loading import load_runs


class Options(FigureOptions, MeasureOptions):
    reference: str | None = setting(
        None,
        "CSV, YAML or JSON file with a poor and a good score for each env. Scores are normalised "
        "so that these are 0 and 1.",
    )
    rename: str | None = setting(
        None,
        "OLD:NEW replaces OLD in the labels of methods and envs, as in rename=Pong-misc:Pong. It "
        "may be given several times.",
    )
    out: str = setting(
        "compare.png",
        "File to write: .png, .pdf or .svg for a figure, or .tex, .csv or .md for a table.",
    )


def compare_command(_: list[type[AbstractAgent]], words: list[str]) -> None:
    """Compare run folders, with confidence intervals, and write a figure or a table.

    The first folder is the baseline. NAME=FOLDER,FOLDER treats several folders as one method, such
    as a folder for each env. FOLDER:lr=1e-3 takes only the configs with that value. For a search,
    the score is that of the best config, retrained on new seeds.
    """
    known = list(settings_of(Options))
    methods = {word: found for word in words if (found := _folders_of(word, known))}
    pairs = parse_words(word for word in words if word not in methods)
    new_names = dict(_old_and_new(value) for key, value in pairs if key.lower() == "rename")
    options = Options(**canonical([x for x in pairs if x[0].lower() != "rename"], known))
    out = Path(options.out).expanduser()
    check_destination(out, options)
    sources = [_source(*folder) for word in words for folder in methods.get(word, ())]
    comparison = Comparison(sources, options, options.reference, new_names)
    comparison.print()
    comparison.save(out, plot=options.plot, width=options.width)
    print(printable(f"Saved in {out}"))


def _folders_of(word: str, settings: list[str]) -> list[tuple[str, str]]:
    """The folders that a word names, each with the name that it gives. A setting names none."""
    if "=" not in word or _split(word)[0].is_dir():
        return [("", word)]
    name, _, paths = word.partition("=")
    folders = [path for path in split_commas(paths) if path]
    is_method = name.lower() not in settings and any(_split(x)[0].is_dir() for x in folders)
    return [(name, folder) for folder in folders] if is_method else []


def _split(text: str) -> tuple[Path, list[str]]:
    """A folder, and each `SETTING=VALUE` that follows it after a colon."""
    path, *wanted = [text] if Path(text).is_dir() else re.split(r":(?=[\w.]+=)", text)
    return Path(path).expanduser(), wanted


def _source(name: str, text: str) -> tuple[str, Runs | Path]:
    folder, wanted = _split(text)
    if not wanted:
        return name, folder
    name = name or " ".join([folder.resolve().name, *wanted])
    runs, pairs = load_runs(folder), parse_words(wanted)
    part = _part(runs, pairs, text)
    # To choose an env is to choose no trial, so a search is still represented by its winner.
    of_task = all(_is_of_task(key.lower(), runs) for key, _ in pairs)
    if of_task and runs.winner and not runs.eval_env:
        part.winner = _part(runs.winner, pairs, text)
    return name, part


def _is_of_task(name: str, runs: Runs) -> bool:
    """Where an annealed parameter starts is part of a method."""
    annealed = {key.lower() for run in runs[:, 0] for key in end_values(run.settings)}
    return name == "env" or (name.startswith(ENV_PARAMS) and name not in annealed)


def _part(whole: Runs, pairs: Pairs, text: str) -> Runs:
    runs = list(whole)
    for name, value in pairs:
        key = match_name("setting", name, _setting_names(whole))
        values = [without_brackets(show(setting_of(run, key))) for run in runs]
        runs = [run for run, own in zip(runs, values, strict=True) if _is_same(own, value)]
        if not runs:
            found = ", ".join(dict.fromkeys(values))
            raise InputError(f"{text}: no config has {key}={value}. They have {found:.200}.")
    [part] = parts_of(runs, is_named=True).values()
    return part


def _setting_names(runs: Runs) -> list[str]:
    names = []
    for run in runs[:, 0]:
        names += run.settings
        names += [ENV_PARAMS + name for name in run.settings["env_params"]]
        names += [ANNEAL + name for name in end_values(run.settings)]
    return list(dict.fromkeys(names))


def _is_same(one: str, other: str) -> bool:
    try:
        return float(one) == float(other)
    except ValueError:
        return one.lower() == other.lower().replace(" ", "")


def _old_and_new(text: str) -> tuple[str, str]:
    old, colon, new = text.partition(":")
    if not colon:
        raise InputError(f"rename={text}: must be OLD:NEW, as in rename=Pong-misc:Pong.")
    return old, new
