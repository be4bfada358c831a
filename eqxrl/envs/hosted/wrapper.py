"""What goes around each copy of a Gymnasium env. Only an env of that suite imports this."""

import logging
import numbers
import pickle
import signal
import traceback
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import gymnasium
import numpy as np
from gymnasium.vector.async_vector_env import _async_worker

from eqxrl.envs.entries import MASK
from eqxrl.envs.foreign_spaces import unpacked
from eqxrl.envs.hosted import masks
from eqxrl.envs.hosted.interface import Spaces
from eqxrl.errors import InputError

TOLD, RAISED = "told", "raised"
_LEARNING_WRAPPERS = {
    gymnasium.wrappers.NormalizeObservation: (
        "Its statistics are not saved, so an evaluation or a resumed run shows the policy other "
        "observations than it learned on. Use the agent's normalize_obs instead."
    ),
    gymnasium.wrappers.NormalizeReward: (
        "Curves and evaluations will give scaled returns, which compare with nothing. Use the "
        "agent's normalize_reward or reward_scale instead."
    ),
}


class Conformed(gymnasium.Wrapper):
    """Copies observations, moves a mask into them, and keeps only the last step's `info`.

    Args:
        masked: Whether the env tells its legal actions by `info` or by `action_masks()`.
    """

    def __init__(self, env: gymnasium.Env, masked: bool) -> None:
        super().__init__(env)
        self._masked, self._declared = masked, unpacked(env.observation_space)
        self._maskable = masks.is_maskable(env.observation_space, env.action_space)
        self._by_method = masked and env.has_wrapper_attr("action_masks")
        if masked:
            self._legal = masks.all_legal(env.action_space)
            self.observation_space = masks.masked_space(env.observation_space, env.action_space)

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        obs, info = self.env.reset(seed=seed)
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
        told = {TOLD: tuple(scalars_in(info))} if is_last else {}
        return self._observe(obs, info, is_last), reward, terminated, truncated, told

    def _observe(self, obs: Any, info: dict[str, Any], is_last: bool) -> Any:
        obs = _copied(obs, self._declared)
        if self._masked:
            return masks.with_mask(obs, self._mask(info, is_last))
        if self._maskable and MASK in info:
            raise _mask_comes_and_goes()
        return obs

    def _mask(self, info: dict[str, Any], is_last: bool) -> np.ndarray:
        if MASK in info:
            return masks.read_mask(info[MASK], self._legal)
        if self._by_method:
            return masks.read_mask(self.env.get_wrapper_attr("action_masks")(), self._legal)
        if not is_last:
            raise _mask_comes_and_goes()
        return self._legal


class Unbuilt(gymnasium.Env):
    """Stands in for a copy whose constructor raised in a subprocess, to send the error home."""

    def __init__(self, spaces: Spaces, error: Exception) -> None:
        self.observation_space, self.action_space = spaces.observations, spaces.actions
        self._error = error

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        raise self._error


class Remote(gymnasium.Wrapper):
    """Sends an exception home in `info`. The vector env's own way loses some, and then hangs."""

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        try:
            return self.env.reset(seed=seed)
        except Exception as error:
            return self.observation_space.sample(), {RAISED: _portable(error)}

    def step(self, action: Any) -> Any:
        try:
            return self.env.step(action)
        except Exception as error:
            return self.observation_space.sample(), 0.0, False, False, {RAISED: _portable(error)}


class Listening(gymnasium.Wrapper):
    """Adds the names of the scalars in each step's `info` to a set."""

    def __init__(self, env: gymnasium.Env, names: set[str]) -> None:
        super().__init__(env)
        self._names = names

    def step(self, action: Any) -> Any:
        result = self.env.step(action)
        self._names.update(name for name, _ in scalars_in(result[4]))
        return result


def sample(space: Any, obs: Any) -> Any:
    """A random action, among those that the observation allows."""
    if not (isinstance(obs, Mapping) and MASK in obs):
        return space.sample()
    mask = np.asarray(obs[MASK], bool).astype(np.int8)
    if not space.shape:
        return space.sample(mask)
    rows = zip(mask, space.nvec.ravel(), strict=True)
    return space.sample(tuple(row[:size] for row, size in rows))


def make_copy(make: Callable[[], Any], spaces: Spaces) -> gymnasium.Env:
    return Conformed(checked(make()), spaces.masked)


def make_remote_copy(make: Callable[[], Any], spaces: Spaces) -> gymnasium.Env:
    try:
        return Remote(make_copy(make, spaces))
    except Exception as error:
        return Remote(Unbuilt(spaces, error))


def work(*arguments: Any) -> None:
    """A subprocess. Ctrl-C and a scheduler's SIGTERM reach it too, but its parent closes it."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    # Not SIG_IGN, which a simulator that the env starts would inherit, and then never terminate.
    signal.signal(signal.SIGTERM, lambda *_: None)
    _async_worker(*arguments)


def checked(env: Any) -> gymnasium.Env:
    if not isinstance(env, gymnasium.Env):
        raise InputError(f"must return one gymnasium.Env, not a {type(env).__name__}.")
    return env


def joins_mask(name: str, env: gymnasium.Env, first_info: dict[str, Any]) -> bool:
    if not (MASK in first_info or env.has_wrapper_attr("action_masks")):
        return False
    masks.warn_unless_maskable(name, env.observation_space, env.action_space)
    return masks.is_maskable(env.observation_space, env.action_space)


def warn_of_learning_wrappers(name: str, env: Any) -> None:
    while isinstance(env, gymnasium.Wrapper):
        for wrapper, harm in _LEARNING_WRAPPERS.items():
            if isinstance(env, wrapper) and env.get_wrapper_attr("update_running_mean"):
                logging.getLogger("eqxrl").warning(f"env={name}: has {wrapper.__name__}. {harm}")
        env = env.env


def scalars_in(info: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, float]]:
    for name, value in info.items():
        if isinstance(value, Mapping):
            yield from scalars_in(value, f"{prefix}{name}/")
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
        f"info has an {MASK} only at times. It must come from reset, and from every step but an "
        "episode's last."
    )


def _is_scalar_array(value: Any) -> bool:
    return isinstance(value, np.ndarray) and not value.ndim and value.dtype.kind in "biuf"


def _portable(error: Exception) -> Exception:
    where = "".join(traceback.format_tb(error.__traceback__))
    try:
        error = pickle.loads(pickle.dumps(error))
    except Exception:
        error = RuntimeError(f"{type(error).__name__}: {error}")
    error.add_note(f"In the env's subprocess:\n{where}")
    return error
