"""Open, step and close Python envs from inside a compiled program, and get their exceptions out."""

import contextlib
import functools
import itertools
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, PRNGKeyArray, PyTree, Shaped, UInt32

from eqxrl._compat import buffer_callback, io_callback, start_cpu_backend
from eqxrl.envs.host import server
from eqxrl.envs.host.autoreset import Row, StepBuffers, batched_layout, reward_rows
from eqxrl.envs.host.base import AbstractHostedEnv
from eqxrl.envs.host.server import HANDLE_SIZE, CallbackServer, Word
from eqxrl.envs.spaces import Box, Space, map_spaces, sizes_of, start_of, zeros_of
from eqxrl.envs.teams import agent_axis
from eqxrl.errors import InputError

Tree = TypeVar("Tree")

_ERROR_LABEL = "eqxrl-env-error-"
_HANDLE = jax.ShapeDtypeStruct((HANDLE_SIZE,), jnp.uint32)


class Handle(eqx.Module):
    """Stands for a batch of envs on the host.

    It is all zeros once they are closed. The next step then opens others, and is skipped.
    """

    words: UInt32[ArrayLike, "*batch word"]


class HostedStep(NamedTuple):
    """One step of each env.

    Attributes:
        next_obs: What the action led to; `obs` is what follows any reset.
        reward: What is learned from; `score` is what is reported.
        over: The whole episode ended. A lost life only sets `terminated`.
        cut: It ended only because the caller cut it.
        bad_start: The new episode's `obs` is not finite.
        skipped: No step was taken, because the envs had to be opened anew, or had failed.
    """

    next_obs: PyTree[Array]
    obs: PyTree[Array]
    reward: Float[Array, "env *agent"]
    score: Float[Array, " env"]
    terminated: Bool[Array, " env"]
    truncated: Bool[Array, " env"]
    over: Bool[Array, " env"]
    cut: Bool[Array, " env"]
    invalid: Bool[Array, " env"]
    bad_start: Bool[Array, " env"]
    skipped: Bool[Array, " env"]
    info: dict[str, Float[Array, " env"]]


def draw_seed(key: PRNGKeyArray, *shape: int) -> UInt32[Array, "*shape 2"]:
    return jax.random.bits(key, (*shape, 2), jnp.uint32)


def open_envs(
    env: AbstractHostedEnv, key: PRNGKeyArray, num_envs: int, *, logged: bool = True
) -> tuple[Handle, PyTree[Array], Bool[Array, " env"]]:
    """A handle of new envs, their observations, and where those are not finite."""
    host = CallbackServer(env, num_envs, logged=logged)
    obs_shapes, obs_tree = _obs_shapes(env, num_envs)

    def open_on_host(outputs: list[np.ndarray], inputs: list[np.ndarray]) -> None:
        handle, bad_start, *obs = outputs
        bad_start[...] = host.open(handle, inputs[0], obs)

    shapes = [_HANDLE, jax.ShapeDtypeStruct((num_envs,), bool), *obs_shapes]
    seed, closed = draw_seed(key), jnp.zeros(HANDLE_SIZE, jnp.uint32)
    words, bad_start, *obs = _callback(open_on_host, shapes, closed, [seed])
    return Handle(words), obs_tree.unflatten(obs), bad_start


