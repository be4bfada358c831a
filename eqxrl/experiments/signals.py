"""Turn Ctrl-C and SIGTERM into a request to stop, so that there is time for a checkpoint."""

import contextlib
import signal
import threading
from collections.abc import Iterator
from typing import Any

_UNHANDLED: dict[signal.Signals, Any] = {
    signal.SIGINT: signal.default_int_handler,
    signal.SIGTERM: signal.SIG_DFL,
}


@contextlib.contextmanager
def stop_on_signals(stop: threading.Event) -> Iterator[None]:
    """Within this block a signal sets `stop`. A handler of the program's own is left alone.

    Raising from the handler would not do: JAX's garbage-collection hook can swallow the exception.
    """
    in_main_thread = threading.current_thread() is threading.main_thread()
    taken = [x for x in _UNHANDLED if in_main_thread and signal.getsignal(x) == _UNHANDLED[x]]

    def request_stop(*_: object) -> None:
        stop.set()
        if signal.SIGINT in taken:  # a second Ctrl-C does not wait
            signal.signal(signal.SIGINT, signal.default_int_handler)

    for number in taken:
        signal.signal(number, request_stop)
    try:
        yield
    finally:
        for number in taken:
            signal.signal(number, _UNHANDLED[number])
