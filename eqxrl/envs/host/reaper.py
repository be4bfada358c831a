"""A small process that ends an env's subprocesses once their parent has died, however it did.

A subprocess cannot do that for itself, since it may be stuck in C with the interpreter's lock held.
This file is run as a script, and so imports nothing of eqxrl.
"""

import contextlib
import subprocess
import sys
from collections.abc import Iterable

import psutil

_SECONDS_TO_CLOSE = 3


def watch(pids: Iterable[int]) -> subprocess.Popen[bytes]:
    """Start a reaper. It waits for the end of its input, which only this process holds open."""
    return subprocess.Popen(
        [sys.executable, "-P", __file__, *map(str, pids)],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,  # out of reach of the signals that end the job
    )


def kill(process: psutil.Process) -> None:
    """Kill it, and any simulator that it has started."""
    with contextlib.suppress(psutil.Error):
        for each in (process, *process.children(recursive=True)):
            with contextlib.suppress(psutil.Error):
                each.kill()


def _reap(pids: Iterable[int]) -> None:
    processes = []  # unlike a bare id, a `Process` is not mistaken for a later one
    for pid in pids:
        with contextlib.suppress(psutil.NoSuchProcess):
            processes.append(psutil.Process(pid))
    sys.stdin.read()
    for process in psutil.wait_procs(processes, _SECONDS_TO_CLOSE)[1]:
        kill(process)


if __name__ == "__main__":
    _reap(map(int, sys.argv[1:]))
