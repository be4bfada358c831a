"""Agents that share a network are one more batch axis. A batch has a row for each of them.

The rows of a team lie side by side, in the order of its agents. An env of one agent has one row.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PyTree

from eqxrl.blocks.actions import action_mask_of
from eqxrl.blocks.minibatches import normalize_weights
from eqxrl.envs.base import AbstractEnv
from eqxrl.envs.spaces import Discrete
from eqxrl.envs.teams import ALIVE, num_agents_of, team_reward


def team_size(env: AbstractEnv) -> int:
    return num_agents_of(env) or 1


def num_rows(env: AbstractEnv, num_envs: int) -> int:
    """The batch size of one vector step: `num_envs` times the number of agents in a team."""
    return num_envs * team_size(env)


def by_team(env: AbstractEnv, rows: PyTree[Array]) -> PyTree[Array]:
    """`[row, ...]` as `[team, agent, ...]`."""
    if (size := num_agents_of(env)) is None:
        return rows
    return jax.tree.map(lambda x: x.reshape(len(x) // size, size, *x.shape[1:]), rows)


def policy_weights(
    env: AbstractEnv, obs: PyTree[Array], weight: Float[Array, "*row"]
) -> Float[Array, "*row"]:
    """The weights of a policy's loss: 0 where an agent is dead, or has no choice of action."""
    if num_agents_of(env) is None:
        return weight
    mask = action_mask_of(obs) if isinstance(env.action_space, Discrete) else None
    if ALIVE not in obs and mask is None:
        return weight
    if ALIVE in obs:  # of a stack of frames, the latest
        weight *= obs[ALIVE].reshape(*weight.shape, -1)[..., -1]
    if mask is not None:
        weight *= jnp.count_nonzero(mask, axis=-1) > 1
    return normalize_weights(weight)


# Value decomposition


def team_values(
    env: AbstractEnv,
    mixer: Callable[[Array, Any], Float[Array, ""]] | None,
    values: Float[Array, " row"],
    obs: PyTree[Array],
) -> Float[Array, " row"]:
    """Each team's value, in all of its rows. With no `mixer` it is the sum, as in VDN."""
    values, obs = by_team(env, (values, obs))
    totals = values.sum(axis=1) if mixer is None else jax.vmap(mixer)(values, obs)
    return jnp.repeat(totals, values.shape[1])


def team_rewards(env: AbstractEnv, rewards: Float[Array, "step row"]) -> Float[Array, "step row"]:
    """Each team's reward, in all of its rows."""
    size = team_size(env)
    return jnp.repeat(team_reward(env, rewards.reshape(len(rewards), -1, size)), size, axis=1)


def team_rows(env: AbstractEnv, teams: Int[Array, "update team"]) -> Int[Array, "update row"]:
    """From the indices of teams to those of their rows."""
    size = team_size(env)
    return (teams[..., None] * size + jnp.arange(size, dtype=teams.dtype)).reshape(len(teams), -1)
