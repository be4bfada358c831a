"""Notice Ctrl-C while the main thread waits in a compiled program.

Python runs a signal's handler only in that thread, so only once the program has ended, and XLA
steps the envs from threads of its own. `faulthandler` can act at once, and then passes the signal
on. It writes a traceback into a file, whose growth any thread can see.
"""

import atexit
import contextlib
import dataclasses
import enum
import faulthandler
import functools
import itertools
import os
import re
import signal
import tempfile
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import equinox as eqx
import jax
import jax.extend.backend
import jax.numpy as jnp
import numpy as np
from jax.experimental import io_callback
from jax.experimental.buffer_callback import buffer_callback
from jaxlib import xla_client
from jaxtyping import Array, ArrayLike, Bool, Float, PRNGKeyArray, PyTree, Shaped, UInt32

from eqxrl.envs.host.base import AbstractHostedEnv
from eqxrl.envs.host.session import Leaves, Row, Session
from eqxrl.envs.spaces import Box, Discrete, Space, start_of, zeros_of
from eqxrl.errors import InputError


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


# MERGED
# Whose copies a call steps.
#
# A compiled program holds a ticket in place of an env's state. It names a session and counts its
# steps, so that each ticket is good for one step, and a stale one is told from the latest.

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
            mark = listen()  # from before the copies are built, which can take long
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
            check(entry.interrupt_mark)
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
                stop_listening()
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


# MERGED
# Open, step and close an env's copies from inside a compiled program.

Tree = TypeVar("Tree")

ERROR_LABEL = "eqxrl-env-error-"
_TICKET = jax.ShapeDtypeStruct((WORDS,), jnp.uint32)


class HostedStep(NamedTuple):
    """One step of each copy.

    Attributes:
        reached: What the action led to; `obs` is what follows any reset.
        reward: What is learned from; `score` is what is reported.
        over: The whole episode ended. A lost life only sets `terminated`.
        cut: It ended only because the caller cut it.
        bad_start: The new episode's `obs` is not sound.
        skipped: No step was taken, because the copies had to be opened anew, or had failed.
    """

    reached: PyTree[Array]
    obs: PyTree[Array]
    reward: Float[Array, " env"]
    score: Float[Array, " env"]
    terminated: Bool[Array, " env"]
    truncated: Bool[Array, " env"]
    over: Bool[Array, " env"]
    cut: Bool[Array, " env"]
    invalid: Bool[Array, " env"]
    bad_start: Bool[Array, " env"]
    skipped: Bool[Array, " env"]
    info: dict[str, Float[Array, " env"]]


def draw_entropy(key: PRNGKeyArray, *shape: int) -> UInt32[Array, "*shape 2"]:
    return jax.random.bits(key, (*shape, 2), jnp.uint32)


def open_envs(
    env: AbstractHostedEnv, key: PRNGKeyArray, num_envs: int, *, logged: bool = True
) -> tuple[Ticket, PyTree[Array], Bool[Array, " env"]]:
    """A ticket for new copies, their observations, and where those are not sound."""
    steward, (shapes, tree) = _steward(env, num_envs, logged), _obs_shapes(env, num_envs)

    def open_(outputs: list[np.ndarray], inputs: list[np.ndarray]) -> None:
        ticket, bad_start, *obs = outputs
        bad_start[...] = steward.open(ticket, inputs[0], obs).session.bad_start

    shapes = [_TICKET, jax.ShapeDtypeStruct((num_envs,), bool), *shapes]
    inputs = [draw_entropy(key)]
    words, bad_start, *obs = _call_out(open_, shapes, jnp.zeros(WORDS, jnp.uint32), inputs)
    return Ticket(words), tree.unflatten(obs), bad_start