def step_envs(
    env: AbstractHostedEnv,
    handle: Handle,
    action: PyTree[Shaped[Array, "env ..."]],
    seed: UInt32[Array, " 2"],
    *,
    logged: bool = True,
    cut: Bool[Array, " env"] | None = None,
) -> tuple[Handle, HostedStep]:
    """`seed` is for new envs, if the handle's were closed. `cut` ends episodes after this step."""
    parts = jax.tree.leaves(action)
    num_envs, info_names = len(parts[0]), env.info_names if logged else ()
    host = CallbackServer(env, num_envs, logged=logged)
    obs_shapes, obs_tree = _obs_shapes(env, num_envs)
    safe_action = map_spaces(_made_safe, env.action_space, _without_gradient(action))
    actions = jax.tree.leaves(batched_layout(env)(safe_action))
    num_actions, obs_start = len(actions), 2 + len(obs_shapes)

    def step_on_host(outputs: list[np.ndarray], inputs: list[np.ndarray]) -> None:
        out = StepBuffers(outputs[1], outputs[2:obs_start], outputs[obs_start:])
        to_cut = None if cut is None else inputs[-1]
        host.step(outputs[0], inputs[0], inputs[1 : 1 + num_actions], to_cut, out)

    rows = len(Row) + len(info_names) + (env.num_agents or 0)
    table_shape = jax.ShapeDtypeStruct((rows, num_envs), jnp.float32)
    shapes = [_HANDLE, table_shape, *obs_shapes, *obs_shapes]
    inputs = [seed, *actions, *([] if cut is None else [cut])]
    outputs = _callback(step_on_host, shapes, handle.words, inputs)
    table = outputs[1]
    # As with an env in JAX, a diverged seed's NaN is passed on, so that it shows as one.
    finite = [jnp.isfinite(part).reshape(num_envs, -1).all(axis=1) for part in parts]
    diverged = ~functools.reduce(jnp.logical_and, finite)
    return Handle(outputs[0]), HostedStep(
        next_obs=obs_tree.unflatten(outputs[2:obs_start]),
        obs=obs_tree.unflatten(outputs[obs_start:]),
        reward=jnp.where(diverged, jnp.nan, table[reward_rows(env)]).T,
        score=jnp.where(diverged, jnp.nan, table[Row.SCORE]),
        info={name: table[len(Row) + index] for index, name in enumerate(info_names)},
        **{row.name.lower(): table[row] > 0 for row in Row if row >= Row.TERMINATED},
    )


def call_on_host(
    function: Callable[[list[np.ndarray], list[np.ndarray]], None],
    shapes: Sequence[jax.ShapeDtypeStruct],
    inputs: list[Array],
) -> list[Array]:
    """Have `function(outputs, inputs)` fill in arrays of these shapes. It must have no state."""

    def call(outputs: list[np.ndarray], inputs: list[np.ndarray]) -> None:
        function(outputs[1:], inputs)

    return _callback(call, [_HANDLE, *shapes], jnp.zeros(HANDLE_SIZE, jnp.uint32), inputs)[1:]


def close_envs(state: Tree) -> Tree:
    """Close the Python envs that an agent's state, or any pytree, holds.

    Call it when you have stepped an agent's `init` and `step` yourself. `train` and `run` close
    their envs for you. It returns the state, and stepping that state starts new episodes.
    """

    def close_on_host(outputs: list[np.ndarray], _: list[np.ndarray]) -> None:
        server.close([outputs[0].item(Word.ID)])
        outputs[0].fill(0)

    def close(handle: Handle) -> Handle:
        shape = jax.ShapeDtypeStruct(np.shape(handle.words), jnp.uint32)
        return Handle(_callback(close_on_host, [shape], handle.words, [], must_run=True)[0])

    return _map_handles(close, state)


@contextlib.contextmanager
def raising_env_errors() -> Iterator[None]:
    """Raise a Python env's exception itself, where JAX would only quote it in one of its own."""
    try:
        yield
    except (jax.errors.JaxRuntimeError, ValueError) as error:
        label = re.search(rf"{_ERROR_LABEL}(\d+)", str(error))
        if not label or (original := server.pop_error(int(label[1]))) is None:
            raise
        raise original from original.__cause__


class OpenEnvs:
    """The Python envs in a state that is stepped from Python, call by call.

    After an exception they skip their steps and do not raise, so that the program ends with a
    state that can be saved.

    Attributes:
        error: The first such exception.
    """

    def __init__(self) -> None:
        self._ids: list[int] = []
        self.error: BaseException | None = None

    @property
    def has_envs(self) -> bool:
        return bool(self._ids)

    def take_over(self, state: Tree) -> Tree:
        """For a state whose envs have just been opened."""
        self.note(state)
        return _map_handles(lambda handle: _deferring_errors(handle, closed=False), state)

    def start_anew(self, state: Tree) -> Tree:
        """For a state that was loaded or copied. Its next step opens other envs."""
        self.close()
        return _map_handles(lambda handle: _deferring_errors(handle, closed=True), state)

    def note(self, state: PyTree) -> None:
        """Call it on each new state."""
        self._ids = []
        for handle in _handles_in(state):
            for words in np.reshape(np.array(handle.words), (-1, HANDLE_SIZE)).tolist():
                self._ids.append(words[Word.ID])
                error = server.pop_error(words[Word.ERROR])
                self.error = self.error or error

    def close(self) -> None:
        try:
            server.close(self._ids)
        except Exception:
            if self.error is None:  # else it would hide the error that caused it
                raise


