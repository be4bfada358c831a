"""Keep the processes of `jax.distributed` in step. With one process, all of this is trivial.

They talk through the key-value store of JAX's coordination service. The public collectives would
not do: they hang for good when a process is lost, and cannot be polled.
"""

import atexit
import collections
import contextlib
import functools
import itertools
import json
import queue
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import Any

import jax

from eqxrl._compat import distributed_client
from eqxrl.errors import InputError

PATIENCE = 30
"""Seconds of silence after which a process is lost. They are counted one by one, not read from a
clock, so that a job that was suspended as a whole continues."""

_POLL_SECONDS = 0.1
_BEATS, _LEFT = "eqxrl/beats/", "left"
_gone: dict[int, str] = {}  # what has become of each process that is no longer there
_lead_is_lost = threading.Event()
_rounds = itertools.count()


def is_lead() -> bool:
    return jax.process_index() == 0


class Round:
    """A piece of work that every process begins, and that fails for all if it fails for one."""

    def __init__(self) -> None:
        self._prefix = f"eqxrl/{next(_rounds)}/" if jax.process_count() > 1 else None

    def gather(self, work: Callable[[], Any]) -> list[Any]:
        """Do this process's share, wait for the others, and give each one's result as JSON data."""
        if self._prefix is None:
            return [work()]
        try:
            self._publish({"result": work()})
        except BaseException as error:
            cause = str(error) or type(error).__name__
            with contextlib.suppress(ConnectionAbortedError):  # the first error is the cause
                self._publish({"error": cause, "bad_input": isinstance(error, InputError)})
            raise
        while len(outcomes := self.check()) < jax.process_count():
            time.sleep(_POLL_SECONDS)
        return [outcomes[process]["result"] for process in sorted(outcomes)]

    def check(self) -> dict[int, Any]:
        """The outcomes so far, by process. Raises if another process has failed."""
        if self._prefix is None:
            return {}
        departed = dict(_gone)  # read first: a process publishes its outcome before it leaves
        outcomes = {x: json.loads(text) for x, text in _read(self._prefix).items()}
        for process, outcome in outcomes.items():
            if "error" in outcome:
                kind = InputError if outcome["bad_input"] else ConnectionAbortedError
                raise kind(f"Process {process} stopped: {outcome['error']}")
        for process, how in departed.items():
            if process not in outcomes:
                raise ConnectionAbortedError(f"Process {process} {how}")
        return outcomes

    def _publish(self, outcome: dict[str, Any]) -> None:
        assert self._prefix
        _write(self._prefix, json.dumps(outcome))


def lead_does(work: Callable[[], Any]) -> Any:
    """The lead process does `work` while the others wait, and all get its result."""
    return Round().gather(work if is_lead() else lambda: None)[0]


def take_over() -> None:
    """Watch the other processes in place of JAX, which aborts all of them when one is lost."""
    # This ends JAX's watch. The store stays open for as long as the lead lives.
    distributed_client().shutdown()
    leaving = threading.Event()
    watch = threading.Thread(target=_watch, args=(leaving,), daemon=True)
    watch.start()

    @atexit.register
    def leave() -> None:
        # The store lives in the lead, and the others have yet to read their last outcomes there.
        with contextlib.suppress(KeyboardInterrupt):
            while jax.process_index() == 0 and watch.is_alive() and _any_other_is_there():
                time.sleep(0.05)
        leaving.set()
        watch.join()


def _read(prefix: str) -> dict[int, str]:
    """What each process has written under this prefix."""
    entries = _call_store("key_value_dir_get", prefix)
    return {int(key.rpartition("/")[2]): text for key, text in entries}


def _write(prefix: str, text: str) -> None:
    _call_store("key_value_set", f"{prefix}{jax.process_index()}", text, True)


def _watch(leaving: threading.Event) -> None:
    last, silences = {}, collections.Counter()
    with contextlib.suppress(ConnectionAbortedError):
        for beat in itertools.count():
            _write(_BEATS, str(beat))
            beats = _read(_BEATS)
            for process in range(jax.process_count()):
                is_silent = beats.get(process) == last.get(process)
                silences[process] = silences[process] + 1 if is_silent else 0
                if beats.get(process) == _LEFT:
                    _gone[process] = "has ended"
                elif silences[process] >= PATIENCE:
                    _gone[process] = f"was lost: it has been silent for {PATIENCE} seconds"
            last = beats
            if leaving.wait(1):
                return _write(_BEATS, _LEFT)
    return None


def _any_other_is_there() -> bool:
    return len(_gone) < jax.process_count() - 1


@functools.cache
def _calls() -> queue.SimpleQueue:
    """One thread makes them all, because Python starts none once it has begun to exit."""
    calls = queue.SimpleQueue()

    def serve() -> None:
        while True:
            answer, call = calls.get()
            try:
                answer.set_result(call())
            except Exception as error:
                answer.set_exception(error)

    threading.Thread(target=serve, daemon=True).start()
    return calls


def _call_store(method: str, *arguments: Any) -> Any:
    """From another thread, because a call to a machine that has vanished never returns."""
    answer, call = Future(), functools.partial(getattr(distributed_client(), method), *arguments)
    if not _lead_is_lost.is_set():
        _calls().put((answer, call))
        if any(wait([answer], 1).done for _ in range(PATIENCE)):
            with contextlib.suppress(jax.errors.JaxRuntimeError):
                return answer.result()
    _lead_is_lost.set()
    raise ConnectionAbortedError("Process 0 was lost: it cannot be reached")
