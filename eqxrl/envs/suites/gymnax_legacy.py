"""Let envs and wrappers that were written for gymnax 0.0.x run on the gymnax of today.

Their `step` gives five values where today's gives six. They are stepped through patched shallow
copies, so neither gymnax nor the user's object is changed.

They have one flag for a time limit and for any other end, and may have no `time` or limit at all.
`_transition` tells the two apart by asking whether the episode would have ended with more time.
"""

import functools
import inspect
import re
import sys
from collections.abc import Callable, Iterator
from typing import Any, Literal, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Int, PRNGKeyArray, PyTree

from eqxrl._compat import dce_jaxpr
from eqxrl.envs.params import params_by_name, replaced
from eqxrl.envs.suites.base import Held
from eqxrl.trees import select

_Mode = Literal["six values", "five values", "five values, no reset"]

_LIMIT = "max_steps_in_episode"
_LIMITS = (
    *(_LIMIT, "max_steps", "max_episode_steps", "max_episode_length"),
    *("max_timesteps", "time_limit"),
)


def step_without_reset(
    raw: Any, key: PRNGKeyArray, state: PyTree, action: Any, params: Any
) -> tuple:
    """Six values, for an env that inherits gymnax's `step`."""
    if _is_built_in(raw):
        *step, info = raw.step_env(key, state, action, params)
        return *step, raw.is_truncated(step[1], params), info
    return _jitted_transition(Held(_patched(raw, "six values")), key, state, action, params)


def own_step(raw: Any, *arguments: Any) -> tuple:
    """What the `step` of a wrapper, or of an env with its own, returns."""
    try:
        return _patched(raw, "six values").step(*arguments)
    except ValueError as error:
        # Nothing but a trial tells how many values a wrapper expects from the env inside.
        if not re.match(r"(too many|not enough) values to unpack \(expected [56]", str(error)):
            raise
    step = _patched(raw, "five values").step(*arguments)
    # An old wrapper does not know of a final observation, and so would not transform it.
    return _six(step, _patched(raw, "five values, no reset").step(*arguments)[0])


def layers(raw: Any) -> Iterator[Any]:
    """An env and those that it wraps, from the outside in."""
    yield raw
    if name := _inner_name(raw):
        yield from layers(vars(raw)[name])


@functools.partial(jax.jit, static_argnums=0, inline=True)
def _jitted_transition(held: Held, *arguments: Any) -> tuple:
    return _transition(held.raw, *arguments)


def _patched(raw: Any, mode: _Mode) -> Any:
    """A copy of an env and its wrappers, in which the innermost `step` is that of `mode`."""
    cores = [layer for layer in layers(raw) if isinstance(layer, _base())]
    if not cores or (mode == "six values" and all(map(_is_built_in, cores))):
        return raw
    attributes = dict(vars(raw))
    is_core = isinstance(raw, _base())
    # gymnax's own wrappers take and give six values, even in a stack of old ones.
    needs_six = mode != "six values" and _is_built_in(raw) and not is_core
    if name := _inner_name(raw):
        inner = _patched(attributes[name], mode)
        attributes[name] = _instance(_GivesSix, (("_env", Held(inner)),)) if needs_six else inner
    held = tuple((name, Held(value)) for name, value in attributes.items())
    copy = _instance(_with_old_base(type(raw), mode) if is_core else type(raw), held, Held(raw))
    return _instance(_GivesFive, (("_env", Held(copy)),)) if needs_six else copy


# Cached, because jitted methods know their env by its identity.
@functools.lru_cache(maxsize=256)
def _instance(cls: type, attributes: tuple[tuple[str, Held], ...], original: Any = None) -> Any:
    instance = object.__new__(cls)
    vars(instance).update({name: held.raw for name, held in attributes})
    return instance


