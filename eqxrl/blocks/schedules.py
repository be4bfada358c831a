"""Learning rates, and other schedules, as functions of the iteration."""

import math
from collections.abc import Callable
from typing import Any, Literal

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, Int, Integer, UInt

from eqxrl.blocks.collectives import device_count
from eqxrl.errors import InputError
from eqxrl.settings import INT32_MAX, show

Schedule = Literal["constant", "linear", "cosine"] | Callable | None
"""A name, or a function from the share of training done to a multiple of `lr`."""

_MULTIPLES = {
    "linear": lambda progress: 1 - progress,
    "cosine": lambda progress: (1 + jnp.cos(jnp.pi * progress)) / 2,
}


def schedule_of(agent: Any) -> Schedule:
    """Its `lr_schedule`, or where that is `None`, what its `anneal_lr` comes to."""
    annealed = "linear" if getattr(agent, "anneal_lr", False) else "constant"
    return getattr(agent, "lr_schedule", None) or annealed


def learning_rate(agent: Any, progress: Float[ArrayLike, ""]) -> Float[ArrayLike, ""]:
    """An agent's `lr` by its schedule, at this `progress` from 0 to 1."""
    schedule: Any = schedule_of(agent)
    if schedule == "constant":
        return agent.lr
    try:
        return agent.lr * (schedule if callable(schedule) else _MULTIPLES[schedule])(progress)
    except (jax.errors.ConcretizationTypeError, jax.errors.TracerArrayConversionError) as error:
        raise InputError(
            f"lr_schedule={show(schedule)}: gets a traced number, so it must use jax.numpy, as in "
            "jnp.where for an `if`."
        ) from error


class Clock(eqx.Module):
    """The time at each of the `num_steps` vector steps of one iteration.

    A run may pass 2³¹ env steps, so no method forms that count as an integer.
    """

    iteration: Int[Array, ""]
    num_steps: int = eqx.field(static=True)
    num_envs: int = eqx.field(static=True)

    @property
    def total_envs(self) -> int:
        """The env steps of one vector step, on all of the run's devices."""
        return self.num_envs * device_count()

    @property
    def iteration_steps(self) -> int:
        """The env steps of one iteration, on all of the run's devices."""
        return self.num_steps * self.total_envs

    def env_steps(self) -> Float[Array, " step"]:
        """The env steps taken before each vector step, to float32 precision."""
        first = self.iteration.astype(jnp.float32) * self.num_steps
        return (first + jnp.arange(self.num_steps, dtype=jnp.float32)) * self.total_envs

    def events(self, every: int, after: int = 0) -> Int[Array, " step"]:
        """How many multiples of `every` above `after` each vector step takes the count past.

        Testing the count with a modulo would miss events where `num_envs` does not divide `every`.
        """
        span = self.iteration_steps
        whole, rest = divmod(after, span)
        whole = min(whole, INT32_MAX)
        waiting = jnp.where(
            self.iteration < whole, span, jnp.where(self.iteration == whole, rest, 0)
        )
        offsets = jnp.maximum(jnp.arange(self.num_steps + 1) * self.total_envs, waiting)
        phases = _product_modulo(self.iteration, span, every) + offsets.astype(jnp.uint32)
        return jnp.diff(phases // every).astype(jnp.int32)

    def most_events(self, every: int) -> int:
        """The most that `events` can give for one vector step."""
        return math.ceil(self.total_envs / every)

    def count_modulo(self, every: int, period: int) -> Int[Array, " step"]:
        """The multiples of `every` that the env steps passed before each step, modulo `period`."""
        cycle = every * period
        first = _product_modulo(self.iteration, self.iteration_steps, cycle)
        offsets = jnp.arange(self.num_steps, dtype=jnp.uint32) * self.total_envs
        return ((first + offsets) % cycle // every).astype(jnp.int32)


def _product_modulo(x: Integer[Array, ""], factor: int, modulus: int) -> UInt[Array, ""]:
    """`x · factor % modulus` by long multiplication, in digits small enough for 32 bits."""
    x = x.astype(jnp.uint32) % modulus
    base = 2**32 // (modulus + 1)
    high, low = divmod(factor % modulus, base)
    product = x * jnp.uint32(low) % modulus
    if high:
        product += _product_modulo(x, high, modulus) * jnp.uint32(base) % modulus
    return product % modulus
