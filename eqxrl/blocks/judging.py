"""What an actor-critic, `obs -> (distribution, value)`, makes of the steps that it took."""

import functools
from typing import Any, NamedTuple

import distrax
import jax.numpy as jnp
from jaxtyping import Array, Float, PyTree, Shaped

from eqxrl.blocks.actions import mask_distribution
from eqxrl.blocks.calls import Network, apply
from eqxrl.blocks.loops import when
from eqxrl.blocks.memory import forward
from eqxrl.blocks.squashing import squashed_entropy
from eqxrl.blocks.transitions import Transition
from eqxrl.envs.spaces import Space


class Judged(NamedTuple):
    """Transitions, with what the network that acted makes of them in place of `next_obs`."""

    transition: Transition
    log_prob: Float[Array, "*sample"]
    value: Float[Array, "*sample"]
    final_value: Float[Array, "*sample"]
    """That of the final observation. It counts only where an episode was truncated."""


def read_output(
    space: Space,
    output: tuple[distrax.Distribution, Array],
    obs: PyTree[Array],
    action: Shaped[Array, "..."],
    *,
    squash: bool = False,
) -> tuple[Any, Any, Float[Array, ""]]:
    """The action's log-probability, the entropy and the value in one output of the network.

    With `squash`, the entropy is that after `tanh`. The action and its log-probability are still
    those before it, since the slope of `tanh` would cancel in a ratio.
    """
    distribution = mask_distribution(output[0], obs, space)
    log_prob = distribution.log_prob(action)
    entropy = squashed_entropy(distribution) if squash else distribution.entropy()
    return log_prob, entropy, output[1].reshape(())


def state_values(
    network: Network, obs: PyTree[Array], memory: PyTree[Array]
) -> Float[Array, " sample"]:
    """The value of each observation, given what the network remembered before it."""

    def value(network: Network, obs: PyTree[Array], memory: PyTree[Array]) -> Float[Array, ""]:
        (_, value), _ = forward(network, obs, memory)
        return value.reshape(())

    return apply(network, obs, memory, through=value)


def judge(
    network: Network, space: Space, batch: Transition, *, final_values: bool = True
) -> Judged:
    """Judge a flat batch. Final observations are valued only if an episode in it was truncated."""
    read = functools.partial(read_output, space)

    def judge_one(
        network: Network, obs: PyTree[Array], memory: PyTree[Array], action: Array
    ) -> Any:
        output, memory = forward(network, obs, memory)
        return *read(output, obs, action), memory

    inputs = (batch.obs, batch.memory, batch.action)
    log_prob, _, value, memory = apply(network, *inputs, through=judge_one)
    final_value = jnp.zeros_like(value)
    if final_values:  # from the memory as it is before any reset
        final_value = when(
            batch.truncated.any(),
            lambda _: state_values(network, batch.next_obs, memory),
            final_value,
        )
    return Judged(batch._replace(next_obs=None), log_prob, value, final_value)
