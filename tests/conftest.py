import os
import signal

# The suite's time goes into compiling, so trade some run time for it. Subprocesses inherit this.
os.environ["XLA_FLAGS"] = (
    "--xla_backend_optimization_level=0 --xla_cpu_parallel_codegen_split_count=1 "
    "--xla_backend_extra_options=xla_cpu_disable_new_fusion_emitters=true "
) + os.environ.get("XLA_FLAGS", "")
os.environ["JAX_ENABLE_COMPILATION_CACHE"] = "false"
os.environ["WANDB_ERROR_REPORTING"] = "false"
# On a GPU: leave memory for other test processes, and multiply in full float32.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
os.environ.setdefault("JAX_DEFAULT_MATMUL_PRECISION", "highest")

import hypothesis
import jaxtyping
import pytest

# Check the shape annotations of the maths at run time.
jaxtyping.install_import_hook(["eqxrl.agents", "eqxrl.blocks", "eqxrl.nn"], "beartype.beartype")

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25)
hypothesis.settings.load_profile("seeded")

# A shell's background job ignores Ctrl-C, and so would the processes that tests send it to.
signal.signal(signal.SIGINT, signal.default_int_handler)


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
