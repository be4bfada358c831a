"""What the suites' adapters share: building by name, options, and tracing each env once."""

import abc
import contextlib
import dataclasses
import functools
import inspect
import sys
from collections.abc import Mapping
from typing import Any, ClassVar, Self

import equinox as eqx
import jax
from jaxtyping import Array, PRNGKeyArray, PyTree, Shaped, UInt32

from eqxrl._compat import outside_any_trace
from eqxrl.envs.base import AbstractEnv, EnvStep
from eqxrl.envs.params import convert_like, refuse_traced
from eqxrl.errors import InputError, import_extra, match_name
from eqxrl.settings import plain, show

RawKey = UInt32[Array, " word"]
Options = dict[str, Any]


@dataclasses.dataclass(frozen=True, eq=False)
class Held:
    """A suite's env object as static data. Some cannot be hashed, so it compares by identity."""

    raw: Any

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Held) and self.raw is other.raw

    def __hash__(self) -> int:
        return id(self.raw)


class AbstractSuiteEnv(AbstractEnv):
    """An env that another package builds. Its parameters go to its constructor, so all are static.

    Attributes:
        suite: The prefix of its names, and the name of its extra.
        package: What is imported.
        bare_names: A pattern for the names that are understood without the prefix.
        takes_params: Whether the parameters go to each call instead, and leave the object alone.
    """

    suite: ClassVar[str]
    package: ClassVar[str]
    bare_names: ClassVar[str]
    takes_params: ClassVar[bool] = False
    costly_reset = True

    held: Held = eqx.field(static=True)
    options: tuple[tuple[str, Any], ...] = eqx.field(static=True, default=())
    registered_name: str | None = eqx.field(static=True, default=None)

    @classmethod
    @abc.abstractmethod
    def _names(cls) -> list[str]: ...

    @classmethod
    @abc.abstractmethod
    def _defaults(cls, name: str) -> Options: ...

    @classmethod
    @abc.abstractmethod
    def _make(cls, name: str, options: Options) -> Any:
        """The suite's own env, with no wrapper that resets it."""

    @classmethod
    @abc.abstractmethod
    def from_object(cls, raw: Any) -> Self: ...

    @abc.abstractmethod
    def _reset(self, key: RawKey) -> tuple[PyTree, PyTree]: ...

    @abc.abstractmethod
    def _step(self, state: PyTree, action: Shaped[Array, "..."], key: RawKey) -> EnvStep: ...

    @classmethod
    def from_pair(cls, raw: Any, params: Any) -> Self:
        """From `(env, params)`, as gymnax would have them."""
        raise InputError(f"env={type(raw).__name__}: pass it alone, without its params.")

    @classmethod
    def imported(cls, module: str = "") -> Any:
        with isolated():
            return import_extra(f"{cls.package}{module}", cls.suite, f"An env of {cls.suite}")

    @classmethod
    def names(cls) -> list[str]:
        return [f"{cls.suite}/{name}" for name in cls._names()]

    @classmethod
    def from_name(cls, name: str) -> Self:
        name = match_name("env", name, cls.names())
        return _build(cls, name, _default_options(cls, name))

    @property
    def raw(self) -> Any:
        return self.held.raw

    @property
    def name(self) -> str:
        return self.registered_name or type(self.raw).__name__

    @property
    def params(self) -> Options:
        return dict(self.options)

    def _default_params(self) -> Options:
        return dict(self.from_name(self.registered_name).options) if self.registered_name else {}

    def _rebuilt(self, options: Options) -> Self:
        if self.takes_params:
            return dataclasses.replace(self, options=tuple(options.items()))
        return _build(type(self), self.registered_name, tuple(options.items()))

    def with_params(self, **changes: Any) -> Self:
        if not (self.registered_name or self.takes_params):
            raise InputError(
                f"env={self.name}: is built already. Pass parameters to its constructor."
            )
        options = dict(self.options)
        for given, value in changes.items():
            name = match_name("env parameter", given, options)
            refuse_traced(self, name, value)
            # Plain, since Playground refuses a float32. An equal default keeps all of its digits.
            if (new := convert_like(name, value, options[name], is_size=True)) != options[name]:
                options[name] = plain(new)
        try:
            env = self._rebuilt(options)
            _ = env.observation_space  # a constructor takes values that only fail in use
        except (AssertionError, LookupError, TypeError, ValueError) as error:
            given = " ".join(f"env_params.{name}={show(x)}" for name, x in changes.items())
            raise InputError(
                f"{given}: {self.name} cannot be built with that ({error})."
            ) from error
        return env

    # Jitted, so that a simulator's Python runs once however often eqxrl asks about shapes.
    # The suites keep keys of the old style in their states.

    @eqx.filter_jit
    def reset(self, key: PRNGKeyArray) -> tuple[PyTree, PyTree]:
        return self._reset(jax.random.key_data(key))

    @eqx.filter_jit
    def step(self, state: PyTree, action: Shaped[Array, "..."], key: PRNGKeyArray) -> EnvStep:
        return self._step(state, action, jax.random.key_data(key))


def buried_wrapper(outer: Any, wrapper: Any) -> InputError:
    return InputError(
        f"env={type(outer).__name__}: it wraps the suite's {type(wrapper).__name__}. Wrap the "
        "raw env instead: eqxrl does the batching, the time limit and the resets itself."
    )


def scalars(values: Mapping[str, Any]) -> Options:
    """The entries that a command line can set."""
    return {name: x for name, x in values.items() if type(x) in (bool, int, float, str)}


def keyword_defaults(function: Any) -> Options:
    return scalars({x.name: x.default for x in inspect.signature(function).parameters.values()})


@functools.cache
def _default_options(suite: type[AbstractSuiteEnv], name: str) -> tuple[tuple[str, Any], ...]:
    with isolated():
        return tuple(suite._defaults(name.partition("/")[2]).items())


def _build(suite: Any, name: str | None, options: tuple[tuple[str, Any], ...]) -> Any:
    return _build_once(suite, name, options, jax.config.values["jax_enable_x64"])


# Cached, because a second instance would compile anew. Its arrays are as wide as they were then.
@functools.cache
def _build_once(suite: Any, name: str, options: tuple[tuple[str, Any], ...], _x64: bool) -> Any:
    with isolated():
        return suite(Held(suite._make(name.partition("/")[2], dict(options))), options, name)


@contextlib.contextmanager
def isolated() -> Any:
    """Outside any trace, since what is built here is kept, and off standard output."""
    with outside_any_trace(), contextlib.redirect_stdout(sys.stderr):
        yield
