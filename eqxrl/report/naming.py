"""What `compare` is given, under which names, and the names that it is told to print instead."""

import dataclasses
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from eqxrl.errors import InputError, unknown_name
from eqxrl.ranking import task_of
from eqxrl.report.methods import ByTask
from eqxrl.results import COPIED, Run, Runs
from eqxrl.storage.loading import load_runs

Source = Runs | Run | Sequence[Run] | str | os.PathLike[str]
Sources = Source | Sequence[Source]
Named = list[tuple[str, Runs | Path]]


def name_sources(methods: Sources | Mapping[str, Sources]) -> Named:
    """Each folder or `Runs` with the name that it was given, if any."""
    by_name = methods if isinstance(methods, Mapping) else {"": methods}
    named: Named = []
    for name, given in by_name.items():
        if not (sources := list(_flattened(given))) and name:
            raise InputError(f"compare was given no runs for {name}.")
        parts = parts_of([x for x in sources if isinstance(x, Run)], is_named=bool(name))
        for source in sources:
            if isinstance(source, Run):  # a part goes where its first run was
                named += [(str(name), parts[source])] if source in parts else []
            elif isinstance(source, Runs):
                named.append((str(name), source))
            elif isinstance(source, str | os.PathLike):
                named.append((str(name), Path(source).expanduser()))
            else:
                raise InputError(f"compare takes run folders and Runs, not {source!r:.60}.")
    return named


def _flattened(given: Any) -> Iterator[Any]:
    if isinstance(given, list | tuple | Iterator):
        for each in given:
            yield from _flattened(each)
    else:
        yield given


def parts_of(runs: list[Run], *, is_named: bool) -> dict[Run, Runs]:
    """Single runs as a `Runs` for each agent, under the first of its runs."""
    by_agent: dict[str, dict[int, list[Run]]] = {}
    for run in runs:
        agent, config = run._labels or ("runs", None)
        by_agent.setdefault(agent, {}).setdefault(id(config), []).append(run)
    parts = {}
    for agent, by_config in by_agent.items():
        rows = list(by_config.values())
        configs = [row[0]._labels[1] if row[0]._labels else {} for row in rows]
        if is_named and len({task_of(row[0]) for row in rows}) == len(rows):
            configs = [{} for _ in rows]  # with one config on each task, it is one method
        parts[rows[0][0]] = Runs(agent, configs, list(_renumbered(rows)))
    return parts


def _renumbered(rows: list[list[Run]]) -> Iterator[Run]:
    for config, row in enumerate(rows):
        if len({run.seed for run in row}) < len(row):
            raise InputError("compare was given the same run twice.")
        for run in row:  # a part of a population is compared member by member
            metrics = {name: curve for name, curve in run.metrics.items() if name != COPIED}
            yield dataclasses.replace(run, config=config, metrics=metrics)


def with_names(given: Named) -> Named:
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


def load(source: Runs | Path) -> Runs:
    return source if isinstance(source, Runs) else load_runs(source)


def renamer(names: Mapping[str, str], tasks: ByTask) -> Callable[[str], str]:
    """A function that replaces whole words of a label, the longest match first."""
    is_mapping = isinstance(names, Mapping)
    if not is_mapping or not all(isinstance(x, str) for pair in names.items() for x in pair):
        raise InputError(f"rename={names!r:.60}: must be a dict from old names to new ones.")
    labels = [*(method for methods in tasks.values() for method in methods), *tasks]
    for old in names:
        if not any(f" {old} " in f" {label} " for label in labels):
            raise unknown_name("label to rename", old, labels)
    if not names:
        return str
    choices = "|".join(map(re.escape, sorted(names, key=len, reverse=True)))
    words = re.compile(rf"(?<!\S)({choices})(?!\S)")
    return lambda label: " ".join(words.sub(lambda found: names[found[0]], label).split())


def renamed(tasks: ByTask, rename: Callable[[str], str]) -> ByTask:
    """Two methods or two tasks may come to share a name, but no two groups of seeds both."""
    found: ByTask = {}
    for task, methods in tasks.items():
        for method, runs in methods.items():
            if not (rename(task) and rename(method)):
                raise InputError(f"rename: leaves {method} on {task} without a name.")
            taken = found.setdefault(rename(task), {})
            if taken.setdefault(rename(method), runs) is not runs:
                raise InputError(
                    f"rename: gives two methods on {rename(task)} the name {rename(method)}."
                )
    return found
