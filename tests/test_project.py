"""The package's layout, and its wheel."""

import ast
import zipfile

import pytest

from tests.helpers import OPTIMISED, ROOT, python

# Each part of the package may import only those before it. Two modules stand apart from their
# packages: `check_env` plays an env through the blocks, and checkpoints hold curves.
LAYERS = [
    *["errors", "_compat", "settings", "trees", "envs", "blocks", "envs.check", "nn", "policy"],
    *["annealing", "agent", "agents", "recipes", "results", "stats", "ranking", "training.metrics"],
    *["storage", "training", "exporting", "report", "experiments", "purejaxrl", "cli"],
]


def layer_of(name):
    _, package, module, *_ = *name.split("."), ""
    return LAYERS.index(f"{package}.{module}" if f"{package}.{module}" in LAYERS else package)


def imports_of(path):
    """What a file imports when it runs, so not what it names for the type checker alone."""
    tree = ast.parse(path.read_text(encoding="utf-8"))
    tree.body = [x for x in tree.body if not ast.unparse(x).startswith("if TYPE_CHECKING")]
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_imports_run_one_way():
    for path in (ROOT / "eqxrl").rglob("*.py"):
        module = ".".join(path.relative_to(ROOT).with_suffix("").parts)
        for name in imports_of(path):
            package = name.partition(".")[0]
            assert package not in ("flax", "algorithms", "scripts", "tests"), path
            if package == "eqxrl" and not module.startswith("eqxrl.__"):
                assert layer_of(name) <= layer_of(module), (path, name)


def test_importing_changes_nothing_and_starts_nothing():
    script = """
import os, sys, jax
before = dict(jax.config.values), dict(os.environ)
import eqxrl
assert all(jax.config.values[name] == value for name, value in before[0].items())
assert dict(os.environ) == before[1]
slow = {"gymnax", "matplotlib", "flax", "brax", "mujoco", "navix", "craftax", "jumanji"}
assert not {*slow, "pandas", "eqxrl.experiments.pbt"} & set(sys.modules)
jax.config.update("jax_num_cpu_devices", 2)  # refused once the back end has started
"""
    script += """
pong = eqxrl.make_env("Pong-misc")
assert not {"seaborn", "matplotlib.pyplot"} & set(sys.modules)
assert len(sys.modules[type(pong.raw).__module__].sns.color_palette("cubehelix", 3)) == 3
"""
    assert python("-c", script).stderr == ""


@pytest.mark.slow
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
