"""The package's layout, its wheel, and the examples in its docs."""

import ast
import re
import zipfile

import pytest

import eqxrl
from tests.helpers import OPTIMISED, ROOT, python, suites_may_warn

# Each part of the package may import only those before it.
LAYERS = [
    *["errors", "extras", "settings", "trees", "tuples", "envs", "blocks", "checks"],
    *[
        "nn",
        "policy",
        "former_methods",
        "agent",
        "off_policy",
        "recipes",
        "results",
        "chunks",
        "stats",
        "ranking",
        "training",
        "storage",
    ],
    *["exporting", "report", "experiments", "agents", "purejaxrl", "cli"],
]


def imports_of(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_imports_run_one_way():
    for path in (ROOT / "eqxrl").rglob("*.py"):
        layer = path.relative_to(ROOT / "eqxrl").parts[0].removesuffix(".py")
        for name in imports_of(path):
            package, part, *_ = [*name.split("."), None]
            assert package not in ("flax", "algorithms", "scripts", "tests"), path
            if package == "eqxrl" and layer == "agents":
                public = [*eqxrl.__all__, *(f"blocks.{x}" for x in eqxrl.blocks.__all__)]
                assert name.removeprefix("eqxrl.") in public, path
                assert part not in ("train", "run", "evaluate", "main"), path
                assert part not in ("PPO", "DQN", "PQN", "SAC", "TD3"), path
            elif package == "eqxrl" and not layer.startswith("__"):
                assert LAYERS.index(part) <= LAYERS.index(layer), (path, name)


def test_importing_changes_nothing_and_starts_nothing():
    script = """
import os, sys, jax
before = dict(jax.config.values), dict(os.environ)
import eqxrl
assert all(jax.config.values[name] == value for name, value in before[0].items())
assert dict(os.environ) == before[1]
slow = {"gymnax", "matplotlib", "flax", "brax", "mujoco", "navix", "craftax", "jumanji"}
assert not {*slow, "pandas", "eqxrl.experiments.population"} & set(sys.modules)
jax.config.update("jax_num_cpu_devices", 2)  # refused once the back end has started
"""
    script += """
pong = eqxrl.make_env("Pong-misc")
assert "seaborn" not in sys.modules
assert len(sys.modules[type(pong.raw).__module__].sns.color_palette("cubehelix", 3)) == 3
"""
    assert python("-c", script).stderr == ""


def test_the_wheel_holds_only_the_package_and_trains_elsewhere(tmp_path):
    python("-m", "build", "--wheel", "--no-isolation", "--outdir", tmp_path)
    [wheel] = tmp_path.glob("*.whl")
    with zipfile.ZipFile(wheel) as archive:
        names = archive.namelist()
        archive.extractall(tmp_path / "site")
    assert {name.split("/")[0].split("-")[0] for name in names} == {"eqxrl"}
    assert {"eqxrl/py.typed", "eqxrl/recipes/ppo.yaml"} <= set(names)
    script = "import eqxrl; print(eqxrl.__file__); eqxrl.main()"
    words = ["dqn", "total_timesteps=500", "hidden_sizes=[]", "eval_episodes=0"]
    environment = OPTIMISED | {"PYTHONPATH": str(tmp_path / "site")}
    done = python("-c", script, *words, cwd=tmp_path, env=environment)
    assert done.stdout.startswith(str(tmp_path / "site"))
    assert "Saved in" in done.stdout


PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def code_blocks(page, language):
    text = page.read_text(encoding="utf-8")
    blocks = re.findall(rf"```{language}\n(.*?)```", text, re.DOTALL)
    length = r"(?i)(total_timesteps\W+)[\d_e]++(?! \*)"  # and not a factor
    return [re.sub(length, r"\g<1>2048", block) for block in blocks]


@suites_may_warn
@pytest.mark.parametrize(
    "page", [p for p in PAGES if code_blocks(p, "python")], ids=lambda p: p.name
)
def test_python_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": __name__}
    for block in code_blocks(page, "python"):
        exec(block, namespace)
    assert "eqxrl" in namespace


def test_the_readme_s_commands_run(command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    lines = "".join(code_blocks(ROOT / "README.md", "sh")).splitlines()
    commands = [
        line.split("#")[0].removeprefix("eqxrl ") for line in lines if line.startswith("eqxrl ")
    ]
    assert commands
    for line in commands:
        smaller = " buffer_size=1000 hidden_sizes=[8]" if line.startswith("dqn ") else ""
        status, _, err = command(line + smaller)
        assert status == 0, err


def test_ci_runs_the_readme_s_test_command():
    [line] = re.findall(
        r"^.*pytest$", (ROOT / "README.md").read_text(encoding="utf-8"), re.MULTILINE
    )
    assert line in (ROOT / ".ci/run").read_text()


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
