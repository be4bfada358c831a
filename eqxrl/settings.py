"""Settings: a field's annotation gives its parsing, its checks, its help and whether it is traced.

Agents, envs and the driver's options declare theirs alike, so that a value means the same in
Python, on the command line and in a file.
"""

import contextlib
import dataclasses
import functools
import inspect
import math
import numbers
import re
import sys
import types
import typing
from collections.abc import Callable, Mapping, Sequence
from decimal import Decimal, InvalidOperation
from typing import Annotated, Any, Literal, NamedTuple

import equinox as eqx
import jax
import numpy as np
from jax.core import Tracer

from eqxrl.errors import InputError, match_name, unknown_name

Pairs = list[tuple[str, Any]]
"""Settings as they were typed or saved, in order and with any repeats."""

ANNEAL = "anneal."
"""What comes before a setting's name, for the value that it has at the end of the run."""

INT32_MAX = 2**31 - 1
_INT64_MAX = 2**63 - 1
_FLOAT32_MAX = float(str(np.finfo(np.float32).max))  # as a file spells it, which is a little more
_BOOLEANS = {
    **dict.fromkeys(["true", "yes", "on", "1"], True),
    **dict.fromkeys(["false", "no", "off", "0"], False),
}
_CALL = re.compile(r"\s*([A-Za-z_]\w*)\((.*)\)\s*", re.DOTALL)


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
    """Declare a setting of an agent or env, with its default, help text and allowed range.

    ```python
    clip_eps: float = setting(0.2, "Largest useful change of the probability ratio.", above=0)
    ```

    `needs` and `unless` name another setting of the agent. With `needs="prioritized"`, this setting
    has an effect only while `prioritized` is on. With `unless="noisy"`, it has one only while
    `noisy` is off. While it has no effect, any value but its default is refused, and a recipe's
    value for it is dropped.
    """
    description = Description(meaning, Limits(above, at_least, at_most), needs, unless)
    return dataclasses.field(default=default, metadata={"description": description})


class Limits(NamedTuple):
    """The range of a number. It is finite unless `at_most` is infinity."""

    above: float | None = None
    at_least: float | None = None
    at_most: float | None = None

    def check(self, number: float) -> None:
        if not (
            (math.isfinite(number) or number == self.at_most)
            and (self.above is None or number > self.above)
            and (self.at_least is None or number >= self.at_least)
            and (self.at_most is None or number <= self.at_most)
        ):
            raise ValueError(number)

    def describe(self, noun: str) -> str:
        if self.above == 0 and self.at_most in (None, math.inf):
            return f"a positive {noun}" + (" or inf" if self.at_most else "")
        words = ("above", "at least", "at most")
        parts = [
            f"{word} {limit}" for word, limit in zip(words, self, strict=True) if limit is not None
        ]
        return f"a {noun} that is {' and '.join(parts)}" if parts else f"a finite {noun}"


class Description(NamedTuple):
    """What `setting` declares beside the default."""

    meaning: str = ""
    limits: Limits = Limits()
    needs: str = ""
    unless: str = ""


class Kind(NamedTuple):
    """One type of value: what it allows, in words, and a parser that raises `ValueError`."""

    allowed: str
    parse: Callable[[Any], Any]
    traced: bool = False
    is_choice: bool = False
    is_list: bool = False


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
            try:
                return kind.parse(value)
            except InputError:  # it is of this kind, and the parser knows what is wrong with it
                raise
            except ValueError:
                continue
        meaning = f" ({self.name}: {self.meaning})" if self.meaning else ""
        raise InputError(f"{self.name}={show(value)}: must be {self.allowed}.{meaning}")


class AbstractOptions(eqx.Module):
    """A group of settings that belong to neither an agent nor an env."""

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        declare_settings(cls)


def declare_settings(
    cls: type, describe: Callable[[str], Description] = lambda _: Description(), **options: Any
) -> None:
    """Rewrite the fields of a module class from `__init_subclass__`, before Equinox reads them.

    `describe` supplies what a field does not declare; `options` go to `eqx.field`.
    """
    inherited, annotations = settings_of(cls), inspect.get_annotations(cls)
    if unannotated := inherited.keys() & vars(cls).keys() - annotations.keys():
        name = min(unannotated)
        raise InputError(
            f"{cls.__name__}.{name} would be ignored, since {name} is a setting. To change its "
            f"default, annotate it, as in `{name}: TYPE = VALUE`. Otherwise, rename it."
        )
    known = [*inherited, *annotations]
    for name, annotation in annotations.items():
        if isinstance(annotation, str):  # from __future__ import annotations
            with contextlib.suppress(NameError):
                annotation = eval(annotation, vars(sys.modules[cls.__module__]))
        default = vars(cls).get(name, dataclasses.MISSING)
        description = inherited[name].description if name in inherited else describe(name)
        if isinstance(default, dataclasses.Field):
            if "description" not in default.metadata:
                continue  # the author's own `eqx.field` stands
            default, description = default.default, default.metadata["description"]
            for switch in (description.needs, description.unless):
                if switch and switch not in known:
                    kind = f"setting for {cls.__name__}.{name} to depend on"
                    raise unknown_name(kind, switch, known)
        if converter := make_setting(name, annotation, default, description):
            static = not converter.traced
            field = eqx.field(converter=converter, static=static, default=default, **options)
            setattr(cls, name, field)


