"""The package's layout, and its wheel."""

import ast
import zipfile

import eqxrl
from tests.helpers import OPTIMISED, ROOT, python

# Each part of the package may import only those before it.
LAYERS = [
    *["terminal", "errors", "extras", "settings", "trees", "tuples", "envs", "blocks", "checks"],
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
assert not {"seaborn", "matplotlib.pyplot"} & set(sys.modules)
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
