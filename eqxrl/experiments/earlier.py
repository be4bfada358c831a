"""Resume a folder that was begun before one of its agent's settings existed."""

import dataclasses
from pathlib import Path
from typing import Any

from eqxrl.errors import InputError
from eqxrl.experiments.sweeps.variants import Variant
from eqxrl.settings import settings_of, show

# What agents did before they had a setting, where its default now does something else.
_FORMERLY = {"actor_obs": "all"}


def former_settings(
    folder: Path, stored: dict[str, Any], variants: list[Variant]
) -> dict[str, Any]:
    """The values that make agents behave as when `stored` was written. Any other is refused."""
    sweep = stored.get("sweep", {})
    known = set(stored).union(*([sweep] if isinstance(sweep, dict) else sweep))
    changes = {}
    for name, setting in settings_of(variants[0].agent).items():
        if name in known or setting.default is dataclasses.MISSING:
            continue
        default = setting(setting.default)
        former = _FORMERLY.get(name, default)
        for variant in variants:
            if (value := show(getattr(variant.agent, name))) not in (show(default), show(former)):
                raise InputError(
                    f"{folder} was begun before {name} was a setting, as with {name}={show(former)}"
                    f", not {value}. A run can be resumed only with its own settings."
                )
        if name in _FORMERLY:
            changes[name] = former
    return changes
