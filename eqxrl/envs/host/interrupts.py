"""Notice Ctrl-C while the main thread waits in a compiled program.

Python runs a signal's handler only in that thread, so only once the program has ended, and XLA
steps the envs from threads of its own. `faulthandler` acts at once, and then passes the signal on.
It writes a traceback into a file, whose growth any thread can see.

`signal.set_wakeup_fd` would not do. Only the main thread may call it, and under the user's own
`jit` no code of ours runs there.
"""

import atexit
import faulthandler
import functools
import os
import signal
import tempfile
import threading

_lock = threading.Lock()
_listeners = 0


def start_listening() -> None:
    """Listen until each call of this has been followed by one of `stop_listening`."""
    global _listeners
    with _lock:
        _listeners += 1
        if _can_listen():
            faulthandler.unregister(signal.SIGINT)  # `signal.signal` may have displaced it since
            faulthandler.register(signal.SIGINT, _log(), all_threads=False, chain=True)


def stop_listening() -> None:
    global _listeners
    with _lock:
        _listeners -= 1
        if not _listeners and _can_listen():
            faulthandler.unregister(signal.SIGINT)


def now() -> int:
    """A number that grows with each Ctrl-C."""
    return os.lseek(_log(), 0, os.SEEK_CUR)


def raise_if_any(since: int) -> None:
    """Raise if Ctrl-C came since that `now()`, unless the program has a handler of its own."""
    if now() > since and signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        raise KeyboardInterrupt


def _can_listen() -> bool:
    return hasattr(faulthandler, "register") and callable(signal.getsignal(signal.SIGINT))


@functools.cache
def _log() -> int:
    file = tempfile.TemporaryFile()  # noqa: SIM115
    atexit.register(file.close)
    return file.fileno()
