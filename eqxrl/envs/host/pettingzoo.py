"""A parallel env of PettingZoo as one of Gymnasium, so that it takes the same path.

Only that suite imports this. PettingZoo itself is never imported.
"""

import contextlib
from collections.abc import Mapping
from typing import Any

import gymnasium
import jax
import numpy as np
from gymnasium.vector.utils import batch_space, iterate
from jaxtyping import PyTree

from eqxrl.envs.foreign_spaces import kind_of, read_observations
from eqxrl.envs.host.base import AbstractVectorEnv, Spaces, VectorStep
from eqxrl.envs.padding import common_actions, common_observations, padded
from eqxrl.envs.spaces import MASK, PRIVILEGED, Box, Discrete, Space, map_spaces, start_of
from eqxrl.envs.teams import ALIVE, entries_of, shares_reward
from eqxrl.errors import InputError

# Gymnasium's reward is one number, so those of the agents travel in the observation.
_REWARDS = "rewards of the agents"


class ParallelToGymnasium(gymnasium.Env):
    """Stacks the dicts of a `ParallelEnv`, in the order of its `possible_agents`.

    An agent that is not among the env's `agents` is not `alive`, and observes zeros.
    """

    def __init__(self, parallel: Any) -> None:
        self.parallel, self._names = parallel, list(parallel.possible_agents)
        self.render_mode = getattr(parallel, "render_mode", None)
        self._own = {
            name: entries_of(read_observations(parallel.observation_space(name)))
            for name in self._names
        }
        self._common = common_observations(self._own)
        self._of_the_dead = map_spaces(_nearest_to_zeros, self._common)
        actions, self._legal = common_actions({x: parallel.action_space(x) for x in self._names})

        # Masks in `info`, and the world's state, show only in an episode.
        _, infos = self._start(seed=0)
        added: dict[str, Space] = {ALIVE: Box(0, 1, (), bool)}
        masks_in_info = any(MASK in info for info in infos.values())
        if masks_in_info and kind_of(actions) != "Discrete":
            raise InputError(f"its info has an {MASK}, which needs Discrete actions.")
        if MASK not in self._common and (masks_in_info or self._legal is not None):
            added[MASK] = Box(0, 1, (actions.n,), np.int8)
        with contextlib.suppress(NotImplementedError):
            if np.ndim(state := parallel.state()) == 1:  # an image would be too large to repeat
                added[PRIVILEGED] = Box(-np.inf, np.inf, np.shape(state))
        self._added = {name: space for name, space in added.items() if name not in self._common}

        self.spaces = Spaces(
            _to_gymnasium(self._common | self._added),
            actions,
            masked=None,
            env_name=getattr(parallel, "metadata", {}).get("name", type(parallel).__name__),
            num_agents=len(self._names),
            shared_reward=shares_reward(parallel) or shares_reward(parallel.unwrapped),
        )
        self.observation_space, self.action_space = stacked(self.spaces)[:2]

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        obs, infos = self._start(seed)
        return self._observe(obs, infos, set(self.parallel.agents), np.zeros(len(self._names))), {}

    def step(self, action: Any) -> Any:
        acting = set(self.parallel.agents)
        actions = zip(self._names, iterate(self.action_space, action), strict=True)
        result = self.parallel.step({name: each for name, each in actions if name in acting})
        if not (isinstance(result, tuple | list) and len(result) == 5):
            raise InputError(
                "step must return (observations, rewards, terminations, truncations, infos)."
            )
        obs, earned, terminated, truncated, infos = result

        going_on = {x for x in self.parallel.agents if not (terminated.get(x) or truncated.get(x))}
        cut_off = {x for x in acting if truncated.get(x) and not terminated.get(x)}
        rewards = np.array([np.asarray(earned.get(x, 0), float).item() for x in self._names])
        total = rewards.sum()
        if self.spaces.shared_reward:  # the dead get what the living earn
            total = np.mean([earned[name] for name in acting if name in earned] or [0])
            rewards[:] = total
        # Those that a time limit stops are still alive, so that their values are bootstrapped.
        obs = self._observe(obs, infos, going_on or cut_off, rewards)
        is_over = not going_on
        return obs, float(total), is_over and not cut_off, is_over and bool(cut_off), dict(infos)

    def render(self) -> Any:
        return self.parallel.render()

    def close(self) -> None:
        self.parallel.close()

    def _start(self, seed: int | None) -> Any:
        start = self.parallel.reset(seed=seed)
        if not (isinstance(start, tuple) and len(start) == 2):
            raise InputError("reset must return (observations, infos).")
        return start

    def _observe(self, obs: Any, infos: Any, alive: set[Any], rewards: np.ndarray) -> Any:
        rows = [self._of_agent(x, obs) if x in alive else self._of_the_dead for x in self._names]
        entries = jax.tree.map(lambda *leaves: np.stack(leaves), *rows) | {_REWARDS: rewards}
        if ALIVE in self._added:
            entries[ALIVE] = np.array([name in alive for name in self._names])
        if MASK in self._added:
            entries[MASK] = self._masks(infos, alive)
        if PRIVILEGED in self._added:
            entries[PRIVILEGED] = np.tile(self.parallel.state(), (len(self._names), 1))
        return entries

    def _of_agent(self, name: Any, obs: Mapping[Any, Any]) -> PyTree[np.ndarray]:
        def read(own: Space, common: Space, value: Any) -> Any:
            if np.shape(value) != own.shape:
                raise InputError(
                    f"An observation of {name} has shape {np.shape(value)}, and its space has "
                    f"{own.shape}."
                )
            return padded(common, np.asarray(value))

        return map_spaces(read, self._own[name], self._common, entries_of(obs[name]))

    def _masks(self, infos: Mapping[Any, Any], alive: set[Any]) -> np.ndarray:
        space = self._added[MASK]
        masks = np.ones((len(self._names), *space.shape), np.int8)
        for row, name in enumerate(self._names):
            if name in alive and MASK in infos.get(name, {}):
                masks[row] = padded(space, np.asarray(infos[name][MASK], bool))
        return masks if self._legal is None else masks * self._legal


