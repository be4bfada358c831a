"""A label stays text in every kind of table."""

import csv
import html
import re
import shutil
import subprocess

import markdown
import pandas
import pytest

import eqxrl
from eqxrl.report.formatting import for_latex
from tests.made_up_runs import made_up

LABELS = ["a_b 50% #1 $x$ & {y}", "[z] *s* ~^\\cmd <b>|`c`", "=1+1", "@at;-2", "Q(λ) --x"]


@pytest.fixture(scope="module")
def labelled():
    return eqxrl.compare({x: made_up([[at - 1.5, 3e-5]]) for at, x in enumerate(LABELS)})


def test_labels_stay_text_in_csv(labelled, tmp_path):
    labelled.save(tmp_path / "a.csv")
    table = pandas.read_csv(tmp_path / "a.csv")
    assert list(table.method[:5]) == [*LABELS[:2], "'=1+1", "'@at;-2", LABELS[4]]
    assert list(table.value) == pytest.approx(list(labelled.to_frame().value), rel=1e-12)
    lines = (tmp_path / "a.csv").read_text(encoding="utf-8").splitlines()
    cells = [cell for row in csv.reader(lines, delimiter=";") for cell in row]
    assert not [cell for cell in cells if cell.startswith(("=", "+", "-", "@"))]


def test_labels_stay_text_in_markdown(labelled, tmp_path):
    labelled.save(tmp_path / "a.md")
    page = markdown.markdown((tmp_path / "a.md").read_text(encoding="utf-8"), extensions=["tables"])
    cells = re.findall(r"<tr>\n<td>([^<]*)</td>", page)
    assert list(map(html.unescape, cells)) == LABELS


def test_labels_stay_text_in_latex(tmp_path):
    assert for_latex(LABELS[0]) == r"a\_b 50\% \#1 \$x\$ \& \{y\}"
    assert (
        for_latex("[λ]\n\\Σ^--")
        == r"{[}$\lambda${]} \textbackslash{}$\Sigma$\textasciicircum{}-{}-"
    )
    methods = {"a_b": made_up([[-2] * 5]), "5%": made_up([[3e-5]])}
    eqxrl.compare(methods).save(tmp_path / "a.tex")
    rows = [x for x in (tmp_path / "a.tex").read_text().splitlines() if x.endswith(r"\\")]
    assert rows == [
        r" & a\_b & 5\% \\",
        r"Toy & $-2$ [$-2$, $-2$] & $3\times10^{-5}$ \\",
        r"P(better than a\_b) &  & $1.00$ \\",
    ]


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs a TeX engine")
def test_the_latex_compiles(labelled, tmp_path):
    labelled.save(tmp_path / "table.tex")
    document = r"\documentclass{article}\begin{document}\input{table}\end{document}"
    (tmp_path / "paper.tex").write_text(document)
    command = ["pdflatex", "-halt-on-error", "-interaction=nonstopmode", "paper"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout
