"""The manual builds, its links lead somewhere, its tables are the code's, and its examples run."""

import re

import jax
import optax
import pytest

import eqxrl
from docs.tables import MARKED, TABLES, with_tables
from eqxrl.cli.main import AGENTS, COMMANDS
from tests.helpers import ROOT, python, request, slow_except, suites_may_warn

PAGES = [*sorted(ROOT.glob("*.md")), *sorted((ROOT / "docs").glob("*.md"))]


def code_blocks(page, language):
    text = page.read_text(encoding="utf-8")
    blocks = re.findall(rf"```{language}\n(.*?)```", text, re.DOTALL)
    length = r"(?i)(total_timesteps\W+)[\d_e]++(?! \*)"  # and not a factor
    return [re.sub(length, r"\g<1>2048", block) for block in blocks]


# The examples of research.md have a test of their own.
WITH_PYTHON = [page for page in PAGES if code_blocks(page, "python") and page.stem != "research"]


@suites_may_warn
@pytest.mark.parametrize(
    "page",
    slow_except(WITH_PYTHON, ROOT / "README.md"),
    ids=lambda page: page.name,
)
def test_python_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": __name__}
    for block in code_blocks(page, "python"):
        exec(block, namespace)
    assert "eqxrl" in namespace


@pytest.mark.slow
def test_the_changed_algorithms_do_what_their_page_says():
    examples = {"__name__": __name__}
    for block in code_blocks(ROOT / "docs/research.md", "python"):
        exec(block, examples)
    key, env = jax.random.key(0), eqxrl.make_env("CartPole-v1")

    def first_and_last(name, metric, **settings):
        agent = examples[name](env, total_timesteps=20_480, **settings)
        return eqxrl.train(agent, key, log_points=4).metrics[metric][::3]

    first, last = first_and_last("RND", "novelty", lr=1e-3)
    assert last < first / 2
    first, last = first_and_last("Auxiliary", "prediction_error", network=examples["Predictive"])
    assert last < first / 2
    assert eqxrl.evaluate(examples["cloned"], env, key).mean() > 400

    # The last iteration has no update, so what it resets stays as it was drawn.
    settings = {"total_timesteps": 1500, "learning_starts": 0, "training_interval": 800}
    state = eqxrl.train(examples["Resetting"](env, reset_interval=2, **settings), key).state
    first, *_, last = optax.tree.get(state.learner.optimizer_state_by_layer(), "nu").head.layers
    assert (first.weight.any(), last.weight.any()) == (True, False)


def commands_in(page, language):
    lines = "".join(code_blocks(page, language)).splitlines()
    found = [re.match(r"(?:srun )?eqxrl ([^#]+)", line) for line in lines]
    return [each[1].strip() for each in found if each]


def shortened(line):
    agent = line.split()[0]
    if agent in COMMANDS or "--help" in line:
        return line.replace("total_timesteps=2048", "total_timesteps=4096")  # an extension
    line = re.sub(r"seeds=\d+", "seeds=2", re.sub(r"trials=\d+", "trials=4", line))
    line = re.sub(r"(pbt_rounds|eval_points)=\d+", r"\1=2", line)
    words = {"total_timesteps": 2048, "eval_episodes": 2}
    if agent == "dqn":
        words |= {"buffer_size": 1000, "learning_starts": 100}
    return " ".join([line, *(f"{x}={value}" for x, value in words.items() if f"{x}=" not in line)])


# test_robots.py and test_checking.py run those of two pages, and check what they write.
WITH_COMMANDS = [x for x in PAGES if commands_in(x, "sh") and x.stem not in ("robots", "export")]


@pytest.mark.slow
@suites_may_warn
@pytest.mark.parametrize("page", WITH_COMMANDS, ids=lambda page: page.name)
def test_commands_run(page, command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for line in commands_in(page, "sh"):
        status, _, err = command(shortened(line))
        assert status == 0, (line, err)
    for block in code_blocks(page, "py"):  # these read what the commands wrote
        exec(block, {})


@suites_may_warn
def test_commands_for_a_gpu_or_a_cluster_are_accepted():
    lines = commands_in(ROOT / "docs/devices.md", "bash")
    assert len(lines) == 3
    for line in lines:
        name, *words = line.split()
        [agent] = [each for each in AGENTS if each.__name__.lower() == name]
        assert request(agent, *words).options.seeds == 256


def test_reference_tables_are_those_of_the_code():
    texts = [page.read_text(encoding="utf-8") for page in PAGES]
    assert [with_tables(text) for text in texts] == texts, "run python docs/tables.py"
    assert {name for text in texts for _, name, _ in MARKED.findall(text)} == set(TABLES)


def test_ci_runs_the_readme_s_test_command():
    [line] = re.findall(
        r"^.*pytest$", (ROOT / "README.md").read_text(encoding="utf-8"), re.MULTILINE
    )
    assert line in (ROOT / ".ci/run").read_text()


@pytest.mark.slow
def test_the_manual_builds_in_strict_mode(tmp_path):
    python("-m", "mkdocs", "build", "--strict", "--site-dir", tmp_path)
    page = tmp_path / "docs/api/index.html"
    html = page.read_text(encoding="utf-8")
    assert "Train every seed of every config." in html
    assert "Decay of the advantage trace." in html
    assets = re.findall(r'(?:href|src)="([^"]+\.(?:css|js))"', html)
    assert {(page.parent / each).exists() for each in assets} == {True}


def test_links_lead_somewhere():
    for page in [*PAGES, *(ROOT / "algorithms").rglob("*.md")]:
        for target in re.findall(r"\]\((?!http)([^)#]+)", page.read_text(encoding="utf-8")):
            assert (page.parent / target).exists(), (page, target)


def test_the_api_page_has_every_name():
    page = (ROOT / "docs/api.md").read_text().splitlines()
    assert {x.removeprefix("::: eqxrl.") for x in page if x.startswith(":::")} == {*eqxrl.__all__}
