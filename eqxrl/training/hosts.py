"""Keep the processes of `jax.distributed` in step. With one process, all of this is trivial."""

import itertools
import json
import time
from collections.abc import Callable
from typing import Any

import jax

# JAX has no public way to reach its coordination service. The public collectives would not do:
# they hang for good when a process is lost, and cannot be polled.
from jax._src.distributed import global_state

from eqxrl.errors import InputError

_POLL_SECONDS = 0.1
_rounds = itertools.count()


def is_lead() -> bool:
    return jax.process_index() == 0


class Round:
    """A piece of work that every process begins, and that fails for all if it fails for one."""

    def __init__(self) -> None:
        self._client: Any = global_state.client if jax.process_count() > 1 else None
        self._prefix = f"eqxrl/{next(_rounds)}/" if self._client else ""

    def gather(self, work: Callable[[], Any]) -> list[Any]:
        """Do this process's share, wait for the others, and give each one's result as JSON data."""
        if self._client is None:
            return [work()]
        try:
            self._publish({"result": work()})
        except BaseException as error:
            cause = str(error) or type(error).__name__
            self._publish({"error": cause, "bad_input": isinstance(error, InputError)})
            raise
        while len(outcomes := self.check()) < jax.process_count():
            time.sleep(_POLL_SECONDS)
        return [outcomes[process]["result"] for process in sorted(outcomes)]

    def check(self) -> dict[int, Any]:
        """The outcomes so far, by process. Raises if another process has failed."""
        entries = self._client.key_value_dir_get(self._prefix) if self._client else []
        outcomes = {int(key.rpartition("/")[2]): json.loads(text) for key, text in entries}
        for process, outcome in outcomes.items():
            if "error" in outcome:
                kind = InputError if outcome["bad_input"] else ConnectionAbortedError
                raise kind(f"Process {process} stopped: {outcome['error']}")
        return outcomes

    def _publish(self, outcome: dict[str, Any]) -> None:
        self._client.key_value_set(f"{self._prefix}{jax.process_index()}", json.dumps(outcome))


def lead_does(work: Callable[[], Any]) -> Any:
    """The lead process does `work` while the others wait, and all get its result."""
    return Round().gather(work if is_lead() else lambda: None)[0]
