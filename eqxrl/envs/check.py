"""Play an env at random, and say what would spoil training on it."""

import contextlib
import functools
import itertools
import random
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import Tracer
from jaxtyping import Array, Bool, PRNGKeyArray, PyTree

from eqxrl.blocks.actions import action_mask_of, random_action
from eqxrl.envs.base import AbstractEnv, EnvStep, reset_env, step_env
from eqxrl.envs.guard import LARGEST, or_outside_space, outside_space
from eqxrl.envs.host.autoreset import play_unguarded
from eqxrl.envs.host.base import AbstractHostedEnv
from eqxrl.envs.registry import EnvLike, make_env
from eqxrl.envs.spaces import (
    PRIVILEGED,
    Box,
    describe_entry,
    describe_space,
    sizes_of,
    spaces_by_path,
    start_of,
)
from eqxrl.envs.teams import ALIVE, Team, agent_axis, entries_of, shares_reward
from eqxrl.errors import InputError
from eqxrl.settings import show
from eqxrl.trees import Packed, cast_like, for_jit, is_key, leaves_by_path, shape_mismatch

_EPISODES = 16
_TRACES = 3
_REPEATED_STEPS = 20
_TRIAL_EPISODES, _TRIAL_STEPS = 64, 1000
_trace_numbers = itertools.count()


def check_env(env: EnvLike, *, max_steps: int = 10_000) -> list[str]:
    """Play 16 episodes with random legal actions, and list the problems found.

    ```python
    for problem in eqxrl.check_env("CartPole-v1"):
        print(problem)
    ```

    It looks for:

    - shapes or dtypes that change, NaN, and observations outside their space;
    - an observation whose changes are too small for float32 to show, such as a Unix time;
    - an action mask that allows nothing;
    - episodes that all start alike, and random numbers from `np.random` or `random`;
    - a time limit that is missing, or that is reported as `terminated`;
    - a `step` that resets.

    You may have intended some of these, such as a start that is always the same.

    Args:
        env: Anything that `make_env` takes.
        max_steps: How many steps to wait for an episode to end.

    Returns:
        A message for each problem. The list is empty if none was found.
    """
    if type(max_steps) is not int or max_steps < 1:
        raise InputError(f"max_steps={show(max_steps)}: must be a positive integer.")
    findings: dict[str, None] = {}
    try:
        env = make_env(env)
        play: Any = _play_hosted if isinstance(env, AbstractHostedEnv) else _play
        for finding in play(env, max_steps):
            findings[finding] = None
    except InputError as error:
        findings[str(error)] = None
    except (jax.errors.JAXTypeError, jax.errors.JAXIndexError) as error:
        advice = "The env cannot be compiled. Use jnp.where in place of if, and jnp in place of np."
        findings[f"{advice} JAX says: {str(error).splitlines()[0]}"] = None
    return list(findings)


def check_categories(*envs: AbstractEnv) -> None:
    """Refuse an env in JAX whose categories leave their space in random play.

    Compiled training can raise nothing, so what it meets beyond that is only left out.
    The envs may differ only in traced values.
    """
    spaces = spaces_by_path(jax.eval_shape(lambda: envs[0].observation_space))
    if isinstance(envs[0], AbstractHostedEnv) or all(isinstance(x, Box) for x in spaces.values()):
        return
    for env in envs:
        leaves, outside = _first_outside(for_jit(env))
        for (path, space), leaf in zip(spaces.items(), leaves, strict=False):
            if path in outside and not isinstance(leaf, Tracer) and np.any(outside[path]):
                value = np.asarray(leaf)[np.argmax(outside[path])]
                raise InputError(
                    f"env={env.name}: {describe_entry(path)} can be {show(value)}, which is not "
                    f"in its space, {describe_space(space)}. Declare a space that has every value."
                )


