"""JAX fixes its devices when it starts, so these tests run in a process of their own."""

import os

import pytest

from tests.helpers import python

# On busy cores, a device may be long in coming to a collective, and XLA would end the process.
_PATIENT = " --xla_cpu_collective_call_terminate_timeout_seconds=600"


@pytest.mark.slow
def test_on_four_devices():
    variables = os.environ | {"JAX_NUM_CPU_DEVICES": "4", "JAX_PLATFORMS": "cpu"}
    variables["XLA_FLAGS"] += _PATIENT
    tests = "tests/training/on_four_devices.py"
    done = python("-m", "pytest", "-n0", "-q", tests, env=variables, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
