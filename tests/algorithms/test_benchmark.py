import functools
import sys

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import eqxrl
from algorithms import machine, rounds
from algorithms.benchmark import gpu_tricks, main, memories, overhead, python_envs, races
from algorithms.benchmark.optimistic import restart_ended
from algorithms.benchmark.pages import Page, update_page
from algorithms.benchmark.stacks import STACKS
from tests.helpers import KEY, SMALL_AGENTS
from tests.toy_envs import Recall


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


@pytest.mark.slow
def test_the_page_has_a_row_for_each_mode(tmp_path):
    main.main(["--workloads", "per-sample SGD", "--runs", "1", "--out", str(tmp_path)])
    page = (tmp_path / "overhead.md").read_text("utf-8")
    assert all(f"| per-sample SGD | {mode} |" in page for mode in overhead.MODES)


@pytest.mark.slow
def test_mingru_is_timed_against_the_gru(tmp_path, monkeypatch):
    small = functools.partial(SMALL_AGENTS["ppo"], memory_size=8)
    monkeypatch.setattr(memories, "AGENTS", dict.fromkeys(memories.AGENTS, (small, 256)))
    main.main(["--workloads", "--memories", "--runs", "1", "--out", str(tmp_path)])
    rows = (tmp_path / "memories.md").read_text("utf-8").splitlines()
    assert ["**" in row for row in rows if "gru |" in row] == [False, True, False, True]


@pytest.mark.slow
def test_each_trick_for_a_gpu_is_rehearsed(tmp_path):
    main.main(["--workloads", "--gpu-tricks", "ppo", "--runs", "1", "--out", str(tmp_path)])
    page = (tmp_path / "gpu-tricks.md").read_text("utf-8")
    forms = [*gpu_tricks.COMPILER_OPTIONS, "`lax.scan` for `blocks.scan`", "GAE by a backward scan"]
    assert all(f"| ppo | 2 | 1 | {form} |" in page for form in forms)


@pytest.mark.slow
def test_without_a_trick_for_a_gpu_another_program_gives_the_same_run(monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    forms = gpu_tricks.forms(SMALL_AGENTS["ppo"](Recall(), total_timesteps=256), seeds=1)
    assert len({str(form.jaxpr) for form in forms.values()}) == 3
    weights = [form.lower().compile()(jax.random.key(0))[0] for form in forms.values()]
    chex.assert_trees_all_close(*weights, atol=1e-4)


def test_a_missing_interpreter_is_named(capsys):
    with pytest.raises(SystemExit, match="2"):
        main.main(["--rejax", f"{sys.executable}-missing"])
    assert "no such interpreter" in capsys.readouterr().err


def test_an_agent_with_no_library_to_race_is_refused(capsys):
    with pytest.raises(SystemExit, match="2"):
        main.main(["--jaxnasium", sys.executable, "--agents", "sac"])
    assert "--agents sac: needs a library" in capsys.readouterr().err


@pytest.mark.parametrize("name", python_envs.RACES)
def test_each_race_on_a_python_env_is_of_whole_iterations_with_like_batches(name):
    race = python_envs.RACES[name]
    agent = getattr(eqxrl, race.agent)(race.env, total_timesteps=race.steps, **race.ours)
    assert agent.iterations * agent.steps_per_iteration == race.steps
    batch = getattr(agent, "batch_size", 0) or agent.steps_per_iteration // agent.num_minibatches
    assert batch == race.theirs["batch_size"]


def test_every_other_round_runs_backwards():
    clock = iter(range(6))
    answers = rounds.alternate({name: lambda: next(clock) for name in "ab"}, 3)
    assert {name: x.tolist() for name, x in answers.items()} == {"a": [0, 3, 4], "b": [1, 2, 5]}


def test_a_median_s_interval_comes_from_ranks_and_needs_six_rounds():
    values = np.array([*range(1, 15), 1000.0])
    assert rounds.show_ratio(rounds.median_interval(values)) == "**8.00** (4.00 to 12.00)"
    assert rounds.median_interval(values[:6])["high"] == 6
    assert "too few" in rounds.show_ratio(rounds.median_interval(values[:5]))


def test_a_race_compares_steps_per_second_and_memory():
    def entrant(label, seconds, peak, steps):
        script = f"import sys\nprint('= {label}')\nfor _ in sys.stdin: print('= {seconds} {peak}')"
        return races.Entrant([sys.executable, "-uc", script], steps)

    rows = races.race([entrant("ours", 2, 90, 600), entrant("theirs", 1, 100, 100)], 6)
    assert rows[1] == ["theirs", "100", "100", "**3.00** (3.00 to 3.00)", "0.90"]


def test_a_page_keeps_its_other_entries_and_says_which_code_gave_each(tmp_path, monkeypatch):
    page = Page("page", "Title", "Note.", ["name", "figure"], ["a", "b"])
    update_page(page, tmp_path, ["b", "a"], lambda name: [[name, "old"]])
    monkeypatch.setattr(machine, "fingerprint", lambda *_: "edited")
    update_page(page, tmp_path, ["a"], lambda name: [[name, "new"]])
    text = (tmp_path / "page.md").read_text("utf-8")
    assert "| a | new |\n| b | old |" in text
    assert "code edited, for a." in text


def test_optimistic_resets_restart_only_ended_envs_and_share_only_when_they_run_out():
    ended = np.isin(np.arange(32), [3, 10, 20])  # two starts are made for 32 envs
    after = restart_ended(lambda key: jax.random.uniform(key, (2,)), -jnp.ones((32, 2)), ended, KEY)
    assert (after[:, 0] >= 0).tolist() == ended.tolist()
    assert after[3, 0] == after[20, 0] != after[10, 0]
