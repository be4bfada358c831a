"""The distributions that a search takes, drawn from inside a compiled program."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from eqxrl.errors import InputError
from eqxrl.settings import plain, show
from eqxrl.settings.distributions import choices_of, is_distribution, range_of

_QUANTILES = 1024


class Distribution(NamedTuple):
    """
    Attributes:
        text: What a run records. For one of `scipy.stats` it is a label in angle brackets.
        values: The bounds, or the choices.
    """

    text: str
    kind: str
    values: tuple[float, ...]

    @staticmethod
    def read(name: str, given: Any) -> "Distribution":
        if isinstance(given, str) and given.startswith("<"):
            raise InputError(
                f"{name}={given}: is the label of an object, which only Python can supply. Give "
                "the parameter a value or another distribution."
            )
        if not is_distribution(given) or not (isinstance(given, str) or hasattr(given, "dist")):
            raise InputError(
                f"{name}={show(given)}: must be a distribution, as in uniform(5,15), "
                "loguniform(0.1,10) or choice(5,10)."
            )
        if not isinstance(given, str):
            return _tabulated(name, given)
        if (choices := choices_of(given)) is None:
            kind, *values = range_of(name, given)
        else:
            kind, values = "choice", _numbers(name, given, choices)
        # One spelling, so that a run is known again however its distributions were typed.
        text = ",".join(repr(value).removesuffix(".0") for value in values)
        return Distribution(f"{kind}({text})", kind, tuple(values))

    def draw(self, key: PRNGKeyArray, shape: tuple[int, ...]) -> Float[Array, "..."]:
        if self.kind == "choice":
            return jax.random.choice(key, jnp.array(self.values, jnp.float32), shape)
        if self.kind == "uniform":
            return jax.random.uniform(key, shape, jnp.float32, *self.values)
        power = jax.random.uniform(key, shape, jnp.float32, *map(math.log, self.values))
        return jnp.clip(jnp.exp(power), *self.values)


def _tabulated(name: str, frozen: Any) -> Distribution:
    """JAX cannot call SciPy, so it chooses among evenly spaced quantiles."""
    arguments = [*map(show, frozen.args), *(f"{x}={plain(y)}" for x, y in frozen.kwds.items())]
    text = f"<{frozen.dist.name}({','.join(arguments)})>"
    quantiles = frozen.ppf((np.arange(_QUANTILES) + 0.5) / _QUANTILES)
    return Distribution(text, "choice", tuple(_numbers(name, text, quantiles)))


def _numbers(name: str, text: str, entries: Any) -> list[float]:
    try:
        numbers = [float(entry) for entry in entries]
    except ValueError:
        numbers = [math.nan]
    if not all(map(math.isfinite, numbers)):
        raise InputError(f"{name}={text}: its values must be finite numbers.")
    return numbers
