"""Step open copies of an env: resets, final observations, and steps that are not finite."""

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
from eqxrl.envs.host.base import AbstractHostedEnv, Outcome
from eqxrl.envs.spaces import zeros_of
from eqxrl.errors import InputError
from eqxrl.trees import leaves_by_path

Leaves = Sequence[np.ndarray]
"""The arrays of a batch of observations or actions, in the order of the pytree."""


class Row(enum.IntEnum):
    """The rows of the table that a step fills in. One for each name of `info` follows them."""

    REWARD = 0
    SCORE = 1
    TERMINATED = 2
    TRUNCATED = 3
    OVER = 4
    CUT = 5
    INVALID = 6
    BAD_START = 7
    SKIPPED = 8


class Session:
    """Copies of an env, each somewhere in an episode. All that they give is copied out at once.

    Attributes:
        bad_start: Where an episode began with NaN or infinity. Its first step will be invalid.
    """

    def __init__(
        self,
        env: AbstractHostedEnv,
        entropy: Sequence[int],
        num_envs: int,
        info_names: Sequence[str] | None = None,
        *,
        drawn: bool = False,
    ) -> None:
        self._env, self._info_names = env, info_names
        observations = unpacked(env.spaces.observations)
        self._paths = _paths(observations)
        self._too_wide = [at for at, x in enumerate(jax.tree.leaves(observations)) if _is_wide(x)]
        self._categories = {
            at: _Categories(path, space)
            for at, (path, space) in enumerate(leaves_by_path(observations).items())
            if kind_of(space) in ("Discrete", "MultiDiscrete")
        }
        self._action_layout = env._action_layout
        self.bad_start, self._any_bad_start = np.zeros(num_envs, bool), False
        # Not seed, seed + 1 and so on, which runs with neighbouring seeds would share.
        seeds = np.random.SeedSequence(list(map(int, entropy))).generate_state(num_envs) >> 1
        self.copies = env.open(seeds.tolist(), drawn=drawn)

    def start(self, obs: Leaves) -> int:
        """Write the first observations, and give a checksum of them."""
        self._begin(obs, np.ones_like(self.bad_start), self.leaves_of(self.copies.start()))
        return functools.reduce(lambda total, leaf: zlib.crc32(leaf.tobytes(), total), obs, 0)

    def step(
        self,
        actions: Leaves,
        cut: Bool[np.ndarray, " env"] | None,
        reached: Leaves,
        obs: Leaves,
        table: Float[np.ndarray, "row env"],
    ) -> None:
        """Write what the actions `reached`, the `obs` after any resets, and the `table`."""
        outcome = self.copies.step(self.actions_of(actions))
        leaves = self.leaves_of(outcome.obs, outcome.terminated)
        over = outcome.terminated | outcome.truncated
        table.fill(0)
        table[Row.TERMINATED], table[Row.TRUNCATED] = outcome.terminated, outcome.truncated
        if outcome.life_lost is not None:
            table[Row.TERMINATED, outcome.life_lost] = True
        if self._info_names is not None and np.count_nonzero(over):
            self._tell(outcome, over, table)

        score = outcome.reward
        reward = score if outcome.learned_reward is None else outcome.learned_reward
        invalid = _unsound([*leaves, score])
        if self._any_bad_start:
            invalid = self.bad_start.copy() if invalid is None else invalid | self.bad_start
        if invalid is not None:
            *leaves, score, reward = _zeroed([*leaves, score, reward], invalid)
            table[Row.TERMINATED, invalid], table[Row.TRUNCATED, invalid] = False, True
            table[Row.INVALID], over = invalid, over | invalid
        if cut is not None:
            table[Row.CUT], table[Row.TRUNCATED, cut], over = cut & ~over, True, over | cut
        table[Row.REWARD], table[Row.SCORE] = reward, score
        for one, other, leaf in zip(reached, obs, leaves, strict=True):
            one[...] = other[...] = leaf
        if np.count_nonzero(over):
            starts, rows = self.copies.restart(over)
            self._begin(obs, over, [leaf[rows] for leaf in self.leaves_of(starts)])
            table[Row.OVER], table[Row.BAD_START] = over, self.bad_start

    def leaves_of(self, obs: Any, terminated: Bool[np.ndarray, " env"] | None = None) -> Leaves:
        """Nothing reads what a terminated step reaches, so its categories may be any."""
        leaves = [functools.reduce(operator.getitem, path, obs) for path in self._paths]
        for index in self._too_wide:
            _check_fits(leaves[index])
        for index, categories in self._categories.items():
            categories.check(leaves[index] if terminated is None else leaves[index][~terminated])
        return leaves

    def actions_of(self, actions: Leaves) -> PyTree[np.ndarray]:
        """As copies, since an env may keep or change what it is given."""
        return self._action_layout.to_numpy(list(actions))

    def _begin(self, obs: Leaves, which: Bool[np.ndarray, " env"], starts: Leaves) -> None:
        bad = _unsound(starts)
        self.bad_start[which] = False if bad is None else bad
        self._any_bad_start = bad is not None
        for out, leaf in zip(obs, starts if bad is None else _zeroed(starts, bad), strict=True):
            out[which] = leaf

    def _tell(self, outcome: Outcome, over: np.ndarray, table: np.ndarray) -> None:
        names = self._info_names or ()
        for index in np.flatnonzero(over).tolist():
            scalars = self.copies.scalars(outcome.info, index)
            table[len(Row) :, index] = [scalars.get(name, np.nan) for name in names]
            if self._env.params.get("info_keys", ()) is None:
                for name in scalars.keys() - set(names):
                    _warn_of_unlogged(self._env.name, name)


