"""Sample settings from distributions, evenly, with a Sobol sequence."""

import math
import re
from collections.abc import Callable, Collection
from typing import Any

import numpy as np
import scipy

from eqxrl.errors import InputError, match_name
from eqxrl.settings.converting import split_commas

Quantile = Callable[[float], Any]

_CALL = re.compile(r"\s*([A-Za-z_]\w*)\((.*)\)\s*", re.DOTALL)
_DIGITS = 5  # so that a table shows the very value that was trained


def is_distribution(value: Any) -> bool:
    """Whether this is text like `uniform(0,1)`, or a frozen distribution of `scipy.stats`."""
    return bool(_CALL.fullmatch(value)) if isinstance(value, str) else hasattr(value, "ppf")


def choices_of(value: Any) -> list[str] | None:
    """The entries of `choice(a,b)`."""
    call = _CALL.fullmatch(value) if isinstance(value, str) else None
    return split_commas(call[2]) if call and call[1].lower() == "choice" else None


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
    if kind == "loguniform":
        return scipy.stats.loguniform(low, high).ppf
    return scipy.stats.uniform(low, high - low).ppf
