"""Tell the errors of one config from those that must stop the whole job."""

import contextlib
import re
import traceback
from collections.abc import Iterator

from eqxrl.envs.hosted.waiting import own_errors
from eqxrl.errors import InputError

_LONGEST_MESSAGE = 500


class ConfigError(Exception):
    """An error in tracing, compiling or running a config's program."""

    def __init__(self, original: Exception) -> None:
        super().__init__(_one_line(original))
        self.original = original

    def let_go(self) -> None:
        """Free the arrays that its traceback holds, which the other configs may need room for."""
        traceback.clear_frames(self.__traceback__)
        traceback.clear_frames(self.original.__traceback__)


@contextlib.contextmanager
def config_at_fault() -> Iterator[None]:
    """Goes around a config's own work, and never around a callback or a write to the disk."""
    try:
        with own_errors():
            yield
    except InputError:
        raise
    except Exception as error:
        raise ConfigError(error) from error


def _one_line(error: Exception) -> str:
    """JAX quotes the whole traceback of a host callback, whose cause comes at its end."""
    text = str(error).strip()
    quoted = re.findall(r"^[\w.]+(?:Error|Exception): .*", text, re.MULTILINE)
    first = text.partition("\n")[0]
    line = quoted[-1] if quoted else f"{type(error).__name__}: {first}".removesuffix(": ")
    return line[:_LONGEST_MESSAGE]
