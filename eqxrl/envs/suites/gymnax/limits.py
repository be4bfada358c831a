"""Tell a gymnax env's time limit from its other ends.

Envs written for gymnax 0.0.x return one flag for both, and may have no `time` or limit at all.
"""

import dataclasses
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.interpreters.partial_eval import dce_jaxpr
from jaxtyping import Array, ArrayLike, Bool, Int, PRNGKeyArray, PyTree

from eqxrl.envs.params import params_by_name

_LIMIT = "max_steps_in_episode"
_LIMITS = (
    *(_LIMIT, "max_steps", "max_episode_steps", "max_episode_length"),
    *("max_timesteps", "time_limit"),
)


class Outcome(NamedTuple):
    """What `step_env` returns."""

    obs: PyTree
    state: PyTree
    reward: Any
    done: Any
    info: Any


def transition(raw: Any, key: PRNGKeyArray, state: PyTree, action: Any, params: Any) -> tuple:
    """`obs, state, reward, terminated, truncated, info`, with no reset."""

    def with_more_time(extra: Int[ArrayLike, ""]) -> Outcome:
        twin = object.__new__(type(raw))
        vars(twin).update(vars(raw) | {name: x + extra for name, x in own.items()})
        later = _replaced(params, {name: x + extra for name, x in given.items()})
        return _step_env(twin if own else raw, key, state, action, later)

    def done_at(time: Int[ArrayLike, ""]) -> Any:
        return raw.step_env(key, _replaced(state, {"time": time}), action, params)[3]

    def can_end() -> bool:
        return _reads(lambda *inputs: raw.step_env(*inputs, params)[3], key, state, action)[0]

    own, given = _limits(vars(raw)), _limits(params_by_name(params))
    ends_at_limit, is_mere_cut_off = False, False
    if own or given:
        try:
            ends_at_limit, is_mere_cut_off = _role_of_limit(with_more_time)
        except Exception:  # the limit sizes an array or a loop, so it cannot be moved
            ends_at_limit = hasattr(state, "time") and _reads(done_at, state.time)[0]

    def is_truncated(state: PyTree) -> Bool[ArrayLike, ""]:
        return _is_truncated(raw, state, params, ends_at_limit, can_end)

    if is_mere_cut_off:
        # Under `vmap`, only what depends on the limit is computed twice.
        both = jax.vmap(with_more_time)(jnp.arange(2))
        step = jax.tree.map(lambda leaf: leaf[0], both)
        # A reward may be scaled by the limit. One that is paid at the limit is the task's own end.
        shortest = jnp.min(jnp.array([*own.values(), *given.values()]))
        paid = ~jnp.isclose(both.reward[0], both.reward[1], rtol=0.1 + 1 / shortest)
        terminated = jnp.logical_and(step.done, jnp.logical_or(both.done[1], paid.any()))
        cut_off = jnp.logical_and(step.done, ~terminated)
        return *step[:3], terminated, jnp.logical_or(cut_off, is_truncated(step.state)), step.info

    step = _step_env(raw, key, state, action, params)
    return *step[:4], is_truncated(step.state), step.info


def _step_env(raw: Any, *arguments: Any) -> Outcome:
    step = Outcome(*raw.step_env(*arguments))
    return step._replace(info=eqx.filter(step.info, eqx.is_array_like))


def _role_of_limit(with_more_time: Callable[[Any], Outcome]) -> tuple[bool, bool]:
    """Whether the flag includes a limit, and whether that is one the agent cannot see coming."""

    def probe(extra: Int[Array, ""]) -> Any:
        step = with_more_time(extra)
        return step.done, step.obs

    ends, *observed = _reads(probe, 0)
    return ends, ends and not any(observed)


def _is_truncated(
    raw: Any, state: PyTree, params: Any, ends_at_limit: bool, can_end: Callable[[], bool]
) -> Bool[ArrayLike, ""]:
    """What today's gymnax adds to the flag, for an env that counts on it. 0.0.x added nothing."""
    if _overrides(raw, "is_truncated"):
        return raw.is_truncated(state, params)
    if not (hasattr(state, "time") and hasattr(params, _LIMIT)):
        return False
    is_recent = _overrides(raw, "is_terminated") or _overrides(raw, "observe")
    if ends_at_limit and not is_recent:  # it may count otherwise, as from a `time` other than 0
        return False
    reached = raw.is_truncated(state, params)
    # gymnax's base class of parameters has a limit of 1, which 0.0.x never applied.
    declared = any(_LIMIT in inspect.get_annotations(x) for x in _own_classes(params))
    if declared or is_recent or not can_end():
        return reached
    return jnp.logical_and(reached, getattr(params, _LIMIT) != 1)


def _reads(function: Callable[..., Any], *inputs: Any) -> list[bool]:
    """For each leaf of the result, whether it depends on any of the inputs."""
    jaxpr = jax.make_jaxpr(function)(*inputs).jaxpr
    return [any(dce_jaxpr(jaxpr, x.tolist())[1]) for x in np.eye(len(jaxpr.outvars), dtype=bool)]


def _limits(values: dict[str, Any]) -> dict[str, Any]:
    numbers = {name: values[name] for name in _LIMITS if eqx.is_array_like(values.get(name))}
    return {name: value for name, value in numbers.items() if not np.ndim(value)}


def _replaced(params: Any, changes: dict[str, Any]) -> Any:
    if not changes:
        return params
    if dataclasses.is_dataclass(params) and not isinstance(params, type):
        return dataclasses.replace(params, **changes)
    return type(params)(**params_by_name(params) | changes)


def _own_classes(value: Any) -> list[type]:
    return [x for x in type(value).__mro__ if x.__module__ != "gymnax.environments.environment"]


def _overrides(raw: Any, name: str) -> bool:
    return any(name in vars(each) for each in _own_classes(raw))
