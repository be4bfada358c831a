"""Learning targets, and the values of a rollout that they are computed from."""

import functools
from typing import Any, NamedTuple

import chex
import distrax
import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float, PyTree

from eqxrl.blocks.actions import mask_distribution, squashed_entropy
from eqxrl.blocks.apply import Network, apply, forward
from eqxrl.blocks.collectives import device_count
from eqxrl.blocks.loops import when
from eqxrl.blocks.minibatches import moments_over_devices, valid_mean
from eqxrl.blocks.rollout import Transition
from eqxrl.envs.spaces import Space


def td_target(
    reward: Float[Array, "*batch"],
    next_value: Float[Array, "*batch"],
    terminal: Bool[Array, "*batch"],
    gamma: Float[ArrayLike, "..."],
) -> Float[Array, "*batch"]:
    """`r + γ·V(s′)`, or `r` alone where `s′` is terminal."""
    chex.assert_equal_shape([reward, next_value, terminal])
    return reward + gamma * jnp.where(terminal, 0.0, next_value)


def gae(
    reward: Float[Array, "step *env"],
    value: Float[Array, "step *env"],
    next_value: Float[Array, "step *env"],
    *,
    terminal: Bool[Array, "step *env"],
    ended: Bool[Array, "step *env"],
    gamma: Float[ArrayLike, ""],
    trace_lambda: Float[ArrayLike, ""],
    invalid: Bool[ArrayLike, "..."] = False,
    unroll: bool = False,
) -> Float[Array, "step *env"]:
    """Generalised advantage estimates (Schulman et al. 2016).

    `A_t = δ_t + γλ·A_{t+1}` within an episode, where `δ_t = r_t + γ·V(s′_t) − V(s_t)`.
    `terminal` stops the bootstrap; `ended`, which covers truncation too, stops the trace. An
    `invalid` step has no `δ`, so the one before it bootstraps as if the episode had been cut there.

    `unroll` writes the sums out with no loop, which would cut a GPU's graph. That pays in a loss.
    """
    chex.assert_equal_shape([reward, value, next_value, terminal, ended])
    errors = jnp.where(invalid, 0, td_target(reward, next_value, terminal, gamma) - value)
    decays = jnp.where(ended, 0.0, gamma * trace_lambda).astype(errors.dtype)
    return discounted_sums(errors, decays, unroll)


def discounted_sums(
    terms: Float[Array, "step *env"], decays: Float[Array, "step *env"], unroll: bool = False
) -> Float[Array, "step *env"]:
    """`S_t = x_t + d_t·S_{t+1}`. Each pass doubles the steps summed, so 128 steps take 7."""
    length = len(terms)

    def double(sums_and_decays: Array, span: Array) -> tuple[Array, None]:
        sums, decays = sums_and_decays
        later = sums_and_decays.at[:, jnp.arange(length) + span].get(mode="fill", fill_value=0)
        return jnp.stack([sums + decays * later[0], decays * later[1]]), None

    spans = 2 ** jnp.arange((length - 1).bit_length())
    return jax.lax.scan(double, jnp.stack([terms, decays]), spans, unroll=unroll)[0][0]


def lambda_returns(
    reward: Float[Array, "step *env"],
    next_value: Float[Array, "step *env"],
    *,
    terminal: Bool[Array, "step *env"],
    ended: Bool[Array, "step *env"],
    gamma: Float[ArrayLike, ""],
    trace_lambda: Float[ArrayLike, ""],
    invalid: Bool[ArrayLike, "..."] = False,
    unroll: bool = False,
) -> Float[Array, "step *env"]:
    """`G_t = r_t + γ·((1 − λ)·V(s′_t) + λ·G_{t+1})`, and one step at an episode's or rollout's end.

    That is a value plus its advantage. The first value of an episode cancels, so 0 will do.
    """
    value = jnp.roll(jnp.where(ended, 0.0, next_value), 1, axis=0).at[0].set(0)
    ends = {"terminal": terminal, "ended": ended, "invalid": invalid}
    return value + gae(
        reward, value, next_value, **ends, gamma=gamma, trace_lambda=trace_lambda, unroll=unroll
    )


def explained_variance(
    prediction: Float[Array, "*batch"],
    target: Float[Array, "*batch"],
    invalid: Bool[ArrayLike, "..."] = False,
) -> Float[Array, ""]:
    """`1 − Var(target − prediction) / Var(target)`, or NaN for a constant target."""
    chex.assert_equal_shape([prediction, target])
    both = (target, target - prediction)
    if device_count() > 1:
        valid = jnp.broadcast_to(jnp.logical_not(invalid), target.shape)
        moments = jax.vmap(moments_over_devices, (0, None))
        _, (variance, left) = moments(jnp.where(valid, jnp.stack(both), 0), 1.0 * valid)
    else:
        variance, left = (valid_mean((x - valid_mean(x, invalid)) ** 2, invalid) for x in both)
    return jnp.where(variance > 0, 1 - left / jnp.where(variance > 0, variance, 1), jnp.nan)


class Judged(NamedTuple):
    """Transitions, with their log-probabilities and values by the network that acted."""

    transition: Transition
    log_prob: Float[Array, "*sample"]
    value: Float[Array, "*sample"]
    final_value: Float[Array, "*sample"]
    """That of the final observation. It counts only where an episode was truncated."""


def read_output(
    space: PyTree[Space],
    output: tuple[distrax.Distribution, Array],
    obs: PyTree[Array],
    action: PyTree[Array],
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
    network: Network, space: PyTree[Space], batch: Transition, *, final_values: bool = True
) -> Judged:
    """Compute the log-probabilities and values of a flat batch with an actor-critic.

    Final observations are valued only if an episode in the batch was truncated.
    """
    read = functools.partial(read_output, space)

    def evaluate(
        network: Network, obs: PyTree[Array], memory: PyTree[Array], action: PyTree[Array]
    ) -> Any:
        output, memory = forward(network, obs, memory)
        return *read(output, obs, action), memory

    inputs = (batch.obs, batch.memory, batch.action)
    log_prob, _, value, memory = apply(network, *inputs, through=evaluate)
    final_value = jnp.zeros_like(value)
    if final_values:  # from the memory as it is before any reset
        final_value = when(
            batch.truncated.any(),
            lambda _: state_values(network, batch.next_obs, memory),
            final_value,
        )
    return Judged(batch, log_prob, value, final_value)
