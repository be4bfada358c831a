"""Wait for a program that steps Python envs, and raise what one of those raised."""

import contextlib
import re
from collections.abc import Iterator
from typing import TypeVar

import jax
import numpy as np
from jaxtyping import PyTree

from eqxrl.envs.hosted import tickets
from eqxrl.envs.hosted.calls import ERROR_LABEL, map_tickets, tickets_in
from eqxrl.envs.hosted.tickets import WORDS, Ticket, Word

Tree = TypeVar("Tree")


@contextlib.contextmanager
def own_errors() -> Iterator[None]:
    """Raise a Python env's exception itself, where JAX would only quote it in one of its own."""
    try:
        yield
    except (jax.errors.JaxRuntimeError, ValueError) as error:
        label = re.search(rf"{ERROR_LABEL}(\d+)", str(error))
        if not label or (own := tickets.take_error(int(label[1]))) is None:
            raise
        raise own from own.__cause__


class Keeper:
    """Looks after the Python envs in a state that is stepped from Python, call by call.

    Those envs keep an exception to themselves and skip their steps, so that the program ends
    with a state that can be saved.

    Attributes:
        error: The first such exception.
    """

    def __init__(self) -> None:
        self._sessions: list[int] = []
        self.error: BaseException | None = None

    @property
    def has_envs(self) -> bool:
        return bool(self._sessions)

    def take_over(self, state: Tree) -> Tree:
        """For a state whose envs have just been opened."""
        self.note(state)
        return map_tickets(lambda ticket: _holding_errors(ticket, keep=True), state)

    def start_anew(self, state: Tree) -> Tree:
        """For a state that was loaded or copied. Its next step opens other envs."""
        self.close()
        return map_tickets(lambda ticket: _holding_errors(ticket, keep=False), state)

    def note(self, state: PyTree) -> None:
        """Call it on each new state."""
        rows = [np.array(x.words).reshape(-1, WORDS) for x in tickets_in(state)]
        self._sessions = [number for each in rows for number in each[:, Word.SESSION].tolist()]
        for number in (number for each in rows for number in each[:, Word.ERROR].tolist()):
            if number and (error := tickets.take_error(number)):
                self.error = self.error or error

    def close(self) -> None:
        tickets.close(self._sessions, quietly=self.error is not None)


def _holding_errors(ticket: Ticket, *, keep: bool) -> Ticket:
    words = np.array(ticket.words) * np.uint32(keep)
    words[..., Word.HOLDS_ERRORS] = True
    return Ticket(jax.device_put(words, getattr(ticket.words, "sharding", None)))
