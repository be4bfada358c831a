"""Step a suite's vector env: resets, final observations, and steps that are not finite.

This is for a Python env what `guard` and `EnvBatch` are for one in JAX.
"""

import contextlib
import enum
import functools
import itertools
import logging
import operator
import zlib
from collections.abc import Callable, Generator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Bool, Float, PyTree, Shaped

from eqxrl.envs.foreign_spaces import kind_of, unpacked
from eqxrl.envs.guard import LARGEST
from eqxrl.envs.host.base import AbstractHostedEnv, VectorStep
from eqxrl.envs.spaces import describe_entry, zeros_of
from eqxrl.errors import InputError
from eqxrl.trees import leaves_by_path

Leaves = Sequence[np.ndarray]
"""The arrays of a batch of observations or actions, in the order of the pytree."""

Flags = Bool[np.ndarray, " env"]


class Row(enum.IntEnum):
    """The rows of a step's table: see `HostedStep`.

    One for each name of `info` follows them, and then in a team one for each agent's reward.
    """

    REWARD = 0
    SCORE = 1
    TERMINATED = 2
    TRUNCATED = 3
    OVER = 4
    CUT = 5
    INVALID = 6
    BAD_START = 7
    SKIPPED = 8


def reward_rows(env: AbstractHostedEnv) -> Row | slice:
    return Row.REWARD if env.num_agents is None else slice(-env.num_agents, None)


class StepBuffers(NamedTuple):
    """What a step writes into. Its scalars share a table, since each array costs a callback time.

    Attributes:
        next_obs: What the actions led to; `obs` is what follows any reset.
    """

    table: Float[np.ndarray, "row env"]
    next_obs: Leaves
    obs: Leaves


class AutoResetEnvs:
    """Open envs, each somewhere in an episode. All that they give is copied out at once.

    Attributes:
        bad_start: Where an episode began with NaN or infinity. Its first step will be invalid.
    """

    def __init__(
        self,
        env: AbstractHostedEnv,
        seed: Sequence[int],
        num_envs: int,
        info_names: Sequence[str] | None = None,
    ) -> None:
        self._env, self._info_names, self._action_layout = env, info_names, env._action_layout
        self._read, self._reward_rows = _ObservationReader(env), reward_rows(env)
        self.bad_start, self._any_bad_start = np.zeros(num_envs, bool), False
        self.vector_env = env.open(_spawn_seeds(seed, num_envs))

    def reset(self, obs: Leaves) -> int:
        """Write the first observations, and give a checksum of them."""
        self._write_starts(obs, np.ones_like(self.bad_start), self._read(self.vector_env.reset()))
        return functools.reduce(lambda total, leaf: zlib.crc32(leaf.tobytes(), total), obs, 0)

    def step(self, actions: Leaves, cut: Flags | None, out: StepBuffers) -> None:
        step = self.vector_env.step(self._action_layout.to_numpy(list(actions)))
        leaves, table = self._read(step.obs, step.terminated), out.table
        over = step.terminated | step.truncated
        table.fill(0)
        table[Row.TERMINATED], table[Row.TRUNCATED] = step.terminated, step.truncated
        if step.life_lost is not None:
            table[Row.TERMINATED, step.life_lost] = True
        if self._info_names is not None and np.count_nonzero(over):
            self._write_info(step, over, table)

        # A step that is not finite, or that follows such a start, becomes a truncation.
        score = step.reward
        reward = score if step.learned_reward is None else step.learned_reward
        invalid = _not_finite([*leaves, score])
        if self._any_bad_start:
            invalid = self.bad_start.copy() if invalid is None else invalid | self.bad_start
        if invalid is not None:
            *leaves, score, reward = _zeroed([*leaves, score, reward], invalid)
            table[Row.TERMINATED, invalid], table[Row.TRUNCATED, invalid] = False, True
            table[Row.INVALID] = invalid
            over = over | invalid
        if cut is not None:
            table[Row.CUT], table[Row.TRUNCATED, cut] = cut & ~over, True
            over = over | cut
        table[self._reward_rows], table[Row.SCORE] = reward.T, score
        for next_obs, obs, leaf in zip(out.next_obs, out.obs, leaves, strict=True):
            next_obs[...] = obs[...] = leaf

        if np.count_nonzero(over):
            starts, rows = self.vector_env.reset_where(over)
            self._write_starts(out.obs, over, [leaf[rows] for leaf in self._read(starts)])
            table[Row.OVER], table[Row.BAD_START] = over, self.bad_start

    def _write_starts(self, obs: Leaves, which: Flags, starts: Leaves) -> None:
        bad = _not_finite(starts)
        self.bad_start[which] = False if bad is None else bad
        self._any_bad_start = bad is not None
        for out, leaf in zip(obs, starts if bad is None else _zeroed(starts, bad), strict=True):
            out[which] = leaf

    def _write_info(self, step: VectorStep, over: Flags, table: np.ndarray) -> None:
        names = self._info_names or ()
        for index in np.flatnonzero(over).tolist():
            scalars = self.vector_env.scalars(step.info, index)
            table[len(Row) : len(Row) + len(names), index] = [scalars.get(x, np.nan) for x in names]
            if self._env.params.get("info_keys", ()) is None:
                for name in scalars.keys() - set(names):
                    _warn_of_unlogged(self._env.name, name)


class RawStep(NamedTuple):
    """A reset or a step of every env, as the env gave it."""

    obs: PyTree[np.ndarray]
    reward: Shaped[np.ndarray, " env"]
    terminated: Flags
    truncated: Flags
    life_lost: Flags
    draw: Callable[[], np.ndarray]


