"""Learning rates over a run."""

import dataclasses
from collections.abc import Callable
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float

from eqxrl.blocks.learner import Learner
from eqxrl.blocks.loops import Metrics
from eqxrl.errors import InputError
from eqxrl.settings import show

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
    try:
        return agent.lr * (schedule if callable(schedule) else _MULTIPLES[schedule])(done)
    except (jax.errors.ConcretizationTypeError, jax.errors.TracerArrayConversionError) as error:
        raise InputError(
            f"lr_schedule={show(schedule)}: gets a traced number, so it must use jax.numpy, as in "
            "jnp.where for an `if`."
        ) from error


def with_adaptive_rate(learner: Learner) -> Learner:
    """The learner, ready for `adapt_rate`."""
    return dataclasses.replace(learner, rate_multiple=jnp.ones((), jnp.float32))


def adapt_rate(
    learner: Learner,
    lr: Float[ArrayLike, ""],
    metrics: Metrics,
    target_kl: Float[ArrayLike, ""] | None,
) -> tuple[Learner, Float[Array, ""]]:
    """The learner with its next rate, and that rate, which stays within [1e-5, 1e-2].

    It falls by a factor of 1.5 where the `approx_kl` of the `metrics` is above twice its target,
    which is usually 0.01, and rises by as much where that is below half of it.
    """
    assert learner.rate_multiple is not None
    kl, target = metrics["approx_kl"], 0.01 if target_kl is None else target_kl
    # Before an iteration's first update the policy has not moved, and the KL is only rounding.
    too_slow = (kl > 1e-7) & (kl < target / 2)
    factor = jnp.where(kl > 2 * target, 1 / 1.5, jnp.where(too_slow, 1.5, 1))
    rate = jnp.clip(lr * learner.rate_multiple * factor, 1e-5, 1e-2)
    return dataclasses.replace(learner, rate_multiple=jnp.float32(rate / lr)), rate
