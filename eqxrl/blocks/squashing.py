"""Continuous actions in [-1, 1]."""

import math

import distrax
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray, PyTree

from eqxrl.blocks.actions import draw_action_noise, sample_with_noise
from eqxrl.blocks.calls import Network, apply, apply_in_training
from eqxrl.blocks.memory import forward
from eqxrl.blocks.randomness import draw
from eqxrl.blocks.statistics import Statistics
from eqxrl.errors import InputError

_NODES = 16  # enough for 0.003 nats per dimension, up to a spread of 2


def _log_slope(raw: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    """`log(1 − tanh²)`, in a form that stays finite where `tanh` rounds to ±1."""
    return 2 * (math.log(2) - raw - jax.nn.softplus(-2 * raw))


def squashed_entropy(distribution: distrax.Distribution) -> Float[Array, ""]:
    """`H(x) + E[log(1 − tanh² x)]` for a normal `x`, by Gauss–Hermite quadrature."""
    base = distribution.distribution if type(distribution) is distrax.Independent else distribution
    if not isinstance(base, distrax.Normal | distrax.MultivariateNormalDiag):
        raise InputError(f"squash=true: needs a normal distribution, not a {type(base).__name__}.")
    mean, spread = base.mean(), base.stddev()
    nodes, weights = np.array(np.polynomial.hermite_e.hermegauss(_NODES), np.float32)
    log_slopes = _log_slope(jnp.ravel(mean) + nodes[:, None] * jnp.ravel(spread)).sum(axis=1)
    return distribution.entropy() + (log_slopes * (weights / weights.sum())).sum()


def sample_squashed(
    actor: Network, obs: PyTree[Array], key: PRNGKeyArray, *, training: bool = False
) -> tuple[Float[Array, "sample ..."], Float[Array, " sample"], Statistics]:
    """`tanh` of a sample from the actor for each observation, and its log-density.

    In `training`, the actor's new statistics come third, as from `apply_in_training`.
    """

    def sample(actor: Network, obs: PyTree[Array], noise: Array) -> tuple[Array, Array]:
        distribution = actor(obs)
        raw = sample_with_noise(distribution, noise)
        log_slope = _log_slope(raw)
        return jnp.tanh(raw), distribution.log_prob(raw) - log_slope.sum()

    like, _ = forward(actor, jax.tree.map(lambda leaf: leaf[0], obs), None)
    noise = draw_action_noise(like, key, (len(jax.tree.leaves(obs)[0]),))
    if not training:
        return *apply(actor, obs, noise, key=key, through=sample), {}
    (action, log_prob), statistics = apply_in_training(actor, obs, noise, key=key, through=sample)
    return action, log_prob, statistics


def with_noise(
    action: Float[Array, "*shape"],
    key: PRNGKeyArray,
    spread: Float[ArrayLike, ""],
    limit: Float[ArrayLike, ""] = math.inf,
) -> Float[Array, "*shape"]:
    """Actions plus normal noise of at most `limit`, drawn for each number, and kept in [-1, 1]."""
    noise = spread * draw(jax.random.normal, key, action.shape, action.dtype)
    return jnp.clip(action + jnp.clip(noise, jnp.negative(limit), limit), -1, 1)