def step_envs(
    env: AbstractHostedEnv,
    ticket: Ticket,
    action: Shaped[Array, "env ..."],
    entropy: UInt32[Array, " 2"],
    *,
    logged: bool = True,
    cut: Bool[Array, " env"] | None = None,
) -> tuple[Ticket, HostedStep]:
    """`entropy` seeds new copies if the ticket's were closed. `cut` ends episodes after this."""
    num_envs, names = len(action), env.info_names if logged else ()
    steward, (shapes, tree) = _steward(env, num_envs, logged), _obs_shapes(env, num_envs)
    harmless = _harmless(env.action_space, _without_gradient(action))
    actions = jax.tree.leaves(jax.vmap(env._action_layout)(harmless))
    parts, middle = len(actions), 2 + len(shapes)

    def step(outputs: list[np.ndarray], inputs: list[np.ndarray]) -> None:
        given = (inputs[0], inputs[1 : 1 + parts], None if cut is None else inputs[-1])
        steward.step(outputs[0], *given, outputs[2:middle], outputs[middle:], outputs[1])

    table = jax.ShapeDtypeStruct((len(Row) + len(names), num_envs), jnp.float32)
    inputs = [entropy, *actions, *([] if cut is None else [cut])]
    outputs = _call_out(step, [_TICKET, table, *shapes, *shapes], ticket.words, inputs)
    rows = outputs[1]
    # As with an env in JAX, a diverged seed's NaN goes on, so that it shows as one.
    diverged = ~jnp.isfinite(action).reshape(num_envs, -1).all(axis=1)
    return Ticket(outputs[0]), HostedStep(
        reached=tree.unflatten(outputs[2:middle]),
        obs=tree.unflatten(outputs[middle:]),
        reward=jnp.where(diverged, jnp.nan, rows[Row.REWARD]),
        score=jnp.where(diverged, jnp.nan, rows[Row.SCORE]),
        info={name: rows[len(Row) + index] for index, name in enumerate(names)},
        **{row.name.lower(): rows[row] > 0 for row in Row if row >= Row.TERMINATED},
    )


def close_envs(state: Tree) -> Tree:
    """Close the Python envs that an agent's state, or any pytree, holds.

    `train` and `run` do this themselves. Stepping the state that comes back starts new episodes.
    """

    def close_on_host(outputs: list[np.ndarray], _: list[np.ndarray]) -> None:
        close([outputs[0].item(Word.SESSION)])
        outputs[0].fill(0)

    def closed(ticket: Ticket) -> Ticket:
        shape = jax.ShapeDtypeStruct(np.shape(ticket.words), jnp.uint32)
        return Ticket(_call_out(close_on_host, [shape], ticket.words, [], must_run=True)[0])

    return map_tickets(closed, state)


def map_tickets(function: Callable[[Ticket], Ticket], tree: Tree) -> Tree:
    if not tickets_in(tree):
        return tree
    return jax.tree.map(lambda x: function(x) if _is_ticket(x) else x, tree, is_leaf=_is_ticket)


def tickets_in(tree: PyTree) -> list[Ticket]:
    return list(filter(_is_ticket, jax.tree.leaves(tree, _is_ticket)))


def _is_ticket(node: Any) -> bool:
    return isinstance(node, Ticket)


def _steward(env: AbstractHostedEnv, num_envs: int, logged: bool) -> Steward:
    return Steward(env, num_envs, env.info_names if logged else None)


def _obs_shapes(env: AbstractHostedEnv, num_envs: int) -> tuple[list[jax.ShapeDtypeStruct], Any]:
    leaves, tree = jax.tree.flatten(jax.eval_shape(lambda: zeros_of(env.observation_space)))
    return [jax.ShapeDtypeStruct((num_envs, *x.shape), x.dtype) for x in leaves], tree


def _harmless(space: Space, action: Array) -> Array:
    """What a diverged seed does could crash a simulator, and with it the seeds beside it."""
    if isinstance(space, Box):
        return jnp.where(jnp.isfinite(action), action, space.midpoint)
    sizes = space.n if isinstance(space, Discrete) else np.array(space.nvec)
    return jnp.clip(action, start_of(space), start_of(space) + sizes - 1)