def make_setting(
    name: str, annotation: Any, default: Any, description: Description
) -> Setting | None:
    """The setting for an annotation, or `None` for one that holds arrays, modules and such."""
    kinds = _kinds_of(annotation, description.limits)
    return Setting(name, default, description, tuple(kinds)) if kinds else None


def parse_value(name: str, value: Any, annotation: Any, **limits: float | None) -> Any:
    """Convert and check a value that is no field, as a setting with that annotation would."""
    description = Description(limits=Limits(**limits))
    return Setting(name, None, description, tuple(_kinds_of(annotation, description.limits)))(value)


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


def without_repeats(pairs: Pairs) -> dict[str, Any]:
    """The pairs as a dict. A key that is set twice is refused."""
    values: dict[str, Any] = {}
    for key, value in pairs:
        if key in values:
            raise InputError(f"{key} is set twice, to {show(values[key])} and to {show(value)}.")
        values[key] = value
    return values


# A setting is idle while the switch that it `needs` is off, or the one in its `unless` is on.


def refuse_idle(module: Any, but: Sequence[str] = ()) -> None:
    """Refuse a value, other than its default, of a setting that has no effect."""
    settings = settings_of(module)
    values = {name: getattr(module, name) for name in settings}
    static = {name: value for name, value in values.items() if not eqx.is_array(value)}
    for name, switch in idle_settings(module, static).items():
        value, default = getattr(module, name), settings[name](settings[name].default)
        if name not in but and not isinstance(value, Tracer) and value != default:
            raise InputError(
                f"{name}={show(value)}: would have no effect with {switch}={show(static[switch])}."
            )


def idle_settings(owner: Any, values: Mapping[str, Any]) -> dict[str, str]:
    """The settings that these values leave with no effect, each with the switch that does so."""
    settings, idle = settings_of(owner), {}
    for name, each in settings.items():
        for switch, is_needed in ((each.description.needs, True), (each.description.unless, False)):
            if switch in values and switch in settings:
                with contextlib.suppress(InputError):  # a bad value is reported where it is used
                    if bool(settings[switch](values[switch])) != is_needed:
                        idle[name] = switch
    return idle


def always_idle(owner: Any, configs: Sequence[Mapping[str, Any]]) -> set[str]:
    """The settings that have no effect in any of these configs."""
    defaults = defaults_of(owner)
    return set.intersection(*(set(idle_settings(owner, {**defaults, **x})) for x in configs))


def without_idle(
    owner: Any, values: Mapping[str, Any], *others: Mapping[str, Any]
) -> dict[str, Any]:
    """Those of the values that have an effect, by themselves or beside any one of the `others`."""
    idle = always_idle(owner, [{**values, **other} for other in others or [{}]])
    return {name: value for name, value in values.items() if name.removeprefix(ANNEAL) not in idle}


# Parsing: from a value, as typed or as passed, to the type that an annotation names.


def _kinds_of(annotation: Any, limits: Limits) -> list[Kind]:
    """The kinds that an annotation admits; empty if it is not that of a setting."""
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if origin in (typing.Union, types.UnionType):
        # `None` goes first, so that a string setting does not take the word "null".
        options = sorted(arguments, key=lambda option: option is not types.NoneType)
        kinds = [_kinds_of(option, limits) for option in options]
        return [kind for group in kinds for kind in group] if all(kinds) else []
    if origin is Annotated and isinstance(arguments[1], Kind):
        return [arguments[1]]
    if origin is Literal:
        allowed = ", ".join(map(str, arguments))
        return [Kind(allowed, lambda value: _choice(value, arguments), is_choice=True)]
    if origin is tuple and arguments[1:] == (...,) and arguments[0] in (int, float, str):
        [item] = _kinds_of(arguments[0], limits)
        allowed = f"a list in brackets (each entry {item.allowed})"
        parse = functools.partial(_tuple, parse_item=item.parse)
        return [Kind(allowed, parse, item.traced, is_list=True)]
    if Callable in (annotation, origin):
        return [Kind("a callable", _callable)]
    if annotation is float:
        return [Kind(limits.describe("number"), lambda value: _float(value, limits), traced=True)]
    if annotation is int:
        return [Kind(limits.describe("whole number"), lambda value: _int(value, limits))]
    if annotation is bool:
        return [Kind("true or false", _bool)]
    if annotation is str:
        return [Kind("text", _text)]
    if annotation is None or annotation is types.NoneType:
        return [Kind("null", _none)]
    return []


def _decimal(value: Any) -> Decimal:
    """Text and numbers take one exact path, so that `1e6` is whole and `010` is ten."""
    if isinstance(value, np.ndarray | jax.Array) and not isinstance(value, Tracer):
        value = np.asarray(value)[()]
    if isinstance(value, bool) or not isinstance(value, str | numbers.Real):
        raise ValueError(value)
    try:
        return Decimal(str(value).lower().replace(".inf", "inf"))  # YAML's spelling
    except InvalidOperation:
        raise ValueError(value) from None


