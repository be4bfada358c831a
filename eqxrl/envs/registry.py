"""From a name or an object to an env."""

from typing import Any

from eqxrl.envs import gymnax
from eqxrl.envs.interface import AbstractEnv
from eqxrl.errors import InputError
from eqxrl.settings import show


def make_env(env: Any, /, **params: Any) -> AbstractEnv:
    """Build an env, with any of its parameters changed.

    Args:
        env: A name from `eqxrl list` in any letter case, an `AbstractEnv`, a gymnax-style
            instance, or the `(instance, params)` pair that `gymnax.make` returns.
        **params: New values. Floats may be traced.
    """
    if isinstance(env, str) and env.startswith("<"):
        raise InputError(f"env={env}: is the label of an object, which only Python can supply.")
    if isinstance(env, str):
        env = gymnax.from_name(env)
    elif _is_gymnax_style(env):
        env = gymnax.GymnaxEnv(env, getattr(env, "default_params", None))
    elif isinstance(env, tuple) and len(env) == 2 and _is_gymnax_style(env[0]):
        env = gymnax.GymnaxEnv(*env)
    if not isinstance(env, AbstractEnv):
        raise InputError(
            f"env={show(env)}: must be a name, or an instance of an eqxrl.AbstractEnv or of a "
            "gymnax-style class with reset, step and action_space methods."
        )
    if not params:
        return env
    env = env.with_params(**params)
    try:
        _ = env.action_space
    except InputError as error:
        given = " ".join(f"env_params.{name}={show(value)}" for name, value in params.items())
        raise InputError(f"{given}: gives {env.name} an empty action space. {error}") from None
    return env


def env_names() -> list[str]:
    return gymnax.gymnax_names()


def _is_gymnax_style(env: Any) -> bool:
    return not isinstance(env, type | AbstractEnv) and all(
        callable(getattr(env, method, None)) for method in ("reset", "step", "action_space")
    )
