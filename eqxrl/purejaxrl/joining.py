"""Bring together those keys of purejaxql that make up one setting, wherever each was given."""

import contextlib
import logging
from collections.abc import Collection

from eqxrl.errors import InputError
from eqxrl.purejaxrl.purejaxql import HORIZONS, LACKING, SIZES, TESTS, Pairs, read_count
from eqxrl.settings import show

# What a schedule of another length than the run's is worked out from.
_SCHEDULE = {*HORIZONS, "total_timesteps", "num_envs", "num_steps", "eps_decay", "anneal_lr"}


def join_typed(in_file: Pairs, typed: Pairs, known: Collection[str]) -> tuple[Pairs, Pairs]:
    """Move into the file's pairs the typed ones that must be read along with them."""
    names = {*HORIZONS, *SIZES, *TESTS, *LACKING} - set(known)
    if _follows_a_horizon(in_file, typed, known):
        names.add("total_timesteps")
        merged = [*_without(in_file, _names(typed)), *typed]
        if _has_own_horizon(merged):
            names |= _SCHEDULE
            _refuse_axes(merged)
    elif "total_timesteps" in _names(typed) and (spans := _names(in_file) & names & {*HORIZONS}):
        logging.getLogger("eqxrl").warning(
            f"The schedules stretch with total_timesteps. To hold them, give {min(spans).upper()} "
            "too."
        )
    moved = [(key, value) for key, value in typed if _name(key) in names]
    return [*_without(in_file, _names(moved)), *moved], _without(typed, names)


def with_companions(config: Pairs, in_file: Pairs, known: Collection[str]) -> Pairs:
    """One config of a file's list, with the keys from outside the list that its own need."""
    groups = [set[str](SIZES) - set(known)]
    if _follows_a_horizon(in_file, config, known):
        groups.append(_SCHEDULE)
    needed = {name for group in groups if group & _names(config) for name in group} - _names(config)
    return [*config, *((key, value) for key, value in in_file if _name(key) in needed)]


def _follows_a_horizon(in_file: Pairs, later: Pairs, known: Collection[str]) -> bool:
    """Otherwise the schedules span the run, however long it is made."""
    if "q_lambda" not in known or set(HORIZONS) & set(known):
        return False
    return _has_own_horizon(in_file) or bool(_names(later) & set(HORIZONS))


def _has_own_horizon(pairs: Pairs) -> bool:
    values = {_name(key): value for key, value in pairs}
    horizon = next((values[name] for name in HORIZONS if name in values), None)
    with contextlib.suppress(InputError):  # a bad value is named when it is translated
        return read_count("", horizon) != read_count("", values.get("total_timesteps"))
    return horizon is not None


def _refuse_axes(pairs: Pairs) -> None:
    for key, value in pairs:
        name = _name(key.lower().removeprefix("sweep."))
        if name in _SCHEDULE and (isinstance(value, list) or "," in show(value)):
            raise InputError(
                f"{key}={show(value)}: must be one value while TOTAL_TIMESTEPS_DECAY is not the "
                "run's length. For a sweep, list whole configs under sweep in the file."
            )


def _without(pairs: Pairs, names: Collection[str]) -> Pairs:
    """These settings go whether they are fixed, an axis or in a list of configs."""
    kept = []
    for key, value in pairs:
        if key.lower() == "sweep" and isinstance(value, list):
            value = [tuple(_without(list(x), names)) if isinstance(x, tuple) else x for x in value]
        if _name(key.lower().removeprefix("sweep.")) not in names:
            kept.append((key, value))
    return kept


def _name(key: str) -> str:
    return "anneal_lr" if key.lower() == "lr_linear_decay" else key.lower()


def _names(pairs: Pairs) -> set[str]:
    return {_name(key) for key, _ in pairs}