def stacked(spaces: Spaces) -> Spaces:
    """From the spaces of one agent to those of a `ParallelToGymnasium`."""
    size = spaces.num_agents or 1
    observations: Any = batch_space(spaces.observations, size)
    observations[_REWARDS] = gymnasium.spaces.Box(-np.inf, np.inf, (size,), np.float64)
    return spaces._replace(observations=observations, actions=batch_space(spaces.actions, size))


class WithAgentRewards(AbstractVectorEnv):
    """A vector of `ParallelToGymnasium`, from which each agent learns its own reward."""

    def __init__(self, envs: AbstractVectorEnv) -> None:
        self._envs = envs

    def reset(self) -> Any:
        return self._envs.reset()

    def step(self, actions: PyTree[np.ndarray]) -> VectorStep:
        step = self._envs.step(actions)
        return step._replace(learned_reward=step.obs[_REWARDS])

    def reset_where(self, which: np.ndarray) -> tuple[Any, Any]:
        return self._envs.reset_where(which)

    def scalars(self, info: Any, index: int) -> dict[str, float]:
        return self._envs.scalars(info, index)

    def draw(self) -> np.ndarray:
        return self._envs.draw()

    def close(self) -> None:
        self._envs.close()


def _nearest_to_zeros(space: Space) -> np.ndarray:
    value = np.clip(0, space.low, space.high) if isinstance(space, Box) else start_of(space)
    return np.full(space.shape, value, space.dtype)


def _to_gymnasium(space: Any) -> gymnasium.Space:
    spaces = gymnasium.spaces
    if isinstance(space, dict):
        return spaces.Dict({name: _to_gymnasium(entry) for name, entry in space.items()})
    if isinstance(space, tuple):
        return spaces.Tuple(map(_to_gymnasium, space))
    if isinstance(space, Discrete):
        return spaces.Discrete(space.n, start=space.start)
    if not isinstance(space, Box):
        return spaces.MultiDiscrete(space.nvec, start=space.start)
    low, high = (np.broadcast_to(x, space.shape) for x in (space.low, space.high))
    if space.dtype.kind in "iu":
        limits = np.iinfo(space.dtype)
        low, high = (np.clip(x.astype(float), limits.min, limits.max) for x in (low, high))
    dtype: Any = space.dtype
    return spaces.Box(low.astype(dtype), high.astype(dtype), space.shape, dtype)
