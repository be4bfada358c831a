"""Ask a goal env what a step would have come to, had it been after another goal.

As in Gymnasium-Robotics, its observation is a dict with an `achieved_goal` and a `desired_goal`,
and it has `compute_reward(achieved_goal, desired_goal, info)`. It may have `compute_terminated`.
"""

import contextlib
import functools
import inspect
import itertools
from collections.abc import Callable, Mapping
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, PyTree, Shaped

from eqxrl._compat import outside_any_trace
from eqxrl.envs.base import AbstractEnv
from eqxrl.envs.host.callbacks import call_on_host
from eqxrl.envs.host.gymnasium import GymnasiumEnv
from eqxrl.envs.randomize import Randomized
from eqxrl.envs.spaces import map_spaces, spaces_by_path, zeros_of
from eqxrl.envs.suites.gymnax import GymnaxEnv
from eqxrl.errors import InputError
from eqxrl.trees import inputs_read, shape_mismatch

ACHIEVED, DESIRED = "achieved_goal", "desired_goal"
_REWARD, _TERMINATED = "compute_reward", "compute_terminated"

Goals = PyTree[Shaped[Array, "sample ..."]]
Pairs = tuple[PyTree[np.ndarray], PyTree[np.ndarray]]  # achieved and desired goals, by row


def check_goal_env(env: AbstractEnv) -> None:
    """Refuse an env whose goals cannot be swapped."""
    refusal, space = f"hindsight=true: env={env.name}", env.observation_space
    if not (isinstance(space, Mapping) and ACHIEVED in space and DESIRED in space):
        raise InputError(f"{refusal} must observe a dict that has {ACHIEVED} and {DESIRED}.")
    if mismatch := shape_mismatch(*(spaces_by_path(space[x]) for x in (ACHIEVED, DESIRED))):
        raise InputError(f"{refusal} must have an {ACHIEVED} like its {DESIRED}, but {mismatch}.")
    if _REWARD not in _methods_of(env):
        raise InputError(f"{refusal} needs a method {_REWARD}({ACHIEVED}, {DESIRED}, info).")
    if isinstance(env, Randomized):
        _refuse_random_outcomes(env, jax.vmap(lambda: zeros_of(space[DESIRED]), axis_size=1)())


def outcomes(
    env: AbstractEnv, achieved: Goals, desired: Goals
) -> tuple[Float[Array, " sample"], Bool[Array, " sample"] | None]:
    """The reward for each pair of goals and, if the env can tell, whether its episode ends."""
    methods, ask = _methods_of(env), _ask_on_host if isinstance(env, GymnasiumEnv) else _ask
    answers = ask(methods, achieved, desired)
    terminated = answers[_TERMINATED].astype(bool) if _TERMINATED in answers else None
    return answers[_REWARD].astype(jnp.float32), terminated


def _ask(methods: dict[str, Callable], achieved: Goals, desired: Goals) -> dict[str, Array]:
    def ask_one(achieved: PyTree[Array], desired: PyTree[Array]) -> dict[str, Array]:
        answers = {name: method(achieved, desired, _NoInfo()) for name, method in methods.items()}
        return {name: _one_number(name, jnp.asarray(x)) for name, x in answers.items()}

    return jax.vmap(ask_one)(achieved, desired)


def _ask_on_host(methods: dict[str, Callable], achieved: Goals, desired: Goals) -> dict[str, Array]:
    leaves, structure = jax.tree.flatten((achieved, desired))

    def answer(outputs: list[np.ndarray], inputs: list[np.ndarray]) -> None:
        for output, method in zip(outputs, methods.values(), strict=True):
            output[...] = method(structure.unflatten(inputs))

    shapes = [jax.ShapeDtypeStruct((len(leaves[0]),), jnp.float32)] * len(methods)
    return dict(zip(methods, call_on_host(answer, shapes, leaves), strict=True))


def _for_batches(name: str, method: Callable, trial: Pairs) -> Callable[[Pairs], np.ndarray]:
    """Many of these methods take a whole batch, which is far quicker. Some take only one pair.

    Some of those give a number for each pair of a batch even so, but a wrong one.
    """

    def copied(pairs: Pairs) -> tuple[list[np.ndarray], Any]:  # a method may write to them
        leaves, structure = jax.tree.flatten(pairs)
        return list(map(np.array, leaves)), structure

    def one_by_one(pairs: Pairs) -> np.ndarray:
        (leaves, structure), info = copied(pairs), _NoInfo()
        rows = map(structure.unflatten, zip(*leaves, strict=True))
        answers = np.array([method(achieved, desired, info) for achieved, desired in rows])
        _one_number(name, np.asarray(answers[0]))
        return answers.ravel()

    def at_once(pairs: Pairs) -> np.ndarray:
        leaves, structure = copied(pairs)
        return np.reshape(method(*structure.unflatten(leaves), _NoInfo()), len(leaves[0]))

    expected = one_by_one(trial)
    with contextlib.suppress(Exception):
        if np.allclose(at_once(trial), expected, atol=1e-6):
            return at_once
    return one_by_one