def shares_memory() -> bool:
    """Whether NumPy can write into the program's arrays, which is ten times quicker."""
    return jax.default_backend() == "cpu"


def _callback(
    function: Callable[[list[np.ndarray], list[np.ndarray]], None],
    shapes: Sequence[jax.ShapeDtypeStruct],
    words: Any,
    inputs: list[Any],
    *,
    must_run: bool = False,
) -> list[Array]:
    """Have `function(outputs, inputs)` fill in the outputs, once for each index of any `vmap`.

    The first output begins as the handle. Handles order the calls, so only closing `must_run`.
    """

    def fill(outputs: list[np.ndarray], words: np.ndarray, *inputs: np.ndarray) -> None:
        outputs[0][...] = words
        try:
            if words.ndim == 1:
                return function(outputs, list(inputs))
            for index in itertools.product(*map(range, words.shape[:-1])):
                function([x[index] for x in outputs], [x[index] for x in inputs])
        except BaseException as error:  # the program ends here, so nothing else will close them
            with contextlib.suppress(Exception):
                server.close(outputs[0][..., Word.ID].ravel())
            label = f"{_ERROR_LABEL}{server.store_error(error)}"
            quoted = RuntimeError(f"{type(error).__name__}: {error} ({label})")
            raise quoted.with_traceback(error.__traceback__) from None

    def in_place(_context: Any, outputs: Any, *inputs: Any) -> None:
        fill(list(map(np.asarray, outputs)), *map(np.asarray, inputs))

    def by_copy(words: Any, *inputs: Any) -> list[np.ndarray]:
        batch_shape = words.shape[: words.ndim - shapes[0].ndim]
        outputs = [np.empty(batch_shape + x.shape, x.dtype) for x in shapes]
        fill(outputs, np.asarray(words), *map(np.asarray, inputs))
        return outputs

    if shares_memory():
        options = {"has_side_effect": must_run, "vmap_method": "broadcast_all"}
        return buffer_callback(in_place, list(shapes), **options)(words, *inputs)
    start_cpu_backend()
    if must_run:
        return io_callback(by_copy, list(shapes), words, *inputs)
    return jax.pure_callback(by_copy, list(shapes), words, *inputs, vmap_method="broadcast_all")


def _obs_shapes(env: AbstractHostedEnv, num_envs: int) -> tuple[list[jax.ShapeDtypeStruct], Any]:
    leaves, tree = jax.tree.flatten(jax.eval_shape(lambda: zeros_of(env.observation_space)))
    batch = (num_envs, *agent_axis(env))
    return [jax.ShapeDtypeStruct((*batch, *x.shape), x.dtype) for x in leaves], tree


def _made_safe(space: Space, action: Array) -> Array:
    """A diverged seed's action could crash a simulator, and with it the seeds beside it."""
    if isinstance(space, Box):
        return jnp.where(jnp.isfinite(action), action, space.midpoint)
    return jnp.clip(action, start_of(space), start_of(space) + sizes_of(space) - 1)


@jax.custom_jvp
def _without_gradient(action: PyTree[Array]) -> PyTree[Array]:
    return action


@_without_gradient.defjvp
def _refuse_gradient(*_: Any) -> Any:
    raise InputError(
        "A gradient cannot pass through a Python env. Use an env that is written in JAX."
    )


def _deferring_errors(handle: Handle, *, closed: bool) -> Handle:
    words = np.array(handle.words)
    if closed:
        words.fill(0)
    words[..., Word.DEFERS_ERRORS] = True
    return Handle(jax.device_put(words, getattr(handle.words, "sharding", None)))


def _map_handles(function: Callable[[Handle], Handle], tree: Tree) -> Tree:
    if not _handles_in(tree):
        return tree
    return jax.tree.map(lambda x: function(x) if _is_handle(x) else x, tree, is_leaf=_is_handle)


def _handles_in(tree: PyTree) -> list[Handle]:
    return list(filter(_is_handle, jax.tree.leaves(tree, _is_handle)))


def _is_handle(node: Any) -> bool:
    return isinstance(node, Handle)
