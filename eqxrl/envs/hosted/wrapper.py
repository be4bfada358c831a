"""What goes around each copy of a Gymnasium env. Only an env of that suite imports this."""

import numbers
import pickle
import signal
import traceback
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces
from gymnasium.vector.async_vector_env import _async_worker

from eqxrl.envs.entries import MASK
from eqxrl.envs.foreign_spaces import unpacked
from eqxrl.errors import InputError

TOLD, RAISED = "told", "raised"


class Conformed(gymnasium.Wrapper):
    """Copies observations, moves a mask into them, and keeps only the last step's `info`.

    Args:
        masked: Whether the env tells its legal actions by `info` or by `action_masks()`.
    """

    def __init__(self, env: gymnasium.Env, masked: bool) -> None:
        super().__init__(env)
        self._masked, self._declared = masked, unpacked(env.observation_space)
        if masked:
            sizes = _sizes(env.action_space)
            shape = (len(sizes), max(sizes)) if env.action_space.shape else sizes
            entries = getattr(env.observation_space, "spaces", None)
            entries = entries if isinstance(entries, Mapping) else {"obs": env.observation_space}
            self.observation_space = spaces.Dict({**entries, MASK: spaces.MultiBinary(shape)})

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        obs, info = self.env.reset(seed=seed)
        return self._observe(obs, info), {}

    def step(self, action: Any) -> Any:
        obs, reward, terminated, truncated, info = self.env.step(action)
        if not isinstance(reward, float):
            reward = np.asarray(reward, float).item()
        terminated, truncated = bool(terminated), bool(truncated)
        told = {TOLD: tuple(scalars_in(info))} if terminated or truncated else {}
        return self._observe(obs, info), reward, terminated, truncated, told

    def _observe(self, obs: Any, info: dict[str, Any]) -> Any:
        obs = _copied(obs, self._declared)
        if not self._masked:
            return obs
        entries = obs if isinstance(obs, Mapping) else {"obs": obs}
        return {**entries, MASK: self._mask(info)}

    def _mask(self, info: dict[str, Any]) -> np.ndarray:
        """A row for each entry of the action. A last step need not give one."""
        sizes = _sizes(self.action_space)
        mask = np.arange(max(sizes)) < np.array(sizes)[:, None]
        if MASK in info:
            mask[mask.copy()] = np.hstack(info[MASK])
        elif self.env.has_wrapper_attr("action_masks"):
            mask[mask.copy()] = np.hstack(self.env.get_wrapper_attr("action_masks")())
        return mask.astype(np.int8) if self.action_space.shape else mask[0].astype(np.int8)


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
    return space.sample(tuple(row[:size] for row, size in zip(mask, _sizes(space), strict=True)))


def make_copy(make: Callable[[], Any], masked: bool, remote: bool) -> gymnasium.Env:
    env = Conformed(checked(make()), masked)
    return Remote(env) if remote else env


def work(*arguments: Any) -> None:
    """A subprocess. Ctrl-C reaches it too, but its parent must first finish an iteration."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    _async_worker(*arguments)


def checked(env: Any) -> gymnasium.Env:
    if not isinstance(env, gymnasium.Env):
        raise InputError(f"must return one gymnasium.Env, not a {type(env).__name__}.")
    return env


def tells_mask(env: gymnasium.Env, first_info: dict[str, Any]) -> bool:
    is_discrete = isinstance(env.action_space, spaces.Discrete | spaces.MultiDiscrete)
    declared = env.observation_space
    has_own = isinstance(declared, spaces.Dict) and MASK in declared.spaces
    tells = MASK in first_info or env.has_wrapper_attr("action_masks")
    return is_discrete and tells and not has_own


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
    if array.dtype != declared.dtype and not np.can_cast(array.dtype, declared.dtype, "same_kind"):
        if not np.array_equal(whole := array.astype(declared.dtype), array):
            raise _unsuited(f"its values do not fit {declared.dtype}")
        return whole
    return array


def _unsuited(how: str) -> InputError:
    return InputError(f"An observation does not suit observation_space: {how}.")


def _is_scalar_array(value: Any) -> bool:
    return isinstance(value, np.ndarray) and not value.ndim and value.dtype.kind in "biuf"


def _sizes(space: Any) -> list[int]:
    return np.ravel(space.nvec if space.shape else space.n).tolist()


def _portable(error: Exception) -> Exception:
    where = "".join(traceback.format_tb(error.__traceback__))
    try:
        error = pickle.loads(pickle.dumps(error))
    except Exception:
        error = RuntimeError(f"{type(error).__name__}: {error}")
    error.add_note(f"In the env's subprocess:\n{where}")
    return error
