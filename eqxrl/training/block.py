"""A block is the seeds that one compiled program trains side by side."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from eqxrl.agent import AbstractAgent
from eqxrl.policy import Policy
from eqxrl.training import loop
from eqxrl.training.evaluate import evaluate
from eqxrl.training.options import RunOptions

# Seeds and float settings are arguments and not constants, so one compilation serves them all.
Seeds = Int[Array, " seed"]


class Outcome(NamedTuple):
    policy: Policy
    finite: Bool[Array, "*seed"]
    eval_return: Float[Array, "*seed"]


def _over_seeds(function: Callable[..., Any], seeds: Seeds, *batched: Any) -> Any:
    """Map `function(keys, ...)` over a block. A lone seed skips `vmap`, which would slow it."""

    def one(seed: Int[Array, ""], *args: Any) -> Any:
        return function(loop.Keys.of(jax.random.key(seed)), *args)

    if len(seeds) > 1:
        return jax.vmap(one)(seeds, *batched)
    result = one(*jax.tree.map(lambda leaf: leaf[0], (seeds, *batched)))
    return jax.tree.map(lambda leaf: jnp.asarray(leaf)[None], result)


@functools.partial(jax.jit, static_argnames="log_points")
def _start(agent: AbstractAgent, seeds: Seeds, log_points: int) -> loop.Carry:
    def start(keys: loop.Keys) -> loop.Carry:
        return loop.start(agent, loop.initial_state(agent, keys.init), keys.train, log_points)

    return _over_seeds(start, seeds)


@functools.partial(jax.jit, donate_argnames="carry")
def _advance(
    agent: AbstractAgent,
    seeds: Seeds,
    carry: loop.Carry,
    first: Int[Array, ""],
    last: Int[Array, ""],
) -> loop.Carry:
    def advance(keys: loop.Keys, carry: loop.Carry) -> loop.Carry:
        return loop.advance(agent, carry, keys.train, first, last)

    return _over_seeds(advance, seeds, carry)


@functools.partial(jax.jit, static_argnames="episodes")
def _finish(agent: AbstractAgent, seeds: Seeds, carry: loop.Carry, episodes: int) -> Outcome:
    def finish(keys: loop.Keys, state: Any) -> Outcome:
        policy = agent.policy(state)
        learned = jax.tree.leaves((policy.packed_network, policy.normalizer))
        finite = jnp.isfinite(
            jnp.concatenate([leaf.ravel() for leaf in learned] or [jnp.zeros(1)])
        ).all()
        if not episodes:
            return Outcome(policy, finite, jnp.float32(jnp.nan))
        return Outcome(policy, finite, evaluate(policy, agent.env, keys.evaluate, episodes).mean())

    return _over_seeds(finish, seeds, carry.state)


class Program(NamedTuple):
    """The three stages of a block. Each takes the agent and the seeds first."""

    start: Any
    advance: Any
    finish: Any

    @staticmethod
    def trace(agent: AbstractAgent, width: int, options: RunOptions) -> "Program":
        """Any fault in a user's env or network shows here, before anything is compiled."""
        seeds, iteration = np.zeros(width, np.int32), np.int32(0)
        start = _start.trace(agent, seeds, options.log_points)
        carry = _start.eval_shape(agent, seeds, options.log_points)
        advance = _advance.trace(agent, seeds, carry, iteration, iteration)
        return Program(start, advance, _finish.trace(agent, seeds, carry, options.eval_episodes))

    def compile(self) -> "Program":
        # One at a time: the compiler sets a short run's peak memory.
        return Program(*(stage.lower().compile() for stage in self))
