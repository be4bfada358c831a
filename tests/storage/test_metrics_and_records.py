"""A run folder's text files, once a person or a spreadsheet has been at them."""

import copy
import csv
import json
import re
import shutil

import numpy as np
import pytest

import eqxrl
from eqxrl.report.methods import by_task
from eqxrl.report.tables import print_groups
from tests.helpers import ROOT, SMALL_AGENTS, assert_identical
from tests.toy_envs import Match

FORMAT_1 = ROOT / "tests/fixtures/format-1"


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    agent = SMALL_AGENTS["dqn"](Match(), total_timesteps=4000)
    eqxrl.run(agent, seeds=2, out=folder, block_width=1, log_points=7)
    return folder


@pytest.fixture(params=[1, 2], ids=["format-1", "present"])
def folder(request, tmp_path):
    source = FORMAT_1 / "finished" if request.param == 1 else request.getfixturevalue("trained")
    return shutil.copytree(source, tmp_path / "run")


def save_again(folder, change=list, *, encoding="utf-8", **dialect):
    path = folder / "metrics.csv"
    rows = change(list(csv.reader(path.read_text().splitlines())))
    with path.open("w", encoding=encoding, newline="") as file:
        csv.writer(file, **dialect).writerows(rows)


def cells(change, columns=slice(None)):
    def apply(rows):
        for row in rows[1:]:
            row[columns] = [cell and change(cell) for cell in row[columns]]
        return rows

    return apply


def curves(folder):
    return [(run.steps, run.metrics) for run in eqxrl.load_runs(folder)]


HARMLESS = {
    "semicolons": {"change": cells(lambda x: x.replace(".", ",")), "delimiter": ";"},
    "quoted decimal commas": {"change": cells(lambda x: x.replace(".", ","))},
    "unicode text": {"encoding": "utf-16", "delimiter": "\t"},
    "byte-order mark": {"encoding": "utf-8-sig", "quoting": csv.QUOTE_ALL},
    "sorted rows": {"change": lambda rows: [rows[0], *sorted(rows[1:], key=lambda x: x[4])]},
    "reversed columns": {"change": lambda rows: [row[::-1] for row in rows]},
    "exponents": {"change": cells(lambda x: f"{float(x):.9E}")},
    "a title": {"change": lambda rows: [["My run", ""], [], *rows, ["", ""]]},
    "ragged ends": {
        "change": lambda rows: [x + [""] * ((at + 1) % 3) for at, x in enumerate(rows)]
    },
    "numbered rows": {"change": lambda rows: [[at or "", *x] for at, x in enumerate(rows)]},
}


@pytest.mark.parametrize("form", HARMLESS.values(), ids=HARMLESS)
def test_the_same_numbers_in_another_form_give_the_same_curves(folder, form):
    before = curves(folder)
    save_again(folder, **form)
    assert_identical(curves(folder), before)
    assert before[0][1]["episodes"].dtype == np.int64


HARMFUL = {
    r"has \d rows, where summary.json calls for": lambda rows: [rows[0], *rows[2:]],
    r"has \d rows, where": lambda rows: (
        rows[:1] + rows[2:3] + rows[4:]
    ),  # evenly spaced in format 1
    r"has step \d+ in more than one row": lambda rows: [*rows, rows[2]],
    "in more than one row": lambda rows: [rows[0], rows[2], *rows[2:]],
    "seed 99, which summary.json does not list": lambda x: [*x, ["0", "99", *x[1][2:]]],
    "steps may have been rounded": cells(lambda x: f"{int(x):.0E}", slice(2, 3)),
    "under step, which may have a thousands": cells(lambda x: f"{int(x):,}", slice(2, 3)),
    "line 2 has '#NAME.' under episode_return": cells(lambda _: "#NAME?", slice(4, 5)),
    "line 3 has 4 fields": lambda rows: [*rows[:2], rows[2][:4]],
    r"line 3 has \d+ fields, and": lambda rows: [*rows[:2], [*rows[2], "1"]],
    "two columns named step": lambda rows: [[*row, row[2]] for row in rows],
    "config 0, seed 0 lacks step": lambda rows: rows[:1],
    "lacks the columns step": lambda rows: [row[:2] + row[3:] for row in rows],
}


