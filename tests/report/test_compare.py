"""`compare` in Python: its scores, its references, its tables, and runs as a frame."""

import csv
import dataclasses
import html
import re
import shutil
import subprocess

import markdown
import numpy as np
import pandas
import pytest

import eqxrl
from eqxrl.ranking import rank
from eqxrl.report.findings import IQM
from eqxrl.report.formatting import for_latex
from eqxrl.report.references import read_references
from eqxrl.report.table_files import check_output
from eqxrl.report.tables import print_results
from tests.helpers import ROOT
from tests.made_up_runs import POINTS, changed, made_up, stopped

SLOW = made_up({"Pong": [-30, 0], "Maze": [10, 30]})
FAST = made_up({"Pong": [10, 50], "Maze": [50, 90]})
REFERENCE = {"Pong": (-20, 20), "Maze": (0, 100)}
LABELS = ["a_b 50% #1 $x$ & {y}", "[z] *s* ~^\\cmd <b>|`c`", "=1+1", "@at;-2", "Q(λ) --x"]


def figures(comparison):
    rows = comparison.to_frame().itertuples()
    return {(row.method, row.env or row.statistic): row.value for row in rows}


def test_references_give_the_scale_of_the_gap_and_the_profile():
    found = figures(eqxrl.compare({"slow": SLOW, "fast": FAST}, reference=REFERENCE))
    # Normalised, slow has -0.25, 0.5, 0.1 and 0.3, and fast has 0.75, 1.75, 0.5 and 0.9.
    assert found["slow", "Pong"] == -15
    assert found["slow", "normalised IQM"] == pytest.approx(0.2)
    assert found["slow", "optimality gap"] == pytest.approx((1.25 + 0.5 + 0.9 + 0.7) / 4)
    assert found["fast", "optimality gap"] == pytest.approx((0.25 + 0 + 0.5 + 0.1) / 4)
    shares = [found["fast", f"share of runs above {x}"] for x in (0, 0.25, 0.5, 0.75, 1)]
    assert shares == [1, 1, 0.75, 0.5, 0.25]
    assert found["fast", "P(better than slow)"] == 1


def test_a_lost_seed_beats_no_seed_that_is_below_the_poor_reference():
    lost = made_up({"Pong": [50, 50], "Maze": [50, 50]}, status="diverged")
    found = figures(eqxrl.compare({"slow": SLOW, "lost": lost}, reference=REFERENCE))
    assert found["lost", "optimality gap"] == (1.25 + 1) / 2
    assert np.isnan(found["lost", "Pong"])


def test_any_metric_is_compared_in_either_direction(capsys):
    methods = {"slow": made_up([[1, 1]]), "fast": made_up([[3, 3]])}
    comparison = eqxrl.compare(methods, metric="Loss", better="lower", reference={"Toy": (1, 0)})
    assert comparison.scores == {"slow": {"Toy": [0.5, 0.5]}, "fast": {"Toy": [0.25, 0.25]}}
    assert figures(comparison)["fast", "normalised IQM"] == 0.75
    assert figures(comparison)["fast", "P(better than slow)"] == 1
    assert figures(eqxrl.compare(methods, metric="loss"))["fast", "P(better than slow)"] == 0
    comparison.print()
    assert re.search(r"loss, last tenth\n.*\nslow +2 +2,000 +0.5", capsys.readouterr().out)


def test_bad_input_is_named():
    def without_loss(run):
        return dataclasses.replace(run, metrics=run.metrics | {"loss": np.full(POINTS, np.nan)})

    for methods, options, phrase in [
        ([], {}, "one run folder or more"),
        ([SLOW, SLOW], {}, "twice"),
        (SLOW[0, 0], {}, "takes run folders and Runs"),
        (SLOW, {"metric": "los"}, "Did you mean 'loss'"),
        (SLOW, {"metric": "eval_return"}, "without eval_points"),
        ({"a": SLOW, "b": changed(FAST, without_loss)}, {"metric": "loss"}, "b did not log it"),
        (SLOW, {"better": "up"}, "better=up"),
        (SLOW, {"reference": {"Pong": (0, 1)}}, "no reference scores for Maze"),
        (SLOW, {"reference": REFERENCE | {"Maze": (1, 0)}}, "use better=lower"),
        (SLOW, {"reference": REFERENCE | {"Maze": (1, 1)}}, "finite and different"),
        (SLOW, {"reference": REFERENCE | {"Maze": "12"}}, "Maze needs two numbers"),
    ]:
        with pytest.raises(eqxrl.InputError, match=phrase):
            eqxrl.compare(methods, **options)


def test_a_task_s_own_reference_comes_before_its_env_s():
    configs = [{"env": "suite/Toy", "env_params.size": size} for size in (1, 2)]
    reference = {"toy": (0, 10), "suite/Toy size=2": {"random": 0, "human": 20}}
    comparison = eqxrl.compare(made_up([[5], [5]], configs), reference=reference)
    assert figures(comparison)["ppo", "normalised IQM"] == (0.5 + 0.25) / 2


