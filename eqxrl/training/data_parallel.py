"""One run on several devices: each steps a copy of the agent that has its share of the envs.

The blocks pool gradients and statistics. An agent whose copies would come to differ is refused.
"""

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Any

import jax
import jax.extend.core
import jax.extend.source_info_util
import jax.numpy as jnp
from jax.custom_batching import custom_vmap
from jax.sharding import Mesh, PartitionSpec
from jaxtyping import Array, Int, PRNGKeyArray, PyTree

from eqxrl.agent import AbstractAgent, Report
from eqxrl.blocks.collectives import DEVICES, max_over_devices
from eqxrl.blocks.loops import spare_keys
from eqxrl.blocks.rollout import EnvBatch, ResetPool
from eqxrl.envs.host.base import AbstractHostedEnv
from eqxrl.errors import InputError
from eqxrl.settings import settings_of
from eqxrl.training import loop
from eqxrl.training.sharded_state import ShardedState
from eqxrl.trees import leaves_by_path, nodes_by_path

TOTALS = ("num_envs", "batch_size", "buffer_size")
"""The settings of which each device gets an equal share."""


def mesh_of(devices: Any) -> Mesh:
    return Mesh(list(devices), (DEVICES,))


def start(
    agent: AbstractAgent, state: PyTree, key: PRNGKeyArray, log_points: int, mesh: Mesh | None
) -> loop.Carry:
    """`loop.start`. With a mesh, the state is spread over it, or the agent is refused."""
    carry = loop.start(agent, state, key, log_points)
    if mesh is None:
        return carry
    with _refusing(agent, mesh.size):
        _check_totals(agent, state, mesh.size)

        def first_state() -> PyTree:
            return loop.initial_state(_share_of(agent, mesh.size), key)

        on_one = jax.make_jaxpr(first_state, axis_env=[(DEVICES, mesh.size)], return_shape=True)
        sharded = ShardedState.of(state, share := on_one()[1], mesh)
        _check_schedules(agent, state, share, key, mesh.size)
        _check_replicas(agent, sharded, share, key)
    return carry._replace(state=sharded)


def advance(
    agent: AbstractAgent, carry: loop.Carry, key: PRNGKeyArray, first: Any, last: Any, **piece: Any
) -> loop.Carry:
    """`loop.advance`, for a carry whose state may be a `ShardedState`."""
    if not isinstance(sharded := carry.state, ShardedState):
        return loop.advance(agent, carry, key, first, last, **piece)

    def on_each_device(carry: loop.Carry) -> loop.Carry:
        own = _share_of(agent, sharded.mesh.size)
        start = carry._replace(state=carry.state.share())
        end = loop.advance(own, start, _own_key(key), first, last, step=_step, **piece)
        return end._replace(state=carry.state.with_share(end.state))

    specs: Any = loop.Carry(sharded.specs(), PartitionSpec())  # pyright: ignore[reportArgumentType]
    # JAX's own check would fail on any env with a plain `scan`, so `_check_replicas` stands in.
    options: Any = {"mesh": sharded.mesh, "check_vma": False}
    return jax.shard_map(on_each_device, in_specs=(specs,), out_specs=specs, **options)(carry)


def whole(state: PyTree) -> PyTree:
    """A state as one device would hold it, whether or not it is sharded."""
    return state.whole() if isinstance(state, ShardedState) else state


def _totals(agent: AbstractAgent) -> dict[str, int]:
    return {name: getattr(agent, name) for name in TOTALS if name in settings_of(agent)}