def _play(env: AbstractEnv, max_steps: int) -> Iterator[str]:
    @jax.jit
    @jax.vmap
    def step(obs: PyTree, state: PyTree, key: PRNGKeyArray) -> EnvStep:
        action_key, step_key = jax.random.split(key)
        result = step_env(env, state, _random_action(env, obs, action_key), step_key)
        return result._replace(state=cast_like(result.state, state))

    def keys(time: int) -> Array:
        return jax.random.split(jax.random.key(time), _EPISODES)

    obs, state = jax.jit(jax.vmap(lambda key: reset_env(env, key)))(keys(0))
    declared, seen = spaces_by_path(env.observation_space), jax.eval_shape(env.reset, keys(0)[0])[0]
    if team := Team.of(env):
        yield from _check_world_state(jax.vmap(team.observe)(obs))  # which refuses other shapes
    elif mismatch := shape_mismatch(leaves_by_path(seen), declared):
        raise InputError(f"An observation does not suit observation_space: {mismatch}.")
    yield from _check_randomness("reset", lambda: jax.vmap(env.reset)(keys(0)))
    actions = jax.jit(jax.vmap(functools.partial(_random_action, env)))(obs, keys(1))
    step_all = jax.vmap(functools.partial(step_env, env))
    yield from _check_randomness("step", lambda: step_all(state, actions, keys(1)))
    episodes, start = _Episodes(env), _numbers(state)
    yield from episodes.begin(obs)
    if all((rows == rows[0]).all() for rows in (start, _numbers(obs))):
        yield "Every episode starts alike. Unless you intend that, reset must use its key."

    # A clock is an entry of the state that all starts share, and no step within an episode has.
    clocks, rewound = (start == start[0]).all(axis=0), np.ones(start.shape[1], bool)
    for time in range(1, max_steps + 1):
        result = step(obs, state, keys(time))
        obs, state, was_running = result.obs, result.state, episodes.running
        if time == 1:
            yield from _check_dtypes(seen, obs)
        yield from episodes.add(result)
        at_start = _numbers(state) == start
        clocks &= ~at_start[episodes.running].any(axis=0)
        rewound &= at_start[was_running & ~episodes.running].all(axis=0)
        if not episodes.running.any():
            break
    yield from episodes.end()

    # An env may reset itself if its `restart` then takes over from that state.
    own_restart = type(env).restart is not AbstractEnv.restart
    all_ended = not episodes.running.any() and episodes.lengths.max() > 1
    if all_ended and clocks.any() and rewound[clocks].all() and not own_restart:
        yield (
            "An episode's last step returns what looks like a start state, so the final "
            "observation is lost. step must not reset: eqxrl does that."
        )


def _play_hosted(env: AbstractHostedEnv, max_steps: int) -> Iterator[str]:
    @jax.jit
    def choose(obs: PyTree, time: int) -> PyTree[Array]:
        keys = jax.random.split(jax.random.key(time), _EPISODES)
        return jax.vmap(functools.partial(_random_action, env))(obs, keys)

    # A first episode follows from its seed even in an env that draws all later ones at random.
    play = functools.partial(play_unguarded, env, [0], _EPISODES, choose, skip_first=True)
    episodes, early = _Episodes(env), []
    with contextlib.closing(play()) as steps:
        for time, step in enumerate(itertools.islice(steps, max_steps + 1)):
            if time <= _REPEATED_STEPS:
                early.append(_numbers((step.obs, step.reward)))
            yield from episodes.add(step) if time else episodes.begin(step.obs)
            if not episodes.running.any():
                break
    yield from episodes.end()
    if (early[0] == early[0][0]).all():
        yield "Every episode starts alike. Unless you intend that, reset must use self.np_random."

    again, generators = [], [_global_generators()]
    with contextlib.closing(play()) as steps:
        for step in itertools.islice(steps, len(early)):
            again.append(_numbers((step.obs, step.reward)))
            generators.append(_global_generators())
    if not np.array_equal(early, again, equal_nan=True):
        yield (
            "The same seeds and actions gave different episodes, so runs are not "
            "reproducible. Call super().reset(seed=seed), and draw only from self.np_random."
        )
    elif any(each != generators[0] for each in generators):
        yield (
            "The env uses np.random or random, which all its copies share, so parallel runs "
            "disturb each other and are not reproducible. Draw only from self.np_random."
        )


def _random_action(env: AbstractEnv, obs: PyTree, key: PRNGKeyArray) -> PyTree[Array]:
    act = functools.partial(random_action, env.action_space)
    if (team := Team.of(env)) is None:
        return act(obs, key)
    return jax.vmap(act)(team.observe(obs), jax.random.split(key, team.size))


