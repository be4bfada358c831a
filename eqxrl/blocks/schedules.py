"""Learning rates over a run."""

from collections.abc import Callable
from typing import Any, Literal

import jax.numpy as jnp
from jaxtyping import ArrayLike, Float

Schedule = Literal["constant", "linear", "cosine"] | Callable | None
"""A name, or a function from the share of training done to a multiple of `lr`."""

_MULTIPLES = {
    "linear": lambda done: 1 - done,
    "cosine": lambda done: (1 + jnp.cos(jnp.pi * done)) / 2,
}


def schedule_of(agent: Any) -> Schedule:
    """Its `lr_schedule`, or where that is `None`, what its `anneal_lr` comes to."""
    annealed = "linear" if getattr(agent, "anneal_lr", False) else "constant"
    return getattr(agent, "lr_schedule", None) or annealed


def learning_rate(agent: Any, done: Float[ArrayLike, ""]) -> Float[ArrayLike, ""]:
    """An agent's `lr` by its schedule, once this share of its training is `done`."""
    schedule: Any = schedule_of(agent)
    if schedule == "constant":
        return agent.lr
    return agent.lr * (schedule if callable(schedule) else _MULTIPLES[schedule])(done)
