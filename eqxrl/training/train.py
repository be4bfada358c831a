"""`train`: one seed of an agent, as a pure function."""

import dataclasses
import functools
import logging
import zlib
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.core import Tracer
from jax.sharding import Mesh
from jaxtyping import Array, ArrayLike, Bool, Int, PRNGKeyArray, PyTree, Shaped, UInt

from eqxrl.agent import AbstractAgent
from eqxrl.blocks.hindsight import HindsightReplay
from eqxrl.blocks.normalizers import RewardNormalizer
from eqxrl.blocks.replay import AbstractReplay
from eqxrl.blocks.rollout import Collector, EnvBatch
from eqxrl.envs.base import AbstractEnv
from eqxrl.envs.check import check_categories
from eqxrl.envs.guard import describe_invalid, too_many_invalid
from eqxrl.envs.host.base import AbstractHostedEnv
from eqxrl.envs.host.callbacks import close_envs, raising_env_errors
from eqxrl.errors import InputError
from eqxrl.policy import Policy
from eqxrl.results import INVALID, TrainResult
from eqxrl.settings import AbstractOptions, setting, show
from eqxrl.training import data_parallel, loop
from eqxrl.training.metrics import log_points_setting, point_ends
from eqxrl.training.warm_start import Arrays, StartLike, StateLayout, read_sources, warm_start
from eqxrl.trees import (
    Packed,
    cast_like,
    for_jit,
    is_key,
    leaves_by_path,
    nodes_by_path,
    select,
    shape_mismatch,
)


def train(
    agent: AbstractAgent,
    key: PRNGKeyArray,
    *,
    state: PyTree = None,
    log_points: int = 200,
    start_from: StartLike | None = None,
    piece: Int[ArrayLike, ""] | int | None = None,
    pieces: int | None = None,
    mesh: Mesh | None = None,
) -> TrainResult:
    """Train one seed of `agent`, and return its policy, learning curves and final state.

    ```python
    agent = eqxrl.PPO("CartPole-v1", total_timesteps=100_000)
    result = eqxrl.train(agent, jax.random.key(0))
    print(result.metrics["episode_return"][-1])
    ```

    It is a pure function, so it works under `jax.jit`, and `jax.vmap` can map it over keys or float
    settings. The metrics `episodes` and `invalid_steps` are 32-bit integers, or floats if a count
    could overflow those. In `run` they are always exact.

    Args:
        agent: The algorithm, its env and its settings.
        key: The source of all randomness. Pass the same key for every piece of a run.
        state: An earlier result, or its state, to continue from. Schedules and replay restart,
            unless `piece` is given. Episodes restart too if the state comes from another env.
        log_points: The maximum number of points on each curve.
        start_from: A policy, a result, a policy file or a run folder. A new run begins with its
            networks and statistics. From a run folder, the best run is used.
        piece: Train only this piece of the run, counted from 0. It may be traced, as in a `scan`.
        pieces: How many pieces the run is cut into.
        mesh: Devices that share the run, as in `jax.make_mesh((4,), ("envs",))`. Each steps its
            share of `num_envs`, and all hold the same networks.

    Raises:
        InputError: Most of the env's steps gave NaN or infinity. Under `jit` or `vmap` nothing can
            be raised, so the policy's weights are NaN instead.
    """
    check_agent(agent)
    check_key(key)
    options = _Options(log_points=log_points, pieces=pieces)
    if state is not None and start_from is not None:
        raise InputError("Give state to continue, or start_from to begin a new run, but not both.")
    index = _checked_piece(agent, piece, options.pieces, has_state=state is not None)
    split = Pieces(agent.iterations, options.pieces or 1, options.log_points)
    check_categories(agent.env)

    if isinstance(state, TrainResult):
        state = state.state
    pretrained = None
    if start_from is not None:
        layout = StateLayout(agent)
        [source] = read_sources(start_from, agent, layout, seeds=None)
        pretrained = layout.take(source)

    mesh = _checked_mesh(mesh)
    inputs = data_parallel.moved_to(mesh, (for_jit(agent), key, state, pretrained, index))
    with raising_env_errors():
        result = _train(*inputs, split, mesh)
        if isinstance(result.metrics[INVALID], Tracer):
            return result
        iterations = np.diff(split.edges)[index or 0]
        check_invalid_steps(agent, result.metrics[INVALID], int(iterations))
    for line in agent.warnings_for(result.metrics):
        logging.getLogger("eqxrl").warning(line)
    return result