@pytest.mark.parametrize(("message", "change"), HARMFUL.items(), ids=range(len(HARMFUL)))
def test_curves_that_are_not_whole_are_refused_with_the_cause(folder, message, change):
    save_again(folder, change)
    with pytest.raises(eqxrl.InputError, match=f"metrics.csv is damaged: .*{message}"):
        eqxrl.load_runs(folder)


def test_rounded_digits_are_refused_or_without_checksums_warned_of(folder, caplog):
    eqxrl.load_runs(folder)
    assert not caplog.text
    save_again(folder, cells(lambda x: f"{float(x):.3g}", slice(4, None)))
    summary = json.loads((folder / "summary.json").read_text())
    if summary.pop("metrics_checksums", None):
        with pytest.raises(eqxrl.InputError, match=r"values of .*loss.* rounded their digits"):
            eqxrl.load_runs(folder)
        (folder / "summary.json").write_text(json.dumps(summary))
    eqxrl.load_runs(folder)
    assert "may have rounded its digits" in caplog.text


def places(data, path=()):
    """The path of every value, taking only the first entry of a list."""
    entries = data if isinstance(data, dict) else dict(enumerate(data[:1]))
    for key, value in entries.items():
        yield (*path, key)
        if isinstance(value, dict | list):
            yield from places(value, (*path, key))


def with_wrong_types(record):
    for path in places(record):
        for wrong in ("high", [[]], {"a": 1}, None, -1.5, True):
            parent = changed = copy.deepcopy(record)
            for key in path[:-1]:
                parent = parent[key]
            if type(parent[path[-1]]) is not type(wrong):
                parent[path[-1]] = wrong
                yield path, changed


def test_no_wrong_type_in_a_summary_gets_as_far_as_a_traceback(folder):
    file, refused = folder / "summary.json", {}
    for path, summary in with_wrong_types(json.loads(file.read_text())):
        file.write_text(json.dumps(summary))
        try:
            tasks = by_task([("a", eqxrl.load_runs(folder))])
        except eqxrl.InputError as error:
            refused[path] = str(error)
        else:
            if path[0] == "runs" and len(path) == 3:
                for task, methods in tasks.items():
                    print_groups(task, list(methods.items()))
    assert all("summary.json" in message for message in refused.values())
    assert re.search(r"got `bool`.*runs\[0\].eval_return", refused["runs", 0, "eval_return"])
    assert {("runs", 0, "settings", "env"), ("configs", 0), ("winner",)} <= set(refused)


@pytest.mark.parametrize(
    "change",
    [
        {"eval_return": np.nan},
        {"eval_return": "inf"},
        {"steps": 0},
        {"steps": 2**63},
        {"snapshots": {"../1": ""}},
        {"status": "\ud800"},
        {"policy": "policies/a\n"},
    ],
    ids=ascii,
)
def test_an_impossible_value_in_a_summary_is_refused(folder, change):
    summary = json.loads((folder / "summary.json").read_text())
    summary["runs"][0] |= change
    (folder / "summary.json").write_text(json.dumps(summary))
    with pytest.raises(eqxrl.InputError, match=r"summary\.json is damaged"):
        eqxrl.load_runs(folder)


@pytest.mark.parametrize(
    "change",
    [
        {"id": 7},
        {"versions": []},
        {"devices": [{}]},
        {"block_widths": 1},
        {"output": "none"},
        {"output": {"tensorboard": 3}},
        {"recipe": ["a", "b"]},
        {"settings": {"agent": 1}},
        {"settings": {"agent": "ppo", "log_points": 8, "lr": "high"}},
    ],
    ids=str,
)
def test_a_wrong_type_in_a_plan_is_named(change, command, tmp_path):
    file = shutil.copytree(FORMAT_1 / "unfinished/ppo", tmp_path / "run") / "checkpoint/plan.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | change))
    status, _, err = command(f"resume {tmp_path / 'run'}")
    assert (status, "plan.json" in err) == (2, True)
