"""From a name or an object to an env."""

import inspect
import re
from collections.abc import Callable, Sequence
from typing import Any, NoReturn, Protocol, TypeAlias, runtime_checkable

import jax.numpy as jnp

from eqxrl.envs.base import AbstractEnv, ParamValue
from eqxrl.envs.foreign_spaces import kind_of, read_actions, read_observations
from eqxrl.envs.host.atari import AtariEnv
from eqxrl.envs.host.base import AbstractHostedEnv
from eqxrl.envs.host.envpool import EnvPoolEnv
from eqxrl.envs.host.gymnasium import GymnasiumEnv
from eqxrl.envs.params import RANDOMIZE, refuse_unread
from eqxrl.envs.randomize import with_randomness
from eqxrl.envs.spaces import Box, Space, describe_space, spaces_by_path
from eqxrl.envs.suites import gymnax
from eqxrl.envs.suites.base import AbstractSuiteEnv
from eqxrl.envs.suites.brax import BraxEnv
from eqxrl.envs.suites.craftax import CraftaxEnv
from eqxrl.envs.suites.jaxmarl import JaxMARLEnv
from eqxrl.envs.suites.jumanji import JumanjiEnv
from eqxrl.envs.suites.navix import NavixEnv
from eqxrl.envs.suites.playground import PlaygroundEnv
from eqxrl.envs.teams import check_team
from eqxrl.errors import InputError, match_name
from eqxrl.settings import show, without_brackets

SUITES: dict[str, type[AbstractSuiteEnv]] = {
    each.suite: each
    for each in (BraxEnv, PlaygroundEnv, NavixEnv, CraftaxEnv, JumanjiEnv, JaxMARLEnv)
}
ALL_SUITES: dict[str, type[AbstractSuiteEnv] | type[AbstractHostedEnv]] = {
    **SUITES,
    **{each.suite: each for each in (GymnasiumEnv, AtariEnv, EnvPoolEnv)},
}
"""Those in JAX, and then those in Python."""


@runtime_checkable
class ForeignEnv(Protocol):
    """An env object of gymnax or of another suite. A wrapper may only forward its `reset`."""

    @property
    def step(self) -> Callable[..., Any]: ...


EnvLike: TypeAlias = str | AbstractEnv | ForeignEnv | tuple[ForeignEnv, Any] | Callable[[], Any]
"""A name, an env, an `(instance, params)` pair, or what returns a Python env."""


