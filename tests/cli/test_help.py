import re

import pytest

import eqxrl
from eqxrl.cli.configure import known_settings
from eqxrl.cli.help import DOTTED, GROUPS
from eqxrl.cli.main import AGENTS, COMMANDS
from eqxrl.settings import settings_of


@pytest.mark.parametrize("agent", [eqxrl.PPO, eqxrl.DQN])
def test_help_shows_every_setting_with_its_default_and_meaning(agent, command):
    status, out, _ = command("--help", agent)
    assert status == 0
    assert out.partition("Common:")[2] == command(f"{agent.__name__} -h")[1].partition("Common:")[2]
    assert "lr=0.00025" in out
    for name, setting in settings_of(agent).items():
        assert setting.meaning
        assert re.search(rf"  {name}=\S+ +{setting.meaning.split()[0]}", out), name
    listed = re.findall(r"^  ([\w.]+)=", out, re.MULTILINE)
    assert sorted(listed) == sorted([*known_settings(agent), *DOTTED])
    assert listed[:3] == ["env", "total_timesteps", "lr"]


def test_the_groups_of_help_name_real_settings_and_all_those_of_a_run():
    grouped = set(" ".join(GROUPS.values()).split())
    known = [{*known_settings(agent), *DOTTED} for agent in AGENTS]
    assert grouped <= set.union(*known)
    assert known[0] - set(settings_of(AGENTS[0])) <= grouped


@pytest.mark.parametrize("name", ["", "sac", *COMMANDS])
def test_help_opens_with_examples(name, command):
    usage, _, title, example, *_ = command(f"{name} --help")[1].splitlines()
    assert usage.startswith(f"usage: eqxrl {name}")
    assert (title, example.startswith(f"  eqxrl {name}")) == ("Examples:", True)


def test_help_is_a_word_too_and_the_version_is_shown(command):
    assert command("help sac") == command("sac --help")
    assert re.fullmatch(r"eqxrl \d+\.\d+\.\d+\n", command("--version")[1])
