"""An agent's state, spread over the devices of one run.

Whatever has a row for each env is split along that axis, and the rest is replicated. Results and
files hold the state as one device would, so a run can go on with any number of devices.
"""

import dataclasses
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.core import Tracer
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array, PyTree

from eqxrl.blocks.collectives import DEVICES
from eqxrl.blocks.replay import FrameReplay, PrioritizedReplay, Replay, SumTree
from eqxrl.blocks.rollout import ResetPool
from eqxrl.errors import InputError
from eqxrl.trees import is_key, leaves_by_path


class ShardedState(eqx.Module):
    """The arrays of a state, which may have leading axes of runs and may be on the host.

    Attributes:
        axes: For each array, the axis that is split, counted from its last. `None` is replicated.
        structure: That of the whole state, as `by_env` gives it.
        own_structure: That of one device's share, whose blocks know of fewer envs.
    """

    arrays: list[Array]
    axes: tuple[int | None, ...] = eqx.field(static=True)
    structure: Any = eqx.field(static=True)
    own_structure: Any = eqx.field(static=True)
    mesh: Mesh = eqx.field(static=True)

    @staticmethod
    def of(state: PyTree, share: PyTree, mesh: Mesh) -> "ShardedState":
        """`share` holds the shapes of one device's state. Where they are smaller, it is split."""
        whole, own = by_env(state, mesh.size), jax.eval_shape(by_env, share)
        arrays, own_arrays = leaves_by_path(whole), leaves_by_path(own)
        if odd := sorted(arrays.keys() ^ own_arrays.keys()):
            raise InputError(f"whether its state has {odd[0]!r} depends on the number of devices.")
        axes = tuple(
            _split_axis(x, arrays[x].shape, own_arrays[x].shape, mesh.size) for x in arrays
        )
        structures = jax.tree.structure(whole), jax.tree.structure(own)
        return ShardedState(list(arrays.values()), axes, *structures, mesh)

    def whole(self) -> PyTree:
        """The state as one device would hold it."""
        state = self.structure.unflatten(self.arrays)
        return _split_by_rows(by_slot(_split_by_rows(state, self.mesh), self.mesh.size), self.mesh)

    def with_whole(self, state: PyTree) -> "ShardedState":
        return dataclasses.replace(self, arrays=jax.tree.leaves(by_env(state, self.mesh.size)))

    def share(self) -> PyTree:
        """Under `shard_map`: this device's state, which is that of an agent with fewer envs."""
        return by_slot(self.own_structure.unflatten(self.arrays))

    def with_share(self, state: PyTree) -> "ShardedState":
        return dataclasses.replace(self, arrays=jax.tree.leaves(by_env(state)))

    def specs(self) -> "ShardedState":
        """A `PartitionSpec` in place of each array."""
        specs = [
            PartitionSpec() if axis is None else PartitionSpec(*[None] * (x.ndim + axis), DEVICES)
            for x, axis in zip(self.arrays, self.axes, strict=True)
        ]
        return dataclasses.replace(self, arrays=specs)

    def on_host(self) -> "ShardedState":
        """Every process of the mesh must call this. No device holds more than two shares."""
        pieces, passed_on = [], self
        for turn in range(self.mesh.size):
            if turn:
                passed_on = _from_next_device(passed_on)
            pieces.append([_to_host(array.addressable_data(0)) for array in passed_on.arrays])
        first = list(self.mesh.devices).index(self.arrays[0].addressable_shards[0].device)
        in_order = pieces[-first:] + pieces[:-first]
        arrays = []
        for like, axis, *parts in zip(self.arrays, self.axes, *in_order, strict=True):
            joined = parts[0] if axis is None else np.concatenate(parts, like.ndim + axis)
            if is_key(like):
                joined = jax.random.wrap_key_data(
                    jnp.asarray(joined), impl=jax.random.key_impl(like)
                )
            arrays.append(joined)
        return dataclasses.replace(self, arrays=arrays)


def shardings_of(tree: PyTree, mesh: Mesh) -> PyTree:
    """For each leaf of a tree. All but the split arrays of a `ShardedState` are replicated."""

    def specs(node: Any) -> Any:
        return node.specs() if isinstance(node, ShardedState) else PartitionSpec()

    tree = jax.tree.map(specs, tree, is_leaf=lambda node: isinstance(node, ShardedState))
    return jax.tree.map(lambda spec: NamedSharding(mesh, spec), tree)


def put_on(mesh: Mesh, tree: PyTree) -> PyTree:
    """Each process fills its own devices. `jax.device_put` would first compare their copies."""

    def put(leaf: Any, sharding: NamedSharding) -> Array:
        data = _to_host(leaf)
        array = jax.make_array_from_callback(data.shape, sharding, data.__getitem__)
        if is_key(leaf):
            return jax.random.wrap_key_data(array, impl=jax.random.key_impl(leaf))
        return array

    return jax.tree.map(put, tree, shardings_of(tree, mesh))


