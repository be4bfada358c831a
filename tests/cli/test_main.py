"""The commands, from their words to their output and exit status."""

import os
import re
import sys

import jax
import pytest

from tests.helpers import ROOT, python

SMALL = ["total_timesteps=2100", "hidden_sizes=[8]", "env_params.max_steps_in_episode=7"]


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    home = tmp_path_factory.mktemp("home")
    done = python(ROOT / "scripts/ppo.py", *SMALL, cwd=home)
    [folder] = (home / "runs").iterdir()
    return done, folder


@pytest.mark.slow
def test_progress_goes_to_stderr_and_results_to_stdout(trained):
    done, folder = trained
    recipe, network, notice, *lines = done.stderr.splitlines()
    assert network.startswith("Network: mlp, no memory, hidden sizes [")
    assert recipe.startswith("Recipe for CartPole-v1 (recipe=none drops it): ")
    device = "the CPU" if jax.default_backend() == "cpu" else jax.devices()[0].device_kind
    assert re.fullmatch(rf"Compiling PPO on CartPole-v1 for (\d+ x )?{device}\.\.\.", notice)
    for line in lines:  # so nothing else, such as a warning
        assert re.fullmatch(r" *\d+%  return +[\d.-]+ +[\d.]+k? steps/s  0:\d\d:\d\d left", line)
    assert lines[-1].startswith("100%")
    assert re.search(r"PPO on CartPole-v1 +1 +2,048 +7 +7", done.stdout)
    assert done.stdout.endswith(f"Saved in runs/{folder.name}\n")


def test_config_yaml_repeats_the_run(trained, command, tmp_path):
    _, folder = trained
    assert command(f"ppo config={folder / 'config.yaml'} out={tmp_path}")[0] == 0
    for name in ("config.yaml", "metrics.csv"):
        assert (tmp_path / name).read_text() == (folder / name).read_text()
    status, _, err = command(f"ppo out={tmp_path}")
    assert status == 2
    assert "already holds a run" in err


def test_evaluate(trained, command):
    _, folder = trained
    assert re.search(r"seed 0 +CartPole-v1 +4 +7 ", command(f"evaluate {folder} episodes=4")[1])
    [policy] = (folder / "policies").iterdir()
    _, out, _ = command(f"evaluate {policy} env=cartpole-v1 env_params.max_steps_in_episode=3")
    assert re.search(r"CartPole-v1 +128 +3 ", out)
    for words, phrase in [
        (policy, "names no env"),
        (folder / "no", "not a run folder"),
        ("", "needs"),
    ]:
        status, _, err = command(f"evaluate {words}")
        assert status == 2
        assert phrase in err


@pytest.mark.slow
@pytest.mark.skipif(sys.platform == "win32", reason="needs a pseudo-terminal")
def test_a_terminal_gets_a_bar(tmp_path):
    import pty
    import subprocess

    reader, writer = pty.openpty()
    words = [sys.executable, ROOT / "scripts/dqn.py", *SMALL, "eval_episodes=0"]
    environment = {**os.environ, "TERM": "xterm"}
    with subprocess.Popen(
        words, cwd=tmp_path, stdout=writer, stderr=writer, env=environment
    ) as child:
        os.close(writer)
        shown = b""
        while b"Saved in" not in shown:
            shown += os.read(reader, 4096)
    os.close(reader)
    assert child.returncode == 0
    assert re.search("━.*100%.*return.*steps/s.*left", shown.decode())


@pytest.mark.parametrize(
    ("line", "meant"),
    [
        ("ppo gae_lamda=1", "gae_lambda"),
        ("ppo timesteps=1", "total_timesteps"),
        ("ppo env=Breakout", "Breakout-MinAtar"),
        ("dqn learning_rate=1", "lr"),  # though it looks more like learning_starts
        ("ppo learning-rate=1", "lr"),
        ("ppo steps=1", "total_timesteps"),  # and not num_steps
        ("ppo env_params.max_steps=1", "max_steps_in_episode"),
        ("ppo env=gym/CartPole-v1", "gymnasium"),
        ("ppo batch_size=64", None),
        ("dqn ent_coef=0", None),
        ("ppo env=Seaquest-v0", None),
        ("ppo env_params.wind=1", None),
        ("a2c", None),
    ],
)
def test_a_name_is_suggested_only_where_it_is_close(line, meant, command):
    status, _, err = command(line)
    assert status == 2
    assert re.findall(r"Did you mean '(.*)'\?", err) == ([meant] if meant else [])


def test_list(command):
    assert {"ppo", "dqn", "CartPole-v1", "Breakout-MinAtar"} <= set(command("list")[1].split())
    assert "env_params.max_torque=2.0" in command("list pendulum-v1")[1]


@pytest.mark.parametrize(
    ("line", "phrase"),
    [("pop", "Did you mean 'ppo'"), ("ppo --lr 1", "key=value"), ("ppo lr=1 LR=2", "set twice")],
)
def test_bad_words(line, phrase, command):
    status, _, err = command(line)
    assert status == 2
    assert phrase in err


def test_the_module_exits_with_status_2_and_no_traceback(tmp_path):
    done = python("-m", "eqxrl", "dqn", "recipe=none", "lr=-1", cwd=tmp_path, check=False)
    assert (done.returncode, done.stdout) == (2, "")
    assert done.stderr == "error: lr=-1: must be a positive number. (lr: Learning rate.)\n"
    assert not list(tmp_path.iterdir())
