"""The host's side of the callbacks: find the envs that a handle names, and step them.

A compiled program holds a handle in place of a Python env's state. The handle counts the steps
too, so each is good for one step, and an old state that is stepped again can be refused.
"""

import atexit
import contextlib
import dataclasses
import enum
import itertools
from collections.abc import Iterable

import numpy as np
from jaxtyping import Bool, UInt32

from eqxrl.envs.host import interrupts
from eqxrl.envs.host.autoreset import AutoResetEnvs, Leaves, Row, StepBuffers
from eqxrl.envs.host.base import AbstractHostedEnv
from eqxrl.errors import InputError

Words = UInt32[np.ndarray, " word"]


class Word(enum.IntEnum):
    """The entries of a handle."""

    ID = 0  # of the open envs, or 0 if there are none
    STEPS = 1
    CHECKSUM = 2  # of the first observations
    SEED = 3  # and the next word
    DEFERS_ERRORS = 5  # whether an exception skips the remaining steps, or ends the program
    ERROR = 6  # the id of a deferred exception


HANDLE_SIZE = Word.ERROR + 1
_SEED = slice(Word.SEED, Word.SEED + 2)
_POSITION = slice(Word.DEFERS_ERRORS)  # the words that name some envs at some step
_ERRORS_KEPT = 64


@dataclasses.dataclass
class _Entry:
    """`latest` holds the one position that may be stepped. Threads race to pop it."""

    envs: AutoResetEnvs
    env: AbstractHostedEnv
    opened_at: int
    latest: dict[bytes, bool] = dataclasses.field(default_factory=dict)


_open: dict[int, _Entry] = {}
_errors: dict[int, BaseException] = {}
_ids = itertools.count(1)


class CallbackServer:
    """Serves one batch of envs, for one index of any `vmap` at a time. Handles change in place.

    Args:
        logged: Whether steps report the scalars of `info`.
    """

    def __init__(self, env: AbstractHostedEnv, num_envs: int, *, logged: bool) -> None:
        self._env, self._num_envs = env, num_envs
        self._info_names = env.info_names if logged else None

    def open(self, handle: Words, seed: Words, obs: Leaves) -> Bool[np.ndarray, " env"]:
        """Open new envs and write their first observations. Gives where those are not finite."""
        interrupts.start_listening()  # before the envs are built, which can take long
        opened_at = interrupts.now()
        try:
            envs = AutoResetEnvs(self._env, seed.tolist(), self._num_envs, self._info_names)
        except BaseException:
            interrupts.stop_listening()
            raise
        number = next(_ids)
        entry = _open[number] = _Entry(envs, self._env, opened_at)
        handle[Word.ID], handle[Word.STEPS], handle[_SEED] = number, 0, seed
        handle[Word.CHECKSUM] = envs.reset(obs)
        entry.latest = {handle[_POSITION].tobytes(): True}
        return envs.bad_start

    def step(
        self, handle: Words, seed: Words, actions: Leaves, cut: np.ndarray | None, out: StepBuffers
    ) -> None:
        """Step the handle's envs, and advance the handle."""
        entry = _open.get(handle.item(Word.ID))
        if entry and not handle[Word.DEFERS_ERRORS]:  # else the caller stops between iterations
            interrupts.raise_if_any(since=entry.opened_at)
        if entry and entry.env is not self._env:
            if entry.env != self._env:
                raise InputError(f"This state's envs are {entry.env!r}, and not {self._env!r}.")
            entry.env = self._env  # so that later steps need not compare them
        try:
            if entry is None or not entry.latest.pop(handle[_POSITION].tobytes(), False):
                entry = self._reopen(handle, seed, out)
            if entry is not None:
                entry.envs.step(actions, cut, out)
                handle[Word.STEPS] = (handle.item(Word.STEPS) + 1) % 2**32
                entry.latest = {handle[_POSITION].tobytes(): True}
        except (Exception, KeyboardInterrupt) as error:  # Ctrl-C, while a subprocess is silent
            if not handle[Word.DEFERS_ERRORS]:
                raise
            with contextlib.suppress(Exception):
                close([handle.item(Word.ID)])
            handle[Word.ERROR] = store_error(error)
            _skip_step(out, bad_start=None)

    def _reopen(self, handle: Words, seed: Words, out: StepBuffers) -> _Entry | None:
        """For a handle that is not the latest: envs that can take this step, or it is skipped."""
        if handle[Word.ERROR]:
            return _skip_step(out, bad_start=None)
        if not handle[Word.ID]:  # closed, or loaded from a checkpoint
            return _skip_step(out, self.open(handle, seed, out.obs))
        if handle[Word.STEPS]:
            raise InputError(
                "A Python env cannot be rewound, so a state that holds one can be stepped only "
                "once. This state was stepped before, or its envs were closed. Continue from the "
                "latest state, and keep such steps out of a vmapped cond or while_loop."
            )
        # A first state can be rebuilt from its seed. Of the vmapped runs that share a key, all but
        # one come here.
        expected = handle.item(Word.CHECKSUM)
        bad_start = self.open(handle, handle[_SEED].copy(), out.obs)
        if handle[Word.CHECKSUM] != expected:
            return _skip_step(out, bad_start)
        return _open[handle.item(Word.ID)]


def _skip_step(out: StepBuffers, bad_start: Bool[np.ndarray, " env"] | None) -> None:
    """Report a step that was not taken. It ends the episodes, and nothing is learned from it.

    Args:
        bad_start: That of the new envs, or `None` if there are none and so no observations.
    """
    for leaf in (*out.next_obs, out.table, *(out.obs if bad_start is None else ())):
        leaf.fill(0)
    out.table[[Row.TRUNCATED, Row.OVER, Row.SKIPPED]] = True
    out.table[Row.BAD_START] = True if bad_start is None else bad_start


def close(ids: Iterable[int]) -> None:
    """Close those that are open, even if one raises."""
    with contextlib.ExitStack() as stack:
        for number in ids:
            if entry := _open.pop(int(number), None):
                stack.callback(entry.envs.vector_env.close)
                stack.callback(interrupts.stop_listening)


@atexit.register
def _close_all() -> None:
    with contextlib.suppress(Exception):
        close(list(_open))


def store_error(error: BaseException) -> int:
    """An exception cannot pass through a compiled program, but its id can."""
    for old in list(_errors)[:-_ERRORS_KEPT]:
        _errors.pop(old, None)
    _errors[number := next(_ids)] = error
    return number


def pop_error(number: int) -> BaseException | None:
    return _errors.pop(number, None)
