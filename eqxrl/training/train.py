"""Train one seed, as a pure function."""

import functools
from typing import Any

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Array, Int, PRNGKeyArray, PyTree, Shaped

from eqxrl.agent import AbstractAgent
from eqxrl.errors import InputError
from eqxrl.policy import Policy
from eqxrl.settings import show
from eqxrl.training import loop
from eqxrl.training.curves import point_ends
from eqxrl.training.options import RunOptions
from eqxrl.trees import cast_like, is_key, leaves_by_path, shape_mismatch


class TrainResult(eqx.Module):
    """What `train` returns. Under `jax.vmap` every array gains a leading axis.

    Attributes:
        metrics: A curve per name. `episodes` counts those that ended in each interval;
            `episode_return` and `episode_length` are their means, NaN where none did.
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


def train(
    agent: AbstractAgent, key: PRNGKeyArray, *, state: PyTree = None, log_points: int = 200
) -> TrainResult:
    """Train `agent` from `key`. Pure: use it under `jax.jit`, and `jax.vmap` keys or floats.

    Args:
        agent: The algorithm, its env and its settings.
        key: The source of all randomness.
        state: An earlier result's state to start from. Schedules, and replay, start anew.
        log_points: The most points on each curve.
    """
    check_agent(agent)
    check_key(key)
    return _train(agent, key, state, RunOptions(log_points=log_points).log_points)


@functools.partial(jax.jit, static_argnames="log_points")
def _train(agent: AbstractAgent, key: PRNGKeyArray, state: PyTree, log_points: int) -> TrainResult:
    keys = loop.Keys.of(key)
    fresh = loop.initial_state(agent, keys.init)
    carry = loop.start(
        agent, fresh if state is None else _adopt(state, fresh), keys.train, log_points
    )
    state, curves = loop.advance(agent, carry, keys.train, 0, agent.iterations)
    sizes = (agent.iterations, agent.steps_per_iteration, log_points)
    return TrainResult(curves.metrics(), loop.policy_of(agent, state), state, *sizes)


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