def make_env(env: EnvLike, /, **params: ParamValue) -> AbstractEnv:
    """Build an env, with any of its parameters changed.

    ```python
    env = eqxrl.make_env("CartPole-v1", gravity=1.6)
    ```

    **Spaces.** A gymnax-style env may declare spaces of gymnax, Gymnasium or gym. It gets its
    actions in the shape that it declared, and so does a Gymnasium env. Agents see them as follows.

    | declared action space | what agents act in |
    | --- | --- |
    | `Discrete`, `MultiDiscrete` | the same, with its `start`; further axes are flattened |
    | `MultiBinary` | a `MultiDiscrete` with two values in each entry |
    | a `Box` of floats | the same; a bound at the largest float counts as infinite |
    | a `Box` of integers | a `MultiDiscrete`, with at most 65,536 values in each entry |
    | a `Tuple` or `Dict` of discrete spaces | one `MultiDiscrete`; a `Dict`'s keys are sorted |
    | a `Tuple` or `Dict` of boxes | one `Box`, in the same order |
    | a `Tuple` or `Dict` of both kinds | a tuple or dict, with each part read as above |
    | `Text`, `Graph`, `Sequence`, `OneOf` | not supported |

    In a gymnax-style env's observation, a single integer that is declared `Discrete` is encoded
    one-hot. Every other leaf is read as numbers, even a `MultiDiscrete`.

    **Time limits in gymnax 0.0.x.** Such an env has a single `done` flag. An end is a truncation
    if it comes only from a limit in the parameters or on the instance, named
    `max_steps_in_episode`, `max_steps`, `max_episode_steps`, `max_episode_length`,
    `max_timesteps` or `time_limit`. It is terminal even so if the observation depends on the
    limit, reaching the limit changes the reward, or the limit sets the size of an array.

    If `done` ignores those limits, or the env defines `is_terminated` or `observe`, eqxrl also
    truncates when `state.time` reaches `max_steps_in_episode`, as today's gymnax does. The limit
    of 1 that parameters inherit from gymnax's base class is ignored, unless the env defines one
    of those two methods or never ends.

    **Keywords of a Python env.** Text is converted to the type of the keyword's default. Without
    a default, `3`, `true` and `[1,2]` become a number, a bool and a list, unless the keyword is
    annotated `str`. `null` is `None`.

    Args:
        env: A name from `eqxrl list` in any letter case, an `AbstractEnv`, an env object of one
            of the suites, a gymnax-style instance, an `(instance, params)` pair of gymnax or
            Craftax, or a callable that returns a Gymnasium env or a PettingZoo `ParallelEnv`.
        **params: New values for the env's parameters. The floats of a gymnax-style env or an
            `AbstractEnv` may be traced. Changing a parameter that the env never reads is an error.
    """
    env = _from_name(env) if isinstance(env, str) else _from_object(env)
    randomizes = any(name.startswith(RANDOMIZE) for name in params)
    if isinstance(env, AbstractHostedEnv) and not randomizes:
        return env.with_params(**params)  # which builds an instance, and so checks it
    if not isinstance(env, AbstractEnv):
        raise InputError(
            f"env={show(env)}: must be a name, or an instance of an eqxrl.AbstractEnv or of a "
            "gymnax-style class with reset, step and action_space methods, or a callable that "
            "returns an env of Gymnasium or of PettingZoo."
        )
    _check_actions(env, env.action_space)
    _check_observations(env)
    check_team(env)
    if not params:
        return env
    before = env
    env = with_randomness(env, params) if randomizes else env.with_params(**params)
    try:
        _ = env.action_space
    except InputError as error:
        given = " ".join(f"env_params.{name}={show(value)}" for name, value in params.items())
        raise InputError(f"{given}: gives {env.name} an empty action space. {error}") from None
    refuse_unread(before, env, params)
    return env


def randomize(
    env: EnvLike, /, *, privileged: bool | Sequence[str] | None = None, **distributions: Any
) -> AbstractEnv:
    """Domain randomisation: an env that samples some of its parameters for each episode.

    ```python
    env = eqxrl.randomize("CartPole-v1", gravity="uniform(5,15)", privileged=True)
    fixed = eqxrl.make_env(env, gravity=20)
    ```

    Parameters are sampled independently before `reset`, and so are the entries of an array. Fixing
    one parameter changes neither the others nor the start state that a key gives. A space that
    depends on a parameter, as Pendulum's actions do on `max_torque`, uses its largest value.

    A gymnax-style env that resets itself is reset again with the new values, so it carries nothing
    over between episodes. An `AbstractEnv` keeps its `restart`.

    Args:
        env: Anything that `make_env` takes.
        privileged: Add the sampled values to the observation, as a `privileged_state` that only
            the critic reads. `True` adds all of them, in the alphabetical order of their names. A
            list of names adds just those. An observation that is a dict keeps its entries, and
            gains `randomized/privileged_state`. Any other becomes the entry `state`.
        **distributions: For each float parameter to vary, `"uniform(low,high)"`,
            `"loguniform(low,high)"`, `"choice(a,b,c)"` or a frozen distribution of `scipy.stats`.
            A SciPy distribution is approximated by 1,024 evenly spaced quantiles. A run folder
            records only its name and arguments, so resume such a run from Python.
    """
    if privileged is not None:
        distributions["privileged"] = privileged
    return make_env(env, **{RANDOMIZE + name: each for name, each in distributions.items()})


def full_name(name: str) -> str:
    """`brax/hopper` for `hopper`, and so on. No suite is imported, or need be installed."""
    for prefix, suite in SUITES.items():
        if re.fullmatch(suite.bare_names, name, re.IGNORECASE):
            return f"{prefix}/{name}"
    return name


def _from_name(name: str) -> AbstractEnv:
    if name.startswith("<"):
        raise InputError(
            f"env={without_brackets(name)}: is an object, which only Python can supply."
        )
    name = full_name(name)
    if "/" in name:
        return ALL_SUITES[match_name("suite", name.partition("/")[0], ALL_SUITES)].from_name(name)
    try:
        return gymnax.from_name(name)
    except InputError as error:
        prefixes = ", ".join(f"{suite}/" for suite in ALL_SUITES)
        raise InputError(
            f"{error} Other suites' names begin with: {prefixes}. For example, "
            "gymnasium/LunarLander-v3 or atari/Pong."
        ) from None


