import os
import re
import sys

import jax
import pytest

import eqxrl
from eqxrl.cli import main
from eqxrl.cli.configure import known_settings
from eqxrl.cli.main import AGENTS, COMMANDS
from eqxrl.settings import settings_of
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


def a_new_user(home):
    """An environment with an empty home, and nothing of the suite's own compilation cache."""
    kept = {name: value for name, value in os.environ.items() if not re.match("JAX_.*CACHE", name)}
    return kept | dict.fromkeys(["HOME", "XDG_CACHE_HOME"], str(home))


@pytest.mark.slow
def test_the_compilation_cache_serves_other_seeds_and_rates_and_can_be_turned_off(tmp_path):
    def cached_after(*words, **variables):
        environment = a_new_user(tmp_path) | variables
        small = ["total_timesteps=500", "learning_starts=0", "hidden_sizes=[]", "eval_episodes=0"]
        done = python(
            "-m", "eqxrl", "dqn", "recipe=none", *small, *words, cwd=tmp_path, env=environment
        )
        said = [line.split()[0] for line in done.stderr.splitlines()]
        assert said == ["Shortened", "Network:", "Compiling", "100%"]  # and no warning
        return {path.name for path in tmp_path.rglob("*-cache")}

    assert not cached_after("compilation_cache=false", JAX_COMPILATION_CACHE_DIR=str(tmp_path))
    first = cached_after()
    assert any("advance" in name for name in first)
    assert cached_after("seed=1", "lr=0.01", "env_params.gravity=3") == first


def test_the_cache_evicts_its_oldest_entries_but_none_from_a_folder_of_the_user_s(tmp_path):
    script = """
import jax, pathlib, platformdirs, os
from eqxrl.cli import cache
folder = pathlib.Path(platformdirs.user_cache_dir("eqxrl", ensure_exists=True))
folder.chmod(0o755)
for age, name in enumerate(["old-cache", "recent-cache"]):
    (folder / name).write_bytes(bytes(600_000))
    os.utime(folder / name, (age, age))
cache.LARGEST_CACHE = 1_000_000
cache.use_compilation_cache(True)
jax.jit(lambda x: x + 1)(1)
os.environ["JAX_COMPILATION_CACHE_DIR"] = str(folder)
cache.LARGEST_CACHE = 1
cache.use_compilation_cache(True)
print(*sorted(path.name[:3] for path in folder.iterdir()))
"""
    done = python("-c", script, env=a_new_user(tmp_path))
    assert (done.stdout, done.stderr) == ("jit rec\n", "")  # JAX keeps no accounts of its own


def test_the_cache_is_private_and_drops_what_others_may_have_written(tmp_path):
    script = """
import pathlib, platformdirs
from eqxrl.cli.devices import use_compilation_cache
folder = pathlib.Path(platformdirs.user_cache_dir("eqxrl"))
for mode in (0o755, 0o775, None):
    use_compilation_cache(True)
    print(oct(folder.stat().st_mode & 0o777), len(list(folder.iterdir())))
    (folder / "planted-cache").touch()
    folder.chmod(mode or 0o700)
"""
    done = python("-c", script, env=a_new_user(tmp_path), umask=0)
    assert done.stdout == "0o700 0\n0o700 1\n0o700 0\n"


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
    assert sorted(listed) == sorted([*known_settings(agent), *main.DOTTED])
    assert listed[:3] == ["env", "total_timesteps", "lr"]


def test_the_groups_of_help_name_real_settings_and_all_those_of_a_run():
    grouped = set(" ".join(main.GROUPS.values()).split())
    known = [{*known_settings(agent), *main.DOTTED} for agent in AGENTS]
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
