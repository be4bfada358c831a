"""Settings that have an effect only while another is on, or off."""

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any

from jax.core import Tracer

from eqxrl.errors import InputError
from eqxrl.settings.declaring import defaults_of, settings_of
from eqxrl.settings.describing import show

# Settings files of formats 1 and 2 hold these where today's hold null, even if they are idle.
FORMER_DEFAULTS = {"v_min": -100, "v_max": 100}


def idle_settings(owner: Any, values: Mapping[str, Any]) -> dict[str, str]:
    """The settings that these values leave with no effect, each with the one that does it."""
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
    return {name: value for name, value in values.items() if name not in idle}


def refuse_idle(module: Any) -> None:
    """Refuse a value, other than its default, of a setting that has no effect."""
    settings = settings_of(module)
    static = {name: getattr(module, name) for name, each in settings.items() if not each.traced}
    for name, switch in idle_settings(module, static).items():
        value, default = getattr(module, name), settings[name](settings[name].default)
        if not isinstance(value, Tracer) and value not in (
            default,
            FORMER_DEFAULTS.get(name, default),
        ):
            raise InputError(
                f"{name}={show(value)}: would have no effect with {switch}={show(static[switch])}."
            )