def _one_number(name: str, answer: Any) -> Any:
    if answer.size != 1 or answer.dtype == object:
        raise InputError(f"hindsight=true: the env's {name} must give one number, not {answer!r}.")
    return answer.reshape(())


class _NoInfo(dict):
    """An empty dict would let `info.get` give a wrong reward in silence."""

    def _refuse(self, name: Any, *_: Any) -> NoReturn:
        raise InputError(
            f"hindsight=true: the env reads info[{name!r}] for a reward or a termination, and the "
            f"replay buffer keeps no info. Put that value into the {ACHIEVED}."
        )

    __getitem__ = __contains__ = get = _refuse  # pyright: ignore[reportAssignmentType]

    def __bool__(self) -> bool:
        return True  # or `if info:` would skip the reading


def _methods_of(env: Any) -> dict[str, Callable]:
    """Those of a Python env take `Pairs`. Any others take one pair of goals, and `info`."""
    if isinstance(env, GymnasiumEnv):
        return _methods_on_host(env)
    if isinstance(env, Randomized):
        return _methods_of(env.inner)
    owner = env.raw if isinstance(env, GymnaxEnv) else env
    methods = {x: getattr(owner, x) for x in (_REWARD, _TERMINATED) if hasattr(owner, x)}
    for name, method in methods.items():
        if isinstance(env, GymnaxEnv) and "params" in inspect.signature(method).parameters:
            methods[name] = functools.partial(method, params=env._raw_params)
    return methods


@functools.lru_cache(maxsize=256)
def _methods_on_host(env: GymnasiumEnv) -> dict[str, Callable]:
    """Those of an instance of their own, since the envs in training may be in other processes."""
    methods = {}
    with outside_any_trace(), env.one_env() as instance:
        paid, trial = _trial_step(env, instance)
        for name in filter(instance.has_wrapper_attr, (_REWARD, _TERMINATED)):
            with contextlib.suppress(NotImplementedError):  # as a base class may leave one
                methods[name] = _for_batches(name, instance.get_wrapper_attr(name), trial)
        computed = methods[_REWARD](trial)[0] if _REWARD in methods else paid
    if not np.isclose(computed, paid, rtol=1e-4, atol=1e-5):
        raise InputError(
            f"hindsight=true: a step of env={env.name} paid {paid}, and its {_REWARD} gives "
            f"{computed} for that step. A wrapper that changes rewards or goals needs a {_REWARD} "
            "of its own."
        )
    return methods


def _trial_step(env: GymnasiumEnv, instance: Any) -> tuple[float, Pairs]:
    """One step's reward, and pairs of goals that are met and missed. The first is that step's."""
    from eqxrl.envs.host import wrappers  # which imports Gymnasium

    instance = wrappers.Conformed(instance, env.spaces.masked)
    start, _ = instance.reset(seed=0)
    instance.action_space.seed(0)
    obs, reward, *_ = instance.step(wrappers.sample(instance.action_space, start))
    reached = [obs[ACHIEVED], start[ACHIEVED]]
    achieved, desired = zip(*itertools.product(reached, [obs[DESIRED], *reached]), strict=True)

    def stacked(goals: tuple[PyTree, ...], name: str) -> PyTree[np.ndarray]:
        space = env.observation_space[name]
        return map_spaces(lambda part, *rows: np.array(rows, part.dtype), space, *goals)

    return reward, (stacked(achieved, ACHIEVED), stacked(desired, DESIRED))


def _refuse_random_outcomes(env: Randomized, goals: Goals) -> None:
    """Replay does not keep what an episode drew."""
    for name, _ in env.distributions:

        def outcomes_with(value: Any, name: str = name) -> Any:
            return outcomes(env.inner.with_params(**{name: value}), goals, goals)

        if any(inputs_read(outcomes_with, env.inner.params[name])):
            raise InputError(
                f"hindsight=true: {name} is drawn anew for each episode, so {_REWARD} and "
                f"{_TERMINATED} cannot depend on it."
            )
