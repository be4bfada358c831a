"""The envs of EnvPool, which steps them in threads of C++."""

import contextlib
import functools
import warnings
from collections.abc import Iterator, Sequence
from typing import Any, Self

import numpy as np
from jaxtyping import PyTree

from eqxrl.envs.foreign_spaces import kind_of
from eqxrl.envs.host import masks
from eqxrl.envs.host.base import AbstractHostedEnv, AbstractVectorEnv, Spaces, VectorStep
from eqxrl.envs.spaces import MASK
from eqxrl.envs.suites.base import Held, Options, scalars
from eqxrl.errors import InputError, match_name
from eqxrl.trees import leaves_by_path

# The last two would change what is reported. `atari/NAME` has them, and reports whole games.
_NOT_PARAMS = (
    *("num_envs", "batch_size", "max_num_players", "thread_affinity_offset", "base_path", "seed"),
    *("gym_reset_return_info", "episodic_life", "reward_clip"),
)
_BOOKKEEPING = ("env_id", "players/env_id", "elapsed_step")
_MASKS = (MASK, "legal_action_mask")


class EnvPoolEnv(AbstractHostedEnv):
    """A single-player env of EnvPool.

    If its mask forbids combinations of an action's entries, as in `BinPack-v2`, agents choose among
    all combinations as one `Discrete` action. A policy still returns the entries.
    """

    suite = package = "envpool"

    @classmethod
    def names(cls) -> list[str]:
        return [f"envpool/{name}" for name in cls.imported().list_all_envs()]

    @classmethod
    def from_name(cls, name: str) -> Self:
        name = match_name("env", name, cls.names())
        return cls(_task(name.partition("/")[2]), name)

    def _default_params(self) -> Options:
        config = scalars(self._spec().config._asdict())
        return {name: value for name, value in config.items() if name not in _NOT_PARAMS}

    def _spec(self, **params: Any) -> Any:
        return self.imported().make_spec(self.source.raw, **params)

    def _find_spaces(self) -> Spaces:
        spec = self._spec(**self.changes.values)
        if spec.config.max_num_players > 1:
            raise InputError("it has several players, and only single-player EnvPool envs work.")
        with _without_precision_warning():
            observations, actions = spec.gymnasium_observation_space, spec.gymnasium_action_space
        gives_mask = any(f"info:{name}" in spec.state_array_spec for name in _MASKS)
        if gives_mask and masks.joins_mask(self.name, observations, actions):
            return Spaces(masks.masked_space(observations, actions), actions, masked=True)
        if choices := masks.joint_choices(observations, actions):
            return Spaces(masks.with_flat_mask(observations), actions, choices=choices)
        depth = 1 if self.as_in_format_2 else _stacked_frames(spec, observations)
        return Spaces(observations, actions, stacked_frames=depth)

    def _find_info_names(self) -> tuple[str, ...]:
        with contextlib.closing(self._pool([0])) as pool:
            return tuple(sorted(_scalars(pool.reset()[1], 0)))

    def open(self, seeds: Sequence[int], *, drawn: bool = False) -> AbstractVectorEnv:
        pool = self._pool(seeds, **({"render_mode": "rgb_array"} if drawn else {}))
        return _EnvPoolVectorEnv(pool, self.spaces)

    def _pool(self, seeds: Sequence[int], **more: Any) -> Any:
        options = {"num_envs": len(seeds), "seed": list(seeds), **self.changes.values, **more}
        with _without_precision_warning():
            pool = self.imported().make(self.source.raw, "gymnasium", **options)
            _ = pool.observation_space, pool.action_space
        return pool


class _EnvPoolVectorEnv(AbstractVectorEnv):
    def __init__(self, pool: Any, spaces: Spaces) -> None:
        self._pool, self._spaces = pool, spaces

    def reset(self) -> Any:
        return self._observe(*self._pool.reset())

    def step(self, actions: PyTree[np.ndarray]) -> VectorStep:
        obs, reward, terminated, truncated, info = self._pool.step(actions)
        return VectorStep(self._observe(obs, info), reward, terminated, truncated, info)

    def reset_where(self, which: np.ndarray) -> tuple[Any, Any]:
        obs, info = self._pool.reset(np.flatnonzero(which).astype(np.int32))
        return self._observe(obs, info), np.argsort(info["env_id"])

    def _observe(self, obs: Any, info: Any) -> Any:
        if self._spaces.choices:
            return masks.with_mask(obs, obs[MASK].reshape(len(obs[MASK]), -1))
        if not self._spaces.masked:
            return obs
        return masks.with_mask(obs, next(info[name] for name in _MASKS if name in info))

    def scalars(self, info: Any, index: int) -> dict[str, float]:
        return _scalars(info, index)

    def draw(self) -> np.ndarray:
        return self._pool.render()[0]

    def close(self) -> None:
        self._pool.close()
        del self._pool  # its threads end when it is freed


@functools.cache
def _task(name: str) -> Held:
    """One object per name, since `Held` compares by identity."""
    return Held(name)


@contextlib.contextmanager
def _without_precision_warning() -> Iterator[None]:
    """EnvPool gives float64 bounds to float32 boxes, and Gymnasium warns of that."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*precision lowered")
        yield


def _stacked_frames(spec: Any, observations: Any) -> int:
    """In colour, the first axis of an image holds channels and not frames."""
    depth = getattr(spec.config, "stack_num", 1)
    return depth if kind_of(observations) == "Box" and observations.shape[0] == depth else 1


def _scalars(info: Any, index: int) -> dict[str, float]:
    columns = leaves_by_path(info).items()
    return {x: float(v[index]) for x, v in columns if v.ndim == 1 and x not in _BOOKKEEPING}
