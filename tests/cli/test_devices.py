"""GPUs and Slurm's layouts, each played by a stand-in, and the compilation cache."""

import os
import re
import socket
import types

import jax
import pytest

from eqxrl.cli.devices import memory_share, own_gpus, unused_gpu_notice
from eqxrl.experiments.plan import describe_devices
from tests.helpers import python

on_a_cpu = pytest.mark.skipif(jax.default_backend() != "cpu", reason="JAX has a GPU here")


@pytest.fixture
def nvidia_smi(tmp_path, monkeypatch):
    """Install one that gives this answer, on a machine where nobody has chosen a platform."""

    def install(answer):
        (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\necho '{answer}'\n")
        (tmp_path / "nvidia-smi").chmod(0o755)

    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    chosen = jax.config.values["jax_platforms"]
    jax.config.update("jax_platforms", None)
    yield install
    jax.config.update("jax_platforms", chosen)


@on_a_cpu
@pytest.mark.parametrize(
    ("answer", "remedy"),
    [
        ("NVIDIA H100 80GB HBM3, 580.65.06, 9.0", 'pip install ".[cuda]"'),
        ("NVIDIA A100-SXM4-40GB, 550.54.14, 8.0", 'pip install ".[cuda12]"'),
        ("Tesla V100-SXM2-16GB, 580.65.06, 7.0", 'pip install ".[cuda12]"'),
        ("Tesla T4, 515.65.01, 7.5", "needs driver 525"),
    ],
)
def test_an_unused_gpu_is_named_with_what_mends_it(answer, remedy, nvidia_smi):
    nvidia_smi(answer)
    assert answer.partition(",")[0] in unused_gpu_notice()
    assert remedy in unused_gpu_notice()


@on_a_cpu
def test_nothing_is_said_without_a_gpu_or_to_one_who_chose_the_cpu(nvidia_smi, monkeypatch):
    assert unused_gpu_notice() is None
    nvidia_smi("No devices were found")
    assert unused_gpu_notice() is None
    nvidia_smi("Tesla T4, 580.65.06, 7.5")
    for hidden in ("", "-1"):
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", hidden)
        assert unused_gpu_notice() is None
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    assert unused_gpu_notice()
    jax.config.update("jax_platforms", "cpu")
    assert unused_gpu_notice() is None


@on_a_cpu
def test_the_command_tells_of_an_unused_gpu_and_trains(nvidia_smi, command, tmp_path):
    nvidia_smi("Tesla T4, 580.65.06, 7.5")
    small = "recipe=none total_timesteps=500 hidden_sizes=[] eval_episodes=0"
    status, _, err = command(f"dqn {small} out={tmp_path / 'run'}")
    assert status == 0
    assert "JAX cannot use this machine's Tesla T4, so this trains on the CPU." in err
    assert "Compiling DQN on CartPole-v1 for the CPU..." in err


def test_gpus_are_named_and_counted(monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    monkeypatch.setattr(jax, "devices", lambda: [types.SimpleNamespace(device_kind="H100")] * 8)
    assert describe_devices() == "8 x H100"
    monkeypatch.setattr(jax, "process_count", lambda: 2)
    assert describe_devices() == "8 x H100 in 2 processes"


def task(layout, rank, visible, node=0, **more):
    variables = {"STEP_TASKS_PER_NODE": layout, "LOCALID": rank, "NODEID": node, **more}
    variables = {f"SLURM_{name}": str(value) for name, value in variables.items()}
    return variables | ({"CUDA_VISIBLE_DEVICES": visible} if visible else {})


ALL = []


@pytest.mark.parametrize(
    ("variables", "gpus"),
    [
        pytest.param(task("4(x2)", 2, "0,1,2,3", GPUS_ON_NODE=4), [2], id="a task per GPU"),
        pytest.param(task("1(x2)", 0, "0,1,2,3", node=1), ALL, id="a task per node"),
        pytest.param(task("2(x2)", 1, "4,5,6,7"), [2, 3], id="two GPUs each"),
        pytest.param(task("2(x3),1", 0, "0,1", node=3), ALL, id="alone on the last node"),
        pytest.param(task("4", 3, "0", GPUS_PER_TASK=1), ALL, id="gpus-per-task=1"),
        pytest.param(task("2", 1, "0,1", GPUS_PER_TASK="h100:2"), ALL, id="gpus-per-task=h100:2"),
        pytest.param(task("2", 1, "2,3", GPUS_ON_NODE=4), ALL, id="gpu-bind"),
        pytest.param(task("2", 1, "0,1", GPUS_PER_TASK=1), [1], id="gpu-bind=none"),
        pytest.param(task("4", 3, "0,1"), [1], id="more tasks than GPUs"),
        pytest.param(task("4", 3, None), None, id="no GPUs"),
        pytest.param(task("1", 0, "0,1") | {"JAX_LOCAL_DEVICE_IDS": "1"}, None, id="the user's"),
    ],
)
def test_a_slurm_task_takes_its_own_gpus(variables, gpus):
    assert own_gpus(variables) == gpus


@pytest.mark.parametrize(
    ("variables", "fraction"),
    [
        pytest.param(task("4", 0, "0,1,2,3"), None, id="a task per GPU"),
        pytest.param(task("4", 0, "0", GPUS_PER_TASK=1), None, id="gpus-per-task=1"),
        pytest.param(task("4", 0, "0", GPUS_ON_NODE=4), None, id="gpu-bind"),
        pytest.param(task("5", 0, "0,1"), 0.25, id="five tasks on two GPUs"),
        pytest.param(task("8", 0, "0", GPUS_ON_NODE=4), 0.375, id="ntasks-per-gpu=2"),
        pytest.param(task("4", 0, "0") | {"XLA_CLIENT_MEM_FRACTION": ".1"}, None, id="the user's"),
    ],
)
def test_slurm_tasks_that_share_a_gpu_share_its_memory(variables, fraction):
    assert [*map(float, memory_share(variables).values())] == ([fraction] if fraction else [])


@pytest.mark.parametrize(
    ("layout", "gpus"), [("1", "all None"), ("2", "0,1 None"), ("8", "0 0.375")]
)
def test_jax_is_told_a_slurm_task_s_gpus(layout, gpus):
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{listener.getsockname()[1]}"
    script = f"""
import jax, jaxlib.xla_client
from eqxrl.cli.devices import HostOptions, join
join(HostOptions(cluster="slurm", coordinator_address="{address}"))
options = jaxlib.xla_client.generate_pjrt_gpu_plugin_options()
print(jax.config.values["jax_cuda_visible_devices"], options.get("memory_fraction"))
"""
    job = task(layout, 0, "0,1,2,3", JOB_ID=1, STEP_NODELIST="127.0.0.1", NTASKS=1, PROCID=0)
    assert python("-c", script, env=os.environ | job).stdout == f"{gpus}\n"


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
from eqxrl.cli import devices
folder = pathlib.Path(platformdirs.user_cache_dir("eqxrl", ensure_exists=True))
folder.chmod(0o755)
for age, name in enumerate(["old-cache", "recent-cache"]):
    (folder / name).write_bytes(bytes(600_000))
    os.utime(folder / name, (age, age))
devices.LARGEST_CACHE = 1_000_000
devices.use_compilation_cache(True)
jax.jit(lambda x: x + 1)(1)
os.environ["JAX_COMPILATION_CACHE_DIR"] = str(folder)
devices.LARGEST_CACHE = 1
devices.use_compilation_cache(True)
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