@functools.cache
def _with_old_base(cls: Any, mode: _Mode) -> type:
    """`cls`, with these methods between it and gymnax's base class: its own still win."""

    class Old(_base()):
        def discount(self, state: PyTree, params: Any) -> Any:
            return jnp.where(self.is_terminal(state, params), 0.0, 1.0)

        @functools.partial(jax.jit, static_argnums=0)
        def step(self, key: PRNGKeyArray, state: PyTree, action: Any, params: Any = None) -> tuple:
            params = self.default_params if params is None else params
            step_key, reset_key = jax.random.split(key)
            obs, state, reward, *flags, info = _transition(self, step_key, state, action, params)
            ends = {"terminated": flags[0], "truncated": flags[1], "final_observation": obs}
            if mode != "five values, no reset":
                fresh = tuple(self.reset_env(reset_key, params))
                obs, state = select(jnp.logical_or(*flags), fresh, (obs, state))
            step = (obs, state, reward, *flags, {**(info or {}), **ends})
            return step if mode == "six values" else _five(step)

    return type(cls)(cls.__name__, (cls, Old), {"__module__": cls.__module__})


class _Proxy:
    _env: Any

    def __getattr__(self, name: str) -> Any:
        return getattr(self._env, name)


class _GivesFive(_Proxy):
    def step(self, *arguments: Any, **keywords: Any) -> tuple:
        return _five(self._env.step(*arguments, **keywords))


class _GivesSix(_Proxy):
    def step(self, *arguments: Any, **keywords: Any) -> tuple:
        step = self._env.step(*arguments, **keywords)
        return _six(step, step[0])


def _six(step: tuple, last_obs: PyTree) -> tuple:
    """A wrapper may have changed `done`, so `info` only says which kind of end it is."""
    obs, state, reward, done, info = _five(step)
    cut = jnp.logical_and(info.get("truncated", False), jnp.logical_not(info.get("terminated", 0)))
    flags = jnp.logical_and(done, ~cut), jnp.logical_and(done, cut)
    return obs, state, reward, *flags, {**info, "final_observation": last_obs}


def _five(step: tuple) -> tuple:
    obs, state, reward, *flags, info = step
    info = {name: value for name, value in (info or {}).items() if name != "final_observation"}
    return obs, state, reward, jnp.logical_or(flags[0], flags[-1]), info


def _inner_name(raw: Any) -> str | None:
    held = getattr(raw, "__dict__", {})
    names = [x for x in ("_env", "env") if hasattr(held.get(x), "step") and held[x] is not raw]
    return names[0] if names else None


def _is_built_in(raw: Any) -> bool:
    return type(raw).__module__.startswith("gymnax.")


def _base() -> Any:
    return sys.modules["gymnax.environments.environment"].Environment


class _Step(NamedTuple):
    """What `step_env` returns."""

    obs: PyTree
    state: PyTree
    reward: Any
    done: Any
    info: Any


def _transition(raw: Any, key: PRNGKeyArray, state: PyTree, action: Any, params: Any) -> tuple:
    """`obs, state, reward, terminated, truncated, info`, with no reset."""

    def with_more_time(extra: Int[ArrayLike, ""]) -> _Step:
        twin = object.__new__(type(raw))
        vars(twin).update(vars(raw) | {name: x + extra for name, x in own.items()})
        later = replaced(params, {name: x + extra for name, x in given.items()})
        return _step_env(twin if own else raw, key, state, action, later)

    def done_at(time: Int[ArrayLike, ""]) -> Any:
        return raw.step_env(key, replaced(state, {"time": time}), action, params)[3]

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


def _step_env(raw: Any, *arguments: Any) -> _Step:
    step = _Step(*raw.step_env(*arguments))
    return step._replace(info=eqx.filter(step.info, eqx.is_array_like))


def _role_of_limit(with_more_time: Callable[[Any], _Step]) -> tuple[bool, bool]:
    """Whether the flag includes a limit, and whether that is one the agent cannot see coming."""

    def done_and_obs(extra: Int[Array, ""]) -> Any:
        step = with_more_time(extra)
        return step.done, step.obs

    ends, *observed = _reads(done_and_obs, 0)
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


def _own_classes(value: Any) -> list[type]:
    return [x for x in type(value).__mro__ if x.__module__ != "gymnax.environments.environment"]


def _overrides(raw: Any, name: str) -> bool:
    return any(name in vars(each) for each in _own_classes(raw))
