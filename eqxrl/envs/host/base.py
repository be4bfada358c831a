"""What a Python env gives: a description for JAX, and a vector env that can be stepped."""

import abc
import contextlib
import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple, NoReturn, Self

import equinox as eqx
import numpy as np
from jaxtyping import Bool, PyTree, Shaped

from eqxrl._compat import outside_any_trace
from eqxrl.envs.base import AbstractEnv
from eqxrl.envs.foreign_spaces import hosted_layout, read_actions, read_observations
from eqxrl.envs.params import convert_like, refuse_traced
from eqxrl.envs.spaces import ActionLayout, Discrete, MultiDiscrete, Space
from eqxrl.envs.suites.base import Held, Options
from eqxrl.errors import InputError, import_extra, match_name
from eqxrl.settings import plain, show


class Spaces(NamedTuple):
    """Those of one env, as Gymnasium declares them.

    Attributes:
        masked: The observations have gained a mask that the env gives in some other way. It is
            `None` where any such mask is ignored.
        stacked_frames: How many of the latest frames the first axis of an image holds.
        choices: The entries of an action, where an agent chooses one of all their combinations.
        env_name: What the instance that declared them calls itself.
        num_agents: Those of a team. The spaces are then one agent's.
    """

    observations: Any
    actions: Any
    masked: bool | None = False
    stacked_frames: int = 1
    choices: MultiDiscrete | None = None
    env_name: str | None = None
    num_agents: int | None = None
    shared_reward: bool = False


class VectorStep(NamedTuple):
    """One step of every env, before any reset. Its arrays may be reused by the next call.

    Attributes:
        learned_reward: What an agent learns from, if that is not the reward that is reported. In a
            team, there is one for each agent.
        life_lost: Where learning sees a terminal step, though the episode continues.
    """

    obs: Any
    reward: Shaped[np.ndarray, " env"]
    terminated: Bool[np.ndarray, " env"]
    truncated: Bool[np.ndarray, " env"]
    info: Any
    learned_reward: Shaped[np.ndarray, "env *agent"] | None = None
    life_lost: Bool[np.ndarray, " env"] | None = None


class AbstractVectorEnv(abc.ABC):
    """A suite's vector env. It never resets itself: `AutoResetEnvs` does."""

    @abc.abstractmethod
    def reset(self) -> Any:
        """The first observations, which follow from the seeds."""

    @abc.abstractmethod
    def step(self, actions: PyTree[np.ndarray]) -> VectorStep: ...

    @abc.abstractmethod
    def reset_where(self, which: Bool[np.ndarray, " env"]) -> tuple[Any, Any]:
        """Reset these envs. Gives observations, and the index of their rows in those."""

    def scalars(self, info: Any, index: int) -> dict[str, float]:
        """The scalars in a step's `info`, for the env whose episode has just ended."""
        return {}

    def draw(self) -> Shaped[np.ndarray, "height width 3"]:
        """An image of the first env, if it was opened to be drawn."""
        raise NotImplementedError

    @abc.abstractmethod
    def close(self) -> None: ...


class AbstractHostedEnv(AbstractEnv):
    """How to build a Python env. It holds no instance, so it is as immutable as any other env.

    Attributes:
        suite: The prefix of its names, and the name of its extra.
        package: What is imported.
        source: What the suite builds instances from.
        changes: The parameters that are not at their defaults. All are static.
        as_in_format_2: Read it as a run of that format did: a stack of frames is one image, and a
            mask on the side binds only `Discrete` and `MultiDiscrete` actions.
        built_name: The name of the env that the source builds, once one has been built.
    """

    suite: ClassVar[str]
    package: ClassVar[str]

    source: Held = eqx.field(static=True)
    registered_name: str | None = eqx.field(static=True, default=None)
    changes: "Changes" = eqx.field(static=True, default_factory=lambda: Changes({}))
    as_in_format_2: bool = eqx.field(static=True, default=False)
    built_name: str | None = eqx.field(static=True, default=None)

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
    def open(self, seeds: Sequence[int], *, drawn: bool = False) -> AbstractVectorEnv:
        """An env for each seed. The caller closes them."""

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
        is_generic = label in ("lambda", "parallel_env", "par_fn")  # two are PettingZoo's
        if is_generic and self.built_name and not self.as_in_format_2:
            return self.built_name
        return self.registered_name or label

    @property
    def params(self) -> Options:
        return self._default_params() | self.changes.values

    def with_params(self, **changes: Any) -> Self:
        defaults, values = self._default_params(), dict(self.changes.values)
        for given, value in changes.items():
            name = self._name_of(given)
            refuse_traced(self, name, value)
            values[name] = self._convert(name, value, defaults.get(name))
            if name in defaults and plain(values[name]) == plain(defaults[name]):
                del values[name]
        env = dataclasses.replace(self, changes=Changes(values))
        spaces = env.spaces  # a constructor may refuse the values
        return env if self.registered_name else dataclasses.replace(env, built_name=spaces.env_name)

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
    def action_space(self) -> PyTree[Space]:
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

    @property
    def num_agents(self) -> int | None:
        return self.spaces.num_agents

    @property
    def shared_reward(self) -> bool:
        return self.spaces.shared_reward

    def reset(self, key: Any) -> NoReturn:
        raise InputError(
            f"env={self.name}: runs in Python, so it has no reset or step that JAX can trace. To "
            "change it, use Gymnasium's wrappers in a function that returns the env. To step it, "
            "use eqxrl.blocks.EnvBatch."
        )

    def step(self, state: Any, action: Any, key: Any) -> NoReturn:
        self.reset(key)


def as_in_format_2(env: AbstractEnv) -> AbstractEnv:
    """The env as a run or a policy of that format saw it."""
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


# Cached, because finding either means building an instance.
@functools.lru_cache(maxsize=256)
def _spaces(suite: Any, *fields: Any) -> Spaces:
    env = suite(*fields)
    try:
        with outside_any_trace():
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
    with outside_any_trace():
        return suite(*fields)._find_info_names()
