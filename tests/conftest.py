import atexit
import os
import runpy
import shutil
import signal
import tempfile
from pathlib import Path

# The suite's time goes into compiling, so trade some run time for it. Subprocesses inherit this.
os.environ["XLA_FLAGS"] = (
    "--xla_backend_optimization_level=0 --xla_cpu_parallel_codegen_split_count=1 "
    "--xla_backend_extra_options=xla_cpu_disable_new_fusion_emitters=true "
) + os.environ.get("XLA_FLAGS", "")
# Without source lines in its programs, JAX traces and lowers a quarter quicker.
os.environ["JAX_TRACEBACK_IN_LOCATIONS_LIMIT"] = "0"
# Dozens of processes import the same modules, and need not each compile them.
os.environ["PYTHONDONTWRITEBYTECODE"] = ""
# Workers and subprocesses share compiled programs. Name a folder to keep them between sessions.
if "JAX_COMPILATION_CACHE_DIR" not in os.environ:
    os.environ["JAX_COMPILATION_CACHE_DIR"] = tempfile.mkdtemp(prefix="eqxrl-tests-")
    atexit.register(shutil.rmtree, os.environ["JAX_COMPILATION_CACHE_DIR"], ignore_errors=True)
os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"
# An entry that another process is still writing is compiled again, which is no cause for a warning.
os.environ["PYTHONWARNINGS"] = "ignore:Error reading persistent compilation cache entry"
os.environ["WANDB_ERROR_REPORTING"] = "false"
# On a GPU: leave memory for other test processes, and multiply in full float32.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
os.environ.setdefault("JAX_DEFAULT_MATMUL_PRECISION", "highest")

import hypothesis
import jax
import jaxtyping
import pytest
from jax.experimental.compilation_cache import compilation_cache

STARTUP = Path(__file__).parent / "startup"
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(STARTUP), os.getenv("PYTHONPATH")]))
runpy.run_path(str(STARTUP / "sitecustomize.py"))

# Check the shape annotations of the maths at run time. An agent's state may be a subclass's own.
jaxtyping.install_import_hook(["eqxrl.blocks", "eqxrl.nn"], "beartype.beartype")

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25)
hypothesis.settings.load_profile("seeded")

# A shell's background job ignores Ctrl-C, and so would the processes that tests send it to.
signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_configure(config):
    config.addinivalue_line("filterwarnings", os.environ["PYTHONWARNINGS"])


# Those that start last decide how long a worker sits idle at the end, so they must be short.
LONGEST_FILES = [
    *[
        "suites",
        "suite_details",
        "playground",
        "data_parallel",
        "distributed",
        "resume",
        "contract",
        "contract_further",
    ],
    *["lock_step", "notebooks", "manual", "any_module", "gradients", "invalid_steps", "migrations"],
    *["value_agents", "extending_runs", "pbt", "main", "train", "sweep", "ppo", "parity"],
    *["recurrent", "x64", "entries"],
]


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    ranks = {f"test_{name}": rank for rank, name in enumerate(LONGEST_FILES)}
    items.sort(key=lambda item: ranks.get(item.path.stem, len(ranks)))


@pytest.fixture(autouse=True)
def _keep_the_compilation_cache():
    """`compilation_cache=false` is global, and must not outlast the test that gave it."""
    enabled = jax.config.jax_enable_compilation_cache
    yield
    if jax.config.jax_enable_compilation_cache != enabled:
        jax.config.update("jax_enable_compilation_cache", enabled)
        compilation_cache.reset_cache()


@pytest.fixture
def command(capsys):
    """Run the command line in this process: `command("ppo lr=1") -> (status, stdout, stderr)`."""
    import shlex

    import eqxrl

    def call(line, agent=None):
        try:
            eqxrl.main(agent, shlex.split(line))
            status = 0
        except SystemExit as stop:
            status = stop.code
        return status, *capsys.readouterr()

    return call