def _to_host(leaf: Any) -> np.ndarray:
    return np.array(jax.random.key_data(leaf) if is_key(leaf) else leaf)


@jax.jit
def _from_next_device(state: ShardedState) -> ShardedState:
    devices, specs = state.mesh.size, state.specs()
    ring = [((device + 1) % devices, device) for device in range(devices)]

    def pass_on(state: ShardedState) -> ShardedState:
        return jax.lax.ppermute(state, DEVICES, ring)

    options: Any = {"mesh": state.mesh, "check_vma": False}
    return jax.shard_map(pass_on, in_specs=(specs,), out_specs=specs, **options)(state)


def _split_axis(
    path: str, whole: tuple[int, ...], own: tuple[int, ...], devices: int
) -> int | None:
    if whole == own:
        return None
    for axis in range(len(own)):
        if whole == (*own[:axis], own[axis] * devices, *own[axis + 1 :]):
            return axis - len(own)
    raise InputError(f"its state's {path!r} has shape {whole}, but {own} on each device.")


# A few blocks mix their envs in one axis, for speed. These two functions take that apart and put it
# back, in arrays of JAX or of NumPy, with or without leading axes of runs.

_MIXED = (Replay, FrameReplay, PrioritizedReplay, ResetPool)


def by_env(state: PyTree, devices: int = 1) -> PyTree:
    """The state with an axis of envs in every array that is to be split over so many devices."""

    def convert(node: Any) -> Any:
        match node:
            case Replay(rows=rows, num_envs=envs):
                slots = _reshaped(node.slots, node.added.ndim, 1, (rows, envs))
                return eqx.tree_at(lambda x: x.slots, node, slots)
            case FrameReplay():
                size = node.last_use.shape[-1]
                node = node.with_places(lambda place: place % size)
                return eqx.tree_at(lambda x: x.steps, node, convert(node.steps))
            case PrioritizedReplay(ring=ring):
                runs = node.largest.shape
                masses = node.tree.levels[0].reshape(*runs, -1)[..., : ring.size]
                masses = masses.reshape(*runs, ring.rows, ring.num_envs)
                return eqx.tree_at(lambda x: (x.steps, x.tree), node, (convert(node.steps), masses))
            case ResetPool(starts=starts, used=used):  # dealt out like cards, the used ones first
                return ResetPool(_transposed(starts, used.ndim, (-1, devices)), -(-used // devices))
        return node

    return jax.tree.map(convert, state, is_leaf=lambda node: isinstance(node, _MIXED))


def by_slot(state: PyTree, devices: int = 1) -> PyTree:
    """Undo `by_env`."""

    def convert(node: Any) -> Any:
        match node:
            case Replay():
                slots = _reshaped(node.slots, node.added.ndim, 2, (node.size,))
                return eqx.tree_at(lambda x: x.slots, node, slots)
            case FrameReplay():
                envs, size = node.last_use.shape[-2:]
                node = node.with_places(lambda place: place + size * np.arange(envs, dtype="i4"))
                return eqx.tree_at(lambda x: x.steps, node, convert(node.steps))
            case PrioritizedReplay():
                masses: Any = node.tree
                tree = SumTree.of(masses.reshape(*node.largest.shape, -1))
                return eqx.tree_at(lambda x: (x.steps, x.tree), node, (convert(node.steps), tree))
            case ResetPool(starts=starts, used=used):
                return ResetPool(_transposed(starts, used.ndim, (devices, -1)), used * devices)
        return node

    return jax.tree.map(convert, state, is_leaf=lambda node: isinstance(node, _MIXED))


def _split_by_rows(state: PyTree, mesh: Mesh) -> PyTree:
    """A ring's slots cannot be split by env, and XLA would then copy them all to every device."""

    def split(slots: Any) -> Any:
        if not isinstance(slots, Tracer):
            return slots
        return jax.lax.with_sharding_constraint(slots, NamedSharding(mesh, PartitionSpec(DEVICES)))

    def split_ring(node: Any) -> Any:
        if not isinstance(node, Replay):
            return node
        return eqx.tree_at(lambda x: x.slots, node, jax.tree.map(split, node.slots))

    return jax.tree.map(split_ring, state, is_leaf=lambda node: isinstance(node, Replay))


def _reshaped(tree: PyTree, axis: int, count: int, sizes: tuple[int, ...]) -> PyTree:
    """Each leaf with axes of these `sizes` in place of `count` of its own, from `axis` on."""
    return jax.tree.map(
        lambda x: x.reshape(*x.shape[:axis], *sizes, *x.shape[axis + count :]), tree
    )


def _transposed(tree: PyTree, axis: int, table: tuple[int, int]) -> PyTree:
    """Each leaf with one axis written into a table by rows, and read from it by columns."""
    size = jax.tree.leaves(tree)[0].shape[axis]
    order = np.arange(size).reshape(table).T.ravel()
    return tree if 1 in table else jax.tree.map(lambda x: x[(slice(None),) * axis + (order,)], tree)
