"""Whose copies a call steps.

A compiled program holds a ticket in place of an env's state. It names a session and counts its
steps, so that each ticket is good for one step, and a stale one is told from the latest.
"""

import atexit
import contextlib
import dataclasses
import enum
import itertools
import threading
from collections.abc import Iterable

import equinox as eqx
import numpy as np
from jaxtyping import ArrayLike, UInt32

from eqxrl.envs.hosted import interrupts
from eqxrl.envs.hosted.interface import AbstractHostedEnv
from eqxrl.envs.hosted.session import Leaves, Row, Session
from eqxrl.errors import InputError

Words = UInt32[np.ndarray, " word"]


class Ticket(eqx.Module):
    """All zeros once its copies are closed. The next step then opens others, and is skipped."""

    words: UInt32[ArrayLike, "*lane word"]


class Word(enum.IntEnum):
    SESSION = 0
    STEPS = 1
    CHECKSUM = 2  # of the first observations
    ENTROPY = 3  # and the next word
    HOLDS_ERRORS = 5
    ERROR = 6


WORDS = Word.ERROR + 1
_ENTROPY = slice(Word.ENTROPY, Word.ENTROPY + 2)
_IDENTITY = slice(Word.HOLDS_ERRORS)


@dataclasses.dataclass
class _Entry:
    """`unused` has the one ticket that is good for a step, until a thread takes it out."""

    session: Session
    env: AbstractHostedEnv
    interrupt_mark: int
    unused: dict[bytes, bool] = dataclasses.field(default_factory=dict)


_open: dict[int, _Entry] = {}
_listening: set[int] = set()  # those, and the sessions that are being opened
_opening_or_closing = threading.Lock()
_errors: dict[int, BaseException] = {}
_numbers = itertools.count(1)
_ERRORS_KEPT = 64


class Steward:
    """The host's side of the calls for one batch of envs, for one lane at a time."""

    def __init__(
        self, env: AbstractHostedEnv, num_envs: int, info_names: tuple[str, ...] | None
    ) -> None:
        self._env, self._num_envs, self._info_names = env, num_envs, info_names

    def open(self, ticket: Words, entropy: Words, obs: Leaves) -> _Entry:
        number = next(_numbers)
        with _opening_or_closing:
            _listening.add(number)
            mark = interrupts.listen()  # from before the copies are built, which can take long
        try:
            session = Session(self._env, entropy.tolist(), self._num_envs, self._info_names)
        except BaseException:
            close([number])
            raise
        entry = _open[number] = _Entry(session, self._env, mark)
        ticket[Word.SESSION], ticket[Word.STEPS], ticket[_ENTROPY] = number, 0, entropy
        ticket[Word.CHECKSUM] = session.start(obs)
        entry.unused = {ticket[_IDENTITY].tobytes(): True}
        return entry

    def step(
        self,
        ticket: Words,
        entropy: Words,
        actions: Leaves,
        cut: np.ndarray | None,
        reached: Leaves,
        obs: Leaves,
        table: np.ndarray,
    ) -> None:
        """Step the ticket's copies, and make it the next ticket."""
        entry = _open.get(ticket.item(Word.SESSION))
        if entry and not ticket[Word.HOLDS_ERRORS]:  # a keeper stops between iterations
            interrupts.check(entry.interrupt_mark)
        if entry and entry.env is not self._env:
            if entry.env != self._env:
                raise InputError(f"This state's envs are {entry.env!r}, and not {self._env!r}.")
            entry.env = self._env
        try:
            if entry is None or not entry.unused.pop(ticket[_IDENTITY].tobytes(), False):
                entry = self._replace(ticket, entropy, reached, obs, table)
            if entry is not None:
                entry.session.step(actions, cut, reached, obs, table)
                ticket[Word.STEPS] = (ticket.item(Word.STEPS) + 1) % 2**32
                entry.unused = {ticket[_IDENTITY].tobytes(): True}
        except (Exception, KeyboardInterrupt) as error:  # Ctrl-C, while a subprocess is silent
            if not ticket[Word.HOLDS_ERRORS]:
                raise
            close([ticket.item(Word.SESSION)], quietly=True)
            ticket[Word.ERROR] = keep_error(error)
            _skip([*reached, *obs], table, bad_start=True)

    def _replace(
        self, ticket: Words, entropy: Words, reached: Leaves, obs: Leaves, table: np.ndarray
    ) -> _Entry | None:
        """Copies for a ticket that has none. Gives them if they can take this step."""
        if ticket[Word.ERROR]:
            return _skip([*reached, *obs], table, bad_start=True)
        if not ticket[Word.SESSION]:
            return _skip(reached, table, self.open(ticket, entropy, obs).session.bad_start)
        if ticket[Word.STEPS]:
            raise InputError(
                "A Python env cannot go back, so a state that holds one can be stepped only once. "
                "This one has been stepped before, or its envs were closed. Go on from the latest "
                "state, and keep such steps out of a vmapped cond or while_loop."
            )
        # A start can be had again from its seeds. Lanes that share a key all come here but one.
        seen = ticket.item(Word.CHECKSUM)
        entry = self.open(ticket, ticket[_ENTROPY].copy(), obs)
        if ticket[Word.CHECKSUM] != seen:
            return _skip(reached, table, entry.session.bad_start)
        return entry


def _skip(blanks: Leaves, table: np.ndarray, bad_start: np.ndarray | bool) -> None:
    """A step that was not taken. It ends what came before, and nothing is learned from it."""
    for leaf in (*blanks, table):
        leaf.fill(0)
    table[[Row.TRUNCATED, Row.OVER, Row.SKIPPED]] = True
    table[Row.BAD_START] = bad_start


def close(sessions: Iterable[int], *, quietly: bool = False) -> None:
    """Close them all, even if one raises. `quietly` is for when another error is on its way."""
    with contextlib.suppress(*[Exception] * quietly), contextlib.ExitStack() as stack:
        with _opening_or_closing:
            numbers = set(map(int, sessions)) & _listening
            entries = [_open.pop(number) for number in numbers & _open.keys()]
            _listening.difference_update(numbers)
            if numbers and not _listening:
                interrupts.stop_listening()
        for entry in entries:
            stack.callback(entry.session.copies.close)


def keep_error(error: BaseException) -> int:
    """An exception cannot pass through a compiled program, but its number can."""
    for old in list(_errors)[:-_ERRORS_KEPT]:
        _errors.pop(old, None)
    _errors[number := next(_numbers)] = error
    return number


def take_error(number: int) -> BaseException | None:
    return _errors.pop(number, None)


atexit.register(lambda: close(list(_open), quietly=True))
