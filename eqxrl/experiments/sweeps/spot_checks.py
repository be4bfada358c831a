"""A few configs that stand for a large sweep, whose agents would take minutes to make."""

import random
from collections import defaultdict
from collections.abc import Hashable
from typing import Any

from eqxrl.experiments.sweeps.grid import Config
from eqxrl.settings import settings_of, show

_LARGE_SWEEP = 512
_FEW = 32


def spot_checks(configs: list[Config], agent: Any) -> list[Config]:
    """None for a small sweep, and two that are the same if there are such.

    A setting that is out of its range in any config is refused here.
    """
    if len(configs) <= _LARGE_SWEEP:
        return []
    settings = settings_of(agent)
    chosen = [0, len(configs) - 1, *random.Random(0).sample(range(len(configs)), _FEW)]
    converted: dict[tuple[str, Hashable], Hashable] = {}
    first_with: dict[str, list[int]] = defaultdict(list)
    first_like: dict[frozenset[Any], int] = {}
    for at, config in enumerate(configs):
        values = {}
        for name, value in config.items():
            if (given := (name, _hashable(value))) not in converted:
                converted[given] = _hashable(settings[name](value) if name in settings else value)
                first_with[name].append(at)
            values[name] = converted[given]
        if (twin := first_like.setdefault(frozenset(values.items()), at)) != at:
            return [configs[twin], config]
    # Such an axis may be a switch, on which other settings depend.
    chosen += [at for places in first_with.values() if len(places) <= _FEW for at in places]
    return [configs[at] for at in dict.fromkeys(chosen)]


def _hashable(value: Any) -> Hashable:
    if isinstance(value, int | float | str):
        return value
    text = show(value)
    return id(value) if "<" in text else text  # objects of one name may differ
