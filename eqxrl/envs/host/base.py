"""What an env on the host gives: a description for JAX, and copies that can be stepped."""

import abc
import collections
import contextlib
import dataclasses
import functools
import inspect
import math
import re
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, NamedTuple, NoReturn, Self

import equinox as eqx
import jax
import jax.core
import numpy as np
from jax.core import Tracer
from jaxtyping import Bool, PyTree, Shaped

from eqxrl.envs.base import AbstractEnv
from eqxrl.envs.foreign_spaces import hosted_layout, read_actions, read_observations
from eqxrl.envs.params import convert_like
from eqxrl.envs.spaces import ActionLayout, Discrete, MultiDiscrete, Space
from eqxrl.envs.suites.base import Held, Options
from eqxrl.errors import InputError, import_extra, match_name
from eqxrl.settings import plain, show, split_commas


class Outcome(NamedTuple):
    """One step of every copy, before any reset. Its arrays may be reused by the next call.

    Attributes:
        learned_reward: What an agent learns from, if that is not the reward that is reported.
        life_lost: Where learning sees a terminal step, though the episode goes on.
    """

    obs: Any
    reward: Shaped[np.ndarray, " env"]
    terminated: Bool[np.ndarray, " env"]
    truncated: Bool[np.ndarray, " env"]
    info: Any
    learned_reward: Shaped[np.ndarray, " env"] | None = None
    life_lost: Bool[np.ndarray, " env"] | None = None


class AbstractCopies(abc.ABC):
    """A library's vector env. It never resets itself: a `Session` does."""

    @abc.abstractmethod
    def start(self) -> Any:
        """The first observations, which follow from the seeds."""

    @abc.abstractmethod
    def step(self, actions: PyTree[np.ndarray]) -> Outcome: ...

    @abc.abstractmethod
    def restart(self, which: Bool[np.ndarray, " env"]) -> tuple[Any, Any]:
        """Reset these copies. Gives observations, and the index of their rows in those."""

    def scalars(self, info: Any, index: int) -> dict[str, float]:
        """What an outcome's `info` tells of the copy whose episode has just ended."""
        return {}

    def draw(self) -> Shaped[np.ndarray, "height width 3"]:
        """A picture of the first copy, if it was opened to be drawn."""
        raise NotImplementedError

    @abc.abstractmethod
    def close(self) -> None: ...


class Spaces(NamedTuple):
    """Those of one copy, as Gymnasium declares them.

    Attributes:
        masked: The observations have gained a mask that the env gives in some other way. It is
            `None` where any such mask is ignored.
        stacked_frames: How many of the latest frames the first axis of a screen holds.
        choices: The entries of an action, where an agent chooses one of all their combinations.
    """

    observations: Any
    actions: Any
    masked: bool | None = False
    stacked_frames: int = 1
    choices: MultiDiscrete | None = None


