"""Notice Ctrl-C while the main thread waits in a compiled program.

Python runs a signal's handler only in that thread, so only once the program has ended, and XLA
steps the envs from threads of its own. `faulthandler` can act at once, and then passes the signal
on. It writes a traceback into a file, whose growth any thread can see.
"""

import atexit
import faulthandler
import functools
import os
import signal
import tempfile


def listen() -> int:
    """Begin to listen, and give a mark for `check`."""
    stop_listening()  # `signal.signal` may have displaced the handler since
    if _can_listen():
        faulthandler.register(signal.SIGINT, _log(), all_threads=False, chain=True)
    return mark()


def mark() -> int:
    return os.lseek(_log(), 0, os.SEEK_CUR)


def stop_listening() -> None:
    if _can_listen():
        faulthandler.unregister(signal.SIGINT)


def check(since: int) -> None:
    """Raise if Ctrl-C came since that mark, unless the program has a handler of its own."""
    if mark() > since and signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        raise KeyboardInterrupt


def _can_listen() -> bool:
    return hasattr(faulthandler, "register") and callable(signal.getsignal(signal.SIGINT))


@functools.cache
def _log() -> int:
    file = tempfile.TemporaryFile()  # noqa: SIM115
    atexit.register(file.close)
    return file.fileno()