@jax.custom_jvp
def _without_gradient(action: Array) -> Array:
    return action


@_without_gradient.defjvp
def _refuse_gradient(*_: Any) -> Any:
    raise InputError(
        "A gradient cannot pass through a Python env. Use an env that is written in JAX."
    )


def _call_out(
    function: Callable[[list[np.ndarray], list[np.ndarray]], None],
    shapes: Sequence[jax.ShapeDtypeStruct],
    words: Any,
    inputs: list[Any],
    *,
    must_run: bool = False,
) -> list[Array]:
    """Have `function(outputs, inputs)` fill in the outputs, once for each lane of any `vmap`.

    The first output begins as the ticket. Tickets order the calls, so only closing `must_run`.
    """

    def fill(outputs: list[np.ndarray], words: np.ndarray, *inputs: np.ndarray) -> None:
        outputs[0][...] = words
        try:
            if words.ndim == 1:
                return function(outputs, list(inputs))
            for lane in itertools.product(*map(range, words.shape[:-1])):
                function([x[lane] for x in outputs], [x[lane] for x in inputs])
        except BaseException as error:  # the program ends here, so nothing else will close them
            close(outputs[0][..., Word.SESSION].ravel(), quietly=True)
            label = f"{ERROR_LABEL}{keep_error(error)}"
            quoted = RuntimeError(f"{type(error).__name__}: {error} ({label})")
            raise quoted.with_traceback(error.__traceback__) from None

    def in_place(_context: Any, outputs: Any, *inputs: Any) -> None:
        fill(list(map(np.asarray, outputs)), *map(np.asarray, inputs))

    def by_copy(words: Any, *inputs: Any) -> list[np.ndarray]:
        lanes = words.shape[: words.ndim - shapes[0].ndim]
        outputs = [np.empty(lanes + x.shape, x.dtype) for x in shapes]
        fill(outputs, np.asarray(words), *map(np.asarray, inputs))
        return outputs

    if shares_memory():
        options = {"has_side_effect": must_run, "vmap_method": "broadcast_all"}
        return buffer_callback(in_place, list(shapes), **options)(words, *inputs)
    _start_cpu_back_end()
    if must_run:
        return io_callback(by_copy, list(shapes), words, *inputs)
    return jax.pure_callback(by_copy, list(shapes), words, *inputs, vmap_method="broadcast_all")


def _start_cpu_back_end() -> None:
    """JAX puts a callback's arguments on a CPU device, and `JAX_PLATFORMS=cuda` leaves it none."""
    back_ends = jax.extend.backend.backends()
    if "cpu" not in back_ends:
        back_ends.setdefault("cpu", xla_client.make_cpu_client())


def shares_memory() -> bool:
    """Whether NumPy can write into the program's arrays, which is ten times quicker."""
    return jax.default_backend() == "cpu"


# MERGED
# Wait for a program that steps Python envs, and raise what one of those raised.


@contextlib.contextmanager
def own_errors() -> Iterator[None]:
    """Raise a Python env's exception itself, where JAX would only quote it in one of its own."""
    try:
        yield
    except (jax.errors.JaxRuntimeError, ValueError) as error:
        label = re.search(rf"{ERROR_LABEL}(\d+)", str(error))
        if not label or (own := take_error(int(label[1]))) is None:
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
            if number and (error := take_error(number)):
                self.error = self.error or error

    def close(self) -> None:
        close(self._sessions, quietly=self.error is not None)


def _holding_errors(ticket: Ticket, *, keep: bool) -> Ticket:
    words = np.array(ticket.words) * np.uint32(keep)
    words[..., Word.HOLDS_ERRORS] = True
    return Ticket(jax.device_put(words, getattr(ticket.words, "sharding", None)))
