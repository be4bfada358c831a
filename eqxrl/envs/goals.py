"""Ask a goal env what a step would have come to, had it been after another goal.

As in Gymnasium-Robotics, its observation is a dict with an `achieved_goal` and a `desired_goal`,
and it has `compute_reward(achieved_goal, desired_goal, info)`. It may have `compute_terminated`.
"""

import contextlib
import functools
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
from eqxrl.envs.spaces import spaces_by_path, zeros_of
from eqxrl.envs.suites.gymnax import GymnaxEnv
from eqxrl.errors import InputError
from eqxrl.trees import inputs_read, shape_mismatch

ACHIEVED, DESIRED = "achieved_goal", "desired_goal"
_REWARD, _TERMINATED = "compute_reward", "compute_terminated"

Goals = PyTree[Shaped[Array, "sample ..."]]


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
        goals = structure.unflatten([np.array(x) for x in inputs])  # a method may write to them
        for output, (name, method) in zip(outputs, methods.items(), strict=True):
            output[...] = _for_each(name, method, goals)

    shapes = [jax.ShapeDtypeStruct((len(leaves[0]),), jnp.float32)] * len(methods)
    return dict(zip(methods, call_on_host(answer, shapes, leaves), strict=True))


def _for_each(name: str, method: Callable, goals: tuple[PyTree, PyTree]) -> np.ndarray:
    """Many of these methods take a whole batch, which is far quicker. Some take only one pair."""
    leaves, structure = jax.tree.flatten(goals)
    count = len(leaves[0])
    if all(count not in leaf.shape[1:] for leaf in leaves):  # or the shape would prove nothing
        with contextlib.suppress(Exception):
            if np.shape(answers := method(*goals, _NoInfo())) == (count,):
                return answers
    info, pairs = _NoInfo(), map(structure.unflatten, zip(*leaves, strict=True))
    answers = np.array([method(achieved, desired, info) for achieved, desired in pairs])
    _one_number(name, answers[0])
    return answers.reshape(count)


def _one_number(name: str, answer: Any) -> Any:
    if answer.size != 1 or answer.dtype == object:
        raise InputError(f"hindsight=true: the env's {name} must give one number, not {answer!r}.")
    return answer.reshape(())


class _NoInfo(dict):
    """An empty dict would let `info.get` give a wrong reward in silence."""

    def _refuse(self, name: Any, *_: Any) -> NoReturn:
        raise InputError(
            f"hindsight=true: the env reads info[{name!r}] for a reward or an end, and replay "
            f"keeps no info. Put that value into the {ACHIEVED}."
        )

    __getitem__ = __contains__ = get = _refuse  # pyright: ignore[reportAssignmentType]


def _methods_of(env: Any) -> dict[str, Callable]:
    if isinstance(env, GymnasiumEnv):
        return _methods_on_host(env)
    if isinstance(env, Randomized):
        return _methods_of(env.inner)
    owner = env.raw if isinstance(env, GymnaxEnv) else env
    return {name: getattr(owner, name) for name in (_REWARD, _TERMINATED) if hasattr(owner, name)}


@functools.lru_cache(maxsize=256)
def _methods_on_host(env: GymnasiumEnv) -> dict[str, Callable]:
    """Those of an instance of their own, since the envs in training may be in other processes."""
    with outside_any_trace(), env.one_env() as instance:
        names = filter(instance.has_wrapper_attr, (_REWARD, _TERMINATED))
        methods = {name: instance.get_wrapper_attr(name) for name in names}
        instance.reset(seed=0)
        instance.action_space.seed(0)
        obs, reward, *_, info = instance.step(instance.action_space.sample())
        if _REWARD in methods:
            computed = methods[_REWARD](obs[ACHIEVED], obs[DESIRED], info)
            if np.size(computed) != 1 or not np.allclose(computed, reward, atol=1e-6):
                raise InputError(
                    f"hindsight=true: a step of env={env.name} paid {reward}, and its {_REWARD} "
                    f"gives {computed} for that step. A wrapper that changes rewards or goals "
                    f"needs a {_REWARD} of its own."
                )
    return methods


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