@functools.partial(jax.jit, static_argnames=("split", "mesh"))
def _train(
    packed: Packed[AbstractAgent],
    key: PRNGKeyArray,
    earlier: PyTree,
    pretrained: Arrays | None,
    piece: Int[Array, ""] | None,
    split: "Pieces",
    mesh: Mesh | None,
) -> TrainResult:
    agent, keys = packed.unpack(), loop.Keys.of(key)

    # Start from scratch, from pretrained networks, or from an earlier state.
    state = fresh = loop.initial_state(agent, keys.init)
    checksum = _env_checksum(agent.env)
    if pretrained is not None:
        state = warm_start(fresh, pretrained)
    elif earlier is not None:
        state = _reset_if_env_changed(_fit_to_agent(earlier, fresh), fresh, checksum)
        if piece is None:
            state = _with_fresh_replay(state, fresh)

    # Train.
    if piece is None:
        carry = data_parallel.start(agent, state, keys.train, split.log_points, mesh)
        state, curves = data_parallel.advance(agent, carry, keys.train, 0, agent.iterations)
        iterations, reached = agent.iterations, None
    else:
        piece = jax.lax.convert_element_type(piece, jnp.int32)
        (state, curves), iterations = split.train(agent, state, keys.train, piece, mesh)
        reached = jnp.asarray(split.edges, jnp.int32)[piece + 1]

    # Gather the result.
    state = data_parallel.whole(state)
    metrics, policy = curves.metrics(), loop.policy_of(agent, state, reached)
    policy = nan_weights_if(is_mostly_invalid(agent, metrics[INVALID], iterations), policy)
    state = _with_env_checksum(close_envs(state), checksum)
    return TrainResult(metrics, policy, state, piece, split, agent.steps_per_iteration)


