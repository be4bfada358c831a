"""Wrappers that bring a Gymnasium env to eqxrl's contract. Only that suite imports this."""

import numbers
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import gymnasium
import jax
import numpy as np
from gymnasium.utils.env_checker import data_equivalence
from gymnasium.wrappers.utils import RunningMeanStd

from eqxrl.envs.foreign_spaces import hosted_layout, read_actions, unpacked
from eqxrl.envs.host import masks
from eqxrl.envs.host.base import Spaces
from eqxrl.envs.host.pettingzoo import ParallelToGymnasium
from eqxrl.envs.masks import masks_by_part
from eqxrl.envs.spaces import MASK, Space, spaces_by_path, start_of
from eqxrl.errors import InputError
from eqxrl.trees import leaves_by_path

SCALARS = "scalars"
"""The entry of `info` that holds the scalars of an episode's last step."""

# Their `step` takes one step of the env, and hands its observation on.
_TRANSPARENT_WRAPPERS = (
    gymnasium.Wrapper,
    gymnasium.ActionWrapper,
    gymnasium.RewardWrapper,
    gymnasium.wrappers.OrderEnforcing,
    gymnasium.wrappers.PassiveEnvChecker,
    gymnasium.wrappers.RecordEpisodeStatistics,
    gymnasium.wrappers.TimeLimit,
)


class Conformed(gymnasium.Wrapper):
    """Copies observations, moves a mask into them, and keeps only the last step's `info`.

    Args:
        masked: Whether the env gives its legal actions by `info` or by `action_masks()`. With
            `None`, it may or may not.
        stacked_frames: Replay keeps only the newest of these at each step, so the others are
            checked to be those of the step before.
    """

    def __init__(self, env: gymnasium.Env, masked: bool | None, stacked_frames: int = 1) -> None:
        super().__init__(env)
        self._stacked_frames, self._stacks = stacked_frames, []
        self._masked, self._declared = masked, unpacked(env.observation_space)
        self._maskable = masks.is_maskable(env.observation_space, env.action_space)
        self._by_method = masked and env.has_wrapper_attr("action_masks")
        if masked:
            self._actions = read_actions(env.action_space).space
            self.observation_space = masks.masked_space(env.observation_space, env.action_space)

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        obs, info = self.env.reset(seed=seed)
        self._stacks = []
        return self._observe(obs, info, is_last=False), {}

    def step(self, action: Any) -> Any:
        result = self.env.step(action)
        if not (isinstance(result, tuple | list) and len(result) == 5):
            raise InputError("step must return (observation, reward, terminated, truncated, info).")
        obs, reward, terminated, truncated, info = result
        if not isinstance(reward, float):
            if np.size(reward) != 1:
                raise InputError(f"A reward must be one number, not of shape {np.shape(reward)}.")
            reward = np.asarray(reward, float).item()
        terminated, truncated = bool(terminated), bool(truncated)
        is_last = terminated or truncated
        scalars = {SCALARS: tuple(_scalars_in(info))} if is_last else {}
        return self._observe(obs, info, is_last), reward, terminated, truncated, scalars

    def _observe(self, obs: Any, info: dict[str, Any], is_last: bool) -> Any:
        obs = _copied(obs, self._declared)
        if self._stacked_frames > 1:
            self._check_stacks(obs)
        if self._masked:
            return masks.with_mask(obs, self._mask(info, is_last))
        if self._maskable and self._masked is not None and MASK in info:
            raise _mask_comes_and_goes()
        return obs

    def _check_stacks(self, obs: Any) -> None:
        stacks = [x for x in jax.tree.leaves(obs) if x.dtype == np.uint8 and x.ndim > 2]
        pairs = zip(self._stacks, stacks, strict=False)
        shifted = all(np.array_equal(old[1:], new[:-1]) for old, new in pairs)
        if not shifted or any(len(stack) != self._stacked_frames for stack in stacks):
            raise InputError(
                f"The first axis of an image must hold the latest {self._stacked_frames} frames, "
                "oldest first, and does not. Set stacked_frames = 1 on the outermost wrapper."
            )
        self._stacks = stacks

    def _mask(self, info: dict[str, Any], is_last: bool) -> Any:
        if MASK in info:
            return masks.read_mask(info[MASK], self._actions)
        if self._by_method:
            return masks.read_mask(self.env.get_wrapper_attr("action_masks")(), self._actions)
        if not is_last:
            raise _mask_comes_and_goes()
        return masks.read_mask(None, self._actions)


class RecordInfoNames(gymnasium.Wrapper):
    """Adds the names of the scalars in each step's `info` to a set."""

    def __init__(self, env: gymnasium.Env, names: set[str]) -> None:
        super().__init__(env)
        self._names = names

    def step(self, action: Any) -> Any:
        result = self.env.step(action)
        self._names.update(name for name, _ in _scalars_in(result[4]))
        return result


