"""Keep the processes of `jax.distributed` in step. With one process, all of this is trivial."""

import contextlib
import itertools
import json
import time
from collections.abc import Callable
from typing import Any

import jax

from eqxrl.errors import InputError
from eqxrl.experiments import heartbeats

_POLL_SECONDS = 0.1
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
        gone = heartbeats.gone()  # read first: a process publishes its outcome before it leaves
        outcomes = {x: json.loads(text) for x, text in heartbeats.read(self._prefix).items()}
        for process, outcome in outcomes.items():
            if "error" in outcome:
                kind = InputError if outcome["bad_input"] else ConnectionAbortedError
                raise kind(f"Process {process} stopped: {outcome['error']}")
        for process, how in gone.items():
            if process not in outcomes:
                raise ConnectionAbortedError(f"Process {process} {how}")
        return outcomes

    def _publish(self, outcome: dict[str, Any]) -> None:
        assert self._prefix
        heartbeats.write(self._prefix, json.dumps(outcome))


def lead_does(work: Callable[[], Any]) -> Any:
    """The lead process does `work` while the others wait, and all get its result."""
    return Round().gather(work if is_lead() else lambda: None)[0]