class Pieces(NamedTuple):
    """A run's iterations, cut as evenly as they can be. Every piece has as many log points."""

    iterations: int
    number: int
    log_points: int

    @property
    def edges(self) -> Int[np.ndarray, " edge"]:
        return np.concatenate([[0], point_ends(self.iterations, self.number)])

    @property
    def ends(self) -> Int[np.ndarray, " point"]:
        """Where a short piece's points end. A long piece's last point has one more iteration."""
        return point_ends(self.iterations // self.number, self.log_points)

    def ends_of(self, piece: ArrayLike) -> Int[np.ndarray, "*batch point"]:
        """The iterations done at each point of a piece, counted from the start of the run."""
        piece = np.asarray(piece)
        ends = self.edges[piece][..., None] + self.ends
        ends[..., -1] = self.edges[piece + 1]
        return ends

    def train(
        self,
        agent: AbstractAgent,
        state: PyTree,
        key: PRNGKeyArray,
        piece: Int[Array, ""],
        mesh: Mesh | None,
    ) -> tuple[loop.Carry, Any]:
        """Run one piece. Gives the final carry, and the number of iterations."""
        edges = jnp.asarray(self.edges, jnp.int32)
        length, uneven = divmod(self.iterations, self.number)
        if uneven:  # only a loop of a known length can be differentiated
            length = edges[piece + 1] - edges[piece]
        ends = jnp.asarray(self.ends, jnp.int32).at[-1].set(length)
        carry = data_parallel.start(agent, state, key, len(ends), mesh)
        carry = data_parallel.advance(agent, carry, key, 0, length, ends=ends, offset=edges[piece])
        return carry, length


# Continuing from an earlier state


def _fit_to_agent(state: PyTree, fresh: PyTree) -> PyTree:
    """The arrays of `state` with the static parts of `fresh`, which follow this agent."""
    if mismatch := shape_mismatch(leaves_by_path(state), leaves_by_path(fresh)):
        raise InputError(f"state does not suit this agent: {mismatch}.")
    return cast_like(jax.tree.unflatten(jax.tree.structure(fresh), jax.tree.leaves(state)), fresh)


def _with_fresh_replay(state: PyTree, fresh: PyTree) -> PyTree:
    """Replay starts anew with the schedules, so that a warm-up is on this run's own steps."""
    return jax.tree.map(
        lambda node, new: new if isinstance(node, AbstractReplay) else node,
        state,
        fresh,
        is_leaf=lambda node: isinstance(node, AbstractReplay),
    )


def _reset_if_env_changed(state: PyTree, fresh: PyTree, checksum: UInt[Array, ""]) -> PyTree:
    """If `state` was left in another env, drop its episodes and all that is remembered of them."""
    batches = nodes_by_path(state, EnvBatch).values()
    stored = [envs._env_marks.ravel() for envs in batches if envs._env_marks is not None]
    if not stored:
        return state
    earlier = jnp.concatenate(stored)
    changed = ((earlier != 0) & (earlier != checksum)).any()

    def reset(node: Any, new: Any) -> Any:
        if isinstance(node, Collector):
            rewards = reset(node.reward_normalizer, new.reward_normalizer)
            new = dataclasses.replace(new, normalizer=node.normalizer, reward_normalizer=rewards)
            return select(changed, new, node)
        if isinstance(node, RewardNormalizer):
            returns = jnp.where(changed, new.discounted_return, node.discounted_return)
            return dataclasses.replace(node, discounted_return=returns)
        if isinstance(node, HindsightReplay):
            return node.end_episodes(changed)
        return select(changed, new, node) if isinstance(node, EnvBatch) else node

    kinds = (Collector, RewardNormalizer, EnvBatch, HindsightReplay)
    return jax.tree.map(reset, state, fresh, is_leaf=lambda node: isinstance(node, kinds))


def _env_checksum(env: AbstractEnv) -> UInt[Array, ""]:
    """A number above 0 that tells envs apart, though their parameters are traced.

    The state keeps it, because `state=` takes a bare state as well as a result. Keeping the env
    itself would copy its arrays for every seed of a `vmap`.
    """
    fixed = {name: show(x) for name, x in env.params.items() if not isinstance(x, Tracer)}
    checksum = jnp.uint32(zlib.crc32(f"{env._recorded_name} {fixed}".encode()))
    for leaf in jax.tree.leaves(for_jit(env)):
        values = jax.random.key_data(leaf) if is_key(leaf) else jnp.real(leaf)
        values = jax.lax.stop_gradient(jnp.ravel(values).astype(jnp.float32))
        bits = jax.lax.bitcast_convert_type(values, jnp.uint32)
        odd = 2 * jnp.arange(bits.size, dtype=jnp.uint32) + 1
        checksum *= jnp.uint32(16_777_619)  # FNV's prime
        checksum += ((bits ^ bits >> 16) * odd).sum(dtype=jnp.uint32)
    return jnp.maximum(checksum, 1)


def _with_env_checksum(state: PyTree, checksum: UInt[Array, ""]) -> PyTree:
    def store(node: Any) -> Any:
        # A batch of Python envs has no place for one, since its episodes always start anew.
        if not isinstance(node, EnvBatch) or node._env_marks is None:
            return node
        return dataclasses.replace(node, _env_marks=jnp.full_like(node._env_marks, checksum))

    return jax.tree.map(store, state, is_leaf=lambda node: isinstance(node, EnvBatch))


# Steps in which the env gave NaN or infinity


def check_invalid_steps(
    agent: AbstractAgent, counts: Shaped[Array, "..."], iterations: int | None = None
) -> None:
    """Warn of a run's invalid steps, or fail if most were. Traced counts cannot be checked."""
    if isinstance(counts, Tracer):
        return
    invalid = jax.device_get(counts).sum(dtype=float)
    steps = (iterations or agent.iterations) * agent.steps_per_iteration
    if too_many_invalid(invalid, steps):
        raise InputError(describe_invalid(agent.env.name, invalid, steps))
    if invalid:
        logging.getLogger("eqxrl").warning(describe_invalid(agent.env.name, invalid, steps))


def is_mostly_invalid(
    agent: AbstractAgent, counts: Shaped[Array, "..."], iterations: Any = None
) -> Bool[Array, ""]:
    iterations = agent.iterations if iterations is None else iterations
    steps = iterations * float(agent.steps_per_iteration)
    return too_many_invalid(counts.sum(dtype=jnp.float32), steps)


def nan_weights_if(condition: Bool[Array, ""], policy: Policy) -> Policy:
    def to_nan(leaf: Array) -> Array:
        return jnp.where(condition, jnp.nan, leaf) if eqx.is_inexact_array(leaf) else leaf

    return eqx.tree_at(lambda x: x._network, policy, jax.tree.map(to_nan, policy._network))


# Checks of the arguments


class _Options(AbstractOptions):
    log_points: int = log_points_setting()
    pieces: int | None = setting(None, "How many pieces the run is cut into.", at_least=1)


def check_agent(agent: Any) -> None:
    if not isinstance(agent, AbstractAgent):
        raise InputError(f"agent={show(agent)}: must be an agent, such as PPO('CartPole-v1').")


def check_key(key: Any) -> None:
    typed = is_key(key)
    raw = eqx.is_array(key) and not typed and key.dtype == np.uint32
    if not ((typed and key.ndim == 0) or (raw and key.ndim == 1)):
        given = f"an array of shape {key.shape}" if eqx.is_array(key) else show(key)
        raise InputError(
            f"key must be one key, such as jax.random.key(0), not {given}. Use jax.vmap for many."
        )


def _checked_mesh(mesh: Any) -> Mesh | None:
    if mesh is not None and not isinstance(mesh, Mesh):
        raise InputError(
            f"mesh={show(mesh)}: must be a mesh, as in jax.make_mesh((2,), ('envs',))."
        )
    if not jax.sharding.get_abstract_mesh().empty and mesh is not None:
        raise InputError("mesh: train places the run itself, so call it outside of jax.set_mesh.")
    return None if mesh is None or mesh.size == 1 else data_parallel.mesh_of(mesh.devices.flat)


def _checked_piece(agent: AbstractAgent, piece: Any, pieces: int | None, *, has_state: bool) -> Any:
    """`piece` as an array, or `None` for a whole run."""
    if (piece is None) != (pieces is None):
        raise InputError("piece and pieces go together, as in piece=0, pieces=10.")
    if pieces is None:
        return None
    if isinstance(agent.env, AbstractHostedEnv):
        raise InputError(
            f"pieces={pieces}: {agent.env.name} runs in Python, so no result can hold its episodes "
            "for the next piece. Use eqxrl.run, with a callback."
        )
    if pieces > agent.iterations:
        raise InputError(f"pieces={pieces}: the run has only {agent.iterations} iterations.")
    is_traced = isinstance(piece, Tracer)
    is_whole = isinstance(piece, int | np.integer | np.ndarray | jax.Array)
    is_whole = is_whole and np.shape(piece) == () and jnp.result_type(piece).kind in "iu"
    if not is_whole or not (is_traced or 0 <= piece < pieces):
        raise InputError(
            f"piece={show(piece)}: must be a whole number from 0 to {pieces - 1}, since "
            f"pieces={pieces}."
        )
    if not has_state and (is_traced or piece > 0):
        raise InputError(
            f"piece={show(piece)}: needs state, the result of the piece before. Only a piece=0 "
            "that is not traced begins without one."
        )
    return piece if is_traced else np.int32(piece)
