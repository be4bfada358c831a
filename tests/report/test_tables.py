"""A table is fit for a paper, and a label stays text in every kind."""

import contextlib
import csv
import dataclasses
import html
import io
import re
import shutil
import subprocess

import markdown
import pandas
import pytest

import eqxrl
from eqxrl.report.formatting import even_format, for_latex
from tests.made_up_runs import changed, made_up

LABELS = ["a_b 50% #1 $x$ & {y}", "[z] *s* ~^\\cmd <b>|`c`", "=1+1", "@at;-2", "Q(λ) --x"]


@pytest.fixture(scope="module")
def labelled():
    return eqxrl.compare({x: made_up([[at - 1.5, 3e-5]]) for at, x in enumerate(LABELS)})


def rows_of(path, methods, **options):
    eqxrl.compare(methods, **options).save(path)
    return path.read_text(encoding="utf-8").splitlines()


@pytest.mark.parametrize(
    ("values", "texts"),
    [
        ([2584.6, 269.94], "2585 270"),
        ([9.754, 11.36, -0.001], "9.75 11.36 0.00"),
        ([1, 0.07881], "1.000 0.079"),
        ([500, 499.5], "500.0 499.5"),
        ([500, 0], "500 0"),
        ([-1e6, 0.52, 0.71], "-1000000.0 0.5 0.7"),
        ([3e-5, 0], "3.00e-05 0.00e+00"),
    ],
)
def test_numbers_get_the_same_decimals(values, texts):
    assert [format(value, even_format(values)) for value in values] == texts.split()


def test_the_best_is_bold_and_two_seeds_have_a_spread(tmp_path):
    methods = {
        "a": made_up({"Pong": [1, 2, 3], "Maze": [7, 7, 7]}),
        "b": made_up({"Pong": [9.5, 10.5], "Maze": [7, 7]}),
    }
    reference = {"Pong": (0, 10), "Maze": (0, 7)}
    assert rows_of(tmp_path / "a.md", methods, reference=reference)[2:7] == [
        "| Pong | 2.00 ± 1.00 | **10.00** ± 0.71 |",
        "| Maze | 7 ± 0 | 7 ± 0 |",
        "| normalised IQM | 0.62 ± 0.05 | **1.00** ± 0.04 |",
        "| optimality gap | 0.40 ± 0.05 | **0.01** ± 0.02 |",
        "| P(better than a) |  | 0.75 |",
    ]
    lower = rows_of(tmp_path / "a.tex", methods, better="lower")
    assert r"Pong & $\mathbf{2.00} \pm 1.00$ & $10.00 \pm 0.71$ \\" in lower
    assert list(eqxrl.compare(methods).to_frame()["std"][:2]) == pytest.approx([1, 0.5**0.5])


def test_one_lucky_seed_among_diverged_ones_is_not_the_best(tmp_path):
    def diverge(run):
        return dataclasses.replace(run, status="diverged") if run.seed else None

    methods = {"a": made_up([[1]]), "lucky": changed(made_up([[9] * 3]), diverge)}
    assert rows_of(tmp_path / "a.md", methods)[2] == "| Toy | **1** | 9 (2 diverged) |"


def test_a_spread_is_printed_where_the_output_takes_only_ascii():
    with contextlib.redirect_stdout(io.TextIOWrapper(io.BytesIO(), "ascii")) as out:
        eqxrl.compare(made_up([[1, 2, 3]])).print()
    out.seek(0)
    assert "2 +/- 1" in out.read()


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
        r"Toy & $-2$ [$-2$, $-2$] & $\mathbf{0}$ \\",
        r"P(better than a\_b) &  & $1.00$ \\",
    ]
    assert r"Toy & $3.00\times10^{-5}$ \\" in rows_of(tmp_path / "a.tex", made_up([[3e-5]]))


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs a TeX engine")
def test_the_latex_compiles(labelled, tmp_path):
    labelled.save(tmp_path / "table.tex")
    document = r"\documentclass{article}\begin{document}\input{table}\end{document}"
    (tmp_path / "paper.tex").write_text(document)
    command = ["pdflatex", "-halt-on-error", "-interaction=nonstopmode", "paper"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout
