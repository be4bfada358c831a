"""Let envs and wrappers that were written for gymnax 0.0.x run on the gymnax of today.

They are stepped through shallow copies, so neither gymnax nor the user's object is changed.
"""

import functools
import re
import sys
from collections.abc import Iterator
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jaxtyping import PRNGKeyArray, PyTree

from eqxrl.envs.suites.base import Held
from eqxrl.envs.suites.gymnax.limits import transition
from eqxrl.trees import select

Mode = Literal["six values", "five values", "five values, no reset"]


def step_without_reset(
    raw: Any, key: PRNGKeyArray, state: PyTree, action: Any, params: Any
) -> tuple:
    """Six values, for an env that inherits gymnax's `step`."""
    if _is_gymnax_s(raw):
        *step, info = raw.step_env(key, state, action, params)
        return *step, raw.is_truncated(step[1], params), info
    return _transition(Held(_mended(raw, "six values")), key, state, action, params)


def own_step(raw: Any, *arguments: Any) -> tuple:
    """What the `step` of a wrapper, or of an env with its own, returns."""
    try:
        return _mended(raw, "six values").step(*arguments)
    except ValueError as error:
        # Nothing but a trial tells how many values a wrapper expects from the env inside.
        if not re.match(r"(too many|not enough) values to unpack \(expected [56]", str(error)):
            raise
    step = _mended(raw, "five values").step(*arguments)
    # An old wrapper does not know of a final observation, and so would not transform it.
    return _six(step, _mended(raw, "five values, no reset").step(*arguments)[0])


def layers(raw: Any) -> Iterator[Any]:
    """An env and those that it wraps, from the outside in."""
    yield raw
    if name := _inner_name(raw):
        yield from layers(vars(raw)[name])


@functools.partial(jax.jit, static_argnums=0, inline=True)
def _transition(held: Held, *arguments: Any) -> tuple:
    return transition(held.raw, *arguments)


def _mended(raw: Any, mode: Mode) -> Any:
    cores = [layer for layer in layers(raw) if isinstance(layer, _base())]
    if not cores or (mode == "six values" and all(map(_is_gymnax_s, cores))):
        return raw
    attributes = dict(vars(raw))
    is_core = isinstance(raw, _base())
    # gymnax's own wrappers take and give six values, even in a stack of old ones.
    needs_six = mode != "six values" and _is_gymnax_s(raw) and not is_core
    if name := _inner_name(raw):
        inner = _mended(attributes[name], mode)
        attributes[name] = _built(_GivesSix, (("_env", Held(inner)),)) if needs_six else inner
    held = tuple((name, Held(value)) for name, value in attributes.items())
    copy = _built(_with_old_base(type(raw), mode) if is_core else type(raw), held, Held(raw))
    return _built(_GivesFive, (("_env", Held(copy)),)) if needs_six else copy


# Cached, because jitted methods know their env by its identity.
@functools.lru_cache(maxsize=256)
def _built(cls: type, attributes: tuple[tuple[str, Held], ...], original: Any = None) -> Any:
    instance = object.__new__(cls)
    vars(instance).update({name: held.raw for name, held in attributes})
    return instance


@functools.cache
def _with_old_base(cls: Any, mode: Mode) -> type:
    """`cls`, with these methods between it and gymnax's base class: its own still win."""

    class Old(_base()):
        def discount(self, state: PyTree, params: Any) -> Any:
            return jnp.where(self.is_terminal(state, params), 0.0, 1.0)

        @functools.partial(jax.jit, static_argnums=0)
        def step(self, key: PRNGKeyArray, state: PyTree, action: Any, params: Any = None) -> tuple:
            params = self.default_params if params is None else params
            step_key, reset_key = jax.random.split(key)
            obs, state, reward, *flags, info = transition(self, step_key, state, action, params)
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


def _is_gymnax_s(raw: Any) -> bool:
    return type(raw).__module__.startswith("gymnax.")


def _base() -> Any:
    return sys.modules["gymnax.environments.environment"].Environment