class AbstractHostedEnv(AbstractEnv):
    """A recipe for copies of an env. It holds none, so it is as immutable as any other env.

    Attributes:
        suite: The prefix of its names, and the name of its extra.
        package: What is imported.
        source: What the suite builds copies from.
        changes: The parameters that are not at their defaults. All are static.
        as_in_format_2: Read it as a run of that format did: a stack of frames is one screen, and a
            mask on the side binds only `Discrete` and `MultiDiscrete` actions.
    """

    suite: ClassVar[str]
    package: ClassVar[str]

    source: Held = eqx.field(static=True)
    registered_name: str | None = eqx.field(static=True, default=None)
    changes: "Changes" = eqx.field(static=True, default_factory=lambda: Changes({}))
    as_in_format_2: bool = eqx.field(static=True, default=False)

    @classmethod
    @abc.abstractmethod
    def names(cls) -> list[str]: ...

    @classmethod
    @abc.abstractmethod
    def from_name(cls, name: str) -> Self: ...

    @abc.abstractmethod
    def _default_params(self) -> Options: ...

    @abc.abstractmethod
    def _find_spaces(self) -> Spaces: ...

    @abc.abstractmethod
    def open(self, seeds: Sequence[int], *, drawn: bool = False) -> AbstractCopies:
        """A copy for each seed. The caller closes them."""

    def _find_info_names(self) -> tuple[str, ...]:
        return ()

    def _name_of(self, given: str) -> str:
        """The parameter that `given` spells. It need not have a default to show."""
        return match_name("env parameter", given, self._default_params())

    def _convert(self, name: str, value: Any, default: Any) -> Any:
        return convert_like(name, value, default)

    @classmethod
    def imported(cls, module: str = "") -> Any:
        return import_extra(f"{cls.package}{module}", cls.suite, f"An env of {cls.suite}")

    @property
    def name(self) -> str:
        source = getattr(self.source.raw, "func", self.source.raw)
        label = getattr(source, "__name__", type(source).__name__).strip("<>")
        return self.registered_name or f"<{label}>"

    @property
    def params(self) -> Options:
        return self._default_params() | self.changes.values

    def with_params(self, **changes: Any) -> Self:
        defaults, values = self._default_params(), dict(self.changes.values)
        for given, value in changes.items():
            name = self._name_of(given)
            if any(isinstance(leaf, Tracer) for leaf in jax.tree.leaves(value)):
                raise InputError(
                    f"env_params.{name}: {self.name} is built from it, so it cannot be traced or "
                    "vmapped. Loop over its values instead."
                )
            values[name] = self._convert(name, value, defaults.get(name))
            if name in defaults and plain(values[name]) == plain(defaults[name]):
                del values[name]
        env = dataclasses.replace(self, changes=Changes(values))
        _ = env.spaces  # a constructor may refuse the values
        return env

    @property
    def _fields(self) -> tuple[Any, ...]:
        return self.source, self.registered_name, self.changes, self.as_in_format_2

    @property
    def spaces(self) -> Spaces:
        return _spaces(type(self), *self._fields)

    @property
    def info_names(self) -> tuple[str, ...]:
        """The scalars of `info` that get curves. A compiled program must know them ahead."""
        return _info_names(type(self), *self._fields)

    @property
    def action_space(self) -> Space:
        if choices := self.spaces.choices:
            return Discrete(math.prod(choices.nvec))
        return read_actions(self.spaces.actions).space

    @property
    def _action_layout(self) -> ActionLayout:
        return dataclasses.replace(hosted_layout(self.spaces.actions), choices=self.spaces.choices)

    @property
    def observation_space(self) -> PyTree[Space]:
        return read_observations(self.spaces.observations)

    @property
    def stacked_frames(self) -> int:  # pyright: ignore[reportIncompatibleVariableOverride]
        return self.spaces.stacked_frames

    def reset(self, key: Any) -> NoReturn:
        raise InputError(
            f"env={self.name}: runs in Python, so it has no reset or step that JAX can trace. To "
            "change it, use Gymnasium's wrappers in a function that returns the env. To step it, "
            "use eqxrl.blocks.EnvBatch."
        )

    def step(self, state: Any, action: Any, key: Any) -> NoReturn:
        self.reset(key)


def as_in_format_2(env: AbstractEnv) -> AbstractEnv:
    if not isinstance(env, AbstractHostedEnv):
        return env
    return dataclasses.replace(env, as_in_format_2=True)


@dataclasses.dataclass(frozen=True)
class Changes:
    """Parameters as static data, though they may be any objects."""

    values: Options

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Changes) and _same(self.values, other.values)

    def __hash__(self) -> int:
        return hash(frozenset(self.values))


def _same(one: Any, other: Any) -> bool:
    """An object whose `==` gives no plain answer, such as a data frame, equals only itself."""
    if one is other or type(one) is not type(other):
        return one is other
    if isinstance(one, dict):
        return one.keys() == other.keys() and all(_same(one[x], other[x]) for x in one)
    if isinstance(one, list | tuple):
        return len(one) == len(other) and all(map(_same, one, other))
    if eqx.is_array(one):
        return one.dtype == other.dtype and np.array_equal(one, other)
    with contextlib.suppress(TypeError, ValueError):
        return (one == other) is True
    return False


# Cached, because finding either means building a copy.
@functools.lru_cache(maxsize=256)
def _spaces(suite: Any, *fields: Any) -> Spaces:
    env = suite(*fields)
    try:
        with jax.core.eval_context():
            spaces = env._find_spaces()
        read_actions(spaces.actions)
        read_observations(spaces.observations)
    except Exception as error:
        given = "".join(f" env_params.{x}={show(v)}" for x, v in env.changes.values.items())
        cause = f"cannot be built. {type(error).__name__}: {error}"
        cause = error if isinstance(error, InputError) else cause
        raise InputError(f"env={env.name}{given}: {cause}") from error
    return spaces


