"""No test may leave a Python env or a subprocess behind."""

import multiprocessing

import pytest

from tests.python_envs import (
    LIVE,
)


@pytest.fixture(autouse=True)
def _nothing_stays_open():
    yield
    assert not LIVE
    assert not multiprocessing.active_children()
