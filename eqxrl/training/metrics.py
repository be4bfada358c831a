"""Reduce reports to a fixed number of log points, so that memory does not grow with a run."""

import math
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, Shaped

from eqxrl.agent import AbstractAgent, Report
from eqxrl.blocks.collectives import sum_over_devices
from eqxrl.errors import InputError
from eqxrl.results import INFO, INVALID
from eqxrl.settings import setting

Columns = dict[str, dict[str, Shaped[np.ndarray, "*batch point"]]]

_WRAP = 2**31
_RESERVED = ("config", "seed", "step", "episodes", "eval_return")


def log_points_setting() -> int:
    """The field that `train` and `run` share."""
    return setting(
        200, "Maximum number of points on each learning curve.", at_least=1, at_most=1_000_000
    )


def point_ends(iterations: int, log_points: int) -> Int[np.ndarray, " point"]:
    """The number of iterations done at each log point."""
    points = min(iterations, log_points)
    return np.arange(1, points + 1, dtype=np.int64) * iterations // points


def point_steps(agent: AbstractAgent, log_points: int) -> Int[np.ndarray, " point"]:
    """The number of env steps taken at each log point."""
    return point_ends(agent.iterations, log_points) * agent.steps_per_iteration


class Curves(eqx.Module):
    """Running means, which unlike float32 sums stay accurate over a long interval.

    Attributes:
        counts: How many values each mean is over, modulo 2³¹.
        wraps: How often that count has passed 2³¹, or `None` in a run too short for that.
    """

    means: Float[Array, "*batch point metric"]
    counts: Int[Array, "*batch point metric"]
    wraps: Int[Array, "*batch point metric"] | None
    names: tuple[str, ...] = eqx.field(static=True)

    @staticmethod
    def empty(iterations: int, log_points: int, report: Report) -> "Curves":
        """`report` holds only shapes."""
        names: list[str] = []
        jax.eval_shape(lambda report: names.extend(_samples(report)), report)
        points = min(iterations, log_points)
        widest = max(leaf.size for leaf in jax.tree.leaves(report))
        counts = jnp.zeros((points, len(names)), jnp.int32)
        wraps = jnp.zeros_like(counts) if math.ceil(iterations / points) * widest >= _WRAP else None
        return Curves(jnp.zeros(counts.shape, jnp.float32), counts, wraps, tuple(names))

    def add(self, point: Int[Array, ""], report: Report) -> "Curves":
        samples = _samples(report).values()
        total = jnp.stack([jnp.where(kept, x, 0).sum(dtype=jnp.float32) for x, kept in samples])
        count = jnp.stack([kept.sum(dtype=jnp.int32) for _, kept in samples])
        total, count = sum_over_devices((total, count))

        wraps, new_count = self.wraps, self.counts[point] + count
        all_seen = new_count.astype(jnp.float32)
        if wraps is not None:  # a count that wraps turns negative
            wraps, new_count = wraps.at[point].add(new_count < 0), new_count & (_WRAP - 1)
            all_seen = wraps[point] * jnp.float32(_WRAP) + new_count
        mean = self.means[point]
        mean += (total - count * mean) / jnp.maximum(all_seen, 1)
        means, counts = self.means.at[point].set(mean), self.counts.at[point].set(new_count)
        return Curves(means, counts, wraps, self.names)

    def columns(self) -> Columns:
        """By name, so that a checkpoint still fits an agent that has gained a metric."""
        curves = jax.tree.map(np.array, self)
        counts = curves._whole_counts()
        return {
            name: {"means": curves.means[..., index], "counts": counts[..., index]}
            for index, name in enumerate(self.names)
        }

    def with_columns(self, columns: Columns) -> "Curves":
        means, counts = (
            np.stack([columns[name][part] for name in self.names], axis=-1)
            for part in ("means", "counts")
        )
        wraps, counts = (x.astype(np.int32) for x in np.divmod(counts.astype(np.int64), _WRAP))
        parts: Any = (means, counts, None if self.wraps is None else wraps, self.names)
        return Curves(*parts)

    def metrics(self) -> dict[str, Array]:
        """A curve per metric, NaN where nothing was seen. NumPy curves give NumPy metrics."""
        xp, counts = self.means.__array_namespace__(), self._whole_counts()
        means = xp.where(counts > 0, self.means, xp.nan)
        curves = {name: means[..., index] for index, name in enumerate(self.names)}
        return {
            "episodes": counts[..., 0],
            **curves,
            INVALID: counts[..., self.names.index(INVALID)],
        }

    def _whole_counts(self) -> Any:
        """Exact on the host. JAX has no 64-bit integers, so there such large counts are floats."""
        if isinstance(self.counts, np.ndarray):
            return self.counts + np.int64(_WRAP) * (0 if self.wraps is None else self.wraps)
        return self.counts if self.wraps is None else self.counts + self.wraps * jnp.float32(_WRAP)


def metrics_of(columns: Columns) -> dict[str, Shaped[np.ndarray, "*batch point"]]:
    """The curves that a checkpoint's columns stand for."""
    counts = columns["episode_return"]["counts"].astype(np.int64)
    means = {x: np.where(each["counts"] > 0, each["means"], np.nan) for x, each in columns.items()}
    invalid = columns[INVALID]["counts"] if INVALID in columns else np.zeros_like(counts)
    return {"episodes": counts, **means, INVALID: invalid.astype(np.int64)}


def _samples(report: Report) -> dict[str, tuple[Array, Bool[Array, "..."]]]:
    """For each curve, its values in this report and which of them count."""
    ended, returns, lengths, info, invalid = report.episodes
    samples = {"episode_return": (returns, ended), "episode_length": (lengths, ended)}
    for name, values in sorted((info or {}).items()):
        samples[INFO + name] = (values, ended & ~invalid & ~jnp.isnan(values))
    samples[INVALID] = (jnp.zeros_like(invalid), invalid)  # only its count is of interest
    for name in sorted(report.metrics):
        if name in (*_RESERVED, *samples) and name != INVALID:
            raise InputError(f"A Report cannot name a metric {name!r}: eqxrl reserves that name.")
        values = jnp.asarray(report.metrics[name], jnp.float32)
        samples[f"agent/{name}" if name == INVALID else name] = (values, ~jnp.isnan(values))
    return samples
