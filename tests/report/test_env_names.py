"""An env object goes by a plain name. Only files keep that in angle brackets."""

import json
import shutil
from pathlib import Path

import pytest

import eqxrl
from eqxrl.agent import describe_agent
from eqxrl.storage.migrations import former_env, was_recorded_as
from tests.helpers import SMALL_AGENTS
from tests.made_up_runs import made_up
from tests.toy_envs import Match

OPTIONS = {"block_width": 1, "eval_episodes": 4}


class Impostor(Match):
    name = "CartPole-v1"


class Wrapper(Match):
    inner: eqxrl.AbstractEnv = Match()


def recorded(env):
    return describe_agent(eqxrl.PPO(env))["env"]


def test_an_object_has_a_plain_name_and_is_recorded_as_before():
    assert (Match().name, recorded(Match())) == ("Match", "<Match>")
    assert (Wrapper().name, recorded(Wrapper())) == ("Wrapper(Match)", "<Wrapper(<Match>)>")
    assert repr(Wrapper(inner=Match(prize=2))) == "Wrapper(Match, inner.prize=2.0)"
    assert recorded(eqxrl.randomize(Match(), prize="uniform(1,2)")) == "<Match>"
    assert recorded(eqxrl.randomize("CartPole-v1", gravity="uniform(1,2)")) == "CartPole-v1"


def test_a_run_resumes_that_recorded_an_object_s_own_name_without_brackets():
    assert was_recorded_as("env", "CartPole-v1", recorded(Impostor()), {})
    assert not was_recorded_as("env", "<Match>", recorded(Impostor()), {})
    assert not was_recorded_as("env", "<CartPole-v1>", "CartPole-v1", {})


def test_a_lambda_goes_by_the_env_that_it_builds():
    gymnasium = pytest.importorskip("gymnasium")
    made = eqxrl.make_env(lambda: gymnasium.make("CartPole-v1"))
    assert (made.name, recorded(made)) == ("gymnasium/CartPole-v1", "<gymnasium/CartPole-v1>")
    assert (
        eqxrl.make_env(lambda: gymnasium.envs.classic_control.CartPoleEnv()).name == "CartPoleEnv"
    )
    assert recorded(former_env(made, begun_in=2)) == "<lambda>"


def test_no_report_has_brackets_and_no_command_looks_an_object_s_name_up(command, capsys, tmp_path):
    agent = SMALL_AGENTS["ppo"](Match(), total_timesteps=256)
    runs = eqxrl.run(agent, sweep={"env": [Match(), Impostor()]}, out=tmp_path / "a", **OPTIONS)
    assert set(runs.to_frame().env) == {"Match", "CartPole-v1"}
    texts = ["".join(capsys.readouterr())]
    for name in ("a.md", "a.tex", "a.csv"):
        texts.append(command(f"compare {tmp_path / 'a'} out={tmp_path / name}")[1])
        texts.append((tmp_path / name).read_text().replace("<!--", ""))
    assert all("Match" in text for text in texts[1:])
    assert not any(mark in text for text in texts for mark in ("<", "textless", "&#60;"))

    eqxrl.run(SMALL_AGENTS["ppo"](Impostor(), total_timesteps=256), out=tmp_path / "b", **OPTIONS)
    assert (
        json.loads((tmp_path / "b/summary.json").read_text())["settings"]["env"] == "<CartPole-v1>"
    )
    status, _, err = command(f"evaluate {tmp_path / 'b'}")
    assert (status, "env=CartPole-v1: is an object" in err) == (2, True)


def test_an_earlier_folder_compares_with_new_runs(tmp_path):
    earlier = Path(__file__).parents[1] / "fixtures/format-2/frames/uniform-finished"
    new = made_up({"<Flicker>": [1]})
    methods = {"old": shutil.copytree(earlier, tmp_path / "old"), "new": new}
    for name in ("Flicker", "<Flicker>"):
        scores = eqxrl.compare(methods, score="training", reference={name: (0, 1)}).scores
        assert [task.split()[0] for found in scores.values() for task in found] == ["Flicker"] * 2