def sample(space: Any, obs: Any) -> Any:
    """A random action, among those that the observation allows."""
    if not (isinstance(obs, Mapping) and MASK in obs):
        return space.sample()
    own, layout = read_actions(space).space, hosted_layout(space)

    def legal(part: Space, flags: Any) -> np.ndarray:
        scores = np.asarray(flags, bool) * space.np_random.random(np.shape(flags))
        return scores.argmax(axis=-1) + start_of(part)

    if isinstance(own, Space):
        return layout.to_numpy(layout(legal(own, obs[MASK])))
    action, parts = leaves_by_path(space.sample()), spaces_by_path(own)
    action |= {path: legal(parts[path], x) for path, x in masks_by_part(obs[MASK], own).items()}
    return layout.to_numpy(layout(layout.structure.unflatten(action[path] for path in parts)))


def make_conformed(make: Callable[[], Any], spaces: Spaces) -> gymnasium.Env:
    return Conformed(checked(make()), spaces.masked, spaces.stacked_frames)


def checked(env: Any) -> gymnasium.Env:
    classes = {each.__name__ for each in type(env).__mro__}
    if "ParallelEnv" in classes:
        return ParallelToGymnasium(env)
    if "AECEnv" in classes:
        raise InputError(
            f"returns {env}, whose players take turns, and eqxrl trains agents that act at the "
            "same time. Return its parallel_env, if it has one."
        )
    if not isinstance(env, gymnasium.Env):
        raise InputError(
            f"must return one gymnasium.Env or pettingzoo.ParallelEnv, not a {type(env).__name__}."
        )
    return env


def joins_mask(name: str, env: gymnasium.Env, first_info: dict[str, Any]) -> bool:
    gives_mask = MASK in first_info or env.has_wrapper_attr("action_masks")
    return gives_mask and masks.joins_mask(name, env.observation_space, env.action_space)


def refuse_statistics(env: gymnasium.Env) -> None:
    """Running statistics would belong to one copy, and be lost with it. Frozen ones are fine."""
    for layer in _layers(env):
        has_statistics = any(isinstance(x, RunningMeanStd) for x in vars(layer).values())
        if has_statistics and getattr(layer, "update_running_mean", True):
            raise InputError(
                f"its {type(layer).__name__} keeps running statistics, which an evaluation, a "
                "resumed run and the saved policy would not have. Leave it out, and use the "
                "agent's normalize_obs or normalize_reward."
            )


def stacked_frames_of(env: gymnasium.Env, first_obs: Any) -> int:
    """How many frames the env or a wrapper stacks, or 1 if an outer wrapper may change the stack.

    A wrapper may do so if it changes observations or has a `step` of its own, as
    `MaxAndSkipObservation` does. `TimeLimit`, `RecordEpisodeStatistics` and wrappers of actions or
    rewards do not.
    """
    for layer in _layers(env):
        if hasattr(layer, "stacked_frames"):
            depth: Any = layer.stacked_frames  # pyright: ignore[reportAttributeAccessIssue]
            if not isinstance(depth, numbers.Integral) or depth < 1:
                raise InputError(f"its stacked_frames must be a positive integer, not {depth!r}.")
            return int(depth)
        if isinstance(layer, gymnasium.wrappers.FrameStackObservation):
            return int(layer.stack_size) if data_equivalence(first_obs, layer.stacked_obs) else 1
        if isinstance(layer, gymnasium.Wrapper) and _may_change_stack(layer):
            break
    return 1


def _may_change_stack(wrapper: gymnasium.Wrapper) -> bool:
    """Any other `step` may repeat an action or alter the observation."""
    has_own_space = wrapper.observation_space is not wrapper.env.observation_space
    return has_own_space or all(
        type(wrapper).step is not each.step for each in _TRANSPARENT_WRAPPERS
    )


def _layers(env: gymnasium.Env) -> Iterator[gymnasium.Env]:
    """The wrappers from the outside in, and then the env."""
    yield env
    if isinstance(env, gymnasium.Wrapper):
        yield from _layers(env.env)


def _scalars_in(info: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, float]]:
    for name, value in info.items():
        if isinstance(value, Mapping):
            yield from _scalars_in(value, f"{prefix}{name}/")
        elif isinstance(value, numbers.Real | np.bool_) or _is_scalar_array(value):
            yield f"{prefix}{name}", float(value)


def _copied(obs: Any, declared: Any) -> Any:
    if isinstance(declared, dict):
        if not (isinstance(obs, Mapping) and declared.keys() <= obs.keys()):
            raise _unsuited(f"it must be a dict with {', '.join(map(str, declared))}")
        return {name: _copied(obs[name], space) for name, space in declared.items()}
    if isinstance(declared, tuple):
        return tuple(_copied(*pair) for pair in zip(obs, declared, strict=True))
    array = np.array(obs)
    if array.shape != declared.shape:
        raise _unsuited(f"it has shape {array.shape}, not {declared.shape}")
    only_rounds = declared.dtype.kind == "f" and array.dtype.kind in "biuf"
    if not (only_rounds or array.dtype == declared.dtype):
        if not np.array_equal(whole := array.astype(declared.dtype), array):
            raise _unsuited(f"its values do not fit {declared.dtype}")
        return whole
    return array


def _unsuited(how: str) -> InputError:
    return InputError(f"An observation does not suit observation_space: {how}.")


def _mask_comes_and_goes() -> InputError:
    return InputError(
        f"info has an {MASK} only at times. The mask must come from reset, and from every step "
        "except an episode's last."
    )


def _is_scalar_array(value: Any) -> bool:
    return isinstance(value, np.ndarray) and not value.ndim and value.dtype.kind in "biuf"
