"""A stored part counts until its programs or settings change, whatever happens to their source."""

import json
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from algorithms.parity import equivalence, linen_curves, main, returns
from algorithms.parity.cases import Case
from algorithms.parity.digests import digest
from algorithms.parity.run_digest import run_digest
from eqxrl.purejaxrl.make_train import agent_from_config
from tests.helpers import ROOT, python

SOURCE = """
@jax.jit
def scale(x):
    return 0.99 * x

def train(x):
    return {"weights": scale(x) + table}
"""
CONFIG = {"ENV_NAME": "Catch-bsuite", "TOTAL_TIMESTEPS": 320, "NUM_STEPS": 8, "HIDDEN_SIZES": []}
CASE = Case("ppo", CONFIG, seeds=2)


def digest_of(source, table=None):
    names = {"jax": jax, "table": np.arange(5000.0) if table is None else table}
    exec(source, names)
    return digest(jax.jit(list(names.values())[-1]).lower(jnp.ones(5000)))


def test_names_and_comments_are_not_in_a_digest():
    renamed = SOURCE.replace("scale", "decay").replace("train", "fit").replace("weights", "w")
    assert digest_of("# A comment.\n" + renamed.replace("(x)", "(y)").replace("* x", "* y")) == (
        digest_of(SOURCE)
    )


def test_every_constant_is_in_a_digest():
    table = np.arange(5000.0)
    table[2500] = 0
    changed = [digest_of(SOURCE.replace("0.99", "0.98")), digest_of(SOURCE, table)]
    assert digest_of(SOURCE) not in changed


def test_whether_equal_functions_share_a_trace_is_not_in_a_digest():
    def both(first, second):
        return digest(jax.jit(lambda x: second(first(x))).lower(1.0))

    one, other = jax.jit(lambda x: 2 * x), jax.jit(lambda x: 2 * x)
    assert both(one, one) == both(one, other) != both(one, jax.jit(lambda x: 3 * x))


def test_a_run_s_digest_holds_its_traced_settings_seeds_and_blocks():
    def of(changes, **options):
        return run_digest(agent_from_config(CONFIG | changes), **{"seeds": 2} | options)

    digests = [
        of({}),
        of({"LR": 1e-3}),
        of({}, seed=1),
        of({}, block_width=1),
        of({}, block_width=2),
    ]
    # One of the two widths is the default.
    assert len(set(digests)) == len(digests) - 1


def test_a_threshold_is_in_a_part_s_digest(monkeypatch):
    before = returns.digest_case(CASE)
    monkeypatch.setattr(equivalence, "RULE", (0.1, *equivalence.RULE[1:]))
    assert returns.digest_case(CASE) != before


@pytest.mark.slow
def test_another_process_with_renamed_source_gives_the_same_digest(tmp_path):
    shutil.copytree(ROOT / "eqxrl", tmp_path / "eqxrl")
    path = tmp_path / "eqxrl/training/loop.py"
    source = path.read_text("utf-8")
    assert "def _initial_state" in source
    path.write_text("# A comment.\n" + source.replace("_initial_state", "_begin"), "utf-8")
    script = f"""
import sys
sys.path[:0] = [{str(tmp_path)!r}]
from algorithms.parity import returns
from algorithms.parity.cases import Case
from eqxrl.training.loop import _begin
print(returns.digest_case({CASE!r}))
"""
    assert python("-c", script).stdout.strip() == returns.digest_case(CASE)


def test_linen_is_trained_again_only_if_its_own_program_or_seeds_change(monkeypatch, tmp_path):
    trained = []

    def train(case, steps):
        trained.append(case)
        return np.full((case.seeds, 10), len(trained))

    monkeypatch.setattr(linen_curves, "_train", train)
    (tmp_path / "mine.json").write_text(json.dumps(CONFIG))
    words = ["--linen-only", "--config", str(tmp_path / "mine.json"), "--out", str(tmp_path)]
    assert main.main(words) == 0
    case, path = trained[0], tmp_path / "linen_curves/ppo-mine.json"
    reseeded = case._replace(first_linen_seed=5)
    cases = [case._replace(first_seed=7), reseeded, reseeded._replace(config=CONFIG | {"LR": 0.1})]
    steps = returns.tenth_steps(case)
    assert [linen_curves.linen_curves(each, steps, path)[0, 0] for each in cases] == [1, 2, 3]
