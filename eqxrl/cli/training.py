"""The commands that train: one per agent, and `resume`."""

import dataclasses
import datetime
import re
import secrets
import shlex
import sys
from collections.abc import Iterator
from pathlib import Path

from eqxrl.agent import AbstractAgent, agent_name
from eqxrl.cli.arguments import entries_of, errors_about, parse_words, program
from eqxrl.cli.configure import CommandOptions, configure, known_settings, parse_given, read_options
from eqxrl.cli.devices import HostOptions, join, unused_gpu_notice, use_compilation_cache
from eqxrl.cli.gather import Values, canonical, from_file, gather, under_typed, upload_words
from eqxrl.errors import InputError, printable, printable_lines
from eqxrl.experiments import distributed
from eqxrl.experiments.request import OutputOptions, Request
from eqxrl.experiments.resume import in_stages
from eqxrl.experiments.run import Job
from eqxrl.report.formatting import counted
from eqxrl.report.tables import print_results
from eqxrl.results import Runs, config_labels
from eqxrl.settings import settings_of, values_of, without_brackets
from eqxrl.storage.checkpoints import START
from eqxrl.storage.extensions import EXTENSION, settle
from eqxrl.storage.loading import load_runs
from eqxrl.storage.locks import unused
from eqxrl.storage.records import (
    COMMITTED,
    EXTENDED_FROM,
    LENGTH,
    PLAN,
    SUMMARY,
    is_resumable,
    read_record,
)

_CHANGEABLE = [*settings_of(OutputOptions), *settings_of(HostOptions), "compilation_cache", LENGTH]
_CONFIRMABLE = ["env", "eval_env", "start_from"]  # they may be typed again, but not changed


def train_command(agent_class: type[AbstractAgent], words: list[str]) -> None:
    values = gather(agent_name(agent_class), known_settings(agent_class), parse_words(words))
    _train(agent_class, values)


def resume_command(agents: list[type[AbstractAgent]], words: list[str]) -> None:
    """Resume a run from its last checkpoint, retry failed configs, or extend a finished run.

    total_timesteps=N extends a run that finished with keep_state=true to N steps in all. Its
    curves, evaluations and snapshots are kept, and its final policy becomes a snapshot. A search's
    winner is extended too; if another config now wins, that config trains from the start.

    The settings below keep the folder's values unless you give new ones, and keep_state cannot be
    turned off again. The wandb_ settings and those for several machines are never read from the
    folder, so type them again.
    """
    if not words:
        raise InputError("resume needs a run folder. See --help.")
    folder = Path(words[0]).expanduser()
    record, changes = read_record(folder), _changes(words[1:])
    if record.get("extends") and folder.resolve().name == EXTENSION:  # it stands for its run
        folder = folder.resolve().parent
        record = read_record(folder)
    source = folder / (PLAN if is_resumable(folder) else SUMMARY)
    if any((folder / EXTENSION / name).exists() for name in (PLAN, SUMMARY)):
        record, source = read_record(folder / EXTENSION), folder / EXTENSION / PLAN
    if source.name == SUMMARY and LENGTH not in changes:
        if (folder / COMMITTED).exists():
            with unused(folder):
                settle(folder)
        print(printable(f"{folder} had finished, so nothing was trained."), file=sys.stderr)
        return _report(load_runs(folder), folder)

    settings = record["settings"]
    agent_class = _agent_of(folder, settings, agents)
    read_options(OutputOptions, changes)  # so that a fault in them is not put down to the plan
    if LENGTH in changes:
        changes |= parse_given(agent_class, {LENGTH: changes[LENGTH]})
    if (folder / START).exists():  # which is read in place of that path
        changes = {"start_from": settings.get("start_from")} | changes
    with errors_about(source):
        stored = entries_of(settings | record.get("output", {}))
        values = from_file(settings["agent"], known_settings(agent_class), stored)
        values = under_typed(values, changes, of_a_run=True)
    own = {"out": str(folder), "resume": True, "recipe": None, EXTENDED_FROM: []}
    return _train(agent_class, values | own, None if LENGTH in changes else source)


