"""Values as plain data, and as they would be typed."""

import functools
from typing import Any

import jax
import numpy as np
from jax.core import Tracer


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
    if isinstance(value, functools.partial):
        given = [*map(show, value.args), *(f"{x}={show(y)}" for x, y in value.keywords.items())]
        return f"<{show(value.func)[1:-1]}({', '.join(given)})>"
    return f"<{getattr(value, '__name__', type(value).__name__)}>"


def show(value: Any) -> str:
    """A value as it would be typed on the command line."""
    value = plain(value)
    if isinstance(value, list):
        return f"[{','.join(map(show, value))}]"
    if value is None:
        return "null"
    return str(value).lower() if isinstance(value, bool) else str(value)
