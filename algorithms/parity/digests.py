"""Short hashes of lowered programs and of settings, which no rename and no comment changes."""

import functools
import hashlib
import json
import re
from typing import Any

import jax
import numpy as np

_SYMBOL = re.compile(r'@(?:"[^"]*"|[\w.$-]+)')
# JAX prints each function from a line of its own, two spaces in.
_FUNCTION = re.compile(
    rf"^  func\.func \w+ ({_SYMBOL.pattern})(.*?)^  }}$", re.MULTILINE | re.DOTALL
)
_PYTHON_NAMES = re.compile(r'jax\.(?:result|arg)_info = "(?:[^"\\]|\\.)*"')


def digest(*things: Any) -> str:
    """Of lowered programs, arrays, and whatever JSON can hold."""

    def plain(thing: Any) -> Any:
        if isinstance(thing, jax.stages.Lowered):
            return _program(thing.as_text())
        return np.asarray(thing).tolist()

    return _hash(json.dumps(things, sort_keys=True, default=plain))[:12]


def _program(stablehlo: str) -> str:
    """Each call names the hash of the function that it calls.

    That drops the functions' names. It also drops their order and whether equal ones are shared,
    which depend on what the process has traced before.
    """
    bodies = dict(_FUNCTION.findall(_PYTHON_NAMES.sub("", stablehlo)))

    @functools.cache
    def resolve(symbol: str) -> str:
        if symbol not in bodies:  # such as the target of a custom call
            return symbol
        return _hash(_SYMBOL.sub(lambda found: resolve(found[0]), bodies[symbol]))

    if "@main" not in bodies:
        raise ValueError("This version of JAX prints StableHLO in a form that is not understood.")
    return resolve("@main")


def _hash(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()
