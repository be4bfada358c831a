"""Open, step and close an env's copies from inside a compiled program."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import jax.extend.backend
import jax.numpy as jnp
import numpy as np
from jax.experimental import io_callback
from jax.experimental.buffer_callback import buffer_callback
from jaxlib import xla_client
from jaxtyping import Array, Bool, Float, PRNGKeyArray, PyTree, Shaped, UInt32

from eqxrl.envs.hosted import tickets
from eqxrl.envs.hosted.interface import AbstractHostedEnv
from eqxrl.envs.hosted.session import Row
from eqxrl.envs.hosted.tickets import WORDS, Steward, Ticket, Word
from eqxrl.envs.spaces import Box, Discrete, Space, start_of, zeros_of
from eqxrl.errors import InputError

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

    def close(outputs: list[np.ndarray], _: list[np.ndarray]) -> None:
        tickets.close([outputs[0].item(Word.SESSION)])
        outputs[0].fill(0)

    def closed(ticket: Ticket) -> Ticket:
        shape = jax.ShapeDtypeStruct(np.shape(ticket.words), jnp.uint32)
        return Ticket(_call_out(close, [shape], ticket.words, [], must_run=True)[0])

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
            tickets.close(outputs[0][..., Word.SESSION].ravel(), quietly=True)
            label = f"{ERROR_LABEL}{tickets.keep_error(error)}"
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