def _float(value: Any, limits: Limits) -> Any:
    if isinstance(value, Tracer) and np.shape(value) == ():
        return value.astype(np.float32)
    number = float(_decimal(value))
    if _FLOAT32_MAX < abs(number) < math.inf:
        raise ValueError(value)
    # A NumPy scalar, unlike a Python float, is also traced by `eqx.filter_jit`.
    single = np.float32(number)
    limits.check(float(str(single)))
    return single


def _int(value: Any, limits: Limits) -> int:
    number = _decimal(value)
    if not number.is_finite() or number.copy_abs() > _INT64_MAX or number != int(number):
        raise ValueError(value)
    limits.check(int(number))
    return int(number)


def _bool(value: Any) -> bool:
    return _BOOLEANS[_choice(value, tuple(_BOOLEANS))]


def _choice(value: Any, choices: tuple[Any, ...]) -> Any:
    for choice in choices:
        if str(choice).lower() == str(value).strip().lower():
            return choice
    raise ValueError(value)


def _tuple(value: Any, parse_item: Callable[[Any], Any]) -> tuple[Any, ...]:
    if isinstance(value, str) and value.strip()[:1] + value.strip()[-1:] in ("[]", "()"):
        inside = value.strip()[1:-1].strip().removesuffix(",")
        value = [item.strip() for item in inside.split(",")] if inside else []
    if not (isinstance(value, list | tuple) or np.ndim(value) == 1):
        raise ValueError(value)
    return tuple(map(parse_item, value))


def _callable(value: Any) -> Callable[..., Any]:
    if not callable(value):
        raise ValueError(value)
    return value


def _text(value: Any) -> str:
    if not isinstance(value, str) or not value:
        raise ValueError(value)
    return value


def _none(value: Any) -> None:
    _choice(value, ("none", "null", "~"))


# Values as plain data, and as they are typed: `[64,64]`, `uniform(0,1)` and `choice(a,b)`.


def plain(value: Any) -> Any:
    """A value as data for YAML or JSON. Any other object becomes a label in angle brackets."""
    if isinstance(value, np.ndarray | jax.Array) and not isinstance(value, Tracer):
        array = np.asarray(value)
        value = list(array) if array.ndim else array[()]
    if isinstance(value, np.floating):
        return float(str(value))  # the shortest text that gives the same float32 back
    if isinstance(value, np.generic):
        return value.item()
    if type(value) in (list, tuple):
        return [plain(item) for item in value]
    if isinstance(value, dict):
        return {str(name): plain(item) for name, item in value.items()}
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if hasattr(type(value), "as_setting"):  # data that is recorded by where it came from
        return value.as_setting()
    if isinstance(value, functools.partial):
        given = [*map(show, value.args), *(f"{x}={show(y)}" for x, y in value.keywords.items())]
        return f"<{show(value.func)[1:-1]}({', '.join(given)})>"
    return f"<{getattr(value, '__name__', type(value).__name__)}>"


def without_brackets(text: str) -> str:
    """For people to read. Only a file needs to tell an object's label from a name."""
    return re.sub(r"(?<![^\s(,=])<(?=\w)|(?<=\S)>(?![^\s),])", "", text)


def show(value: Any) -> str:
    """A value as it would be typed on the command line."""
    value = plain(value)
    if isinstance(value, list):
        return f"[{','.join(map(show, value))}]"
    if value is None:
        return "null"
    return str(value).lower() if isinstance(value, bool) else str(value)


def split_commas(text: str) -> list[str]:
    """The parts between the commas that stand outside any brackets."""
    parts, depth = [""], 0
    for letter in text:
        depth += (letter in "[(") - (letter in "])")
        if letter == "," and depth == 0:
            parts.append("")
        else:
            parts[-1] += letter
    return [part.strip() for part in parts]


def is_distribution(value: Any) -> bool:
    """Whether this is text like `uniform(0,1)`, or a frozen distribution of `scipy.stats`."""
    return bool(_CALL.fullmatch(value)) if isinstance(value, str) else hasattr(value, "ppf")


def choices_of(value: Any) -> list[str] | None:
    """The entries of `choice(a,b)`."""
    call = _CALL.fullmatch(value) if isinstance(value, str) else None
    return split_commas(call[2]) if call and call[1].lower() == "choice" else None


def range_of(name: str, distribution: str) -> tuple[str, float, float]:
    """The kind and the bounds of a distribution that is no choice."""
    kind, _, arguments = distribution.strip().removesuffix(")").partition("(")
    kind = match_name("distribution", kind, ["uniform", "loguniform", "choice"])
    floor = 0 if kind == "loguniform" else -math.inf
    try:
        low, high = map(float, split_commas(arguments))
    except ValueError:
        low = high = math.nan
    if not floor < low < high < math.inf:
        sign = "positive " if floor == 0 else ""
        raise InputError(f"{name}={distribution}: needs two {sign}bounds, the lower one first.")
    return kind, low, high