class _Categories:
    """A discrete entry of the observation. One-hot encoding would read a stray value as zeros."""

    def __init__(self, path: str, space: Any) -> None:
        self._name, self._space = f"The observation's {path}" if path else "The observation", space
        sizes = space.n if kind_of(space) == "Discrete" else space.nvec
        self._low, self._high = space.start, space.start + (sizes - 1)

    def check(self, values: np.ndarray) -> None:
        outside = (values < self._low) | (values > self._high)
        if np.count_nonzero(outside):
            raise InputError(
                f"{self._name} leaves its space, {self._space}: it holds {values[outside][0]}. "
                "Declare a space that has every value, those that a truncated step reaches too."
            )


@functools.cache
def _warn_of_unlogged(env: str, name: str) -> None:
    logging.getLogger("eqxrl").warning(
        f"env={env}: {name!r} in its info is not logged, because a trial episode did not give it. "
        "List what to log in env_params.info_keys."
    )


def _is_wide(space: Any) -> bool:
    """Whether it allows integers that JAX has no room for."""
    is_integers = kind_of(space) == "Box" and space.dtype.kind in "iu"
    return is_integers and not (_fits(space.low) and _fits(space.high))


def _fits(values: np.ndarray) -> bool:
    return np.array_equal(values.astype(jax.dtypes.canonicalize_dtype(values.dtype)), values)


def _check_fits(leaf: np.ndarray) -> None:
    if not _fits(leaf):
        raise InputError(
            "An observation holds an integer that does not fit JAX's 32 bits. Scale it, or make "
            "it a float."
        )


def _paths(spaces: PyTree) -> list[list[Any]]:
    def entry(key: Any) -> Any:
        return key.key if isinstance(key, jax.tree_util.DictKey) else key.idx

    return [list(map(entry, path)) for path, _ in jax.tree.leaves_with_path(spaces)]


def _unsound(leaves: Leaves) -> Bool[np.ndarray, " env"] | None:
    """Which copies gave what `guard.is_sound` refuses, or `None` if none did."""
    found = None
    for leaf in leaves:
        # A sum of squares is one quick call, and nearly always settles it.
        if leaf.dtype.kind == "f" and not float(np.vdot(leaf, leaf)) <= LARGEST**2:
            bad = ~(np.abs(leaf, dtype=float) <= LARGEST).reshape(len(leaf), -1).all(axis=1)
            found = bad if found is None else found | bad
    return found if found is not None and found.any() else None


def _zeroed(leaves: Leaves, which: Bool[np.ndarray, " env"]) -> list[np.ndarray]:
    return [np.where(which, 0, x.T).T if x.dtype.kind == "f" else x for x in leaves]


# MERGED
# Play a Python env from Python, for a film or a check.


class Seen(NamedTuple):
    """A start or a step of every copy, as the env gave it."""

    obs: PyTree[np.ndarray]
    reward: Shaped[np.ndarray, " env"]
    terminated: Bool[np.ndarray, " env"]
    truncated: Bool[np.ndarray, " env"]
    life_lost: Bool[np.ndarray, " env"]
    draw: Callable[[], np.ndarray]


def play_unguarded(
    env: AbstractHostedEnv,
    entropy: Sequence[int],
    copies: int,
    choose: Callable[[PyTree, int], Any],
    *,
    drawn: bool = False,
    skip_first: bool = False,
) -> Generator[Seen, None, None]:
    """The starts, and then each step with the actions `choose(obs, time)`. Close it.

    `skip_first` begins with each copy's second episode, whose reset is given no seed.
    """
    convert = jax.jit(jax.vmap(env._action_layout))
    tree = jax.tree.structure(jax.eval_shape(lambda: zeros_of(env.observation_space)))
    session, nothing = Session(env, entropy, copies, drawn=drawn), np.zeros(copies, bool)
    draw = session.copies.draw
    with contextlib.closing(session.copies):
        obs = [np.array(leaf) for leaf in session.leaves_of(session.copies.start())]
        if skip_first:
            _restart(session, obs, ~nothing)
        yield Seen(tree.unflatten(obs), np.zeros(copies), nothing, nothing, nothing, draw)
        for time in itertools.count(1):
            actions = jax.tree.leaves(convert(choose(tree.unflatten(obs), time)))
            outcome = session.copies.step(session.actions_of(actions))
            obs = [np.array(leaf) for leaf in session.leaves_of(outcome.obs, outcome.terminated)]
            life_lost = nothing if outcome.life_lost is None else outcome.life_lost
            told = (outcome.reward, outcome.terminated, outcome.truncated, life_lost)
            yield Seen(tree.unflatten(map(np.copy, obs)), *map(np.copy, told), draw=draw)
            if (over := outcome.terminated | outcome.truncated).any():
                _restart(session, obs, over)


def _restart(session: Session, obs: Leaves, which: Bool[np.ndarray, " env"]) -> None:
    starts, rows = session.copies.restart(which)
    for leaf, start in zip(obs, session.leaves_of(starts), strict=True):
        leaf[which] = start[rows]
