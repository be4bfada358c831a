"""Control characters in a label do not reach the terminal."""

import dataclasses
import logging
import xml.etree.ElementTree

import pytest

import eqxrl
from eqxrl.errors import printable
from tests.made_up_runs import changed, made_up

SLY = "a\x1b]0;title\x07\x9b2J\r\u202eb"
SHOWN = r"a\x1b]0;title\x07\x9b2J\r\u202eb"


def is_plain(text):
    return text.replace("\n", "").isprintable()


def test_only_controls_are_spelt_out():
    assert printable(f"{SLY}\n") == SHOWN + r"\n"
    assert printable("Q(λ) 強化\u00a0é") == "Q(λ) 強化\u00a0é"


def test_a_comparison_shows_them_wherever_they_are(capsys, tmp_path):
    def spoil(run):
        return dataclasses.replace(run, recipe=SLY, eval_env=SLY, eval_mishaps={"cut": 1})

    configs = [{"env": SLY, "kind": SLY}, {"env": SLY, "kind": "other"}, {"env": "Maze", "kind": 1}]
    comparison = eqxrl.compare({SLY: changed(made_up([[1], [2], [3]], configs), spoil)})
    comparison.print()
    out = capsys.readouterr().out
    assert (is_plain(out), f"{SHOWN} kind={SHOWN}" in out) == (True, True)
    for name in ("a.md", "a.tex", "a.csv", "a.svg"):
        comparison.save(tmp_path / name)
        assert is_plain((tmp_path / name).read_text(encoding="utf-8-sig"))
    comparison.save(tmp_path / "b.svg", plot="settings")
    assert xml.etree.ElementTree.parse(tmp_path / "b.svg").getroot().tag.endswith("svg")


def test_errors_and_warnings_show_them(caplog):
    with pytest.raises(eqxrl.InputError) as raised:
        eqxrl.compare(made_up({SLY: [1]}), reference={"Maze": (0, 1)})
    assert f"no reference scores for {SHOWN}." in str(raised.value)
    logging.getLogger("eqxrl").warning("%s\n100%%", SLY)
    assert caplog.messages == [f"{SHOWN}\n100%"]
