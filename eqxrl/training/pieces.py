"""Go on from a state: in the next piece of a run, or on another env."""

import dataclasses
import zlib
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import Tracer
from jaxtyping import Array, ArrayLike, Int, PRNGKeyArray, PyTree, UInt

from eqxrl.agent import AbstractAgent
from eqxrl.blocks.collector import Collector
from eqxrl.blocks.normalizers import RewardNormalizer
from eqxrl.blocks.priorities import PrioritizedReplay
from eqxrl.blocks.rollout import EnvBatch
from eqxrl.envs.hosted.interface import AbstractHostedEnv
from eqxrl.envs.interface import AbstractEnv
from eqxrl.errors import InputError
from eqxrl.settings import show
from eqxrl.training import loop
from eqxrl.training.curves import point_ends
from eqxrl.trees import for_jit, is_key, nodes_by_path, select


class Pieces(NamedTuple):
    """A run's iterations, cut as evenly as they can be. Every piece has as many points."""

    iterations: int
    number: int
    log_points: int

    @property
    def edges(self) -> Int[np.ndarray, " edge"]:
        return np.concatenate([[0], point_ends(self.iterations, self.number)])

    @property
    def ends(self) -> Int[np.ndarray, " point"]:
        """Those of the points of a short piece. A long one's last point has one more iteration."""
        return point_ends(self.iterations // self.number, self.log_points)

    def ends_of(self, piece: ArrayLike) -> Int[np.ndarray, "*batch point"]:
        piece = np.asarray(piece)
        ends = self.edges[piece][..., None] + self.ends
        ends[..., -1] = self.edges[piece + 1]
        return ends

    def train(
        self, agent: AbstractAgent, state: PyTree, key: PRNGKeyArray, piece: Int[Array, ""]
    ) -> tuple[loop.Carry, Any]:
        """The piece's end, and how many iterations it has."""
        edges = jnp.asarray(self.edges, jnp.int32)
        length, uneven = divmod(self.iterations, self.number)
        if uneven:  # only a loop of a known length can be differentiated
            length = edges[piece + 1] - edges[piece]
        ends = jnp.asarray(self.ends, jnp.int32).at[-1].set(length)
        carry = loop.start(agent, state, key, len(ends))
        return loop.advance(agent, carry, key, 0, length, ends=ends, offset=edges[piece]), length


def check_piece(agent: AbstractAgent, piece: Any, pieces: int, *, has_state: bool) -> None:
    if isinstance(agent.env, AbstractHostedEnv):
        raise InputError(
            f"pieces={pieces}: {agent.env.name} runs in Python, so no result can hold its episodes "
            "for the next piece. Use eqxrl.run, with a callback."
        )
    if pieces > agent.iterations:
        raise InputError(f"pieces={pieces}: the run has only {agent.iterations} iterations.")
    is_whole = isinstance(piece, int | np.integer | np.ndarray | jax.Array)
    is_whole = is_whole and np.shape(piece) == () and jnp.result_type(piece).kind in "iu"
    if not is_whole or not (isinstance(piece, Tracer) or 0 <= piece < pieces):
        raise InputError(
            f"piece={show(piece)}: must be a whole number from 0 to {pieces - 1}, since "
            f"pieces={pieces}."
        )
    if not has_state and (isinstance(piece, Tracer) or piece > 0):
        raise InputError(
            f"piece={show(piece)}: needs state, the result of the piece before. Only a piece=0 "
            "that is not traced begins without one."
        )


def env_mark(env: AbstractEnv) -> UInt[Array, ""]:
    """A number above 0 that tells envs apart, though their parameters are traced."""
    fixed = {name: show(x) for name, x in env.params.items() if not isinstance(x, Tracer)}
    mark = jnp.uint32(zlib.crc32(f"{env.name} {fixed}".encode()))
    for leaf in jax.tree.leaves(for_jit(env)):
        values = jax.random.key_data(leaf) if is_key(leaf) else jnp.real(leaf)
        values = jax.lax.stop_gradient(jnp.ravel(values).astype(jnp.float32))
        bits = jax.lax.bitcast_convert_type(values, jnp.uint32)
        odd = 2 * jnp.arange(bits.size, dtype=jnp.uint32) + 1
        mark = mark * jnp.uint32(16_777_619) + ((bits ^ bits >> 16) * odd).sum(dtype=jnp.uint32)
    return jnp.maximum(mark, 1)


def with_env_mark(state: PyTree, mark: UInt[Array, ""]) -> PyTree:
    def stamp(envs: EnvBatch) -> EnvBatch:
        if envs._env_marks is None:  # the episodes of a Python env always start anew
            return envs
        return dataclasses.replace(envs, _env_marks=jnp.full_like(envs._env_marks, mark))

    return jax.tree.map(
        lambda node: stamp(node) if isinstance(node, EnvBatch) else node,
        state,
        is_leaf=lambda node: isinstance(node, EnvBatch),
    )


def on_env(mark: UInt[Array, ""], state: PyTree, fresh: PyTree) -> PyTree:
    """If `state` was left in another env, drop its episodes and all that is remembered of them."""
    batches = nodes_by_path(state, EnvBatch).values()
    if not (marks := [x._env_marks.ravel() for x in batches if x._env_marks is not None]):
        return state
    earlier = jnp.concatenate(marks)
    changed = ((earlier != 0) & (earlier != mark)).any()

    def restart(node: Any, new: Any) -> Any:
        if isinstance(node, Collector):
            restarted = dataclasses.replace(new, normalizer=node.normalizer)
            return select(changed, restarted, node)
        if isinstance(node, RewardNormalizer):
            returns = jnp.where(changed, new.discounted_return, node.discounted_return)
            return dataclasses.replace(node, discounted_return=returns)
        return select(changed, new, node) if isinstance(node, EnvBatch) else node

    kinds = (Collector, RewardNormalizer, EnvBatch)
    return jax.tree.map(restart, state, fresh, is_leaf=lambda node: isinstance(node, kinds))


def with_fresh_priorities(state: PyTree, fresh: PyTree) -> PyTree:
    """Uniform replay starts anew with the clock. Prioritised replay would draw its old slots."""
    return jax.tree.map(
        lambda node, new: new if isinstance(node, PrioritizedReplay) else node,
        state,
        fresh,
        is_leaf=lambda node: isinstance(node, PrioritizedReplay),
    )