def _share_of(agent: AbstractAgent, devices: int) -> AbstractAgent:
    shares = {name: total // devices for name, total in _totals(agent).items()}
    return dataclasses.replace(agent, **shares)


def _own_key(key: PRNGKeyArray) -> PRNGKeyArray:
    """The first device keeps the run's key, so that the envs can be given one device's numbers."""
    index = jax.lax.axis_index(DEVICES)
    return jnp.where(index == 0, key, spare_keys(key, (jax.lax.axis_size(DEVICES),))[index])


def _step(
    agent: AbstractAgent, state: PyTree, iteration: Int[Array, ""], key: PRNGKeyArray
) -> tuple[PyTree, Report]:
    """After an iteration all pools skip to the same reset, so that one count holds for them all."""

    def skip(node: Any) -> Any:
        is_pool = isinstance(node, ResetPool)
        return node._replace(used=max_over_devices(node.used)) if is_pool else node

    state, report = loop.step(agent, state, iteration, key)
    return jax.tree.map(skip, state, is_leaf=lambda node: isinstance(node, ResetPool)), report


# Refusals


@contextlib.contextmanager
def _refusing(agent: AbstractAgent, devices: int) -> Iterator[None]:
    """The whole agent has been traced by now, so any error comes from splitting it."""
    refusal = f"{type(agent).__name__} cannot be split over {devices} devices"
    try:
        yield
    except InputError as error:
        raise InputError(f"{refusal}: {error}") from error
    except (AssertionError, TypeError, ValueError) as error:
        shares = " ".join(f"{name}={total // devices}" for name, total in _totals(agent).items())
        cause = str(error).strip().partition("\n")[0]
        raise InputError(f"{refusal}: with {shares} on each, it raises: {cause}") from error


def _check_totals(agent: AbstractAgent, state: PyTree, devices: int) -> None:
    if isinstance(agent.env, AbstractHostedEnv):
        raise InputError(f"{agent.env.name} runs in Python, and only envs in JAX can be split.")
    totals = _totals(agent)
    for name, total in totals.items():
        if total % devices:
            raise InputError(f"{name}={total} is their total, and must be a multiple of {devices}.")
    if not totals or ("num_envs" not in totals and nodes_by_path(state, EnvBatch)):
        raise InputError(
            "it needs the setting num_envs, or if it steps no envs batch_size, of which each "
            "device gets a share."
        )


def _check_replicas(
    agent: AbstractAgent, sharded: ShardedState, share: PyTree, key: PRNGKeyArray
) -> None:
    """With `vmap` standing in for the devices, what gains their axis is what differs among them."""
    devices, differs = sharded.mesh.size, []

    @custom_vmap
    def note(arrays: list[Array]) -> list[Array]:
        return arrays

    @note.def_vmap
    def _(_size: int, batched: Any, arrays: list[Array]) -> Any:
        differs[:] = batched[0]
        return arrays, batched[0]

    def one_iteration(arrays: list[Array]) -> list[Array]:
        state = dataclasses.replace(sharded, arrays=arrays).share()
        state, _ = _step(_share_of(agent, devices), state, jnp.int32(0), _own_key(key))
        return note(sharded.with_share(state).arrays)

    own_shapes = jax.eval_shape(sharded.with_share, share).arrays

    def stacked(own: Any, axis: int | None) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(own.shape if axis is None else (devices, *own.shape), own.dtype)

    in_axes = [None if axis is None else 0 for axis in sharded.axes]
    on_all = jax.vmap(one_iteration, (in_axes,), axis_name=DEVICES, axis_size=devices)
    jax.eval_shape(on_all, list(map(stacked, own_shapes, sharded.axes)))
    paths = leaves_by_path(sharded.structure.unflatten(sharded.arrays))
    for path, axis, is_different in zip(paths, sharded.axes, differs, strict=False):
        if is_different and axis is None:
            raise InputError(
                f"its state's {path!r} would differ between them. Take gradient steps with "
                "blocks.Learner, pool your own statistics with blocks.mean_over_devices, and draw "
                "noise for weights from blocks.same_on_all_devices(key)."
            )


def _check_schedules(
    agent: AbstractAgent, state: PyTree, share: PyTree, key: PRNGKeyArray, devices: int
) -> None:
    """A count of env steps that is worked out from a device's `num_envs` would run slow."""

    def own_step(state: PyTree, iteration: Int[Array, ""]) -> Any:
        return loop.step(_share_of(agent, devices), state, iteration, key)

    def whole_step(state: PyTree, iteration: Int[Array, ""]) -> Any:
        return loop.step(agent, state, iteration, key)

    own = jax.make_jaxpr(own_step, axis_env=[(DEVICES, devices)])(share, jnp.int32(0)).jaxpr
    on_one = jax.make_jaxpr(whole_step)(state, jnp.int32(0)).jaxpr
    expected = {number for number, _ in _schedule_constants(on_one, on_one.invars[-1:])}
    for number, equation in _schedule_constants(own, own.invars[-1:]):
        if number not in expected:
            line = jax.extend.source_info_util.summarize(equation.source_info)
            raise InputError(
                f"a schedule at {line} would change, since in step num_envs and "
                "steps_per_iteration are one device's. Use iteration / self.iterations, or count "
                "env steps with blocks.Clock."
            )


def _schedule_constants(jaxpr: Any, iteration: list[Any]) -> Iterator[tuple[float, Any]]:
    """The numbers that are combined with the iteration alone, each with its equation."""
    schedules = set(iteration)
    for equation in jaxpr.eqns:
        numbers = [x for x in equation.invars if isinstance(x, jax.extend.core.Literal)]
        known = [x not in numbers and x in schedules for x in equation.invars]
        if any(known) and sum(known) + len(numbers) == len(known):
            schedules.update(equation.outvars)
            yield from ((float(number.val), equation) for number in numbers)
        elif any(known) and equation.primitive.name == "jit":
            inner = equation.params["jaxpr"].jaxpr
            inputs = [x for x, is_known in zip(inner.invars, known, strict=True) if is_known]
            yield from _schedule_constants(inner, inputs)
