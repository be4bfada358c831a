"""Agents from outside the package."""

import ast
import runpy
import shutil

import pytest

import eqxrl
from algorithms.reinforce.reinforce import Reinforce
from tests.helpers import KEY, ROOT, SMALL_AGENTS, assert_identical, assert_same_runs, python
from tests.toy_envs import Match

REINFORCE = ROOT / "algorithms/reinforce/reinforce.py"


def test_a_copy_of_ppo_trains_as_ppo_does(tmp_path):
    copied = runpy.run_path(shutil.copy(ROOT / "eqxrl/agents/ppo.py", tmp_path / "mine.py"))["PPO"]
    small = SMALL_AGENTS["ppo"]
    result = eqxrl.train(copied(Match(), **small.keywords), KEY)
    assert result.metrics["episode_return"][-1] > 0.98
    assert_identical(result, eqxrl.train(small(Match()), KEY))
    eqxrl.run(copied(Match(), **small.keywords), out=tmp_path / "run")
    with pytest.raises(eqxrl.InputError, match="begun by your own ppo, and this is a different"):
        eqxrl.run(small(Match()), out=tmp_path / "run", resume=True)


@pytest.mark.parametrize(
    ("changes", "phrase"),
    [
        ({"steps_per_iteration": 128}, "steps_per_iteration is 128, but step reports 1024"),
        ({"step": lambda self, state, *_: (state, {})}, "must return (state, eqxrl.Report"),
        ({"policy": lambda self, state: state.learner.network}, "must return eqxrl.Policy"),
        ({"__annotations__": {"seed": int}, "seed": 0}, "has a field seed"),
    ],
)
def test_a_mistake_in_an_own_agent_is_named(changes, phrase, command, tmp_path):
    status, _, err = command(f"out={tmp_path}", type("Mine", (Reinforce,), changes))
    assert (status, phrase in err) == (2, True), err


@pytest.mark.parametrize(
    "path", [REINFORCE, *(ROOT / "eqxrl/agents").glob("[!_]*.py")], ids=lambda path: path.stem
)
def test_agents_use_public_names_alone(path):
    modules = {"eqxrl": eqxrl, "blocks": eqxrl.blocks, "nn": eqxrl.nn}
    used = [
        (node.value.id, node.attr)
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8")))
        if isinstance(node, ast.Attribute) and getattr(node.value, "id", None) in modules
    ]
    assert used
    assert [name for module, name in used if name not in modules[module].__all__] == []


@pytest.mark.slow
def test_reinforce_gets_the_whole_command_line(command, tmp_path):
    page = python(REINFORCE, "--help").stdout
    assert ("ent_coef" in page, f"python {REINFORCE} seeds=8" in page) == (True, True)
    words = "total_timesteps=6e4 seeds=2 lr=0.01,0.003 hidden_sizes=[16] eval_points=2"
    assert command(f"{words} out={tmp_path / 'whole'}", Reinforce)[0] == 0
    whole = eqxrl.load_runs(tmp_path / "whole")
    assert whole[0, 0].eval_return > 100  # at random: 22

    def interrupt(chunk):
        if chunk.step:
            raise KeyboardInterrupt

    agent = Reinforce("CartPole-v1", total_timesteps=6e4, hidden_sizes=[16])
    options = {"seeds": 2, "sweep": {"lr": [0.01, 0.003]}, "eval_points": 2}
    with pytest.raises(KeyboardInterrupt):
        eqxrl.run(agent, out=tmp_path / "cut", callback=interrupt, **options)
    status, _, err = command(f"resume {tmp_path / 'cut'}")
    assert (status, "reinforce" in err) == (2, True)
    assert command(f"resume {tmp_path / 'cut'}", Reinforce)[0] == 0
    assert_same_runs(eqxrl.load_runs(tmp_path / "cut"), whole)
    assert command(f"evaluate {tmp_path / 'cut'}", Reinforce)[0] == 0