def play_unguarded(
    env: AbstractHostedEnv,
    seed: Sequence[int],
    num_envs: int,
    choose: Callable[[PyTree, int], Any],
    *,
    drawn: bool = False,
    skip_first: bool = False,
) -> Generator[RawStep, None, None]:
    """Play from Python, for a video or a check, and leave any NaN as it is. Close the generator.

    It gives the reset, and then each step with the actions `choose(obs, time)`. `skip_first`
    begins with each env's second episode, whose reset is given no seed.
    """
    layout, read = env._action_layout, _ObservationReader(env)
    lay_out = jax.jit(batched_layout(env))
    tree = jax.tree.structure(jax.eval_shape(lambda: zeros_of(env.observation_space)))
    nowhere = np.zeros(num_envs, bool)

    def reset_where(which: Flags, obs: Leaves) -> None:
        starts, rows = envs.reset_where(which)
        for leaf, start in zip(obs, read(starts), strict=True):
            leaf[which] = start[rows]

    with contextlib.closing(env.open(_spawn_seeds(seed, num_envs), drawn=drawn)) as envs:
        obs = [np.array(leaf) for leaf in read(envs.reset())]
        if skip_first:
            reset_where(~nowhere, obs)
        yield RawStep(tree.unflatten(obs), np.zeros(num_envs), nowhere, nowhere, nowhere, envs.draw)
        for time in itertools.count(1):
            step = envs.step(layout.to_numpy(lay_out(choose(tree.unflatten(obs), time))))
            obs = [np.array(leaf) for leaf in read(step.obs, step.terminated)]
            life_lost = nowhere if step.life_lost is None else step.life_lost
            scalars = map(np.copy, (step.reward, step.terminated, step.truncated, life_lost))
            yield RawStep(tree.unflatten(map(np.copy, obs)), *scalars, draw=envs.draw)
            if (over := step.terminated | step.truncated).any():
                reset_where(over, obs)


def batched_layout(env: AbstractHostedEnv) -> Callable[[PyTree], PyTree]:
    """Lays out the actions of a batch of envs."""
    layout = env._action_layout
    return jax.vmap(layout if env.num_agents is None else jax.vmap(layout))


class _ObservationReader:
    """Flattens a batch of observations, and refuses values that a network would misread."""

    def __init__(self, env: AbstractHostedEnv) -> None:
        spaces = unpacked(env.spaces.observations)
        self._keys = [
            [key.key if isinstance(key, jax.tree_util.DictKey) else key.idx for key in path]
            for path, _ in jax.tree.leaves_with_path(spaces)
        ]
        self._too_wide, self._categories = [], []
        for index, (path, space) in enumerate(leaves_by_path(spaces).items()):
            kind = kind_of(space)
            if kind in ("Discrete", "MultiDiscrete"):
                high = space.start + ((space.n if kind == "Discrete" else space.nvec) - 1)
                self._categories.append((index, path, space, high))
            elif kind == "Box" and not (_fits_jax(space.low) and _fits_jax(space.high)):
                self._too_wide.append(index)

    def __call__(self, obs: Any, terminated: Flags | None = None) -> Leaves:
        leaves = [functools.reduce(operator.getitem, keys, obs) for keys in self._keys]
        for index in self._too_wide:
            if not _fits_jax(leaves[index]):
                raise InputError(
                    "An observation holds an integer that does not fit JAX's 32 bits. Scale it, "
                    "or make it a float."
                )
        for index, path, space, high in self._categories:
            # Nothing reads a terminal observation, so its categories may be any.
            values = leaves[index] if terminated is None else leaves[index][~terminated]
            outside = (values < space.start) | (values > high)
            if np.count_nonzero(outside):
                raise InputError(
                    f"{describe_entry(path)} leaves its space, {space}: it holds "
                    f"{values[outside][0]}. Declare a space that has every value, including those "
                    "in the final observation of a truncated episode."
                )
        return leaves


def _spawn_seeds(seed: Sequence[int], num_envs: int) -> list[int]:
    """Not seed, seed + 1 and so on, which runs with neighbouring seeds would share."""
    return (np.random.SeedSequence(list(map(int, seed))).generate_state(num_envs) >> 1).tolist()


def _fits_jax(values: np.ndarray) -> bool:
    """Whether JAX has room for them, if they are integers."""
    dtype = jax.dtypes.canonicalize_dtype(values.dtype)
    return dtype.kind not in "iu" or np.array_equal(values.astype(dtype), values)


def _not_finite(leaves: Leaves) -> Flags | None:
    """Which envs gave what `guard.is_finite` refuses, or `None` if none did."""
    found = None
    for leaf in leaves:
        # A sum of squares is one quick call, and nearly always settles it.
        if leaf.dtype.kind == "f" and not float(np.vdot(leaf, leaf)) <= LARGEST**2:
            bad = ~(np.abs(leaf, dtype=float) <= LARGEST).reshape(len(leaf), -1).all(axis=1)
            found = bad if found is None else found | bad
    return found if found is not None and found.any() else None


def _zeroed(leaves: Leaves, which: Flags) -> list[np.ndarray]:
    return [np.where(which, 0, x.T).T if x.dtype.kind == "f" else x for x in leaves]


@functools.cache
def _warn_of_unlogged(env: str, name: str) -> None:
    logging.getLogger("eqxrl").warning(
        f"env={env}: {name!r} in its info is not logged, because a trial episode did not give it. "
        "List what to log in env_params.info_keys."
    )
