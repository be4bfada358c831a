"""The losses of value functions: several critics at once, masses on atoms, and quantiles."""

import functools
from collections.abc import Sequence
from typing import Any

import chex
import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, ArrayLike, Float, Int, PRNGKeyArray, PyTree

from eqxrl.blocks.apply import Network, Statistics, apply, apply_in_training, module_of
from eqxrl.blocks.loops import Metrics, spare_keys
from eqxrl.blocks.replay import ReplayBatch
from eqxrl.trees import Packed


def critic_values(
    critics: Sequence[Network] | Packed,
    obs: PyTree[Array],
    action: Float[Array, "sample ..."] | None,
    key: PRNGKeyArray | None = None,
) -> list[Float[Array, "sample ..."]]:
    """Each critic's values for a batch, as `apply` gives them.

    A critic of discrete actions is given `None` for the action, and values them all.
    """
    inputs = (obs,) if action is None else (obs, action)
    return [_shaped(apply(one, *inputs, key=key), action) for one, key in _with_keys(critics, key)]


def critic_values_in_training(
    critics: Sequence[Network],
    obs: PyTree[Array],
    action: Float[Array, "sample ..."] | None,
    key: PRNGKeyArray | None,
) -> tuple[list[Float[Array, "sample ..."]], Statistics]:
    """Each critic's values as `apply_in_training` gives them, and the statistics of them all."""
    inputs, values, statistics = (obs,) if action is None else (obs, action), [], {}
    for critic, own_key in _with_keys(critics, key):
        value, own_statistics = apply_in_training(critic, *inputs, key=own_key)
        values.append(_shaped(value, action))
        statistics |= own_statistics
    return values, statistics


def lowest(values: Sequence[Float[Array, "*shape"]]) -> Float[Array, "*shape"]:
    """The lowest of the critics' values."""
    return functools.reduce(jnp.minimum, values)


def squared_errors(
    values: Sequence[Float[Array, " sample"]], batch: ReplayBatch, target: Float[Array, " sample"]
) -> tuple[Float[Array, ""], Metrics]:
    """`½·Σᵢ mean((Qᵢ − y)²)`, with the first critic's mean value as the metric `mean_q`."""
    chex.assert_equal_shape([*values, target])
    losses: Any = sum((each - target) ** 2 for each in values)
    errors = jnp.mean(jnp.abs(jnp.stack(values) - target), axis=0)
    return 0.5 * batch.mean(losses), {"mean_q": values[0].mean(), **batch.priorities(errors)}


def critic_loss(
    critics: Sequence[Network],
    batch: ReplayBatch,
    target: Float[Array, " sample"],
    key: PRNGKeyArray | None = None,
) -> tuple[Float[Array, ""], Metrics]:
    """`squared_errors` of the critics' values for the batch's continuous actions."""
    values, statistics = critic_values_in_training(critics, batch.obs, batch.action, key)
    loss, metrics = squared_errors(values, batch, target)
    return loss, metrics | statistics


def _shaped(values: Array, action: Array | None) -> Array:
    """One value may come as a scalar, or with an axis of its own."""
    return values.ravel() if action is not None and values.size == len(action) else values


def _with_keys(critics: Any, key: PRNGKeyArray | None) -> list[tuple[Any, PRNGKeyArray | None]]:
    critics = module_of(critics)
    keys = [None] * len(critics) if key is None else spare_keys(key, (len(critics),))
    return list(zip(critics, keys, strict=True))


def row_of(
    outputs: Float[Array, "sample action atom"], action: Int[Array, " sample"]
) -> Float[Array, "sample atom"]:
    """For each sample, the row of logits or quantiles that belongs to its action."""
    chosen = jax.nn.one_hot(action, outputs.shape[1], dtype=bool)
    return jnp.where(chosen[..., None], outputs, 0).sum(axis=1)


def project(
    points: Float[Array, " point"], masses: Float[Array, " point"], atoms: Float[Array, " atom"]
) -> Float[Array, " atom"]:
    """Share each point's mass between the two nearest of evenly spaced atoms, by nearness.

    Atom `j` gets `Σᵢ mᵢ·max(0, 1 − |clip(xᵢ) − zⱼ| / Δz)`, so a point on an atom gives it all.
    """
    places = (points - atoms[0]) / (atoms[-1] - atoms[0]) * (len(atoms) - 1)
    distances = jnp.abs(jnp.clip(places, 0, len(atoms) - 1)[:, None] - jnp.arange(len(atoms)))
    return (masses[:, None] * jnp.maximum(1 - distances, 0)).sum(axis=0)


def categorical_loss(
    logits: Float[Array, "sample atom"],
    next_logits: Float[Array, "sample atom"],
    batch: ReplayBatch,
    v_min: Float[ArrayLike, ""],
    v_max: Float[ArrayLike, ""],
) -> tuple[Float[Array, " sample"], Metrics]:
    """Each sample's cross-entropy with `r + γ·Z(s′, a′)`, projected on the atoms.

    Among the metrics are the shares of the target's mass that lay beyond each end of the support.
    """
    atoms = jnp.linspace(v_min, v_max, logits.shape[1])
    points, masses = (
        batch.targets(jnp.broadcast_to(atoms, logits.shape)),
        jax.nn.softmax(next_logits),
    )
    target = jax.vmap(project, (0, 0, None))(points, masses, atoms)
    margin = 1e-4 * (atoms[-1] - atoms[0])  # for rounding
    return optax.softmax_cross_entropy(logits, target), {
        "mean_q": (jax.nn.softmax(logits) * atoms).sum(axis=1).mean(),
        "below_v_min": jnp.where(points < v_min - margin, masses, 0).sum(axis=1).mean(),
        "above_v_max": jnp.where(points > v_max + margin, masses, 0).sum(axis=1).mean(),
    }


def midpoints(count: int) -> Float[Array, " quantile"]:
    """`τᵢ = (i + ½) / N`"""
    return (jnp.arange(count, dtype=jnp.float32) + 0.5) / count


def quantile_huber_loss(
    quantiles: Float[Array, " quantile"],
    fractions: Float[Array, " quantile"],
    targets: Float[Array, " target"],
) -> Float[Array, ""]:
    """`Σᵢ meanⱼ |τᵢ − [u < 0]|·Huber(u)`, where `u = targetⱼ − quantileᵢ` (Dabney et al. 2018)."""
    chex.assert_equal_shape([quantiles, fractions])
    errors = targets - quantiles[:, None]
    weights = jnp.abs(fractions[:, None] - (errors < 0))
    return (weights * optax.huber_loss(errors)).mean(axis=1).sum()
