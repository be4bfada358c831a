"""Distributions of returns, as masses on fixed atoms or as quantiles."""

from collections.abc import Mapping
from typing import Any

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.core import Tracer
from jaxtyping import Array, ArrayLike, Float, Int

from eqxrl.blocks.loops import Metrics
from eqxrl.blocks.transitions import ReplayBatch
from eqxrl.errors import InputError
from eqxrl.settings import show

# Small, since an agent learns to avoid an action whose best returns are cut off.
_MOST_CUT = 0.005


def action_scores(output: Any, categorical: bool = False) -> Float[Array, " action"]:
    """What ranks the actions as their Q-values do, from a network's output for one observation.

    That is Q-values, or a row for each action: of quantiles, or if `categorical` of the logits of
    evenly spaced atoms. Their support changes no rank, so it need not be known.
    """
    output = output[0] if isinstance(output, tuple) else output
    if output.ndim == 1:
        return output
    if categorical:
        return (jax.nn.softmax(output) * jnp.arange(output.shape[1], dtype=output.dtype)).sum(
            axis=1
        )
    return output.mean(axis=1)


def row_of(
    outputs: Float[Array, "sample action atom"], action: Int[Array, " sample"]
) -> Float[Array, "sample atom"]:
    """The row of each sample's action."""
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


def check_support(v_min: Float[ArrayLike, ""], v_max: Float[ArrayLike, ""]) -> None:
    if isinstance(v_min, Tracer) or isinstance(v_max, Tracer):
        return
    if np.asarray(v_min) >= np.asarray(v_max):
        raise InputError(f"v_min={show(v_min)}: must be below v_max={show(v_max)}.")


def support_warnings(
    metrics: Mapping[str, Any],
    v_min: Float[ArrayLike, ""] | None,
    v_max: Float[ArrayLike, ""] | None,
) -> list[str]:
    """A sentence for each given end at which much of the targets' mass was still cut."""
    lines = []
    for side, name, end in (("below", "v_min", v_min), ("above", "v_max", v_max)):
        shares = np.asarray(metrics.get(f"{side}_{name}", []))
        late = shares[len(shares) * 3 // 4 :]
        if end is not None and np.isfinite(late).any() and (share := np.nanmean(late)) > _MOST_CUT:
            lines.append(
                f"Late in training, {share:.1%} of the targets' mass lay {side} "
                f"{name}={show(end)}, so values are cut off. Move {name}, or lower reward_scale."
            )
    return lines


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