class _Episodes:
    """The checks that envs in JAX and in Python share. Each method gives its findings."""

    def __init__(self, env: AbstractEnv) -> None:
        self._env, self._declared = env, spaces_by_path(env.observation_space)
        self._changes, self._any_truncated = _Changes(), False
        self.running, self.lengths = np.ones(_EPISODES, bool), np.zeros(_EPISODES, int)

    def begin(self, obs: PyTree) -> Iterator[str]:
        yield from _check_observations(self._declared, obs, self.running)
        yield from self._check_masks(obs)
        self._changes.add(obs, self.running)

    def add(self, step: Any) -> Iterator[str]:
        running, rewards = self.running, np.asarray(step.reward)[self.running]
        self.running = running & ~np.asarray(step.terminated | step.truncated)
        self.lengths += running
        self._any_truncated |= np.asarray(step.truncated & ~step.terminated)[running].any()
        yield from _check_observations(self._declared, step.obs, running)
        yield from self._check_masks(step.obs)
        self._changes.add(step.obs, running)
        if not np.isfinite(rewards).all():
            yield "A reward is NaN or infinite."
        elif _is_huge(rewards):
            yield f"A reward is beyond {LARGEST:g}, which counts as infinite."
        elif shares_reward(self._env) and rewards.ndim > 1 and np.ptp(rewards, axis=1).any():
            yield "The agents' rewards differ, though shared_reward is set. A return is their mean."

    def _check_masks(self, obs: PyTree) -> Iterator[str]:
        may_act = self.running
        if agent_axis(self._env) and ALIVE in (entries := entries_of(obs)):
            may_act = may_act[:, None] & np.asarray(entries[ALIVE], bool)
        masks = jax.tree.leaves(action_mask_of(obs))
        if not all(np.asarray(mask)[may_act].any(axis=-1).all() for mask in masks):
            yield "action_mask allows nothing before the episode has ended. Such a mask is ignored."

    def end(self) -> Iterator[str]:
        longest = self.lengths.max()
        many_are_longest = (self.lengths == longest).sum() >= _EPISODES // 4
        if self.running.any():
            yield (
                f"{self.running.sum()} of {_EPISODES} episodes had not ended after {longest} "
                "steps. Set truncated at a time limit."
            )
        elif longest > 1 and many_are_longest and not self._any_truncated:
            yield (
                f"Many episodes are terminated at step {longest}, and none lasts longer. If that "
                "is a time limit, set truncated instead, so that learning bootstraps through it."
            )
        yield from self._changes.lost_in_float32()


class _Changes:
    """How large each entry of the observation is, and how much it changes."""

    def __init__(self) -> None:
        self._last: dict[str, np.ndarray] = {}
        self._size: dict[str, np.ndarray] = {}
        self._among_starts: dict[str, np.ndarray] = {}
        self._in_a_step: dict[str, np.ndarray] = {}

    @np.errstate(all="ignore")  # what is not finite has a finding of its own
    def add(self, obs: PyTree, running: Bool[np.ndarray, " episode"]) -> None:
        for path, leaf in leaves_by_path(obs).items():
            if leaf.dtype.itemsize < 4:  # float32 holds every value of these
                continue
            values = np.asarray(leaf, np.float64)[running]
            if path not in self._last:
                self._among_starts[path] = np.ptp(values, axis=0)
            step = abs(values - self._last.get(path, np.asarray(leaf))[running]).max(axis=0)
            self._in_a_step[path] = np.maximum(self._in_a_step.get(path, 0), step)
            self._size[path] = np.maximum(self._size.get(path, 0), abs(values).max(axis=0))
            self._last[path] = np.array(leaf)

    @np.errstate(all="ignore")
    def lost_in_float32(self) -> list[str]:
        findings = []
        for path, size in self._size.items():
            in_a_step, dtype = self._in_a_step[path], self._last[path].dtype
            change = np.where(in_a_step > 0, in_a_step, self._among_starts[path])
            gap = np.spacing(np.asarray(size, np.float32))
            # Where gaps are above 1, even a constant may be all that is left of a change.
            matters = gap > 1
            if dtype.kind == "f":  # a constant that is computed wavers in its last digits
                matters |= change > np.minimum(1e3 * np.finfo(dtype).eps * size, 1e-3)
            if (lost := matters & (change <= 4 * gap) & (size <= LARGEST)).any():
                at = tuple(np.argwhere(lost)[0].tolist())
                others = f", like {lost.sum() - 1} more of its entries," * int(lost.sum() > 1)
                findings.append(
                    f"{describe_entry(path)}{f' at {list(at)}' if at else ''}{others} is about "
                    f"{size[at]:.3g} and changes by at most {change[at]:.3g}. Networks read "
                    f"float32, whose values lie {gap[at]:.3g} apart there. Subtract its offset in "
                    "the env."
                )
        return findings


