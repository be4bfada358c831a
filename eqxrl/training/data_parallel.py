"""One run on several devices: each steps a copy of the agent that has its share of the envs.

The blocks pool gradients and statistics. An agent whose copies would come to differ is refused.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax.core import Tracer
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array, Int, PRNGKeyArray, PyTree

from eqxrl.agent import AbstractAgent, Report
from eqxrl.blocks.collectives import DEVICES, max_over_devices
from eqxrl.blocks.loops import spare_keys
from eqxrl.blocks.rollout import ResetPool
from eqxrl.errors import InputError
from eqxrl.training import loop, split_checks
from eqxrl.training.sharded_state import ShardedState


def mesh_of(devices: Any) -> Mesh:
    return Mesh(list(devices), (DEVICES,))


def start(
    agent: AbstractAgent, state: PyTree, key: PRNGKeyArray, log_points: int, mesh: Mesh | None
) -> loop.Carry:
    """`loop.start`. With a mesh, the state is spread over it, or the agent is refused."""
    carry = loop.start(agent, state, key, log_points)
    if mesh is None:
        return carry
    axis_env, iterations = [(DEVICES, mesh.size)], agent.iterations

    def first_state() -> PyTree:
        own = _share_of(agent, mesh.size)
        if own.iterations != iterations:
            raise InputError("its steps_per_iteration must be in proportion to num_envs.")
        return loop.initial_state(own, key)

    def one_iteration(sharded: ShardedState, iteration: Int[Array, ""]) -> Any:
        state, report = _step(
            _share_of(agent, mesh.size), sharded.share(), iteration, _own_key(key)
        )
        return sharded.with_share(state), report

    with split_checks.refusing(agent, mesh.size):
        split_checks.check_totals(agent, state, mesh.size)
        _, share = jax.make_jaxpr(first_state, axis_env=axis_env, return_shape=True)()
        sharded = ShardedState.of(state, share, mesh)
        shapes = jax.eval_shape(sharded.with_share, share)
        own_step = jax.make_jaxpr(one_iteration, axis_env=axis_env)(shapes, jnp.int32(0))
        whole_step = jax.make_jaxpr(lambda at: loop.step(agent, state, at, key))(jnp.int32(0))
        split_checks.check_schedules(own_step, whole_step)
        split_checks.check_replicas(own_step, sharded)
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
    # JAX's own check would fail on any env with a plain `scan`, so `check_replicas` stands in.
    options: Any = {"mesh": sharded.mesh, "check_vma": False}
    return jax.shard_map(on_each_device, in_specs=(specs,), out_specs=specs, **options)(carry)


def moved_to(mesh: Mesh | None, tree: PyTree) -> PyTree:
    """The inputs of a run, with those that are bound to other devices moved to its own."""

    def move(leaf: Any) -> Any:
        if isinstance(leaf, Tracer) or not (isinstance(leaf, jax.Array) and leaf.committed):
            return leaf
        sharding = leaf.sharding
        is_from_a_run = isinstance(sharding, NamedSharding) and DEVICES in sharding.mesh.shape
        if mesh is None:
            return jax.device_put(leaf, jax.local_devices()[0]) if is_from_a_run else leaf
        spec = sharding.spec if is_from_a_run else PartitionSpec()  # pyright: ignore[reportAttributeAccessIssue]
        return jax.device_put(leaf, NamedSharding(mesh, spec))

    return jax.tree.map(move, tree)


def whole(state: PyTree) -> PyTree:
    """A state as one device would hold it, whether or not it is sharded."""
    return state.whole() if isinstance(state, ShardedState) else state


def _share_of(agent: AbstractAgent, devices: int) -> AbstractAgent:
    return dataclasses.replace(agent, **split_checks.shares_of(agent, devices))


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