SAVED = {
    "plain.csv": b"env,poor,good\nPong,-20.5,1500\nMs. Maze,0,1e-3\n",
    "german.csv": "\ufeffGame;Random;Human\r\nPong;-20,5;1500\r\nMs. Maze;0;0,001\r\n;;".encode(),
    "quoted.csv": b'"task","min","max"\n"Pong","-20,5","1500"\n"Ms. Maze","0","0,001"',
    "unicode.txt": "Scores\n\nGOOD\tPoor\tEnv\n1500\t−20.5\tpong\n.001\t0\tMs. Maze".encode(
        "utf-16"
    ),
    "noted.csv": "env;poor;good;by\nPong;-20,5;1500;Jürgen.\nMs. Maze;0;0,001;\n".encode("cp1252"),
    "pairs.yaml": b"\xef\xbb\xbfPong: [-20.5, 1500]\nMs. Maze:\n\trandom: 0\n\thuman: 1e-3\n",
    "pairs.json": '{"Pong": [-20.5, 1500], // note\n"Ms. Maze": {"min": 0, "max": 1e-3},}'.encode(
        "utf-16"
    ),
}


@pytest.mark.parametrize("name", SAVED)
def test_a_reference_file_as_people_save_it(name, tmp_path):
    (tmp_path / name).write_bytes(SAVED[name])
    assert read_references(tmp_path / name).scores == {"pong": (-20.5, 1500), "ms. maze": (0, 1e-3)}


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("absent.csv", None, "No such file"),
        ("empty.csv", b"", "columns env, poor and good"),
        ("metrics.csv", b"config,seed,step\n0,0,1\n", "columns env, poor and good"),
        ("book.xlsx", b"PK\x03\x04\x14\0\x06\0\x08\0", "not text"),
        ("cut.csv", b"env,poor,good\nMaze,0,1\nPong,-2", "line 3 has 2 fields"),
        ("commas.csv", b"env,poor,good\nPong,-20,5,14,6", "line 2 has 5 fields"),
        ("word.csv", b"env,poor,good\nPong,n/a,1", "line 2 has 'n/a'"),
        ("blank.csv", b"env,poor,good\nPong,,1\nMaze,0,1", "Pong needs two scores"),
        ("twice.csv", b"env,poor,good\nPong,0,1\npong,0,2", "lists pong twice"),
        ("thousands.csv", b'env,poor,good\nPong,0,"7,128"', "thousands separator"),
        ("points.csv", b"env;poor;good\nPong;0;7.128", "thousands separator"),
        ("mixed.csv", b'env,poor,good\nPong,0.5,"7,128"', "not a plain number"),
        ("twice.yaml", b"Pong: [0, 1]\nPong: [0, 2]", "lists Pong twice"),
        ("commas.yaml", b"Pong: [-20,5, 14,6]", "Pong needs two numbers"),
        ("config.yaml", b"agent: ppo\nlr: 0.1", "agent needs two numbers"),
        ("cut.yaml", b"Pong: [0, ", "line 1"),
        ("list.json", b"[1, 2]", "must map each env"),
        ("cut.json", b'{"Pong": [0, ', "end of input"),
    ],
)
def test_a_damaged_or_foreign_reference_is_named(name, content, cause, tmp_path):
    if content is not None:
        (tmp_path / name).write_bytes(content)
    with pytest.raises(eqxrl.InputError, match=f"{name}.*{cause}"):
        eqxrl.compare(SLOW, reference=tmp_path / name)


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


@pytest.mark.parametrize("suffix", [".tex", ".md", ".csv", ".png", ".pdf", ".svg"])
def test_only_its_own_earlier_file_is_replaced(suffix, tmp_path):
    from matplotlib.figure import Figure

    path = (tmp_path / "new" / "a").with_suffix(suffix)
    eqxrl.compare(made_up([[1]])).save(path)
    first, comparison = path.read_bytes(), eqxrl.compare(made_up([[2]]))
    comparison.save(path)
    assert path.read_bytes() != first
    if suffix in (".tex", ".md"):
        path.write_bytes(first.replace(b"Toy", b"Our toy"))
    elif suffix == ".csv":
        path.write_text("env,poor,good\n")
    else:
        Figure(figsize=(1, 1)).savefig(path)
    foreign = path.read_bytes()
    with pytest.raises(eqxrl.InputError, match=f"a{suffix} was not written by"):
        comparison.save(path)
    assert path.read_bytes() == foreign