def _check_randomness(name: str, call: Callable[[], PyTree]) -> Iterator[str]:
    """Python runs only while JAX traces, so what it draws is a constant from then on."""

    def traced_anew() -> jax.stages.Lowered:
        with _trace_number()(next(_trace_numbers)):
            return jax.jit(lambda: call()).lower()

    def outputs(program: jax.stages.Lowered) -> list[np.ndarray]:
        leaves = jax.tree.leaves(program.compile()())
        return [np.array(leaf) for leaf in leaves if not is_key(leaf)]

    # The global generators show any draw. One of the env's own shows only in what comes out.
    programs, before = [traced_anew()], _global_generators()
    programs += [traced_anew() for _ in range(_TRACES - 1)]
    draws = _global_generators() != before
    if not draws and len({program.as_text() for program in programs}) > 1:  # else none need compile
        first, *others = map(outputs, programs)
        same = functools.partial(np.allclose, rtol=1e-4, atol=1e-6, equal_nan=True)
        draws = not all(all(map(same, first, other)) for other in others)
    if draws:
        yield (
            f"{name} draws random numbers outside JAX, as with np.random or random. Once it is "
            "compiled, every call gets the same numbers. Draw from its key, with jax.random."
        )


def _global_generators() -> Any:
    _, words, *rest = np.random.get_state()  # noqa: NPY002
    return random.getstate(), list(words), rest


@functools.cache
def _trace_number() -> Any:
    """A part of the key of every `jit` cache, so that an env's jitted methods run again too."""
    return jax.make_user_context()


def _check_observations(
    declared: dict[str, Any], obs: PyTree, running: Bool[np.ndarray, " episode"]
) -> Iterator[str]:
    for path, leaf in leaves_by_path(obs).items():
        space, values, name = declared[path], np.asarray(leaf)[running], describe_entry(path)
        if isinstance(space, Box):
            low, high = space.low, space.high
        else:
            low = start_of(space)
            high = low + sizes_of(space) - 1
        if not isinstance(space, Box) and values.dtype.kind == "f" and (values % 1).any():
            yield f"{name} is not whole, and its space is {describe_space(space)}."
        elif not np.isfinite(values).all():
            yield f"{name} holds NaN or infinity."
        elif _is_huge(values):
            yield f"{name} holds a number beyond {LARGEST:g}, which counts as infinite."
        elif ((values < low) | (values > high)).any():
            yield f"{name} leaves its space, {describe_space(space)}."


def _check_world_state(obs: dict[str, PyTree]) -> Iterator[str]:
    """The arrays are shaped `[episode, agent, ...]`."""
    if any((leaf != leaf[:, :1]).any() for leaf in jax.tree.leaves(obs.get(PRIVILEGED))):
        yield (
            f"{PRIVILEGED} has a different row for each agent, and PPO's critic sees only the "
            "agent's own row. If it is the state of the whole world, flatten it."
        )


def _is_huge(values: np.ndarray) -> bool:
    return values.dtype.kind not in "biu" and bool((abs(values).astype(float) > LARGEST).any())


def _check_dtypes(first: PyTree, later: PyTree) -> Iterator[str]:
    for (path, one), other in zip(
        leaves_by_path(first).items(), jax.tree.leaves(later), strict=True
    ):
        if one.dtype != other.dtype:
            yield f"{describe_entry(path)} is {one.dtype} from reset, and {other.dtype} from step."


def _numbers(batch: PyTree) -> np.ndarray:
    """A row per episode, without its keys."""
    leaves = [leaf for leaf in jax.tree.leaves(batch) if not is_key(leaf)]
    rows = [np.asarray(x, np.float32).reshape(_EPISODES, x.size // _EPISODES) for x in leaves]
    return np.hstack([np.zeros((_EPISODES, 0), np.float32), *rows])


@jax.jit
def _first_outside(packed: Packed[AbstractEnv]) -> tuple[list[Array], dict[str, Array]]:
    """Each episode's first observation outside its space, or else its last, and which are."""
    env = packed.unpack()

    def continues(now: tuple[Array, Any]) -> Bool[Array, ""]:
        time, last = now
        ended = last.terminated | last.truncated | (time >= _TRIAL_STEPS)
        return ~or_outside_space(env, last.obs, ended)

    def play(key: PRNGKeyArray) -> Any:
        def step(now: tuple[Array, EnvStep]) -> tuple[Array, EnvStep]:
            time, last = now
            action_key, step_key = jax.random.split(jax.random.fold_in(key, time))
            action = _random_action(env, last.obs, action_key)
            result = EnvStep(*step_env(env, last.state, action, step_key)[:5])
            return time + 1, cast_like(result, last)

        start = EnvStep(*reset_env(env, key), jnp.float32(0), jnp.bool(False), jnp.bool(False))
        last: Any = jax.lax.while_loop(continues, step, (jnp.int32(0), start))[1]
        outside = outside_space(env, last.obs)
        return jax.tree.leaves(last.obs), {x: outside[x] & ~last.terminated for x in outside}

    return jax.vmap(play)(jax.random.split(jax.random.key(0), _TRIAL_EPISODES))