def _agent_of(
    folder: Path, settings: Values, agents: list[type[AbstractAgent]]
) -> type[AbstractAgent]:
    """The class that the run trains, if this program can build it from those settings."""
    agent_class = next((x for x in agents if agent_name(x) == settings["agent"]), None)
    if agent_class is None:
        raise InputError(
            f"{folder} trains the agent {settings['agent']}, which this program does not have. "
            "Run `resume` with the script that began it."
        )
    if labels := re.findall(r"'(<[^']*>)'", repr(settings)):
        raise InputError(
            f"{folder} uses {without_brackets(labels[0])}, which only Python can supply. Call "
            "eqxrl.run as before, with resume=True."
        )
    return agent_class


def _changes(words: list[str]) -> Values:
    try:
        return canonical(parse_words(words), [*_CHANGEABLE, *_CONFIRMABLE])
    except InputError as error:
        raise InputError(
            f"A resume cannot change a setting that affects results. {error}"
        ) from None


def _train(agent_class: type[AbstractAgent], values: Values, source: Path | None = None) -> None:
    """`source` is the file that the values were stored in, if they were."""
    uses_cache = read_options(CommandOptions, values).compilation_cache
    with errors_about(source):
        devices_per_run = read_options(OutputOptions, values).devices_per_run
    join(read_options(HostOptions, values), devices_per_run)
    with errors_about(source):
        request = configure(agent_class, values)
    if request.resume and not request.out:
        raise InputError("resume=true needs out, the folder of the run.")
    if notice := unused_gpu_notice():
        print(notice, file=sys.stderr)
    use_compilation_cache(uses_cache)
    out = request.out or Path(distributed.lead_does(lambda: _new_folder(request.agent)))
    first, *later = in_stages(dataclasses.replace(request, out=out), values.get(EXTENDED_FROM, []))
    if later and distributed.is_lead():
        print(f"This run was extended, so it trains in {len(later) + 1} stages.", file=sys.stderr)
    runs, out = _run(first)
    for stage in later:
        runs, out = _run(dataclasses.replace(stage, out=out))
    _report(runs, out)


def _run(request: Request) -> tuple[Runs, Path]:
    """With the folder that has the results."""
    job = Job(request)
    out = request.out
    assert out
    try:
        runs = job.run()
    except (KeyboardInterrupt, OSError) as error:
        if not any((out / part / PLAN).exists() for part in ("", EXTENSION)):
            raise
        command = f"{program()} resume {shlex.quote(str(out))}"
        command = f"{command} {upload_words(values_of(request.output))}".strip()
        advice = f"To resume from the last checkpoint: {command}"
        if isinstance(error, OSError):
            raise OSError(f"{error}. {advice}") from None
        raise KeyboardInterrupt(advice) from None
    return runs, job.out or out


def _new_folder(agent: AbstractAgent) -> str:
    """The random part keeps apart commands that start in the same second."""
    time = f"{datetime.datetime.now():%Y%m%d-%H%M%S}"
    name = f"{agent_name(type(agent))}-{agent.env.name}-{time}-{secrets.token_hex(2)}"
    return str(Path("runs", re.sub(r"[^\w.-]", "_", name)))


def _report(runs: Runs, out: Path) -> None:
    """Print the results. If any run failed, say why and exit with status 1."""
    failures = [*_failures(runs, "config"), *_failures(runs.winner, "winning config")]
    if distributed.is_lead():
        print_results(f"{runs.agent.upper()} on {runs[0, 0].settings['env']}", runs)
        print(printable(f"Saved in {out}"), flush=True)
        for failure in failures:
            print(printable_lines(f"error: {failure}"), file=sys.stderr)
        if is_resumable(out):
            print(
                "Train a failed config alone to see its traceback. To try it again: resume "
                f"{printable(shlex.quote(str(out)))}",
                file=sys.stderr,
            )
    if failures:
        raise SystemExit(1)


def _failures(runs: Runs | None, noun: str) -> Iterator[str]:
    if runs is None:
        return
    for config, label in enumerate(config_labels(runs.configs)):
        if failed := [run for run in runs[config, :] if run.status == "failed"]:
            name = f"{noun} {config} {label}".strip()
            yield f"{name} failed in {counted(len(failed), 'seed')}: {failed[0].error}"