@functools.lru_cache(maxsize=256)
def _info_names(suite: Any, *fields: Any) -> tuple[str, ...]:
    with jax.core.eval_context():
        return suite(*fields)._find_info_names()


# MERGED
# The keywords of an env's constructor, whose types must be guessed from its signature.

_WORDS = {"true": True, "false": False, "null": None}
_LABEL = re.compile(r"<\w+(\(.*\))?>")
_NO_TYPES = {"None", "Optional", "Union", "typing"}


def parameters_of(function: Any) -> Mapping[str, inspect.Parameter]:
    """A class is read by its `__init__`, since `gymnasium.Env` is generic."""
    return inspect.signature(
        function.__init__ if inspect.isclass(function) else function
    ).parameters


def plain_defaults(function: Any, given: Options) -> Options:
    """Its defaults, or the values `given` for them, where a run folder can give those back."""
    values = {name: x.default for name, x in parameters_of(function).items()} | given
    spellings = collections.Counter(map(str.lower, values))
    return {
        name: value
        for name, value in values.items()
        if _is_plain(value) and name != "render_mode" and spellings[name.lower()] == 1
    }


def keyword_named(name: str, function: Any, given: Options) -> str | None:
    """The keyword that `name` spells, in any letter case, if `function` takes it."""
    if "." in name:
        raise InputError(
            f"env_params.{name}: a dict cannot be set entry by entry. Give the whole of it to "
            "make_env, or to gymnasium.register."
        )
    found = [x for x in {**parameters_of(function), **given} if x.lower() == name.lower()]
    if len(found) > 1:  # commands and sweeps ignore the case, and would set the wrong one
        raise InputError(
            f"env_params.{name}: {' and '.join(found)} differ only in letter case. Set them with "
            "functools.partial, or in gymnasium.register."
        )
    if found:
        return found[0]
    takes_any = any(x.kind == x.VAR_KEYWORD for x in parameters_of(function).values())
    return name if takes_any else None


def convert_keyword(function: Any, name: str, value: Any, default: Any) -> Any:
    """`value` as the type of a scalar default, or else by its looks where the signature allows."""
    if labels := [x for x in jax.tree.leaves(value) if type(x) is str and _LABEL.fullmatch(x)]:
        raise InputError(
            f"env_params.{name}: {labels[0]} is the label of an object, which only Python can "
            "supply."
        )
    if _is_null(value):
        return None
    types = _annotated_types(function, name)
    if types == {"str"} and isinstance(value, str):
        return value
    if isinstance(default, list | tuple) and default and all(type(x) is str for x in default):
        return type(default)(_read(value, as_text=True))
    read = _read(value)
    is_fraction = isinstance(read, float) and not read.is_integer()
    # A default of 0 or 10 is often meant as a float, and one of 1.0 may allow infinity.
    if type(default) in (int, float) and is_fraction:
        return read
    if type(default) in (bool, int, float, str):
        try:
            return convert_like(name, value, default)
        except InputError:
            if len(types) < 2:
                raise
    return tuple(read) if isinstance(default, tuple) and isinstance(read, list) else read


def _is_null(value: Any) -> bool:
    return value is None or (isinstance(value, str) and value.lower() == "null")


def _annotated_types(function: Any, name: str) -> set[str]:
    """Their names, since an annotation may be text that cannot be evaluated."""
    parameter = parameters_of(function).get(name)
    if parameter is None or parameter.annotation is parameter.empty:
        return set()
    return set(re.findall(r"\w+", inspect.formatannotation(parameter.annotation))) - _NO_TYPES


def _read(value: Any, *, as_text: bool = False) -> Any:
    if isinstance(value, str) and value.startswith("[") and value.endswith("]"):
        value = split_commas(value[1:-1]) if value[1:-1].strip() else []
    if type(value) is list:
        return [_read(item, as_text=as_text) for item in value]
    if as_text or not isinstance(value, str):
        return value
    for number in (int, float):
        with contextlib.suppress(ValueError):
            return number(value)
    return _WORDS.get(value.lower(), value)


def _is_plain(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return all(map(_is_plain, value))
    return value is None or type(value) in (bool, int, float, str)
