"""A field's annotation gives its parsing, its checks and whether it is traced."""

import contextlib
import dataclasses
import inspect
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
from jax.core import Tracer

from eqxrl.errors import InputError
from eqxrl.settings.converting import Kind, Limits, kinds_of
from eqxrl.settings.describing import plain, show

INT32_MAX = 2**31 - 1


class Description(NamedTuple):
    meaning: str = ""
    limits: Limits = Limits()
    needs: str = ""
    unless: str = ""


def setting(
    default: Any,
    meaning: str,
    *,
    above: float | None = None,
    at_least: float | None = None,
    at_most: float | None = None,
    needs: str = "",
    unless: str = "",
) -> Any:
    """Declare a field of an agent or env with the help text and range that go with it.

    ```python
    clip_eps: float = setting(0.2, "Largest useful change of the probability ratio.", above=0)
    ```

    An agent's setting may have an effect only while the one that it `needs` is on, or `unless`
    another is. Otherwise any value but its default is refused, and recipes leave it out.
    """
    description = Description(meaning, Limits(above, at_least, at_most), needs, unless)
    return dataclasses.field(default=default, metadata={"description": description})


@dataclasses.dataclass(frozen=True)
class Setting:
    """One setting. Calling it converts and checks a value."""

    name: str
    default: Any
    description: Description
    kinds: tuple[Kind, ...]

    @property
    def meaning(self) -> str:
        return self.description.meaning

    @property
    def allowed(self) -> str:
        return ", or ".join(kind.allowed for kind in self.kinds)

    @property
    def traced(self) -> bool:
        return any(kind.traced for kind in self.kinds)

    def __call__(self, value: Any) -> Any:
        if isinstance(value, Tracer) and not self.traced:
            raise InputError(
                f"{self.name} shapes the compiled program, so it cannot be traced or vmapped. "
                "Loop over its values instead."
            )
        for kind in self.kinds:
            with contextlib.suppress(ValueError):
                return kind.parse(value)
        meaning = f" ({self.name}: {self.meaning})" if self.meaning else ""
        raise InputError(f"{self.name}={show(value)}: must be {self.allowed}.{meaning}")


def make_setting(
    name: str, annotation: Any, default: Any, description: Description
) -> Setting | None:
    """The setting for an annotation, or `None` for one that holds arrays, modules and such."""
    kinds = kinds_of(annotation, description.limits)
    return Setting(name, default, description, tuple(kinds)) if kinds else None


def declare_settings(
    cls: type, describe: Callable[[str], Description] = lambda _: Description(), **options: Any
) -> None:
    """Rewrite the fields of a module class from `__init_subclass__`, before Equinox reads them.

    `describe` supplies what a field does not declare; `options` go to `eqx.field`.
    """
    inherited = settings_of(cls)
    for name, annotation in inspect.get_annotations(cls).items():
        if isinstance(annotation, str):  # from __future__ import annotations
            with contextlib.suppress(NameError):
                annotation = eval(annotation, vars(sys.modules[cls.__module__]))
        default = vars(cls).get(name, dataclasses.MISSING)
        description = inherited[name].description if name in inherited else describe(name)
        if isinstance(default, dataclasses.Field):
            if "description" not in default.metadata:
                continue  # the author's own `eqx.field` stands
            default, description = default.default, default.metadata["description"]
        if converter := make_setting(name, annotation, default, description):
            static = not converter.traced
            field = eqx.field(converter=converter, static=static, default=default, **options)
            setattr(cls, name, field)


def settings_of(module: Any) -> dict[str, Setting]:
    """The settings of a module or its class, by name."""
    converters = (field.metadata.get("converter") for field in dataclasses.fields(module))
    return {each.name: each for each in converters if isinstance(each, Setting)}


def values_of(module: Any) -> dict[str, Any]:
    """The values of a module's settings, as plain data."""
    return {name: plain(getattr(module, name)) for name in settings_of(module)}


def defaults_of(module: Any) -> dict[str, Any]:
    """The defaults of those of a module's settings that have one, converted as a value would be."""
    defaults = {}
    for name, each in settings_of(module).items():
        if each.default is not dataclasses.MISSING:
            with contextlib.suppress(InputError):  # one that is refused only says "give me"
                defaults[name] = each(each.default)
    return defaults


def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for key, value in pairs:
        if key in values:
            raise InputError(f"{key} is set twice, to {show(values[key])} and to {show(value)}.")
        values[key] = value
    return values


class AbstractOptions(eqx.Module):
    """A group of settings that belong to neither an agent nor an env."""

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        declare_settings(cls)
