"""Notice an NVIDIA card that JAX cannot use, and say how to mend that."""

import os
import re
import subprocess
import sys
from typing import NamedTuple

import jax

_QUERY = ["nvidia-smi", "--query-gpu=name,driver_version,compute_cap", "--format=csv,noheader"]
_PATIENCE_SECONDS = 3
# Each extra, with the oldest driver and compute capability that JAX supports in it.
_EXTRAS = {"cuda": (580, 7.5), "cuda12": (525, 5.2)}


class _Card(NamedTuple):
    name: str
    driver: int
    capability: float


def unused_card() -> str | None:
    """Words for the user, if JAX has fallen back to the CPU beside a card."""
    if jax.default_backend() != "cpu" or _chose_the_cpu() or not (card := _first_card()):
        return None
    return (
        f"JAX cannot use this machine's {card.name}, so this trains on the CPU. {_remedy(card)}\n"
        "JAX_PLATFORMS=cuda shows JAX's own reason, and JAX_PLATFORMS=cpu drops this notice."
    )


def _chose_the_cpu() -> bool:
    platforms = jax.config.values["jax_platforms"] or jax.config.values["jax_platform_name"]
    hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1", "NoDevFiles")
    return bool(platforms) or hidden


def _first_card() -> _Card | None:
    """The driver's own tool sees a card under WSL too, and heeds a job's limits."""
    try:
        answer = subprocess.run(_QUERY, capture_output=True, text=True, timeout=_PATIENCE_SECONDS)
    except (OSError, subprocess.TimeoutExpired):
        return None
    found = re.match(r"(.+), (\d+)[\d.]*, (\d+\.\d+)", answer.stdout)
    return _Card(found[1], int(found[2]), float(found[3])) if found else None


def _remedy(card: _Card) -> str:
    if sys.platform == "win32":
        return "On Windows, JAX uses a card only under WSL 2."
    for extra, (driver, capability) in _EXTRAS.items():
        if card.driver >= driver and card.capability >= capability:
            return f'In eqxrl\'s folder, run: pip install ".[{extra}]"'
    driver, capability = _EXTRAS["cuda12"]
    return (
        f"JAX needs driver {driver} and compute capability {capability} or later, and it has "
        f"{card.driver} and {card.capability}."
    )
