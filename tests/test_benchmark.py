import sys

import jax
import jax.numpy as jnp
import optax
import pytest

from algorithms.benchmark import main, overhead
from algorithms.benchmark.stacks import STACKS
from tests.helpers import KEY


@pytest.mark.parametrize("name", STACKS)
def test_every_stack_learns(name):
    stack, inputs = STACKS[name]((2, 16, 1), optax.adam, 0.03), jnp.eye(2)

    def loss(forward):
        return jnp.sum((forward(inputs) - 3) ** 2)

    @jax.jit
    def final_loss():
        state = jax.lax.fori_loop(0, 300, lambda _, x: stack.descend(x, loss), stack.init(KEY))
        return loss(stack.forward(state))

    assert final_loss() < 1e-3


def test_the_page_has_a_row_for_each_mode(tmp_path):
    main.main(["--workloads", "per-sample SGD", "--runs", "1", "--out", str(tmp_path)])
    page = (tmp_path / "overhead.md").read_text("utf-8")
    assert all(f"| per-sample SGD | {mode} |" in page for mode in overhead.MODES)


def test_a_missing_interpreter_is_named(capsys):
    with pytest.raises(SystemExit, match="2"):
        main.main(["--rejax", f"{sys.executable}-missing"])
    assert "no such interpreter" in capsys.readouterr().err
