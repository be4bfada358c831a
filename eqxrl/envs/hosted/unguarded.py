"""Play a Python env from Python, for a film or a check."""

import contextlib
import itertools
from collections.abc import Callable, Generator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Bool, PyTree, Shaped

from eqxrl.envs.hosted.interface import AbstractHostedEnv
from eqxrl.envs.hosted.session import Leaves, Session
from eqxrl.envs.spaces import zeros_of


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
