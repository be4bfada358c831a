"""Sample settings from distributions, evenly, with a Sobol sequence."""

import math
from collections.abc import Callable, Collection
from typing import Any

import numpy as np
import scipy

from eqxrl.settings.distributions import choices_of, range_of

Quantile = Callable[[float], Any]

_DIGITS = 5  # so that a table shows the very value that was trained


def sample(
    distributions: dict[str, Any], trials: int, seed: int, whole: Collection[str]
) -> list[dict[str, Any]]:
    """Up to `trials` different configs. The settings named in `whole` are rounded to integers."""
    names = sorted(distributions)  # the order of typing changes no sample
    quantiles = {name: _quantile(name, distributions[name]) for name in names}
    sequence = scipy.stats.qmc.Sobol(len(names), rng=np.random.default_rng(seed))
    configs = {}
    for point in sequence.random_base2(math.ceil(math.log2(trials)))[:trials]:
        shares = dict(zip(names, point, strict=True))
        config = {x: tidy(quantiles[x](shares[x]), x in whole) for x in distributions}
        configs[tuple(config.values())] = config
    return list(configs.values())


def tidy(value: Any, whole: bool) -> Any:
    if isinstance(value, str) or not math.isfinite(value):
        return value
    return round(float(value)) if whole else float(f"{value:.{_DIGITS}g}")


def _quantile(name: str, distribution: Any) -> Quantile:
    if not isinstance(distribution, str):
        return distribution.ppf
    if choices := choices_of(distribution):
        return lambda share: choices[int(share * len(choices))]
    kind, low, high = range_of(name, distribution)
    if kind == "loguniform":
        return scipy.stats.loguniform(low, high).ppf
    return scipy.stats.uniform(low, high - low).ppf
