"""Envs with several agents: what each agent observes, and what the team earns.

Such an env has `num_agents`. Its observations, actions and rewards have a leading axis of agents,
its spaces describe one agent, and `terminated` and `truncated` are single flags for the whole team.
"""

import dataclasses
import numbers
from collections.abc import Iterable, Mapping
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree

from eqxrl.envs.spaces import Box, Discrete, Space, describe_entry, is_privileged, spaces_by_path
from eqxrl.errors import InputError
from eqxrl.settings import show
from eqxrl.trees import leaves_by_path

AGENT_INDEX, ALIVE, OBS = "agent_index", "alive", "obs"


def num_agents_of(env: Any) -> int | None:
    """`None` for an env of one agent, whose arrays have no axis of agents."""
    return getattr(env, "num_agents", None)


def agent_axis(env: Any) -> tuple[int, ...]:
    """What the shapes of an env's observations, actions and rewards begin with."""
    return () if (size := num_agents_of(env)) is None else (int(size),)


def shares_reward(env: Any) -> bool:
    """Whether each agent's reward is a copy of the team's."""
    return bool(getattr(env, "shared_reward", False))


def team_reward(env: Any, reward: Any) -> Any:
    """What counts towards a return: the sum over the last axis, or a shared reward once."""
    if num_agents_of(env) is None:
        return reward
    return reward.mean(axis=-1) if shares_reward(env) else reward.sum(axis=-1)


def num_rewards_summed(env: Any) -> int | None:
    """How many agents' rewards a team's return adds up: 1 if they share one."""
    if (size := num_agents_of(env)) is None:
        return None
    return 1 if shares_reward(env) else int(size)


def describe_return(summed: Iterable[int | None]) -> str:
    """A sentence for a report, from each env's `num_rewards_summed`. Empty if none has a team."""
    counts = sorted({count for count in summed if count is not None})
    ways = ["the team's, not summed over agents"] if 1 in counts else []
    if several := " or ".join(str(count) for count in counts if count > 1):
        ways.append(f"summed over {several} agents")
    return f"A return is {', or '.join(ways)}." if ways else ""


def check_team(env: Any) -> None:
    if (size := num_agents_of(env)) is None:
        return
    if isinstance(size, bool) or not isinstance(size, numbers.Integral) or size < 1:
        raise InputError(f"env={env.name}: num_agents={show(size)} must be a positive integer.")
    if AGENT_INDEX in entries_of(env.observation_space):
        raise InputError(f"env={env.name}: eqxrl adds the entry {AGENT_INDEX}. Rename your own.")


def one_agents_space(env: Any, obs: PyTree[jax.ShapeDtypeStruct]) -> PyTree[Space]:
    """Unbounded boxes for an observation of the env, without its axis of agents."""
    axis, boxes = agent_axis(env), []
    for path, leaf in leaves_by_path(obs).items():
        has_axis = leaf.shape[: len(axis)] == axis
        # A vector that happens to have an entry for each agent is the world's whole state, too.
        is_shared = is_privileged(path) and not (has_axis and leaf.ndim > 1)
        if not (has_axis or is_shared):
            raise InputError(
                f"env={env.name}: {describe_entry(path)} has shape {leaf.shape}, and must begin "
                f"with an axis of num_agents={axis[0]}. If one policy acts for all of them at "
                "once, give num_agents another name."
            )
        shape = leaf.shape if is_shared else leaf.shape[len(axis) :]
        boxes.append(Box(-np.inf, np.inf, shape, leaf.dtype))
    return jax.tree.unflatten(jax.tree.structure(obs), boxes)


def entries_of(obs: PyTree) -> dict[Any, Any]:
    """An observation, or its space, as a dict. A bare array is the entry `obs`."""
    if isinstance(obs, Mapping):
        return dict(obs)
    if eqx.is_array_like(obs) or isinstance(obs, list | Space | jax.ShapeDtypeStruct):
        return {OBS: obs}
    children, _ = jax.tree.flatten_with_path(obs, lambda node: node is not obs)
    return {jax.tree_util.keystr(key, simple=True): child for key, child in children}


def observed_space(env: Any) -> PyTree[Space]:
    """The space of what a network is given. In a team, that includes the agent's index."""
    if (size := num_agents_of(env)) is None:
        return env.observation_space
    spaces = entries_of(env.observation_space)
    if ALIVE in spaces:  # a flag, so that no normaliser changes it
        spaces[ALIVE] = Box(0, 1, (), bool)
    return spaces | {AGENT_INDEX: Discrete(size)}


@dataclasses.dataclass(frozen=True)
class Team:
    """Turns an env's observation into one for each agent, as `observed_space` describes it.

    Attributes:
        shapes: The shape of each leaf for one agent, by path.
    """

    size: int
    shapes: tuple[tuple[str, tuple[int, ...]], ...]

    @staticmethod
    def of(env: Any) -> "Team | None":
        if (size := num_agents_of(env)) is None:
            return None
        return Team.observing(observed_space(env), int(size))

    @staticmethod
    def observing(space: PyTree[Space], size: int) -> "Team":
        """`size` agents, each of which observes `space`."""
        return Team(size, tuple((path, x.shape) for path, x in spaces_by_path(space).items()))

    def observe(self, obs: PyTree) -> dict[str, PyTree[Array]]:
        """Each leaf has a leading axis of agents. A world's state that had none is repeated."""
        entries, shapes, leaves = entries_of(obs), dict(self.shapes), []
        for path, leaf in leaves_by_path(entries).items():
            leaf = jnp.asarray(leaf, bool if path == ALIVE else None)
            shape = shapes.get(path, leaf.shape[1:])
            if is_privileged(path) and leaf.shape == shape:
                leaf = jnp.broadcast_to(leaf, (self.size, *shape))
            if leaf.shape != (self.size, *shape):
                raise InputError(
                    f"{describe_entry(path)} has shape {leaf.shape}, and for {self.size} agents "
                    f"must have {(self.size, *shape)}."
                )
            leaves.append(leaf)
        entries = jax.tree.unflatten(jax.tree.structure(entries), leaves)
        return entries | {AGENT_INDEX: jnp.arange(self.size, dtype=jnp.int32)}
