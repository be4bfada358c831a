"""Hold the settings of a request against those that a run folder records."""

import itertools
from collections.abc import Iterator
from typing import Any

from eqxrl.settings import show

LENGTH = "total_timesteps"

Difference = tuple[str, Any, Any]
"""A setting's name, its stored value, and its value now."""


def first_difference(
    stored: dict[str, Any], settings: dict[str, Any], unrecorded: dict[str, Any]
) -> Difference | None:
    """A setting or env parameter that was added later is not in `stored`, and is left out.

    `unrecorded` has the env parameters that `settings` leaves out, and an earlier format did not.
    """
    for name, then, now in _pairs(stored, settings):
        if (name, then, now) == ("actor_obs", None, "all"):  # a record has null if none was hidden
            continue
        if show(then) not in (show(now), show(unrecorded.get(name, now))):
            return name, then, now
    return None


def is_same_sweep(one: Any, other: Any) -> bool:
    """Whether two records give the same configs in the same order, however they spell them."""
    return _configs(one) == _configs(other)


def _pairs(stored: dict[str, Any], settings: dict[str, Any]) -> Iterator[Difference]:
    then, now = stored.get("sweep"), settings.get("sweep")
    if not is_same_sweep(then, now):
        if isinstance(then, dict) and isinstance(now, dict) and list(then) == list(now):
            yield from ((f"sweep.{axis}", then[axis], now[axis]) for axis in then)
        yield "sweep", then, now
    for name in ("eval_env", *stored):
        then, now = stored.get(name), settings.get(name)
        if name == "sweep":
            continue
        if isinstance(then, dict) and isinstance(now, dict):
            yield from ((f"{name}.{key}", then[key], now.get(key)) for key in then)
        else:
            yield name, then, now


def _configs(sweep: Any) -> list[dict[str, str]]:
    return [{name: show(value) for name, value in config.items()} for config in configs_of(sweep)]


def configs_of(sweep: Any) -> list[dict[str, Any]]:
    """Of a recorded sweep, which is a grid's axes, a list of configs, or nothing."""
    if not isinstance(sweep, dict):
        return sweep or []
    return [dict(zip(sweep, values, strict=True)) for values in itertools.product(*sweep.values())]


def without_length(settings: dict[str, Any]) -> dict[str, Any]:
    """All that an extension must keep."""

    def without(values: dict[str, Any]) -> dict[str, Any]:
        return {name: value for name, value in values.items() if name != LENGTH}

    configs = configs_of(settings.get("sweep"))
    if any(LENGTH in config for config in configs):
        settings = settings | {"sweep": list(map(without, configs))}
    return without(settings)