@pytest.mark.parametrize("suffix", [".png", ".pdf", ".svg"])
def test_a_figure_of_the_first_release_is_replaced(suffix, tmp_path):
    from matplotlib.figure import Figure

    path = tmp_path / f"compare{suffix}"
    for size, dpi in [((4.8, 3.32), 250), ((14.4, 4 * 4.28), 100)]:  # one panel, and ten
        Figure(figsize=size).savefig(path, dpi=dpi)
        check_output(path)
    Figure().savefig(path)
    with pytest.raises(eqxrl.InputError, match="was not written by"):
        check_output(path)


def test_the_stored_figure_of_the_first_release_is_replaced(tmp_path):
    earlier = (ROOT / "tests/fixtures/format-1/finished/curves.png").read_bytes()
    (path := tmp_path / "compare.png").write_bytes(earlier)
    eqxrl.compare(made_up([[1]])).save(path)
    assert path.read_bytes() != earlier


@pytest.mark.parametrize("padded", [False, True])
def test_an_unfinished_seed_is_marked_and_has_no_score(padded, capsys, tmp_path):
    def stop(run):
        return stopped(run, 19 * run.seed, padded=padded) if run.config or run.seed else None

    going = changed(made_up({"Pong": [10, 900], "Maze": [900, 900]}), stop)
    assert np.isnan([run.last_tenth() for run in list(going)[1:]]).all()
    comparison = eqxrl.compare({"slow": SLOW, "going": going}, reference=REFERENCE)
    found = figures(comparison)
    assert (found["going", "Pong"], found["going", "P(better than slow)"]) == (10, 1)
    assert np.isnan(found["going", "Maze"])
    assert ("going", "optimality gap") not in found

    comparison.print()
    out = capsys.readouterr().out
    assert re.search(r"going +2 \(2 unfinished\) +1,900 so far +- +-", out)
    assert "until a seed has ended on each: going." in out
    comparison.save(tmp_path / "a.md")
    table = (tmp_path / "a.md").read_text()
    assert "| Pong | -15 | 10 (1 unfinished) |\n| Maze | 20 | (2 unfinished) |" in table
    assert "| 1.00 (on 1 env, 1 unfinished) |" in table


def test_a_config_with_an_unfinished_seed_has_no_rank(capsys):
    runs = made_up([[9] * 4, [8] * 4, [1] * 4, [2] * 4], [{"lr": x} for x in (1, 2, 3, 4)])
    runs = changed(runs, lambda run: stopped(run, 0) if run.config < 2 and not run.seed else None)
    assert rank(runs) == [[3, 2, 0, 1]]
    print_results("ppo", runs)
    assert re.findall(r"lr=(\d) +4 \(1 unfinished", capsys.readouterr().out) == ["1", "2"]


@pytest.mark.parametrize("padded", [False, True])
def test_a_frame_has_a_row_per_run_and_point_that_it_reached(padded):
    configs = [{"lr": 0.1, "sizes": [8, 8]}, {"loss": "huber", "env_params.size": 2, "sizes": []}]
    runs = made_up([[1, 2], [3, 19]], configs)
    runs = changed(runs, lambda x: stopped(x, 3, padded=padded) if x.eval_return == 19 else None)
    frame = runs.to_frame()
    assert list(frame) == [
        *("config", "seed", "status", "lr", "sizes", "setting/loss", "env_params.size", "step"),
        *("episodes", "episode_return", "loss"),
    ]
    assert dict(frame.groupby("sizes").size()) == {(8, 8): 2 * POINTS, (): POINTS + 3}
    assert list(frame.iloc[-1]) == [1, 1, "unfinished", 0.5, (), "huber", 2, 300, 1, 2, 0.05]
    own = frame.query("config == 0 and seed == 1")
    assert list(own.episode_return) == list(runs[0, 1].metrics["episode_return"])
    assert (frame.lr.dtype, frame.step.dtype) == (float, int)


def test_a_diverged_seed_gives_no_scale_to_an_env_on_which_the_rest_failed_alike():
    def diverge(run):
        return dataclasses.replace(run, status="diverged") if run.config == run.seed == 0 else None

    poor = changed(made_up({"Car": [-200, -200], "Maze": [0, 0]}), diverge)
    good = made_up({"Car": [-200, -200], "Maze": [4, 4]})
    found = figures(eqxrl.compare({"poor": poor, "good": good}))
    assert (found["poor", IQM], found["good", IQM]) == (0, 1)


def test_seeds_from_before_a_setting_existed_join_later_ones_that_behave_alike():
    def later(**settings):
        def change(run):
            return dataclasses.replace(run, seed=1, settings=run.settings | settings)

        return changed(made_up([[2]]), change)

    def scores(runs):
        return eqxrl.compare({"ppo": [made_up([[1]]), runs]}).scores

    assert scores(later(reward_scale=1.0, actor_obs=None)) == {"ppo": {"Toy": [1, 2]}}
    assert len(scores(later(reward_scale=2.0))) == len(scores(later(actor_obs=["state"]))) == 2
