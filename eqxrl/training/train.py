"""Train one seed, as a pure function."""

import functools
import logging
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.core import Tracer
from jaxtyping import Array, Bool, Int, PRNGKeyArray, PyTree, Shaped

from eqxrl.agent import AbstractAgent
from eqxrl.envs.guard import describe_invalid, is_hopeless
from eqxrl.errors import InputError
from eqxrl.policy import Policy
from eqxrl.results import INVALID
from eqxrl.settings import AbstractOptions, show
from eqxrl.training import loop
from eqxrl.training.curves import log_points_setting, point_ends
from eqxrl.trees import Packed, cast_like, for_jit, is_key, leaves_by_path, shape_mismatch


class _Options(AbstractOptions):
    log_points: int = log_points_setting()


class TrainResult(eqx.Module):
    """What `train` returns. Under `jax.vmap` every array gains a leading axis.

    Attributes:
        metrics: A curve per name. `episodes` counts those that ended in each interval;
            `episode_return` and `episode_length` are their means, NaN where none did.
            `invalid_steps` counts the steps in which the env gave NaN or infinity.
        policy: The final policy.
        state: The agent's whole state, which `train(agent, key, state=...)` starts from.
    """

    metrics: dict[str, Shaped[Array, "*batch point"]]
    policy: Policy
    state: PyTree
    _iterations: int = eqx.field(static=True)
    _steps_per_iteration: int = eqx.field(static=True)
    _log_points: int = eqx.field(static=True)

    @property
    def steps(self) -> Int[np.ndarray, " point"]:
        """The env steps taken at each point."""
        return point_ends(self._iterations, self._log_points) * self._steps_per_iteration

    def __repr__(self) -> str:
        steps = self._iterations * self._steps_per_iteration
        batch = getattr(self.metrics.get("episodes"), "shape", ())[:-1]
        sizes = f"steps={steps}, batch={batch}" if batch else f"steps={steps}"
        return f"TrainResult({sizes}, metrics={list(self.metrics)})"


def train(
    agent: AbstractAgent, key: PRNGKeyArray, *, state: PyTree = None, log_points: int = 200
) -> TrainResult:
    """Train `agent` from `key`. Pure: use it under `jax.jit`, and `jax.vmap` keys or floats.

    Args:
        agent: The algorithm, its env and its settings.
        key: The source of all randomness.
        state: An earlier result's state to start from. Schedules, and replay, start anew.
        log_points: The most points on each curve.

    Raises:
        InputError: Most of the env's steps were invalid. Under a transformation nothing can be
            raised, so the policy's weights are NaN instead.
    """
    check_agent(agent)
    check_key(key)
    result = _train(for_jit(agent), key, state, _Options(log_points=log_points).log_points)
    tell_of_invalid(agent, result.metrics[INVALID])
    return result


@functools.partial(jax.jit, static_argnames="log_points")
def _train(
    packed: Packed[AbstractAgent], key: PRNGKeyArray, state: PyTree, log_points: int
) -> TrainResult:
    agent, keys = packed.unpack(), loop.Keys.of(key)
    fresh = loop.initial_state(agent, keys.init)
    carry = loop.start(
        agent, fresh if state is None else _adopt(state, fresh), keys.train, log_points
    )
    state, curves = loop.advance(agent, carry, keys.train, 0, agent.iterations)
    sizes = (agent.iterations, agent.steps_per_iteration, log_points)
    metrics, policy = curves.metrics(), loop.policy_of(agent, state)
    policy = spoilt_if(is_mostly_invalid(agent, metrics[INVALID]), policy)
    return TrainResult(metrics, policy, state, *sizes)


def tell_of_invalid(agent: AbstractAgent, counts: Shaped[Array, "..."]) -> None:
    """Warn of a whole run's invalid steps, or fail if most were. Traced counts tell nothing."""
    if isinstance(counts, Tracer):
        return
    invalid = jax.device_get(counts).sum(dtype=float)
    steps = agent.iterations * agent.steps_per_iteration
    if is_hopeless(invalid, steps):
        raise InputError(describe_invalid(agent.env.name, invalid, steps))
    if invalid:
        logging.getLogger("eqxrl").warning(describe_invalid(agent.env.name, invalid, steps))


def is_mostly_invalid(agent: AbstractAgent, counts: Shaped[Array, "..."]) -> Bool[Array, ""]:
    steps = float(agent.iterations * agent.steps_per_iteration)
    return is_hopeless(counts.sum(dtype=jnp.float32), steps)


def spoilt_if(condition: Bool[Array, ""], policy: Policy) -> Policy:
    def spoil(leaf: Array) -> Array:
        return jnp.where(condition, jnp.nan, leaf) if eqx.is_inexact_array(leaf) else leaf

    return eqx.tree_at(lambda x: x._network, policy, jax.tree.map(spoil, policy._network))


def _adopt(state: PyTree, fresh: PyTree) -> PyTree:
    """The arrays of `state` with the static parts of `fresh`, which follow this agent."""
    if mismatch := shape_mismatch(leaves_by_path(state), leaves_by_path(fresh)):
        raise InputError(f"state does not suit this agent: {mismatch}.")
    return cast_like(jax.tree.unflatten(jax.tree.structure(fresh), jax.tree.leaves(state)), fresh)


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
