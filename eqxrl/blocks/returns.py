"""Learning targets."""

import chex
import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float

from eqxrl.blocks.minibatches import valid_mean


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
    variance, left = (
        valid_mean((x - valid_mean(x, invalid)) ** 2, invalid)
        for x in (target, target - prediction)
    )
    return jnp.where(variance > 0, 1 - left / jnp.where(variance > 0, variance, 1), jnp.nan)
