"""From a name or an object to an env."""

import inspect
from typing import Any

import jax.numpy as jnp

from eqxrl.envs import gymnax
from eqxrl.envs.interface import AbstractEnv
from eqxrl.envs.spaces import Box, Space
from eqxrl.envs.suites.base import AbstractSuiteEnv
from eqxrl.envs.suites.craftax import CraftaxEnv
from eqxrl.envs.suites.jumanji import JumanjiEnv
from eqxrl.envs.suites.navix import NavixEnv
from eqxrl.envs.suites.physics import BraxEnv, PlaygroundEnv
from eqxrl.errors import InputError, match_name
from eqxrl.settings import show

SUITES: dict[str, type[AbstractSuiteEnv]] = {
    each.suite: each for each in (BraxEnv, PlaygroundEnv, NavixEnv, CraftaxEnv, JumanjiEnv)
}


def make_env(env: Any, /, **params: Any) -> AbstractEnv:
    """Build an env, with any of its parameters changed.

    Args:
        env: A name from `eqxrl list` in any letter case, an `AbstractEnv`, an env object of one
            of the suites, a gymnax-style instance, or the
            `(instance, params)` pair that `gymnax.make` returns.
        **params: New values. Floats may be traced.
    """
    if isinstance(env, str) and env.startswith("<"):
        raise InputError(f"env={env}: is the label of an object, which only Python can supply.")
    if isinstance(env, str) and "/" in env:
        env = SUITES[match_name("suite", env.partition("/")[0], SUITES)].from_name(env)
    elif isinstance(env, str):
        env = _from_plain_name(env)
    elif suite := _suite_of(env):
        env = suite.from_object(env)
    elif _is_gymnax_style(env):
        env = gymnax.GymnaxEnv(env, getattr(env, "default_params", None))
    elif isinstance(env, tuple) and len(env) == 2 and _is_gymnax_style(env[0]):
        suite = _suite_of(env[0])
        env = suite.from_pair(*env) if suite else gymnax.GymnaxEnv(*env)
    if not isinstance(env, AbstractEnv):
        raise InputError(
            f"env={show(env)}: must be a name, or an instance of an eqxrl.AbstractEnv or of a "
            "gymnax-style class with reset, step and action_space methods."
        )
    _check_actions(env)
    if not params:
        return env
    env = env.with_params(**params)
    try:
        _ = env.action_space
    except InputError as error:
        given = " ".join(f"env_params.{name}={show(value)}" for name, value in params.items())
        raise InputError(f"{given}: gives {env.name} an empty action space. {error}") from None
    return env


def _check_actions(env: AbstractEnv) -> None:
    space = env.action_space
    if not isinstance(space, Space):
        raise InputError(
            f"env={env.name}: action_space must be an attribute or a property that gives an "
            f"eqxrl.Discrete, MultiDiscrete or Box, not {show(space)}."
        )
    if isinstance(space, Box) and not jnp.issubdtype(space.dtype, jnp.floating):
        raise InputError(f"env={env.name}: for actions that are integers, use MultiDiscrete.")


def _from_plain_name(name: str) -> AbstractEnv:
    try:
        return gymnax.from_name(name)
    except InputError as error:
        prefixes = ", ".join(f"{suite}/" for suite in SUITES)
        raise InputError(f"{error} Other suites' names begin with: {prefixes}.") from None


def _suite_of(env: Any) -> type[AbstractSuiteEnv] | None:
    """Found by the packages of its classes, so that no suite has to be imported."""
    is_env = not isinstance(env, type) and hasattr(env, "reset")
    for layer in (getattr(env, "unwrapped", env), env) if is_env else ():
        packages = {each.__module__.partition(".")[0] for each in inspect.getmro(type(layer))}
        for suite in SUITES.values():
            if suite.package in packages:
                return suite
    return None


def _is_gymnax_style(env: Any) -> bool:
    return not isinstance(env, type | AbstractEnv) and all(
        callable(getattr(env, method, None)) for method in ("reset", "step", "action_space")
    )