def _from_object(env: Any) -> Any:
    """The adapter that suits it, or else the object itself."""
    if suite := _suite_of(env):
        return suite.from_object(env)
    if "pettingzoo" in _packages(type(env)):
        raise InputError(
            f"env={type(env).__name__}: is one env of PettingZoo, and training needs many. Give a "
            "function that builds a ParallelEnv, such as its module's parallel_env."
        )
    if _is_gymnax_style(env):
        return gymnax.from_object(env)
    if isinstance(env, tuple) and len(env) == 2 and _is_gymnax_style(env[0]):
        suite = _suite_of(env[0])
        return suite.from_pair(*env) if suite else gymnax.GymnaxEnv(*env)
    if "gymnasium" in _packages(type(env)):
        raise InputError(
            f"env={type(env).__name__}: is one env of Gymnasium, and training needs many. Give "
            "its name, as gymnasium/NAME, or its class, or a function that builds one."
        )
    return GymnasiumEnv.from_callable(env) if _makes_envs(env) else env


def _suite_of(env: Any) -> type[AbstractSuiteEnv] | None:
    """Found by the packages of its classes, so that no suite has to be imported."""
    is_env = not isinstance(env, type) and hasattr(env, "reset")
    for layer in (getattr(env, "unwrapped", env), env) if is_env else ():
        for suite in SUITES.values():
            if suite.package in _packages(type(layer)):
                return suite
    return None


def _packages(cls: type) -> set[str]:
    return {each.__module__.partition(".")[0] for each in inspect.getmro(cls)}


def _makes_envs(env: Any) -> bool:
    if isinstance(env, type):
        return not _packages(env).isdisjoint({"gymnasium", "pettingzoo"})
    return callable(env) and not isinstance(env, AbstractEnv)


def _is_gymnax_style(env: Any) -> bool:
    if isinstance(env, type | AbstractEnv):
        return False
    # An env of Gymnasium has the same names, but its space is no method, and it has no `step_env`.
    needed = ("reset", "step", "step_env" if hasattr(env, "step_env") else "action_space")
    return all(callable(getattr(env, method, None)) for method in needed)


def _check_actions(env: AbstractEnv, space: Any) -> None:
    if type(space) in (dict, tuple) and space:  # a policy file could not name any other class
        for part in space.values() if isinstance(space, dict) else space:
            _check_actions(env, part)
        return
    if not isinstance(space, Space) and kind_of(space):
        _refuse_foreign(env, "action_space", space, lambda: read_actions(space).space)
    if not isinstance(space, Space):
        raise InputError(
            f"env={env.name}: action_space must be an attribute or a property that gives an "
            f"eqxrl.Discrete, MultiDiscrete or Box, or a plain dict or tuple of those, not "
            f"{show(space)}."
        )
    if isinstance(space, Box) and not jnp.issubdtype(space.dtype, jnp.floating):
        raise InputError(f"env={env.name}: for actions that are integers, use MultiDiscrete.")


def _check_observations(env: AbstractEnv) -> None:
    inferred = (AbstractEnv.observation_space, gymnax.GymnaxEnv.observation_space)
    if any(inspect.getattr_static(env, "observation_space") is each for each in inferred):
        return
    for space in spaces_by_path(env.observation_space).values():
        if not isinstance(space, Space):
            _refuse_foreign(env, "observation_space", space, lambda x=space: read_observations(x))


def _refuse_foreign(env: AbstractEnv, name: str, space: Any, read: Callable[[], Any]) -> NoReturn:
    """Agents read these attributes directly, so they cannot be converted on the way."""
    try:
        own = spaces_by_path(read())
        parts = [f"{path and f'{path}: '}eqxrl.{describe_space(x)}" for path, x in own.items()]
        advice = f"Its equivalent is {', '.join(parts)}."
    except InputError as error:
        advice = str(error)
    package = type(space).__module__.partition(".")[0]
    raise InputError(
        f"env={env.name}: its {name} holds a {type(space).__name__} of {package}, and an "
        f"AbstractEnv must give eqxrl's own spaces. {advice}"
    )
