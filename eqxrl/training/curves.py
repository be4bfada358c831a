"""Reduce reports to a fixed number of log points, so that memory does not grow with a run."""

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, Shaped

from eqxrl.agent import AbstractAgent, Report
from eqxrl.blocks.rollout import Episodes
from eqxrl.errors import InputError
from eqxrl.results import INFO

Columns = dict[str, dict[str, Shaped[np.ndarray, "*batch point"]]]

_RESERVED = ("config", "seed", "step", "episodes", "eval_return")


def point_ends(iterations: int, log_points: int) -> Int[np.ndarray, " point"]:
    """The number of iterations done at each log point."""
    points = min(iterations, log_points)
    return np.arange(1, points + 1, dtype=np.int64) * iterations // points


def point_steps(agent: AbstractAgent, log_points: int) -> Int[np.ndarray, " point"]:
    return point_ends(agent.iterations, log_points) * agent.steps_per_iteration


def _episode_metrics(episodes: Episodes) -> dict[str, Array]:
    info = {INFO + name: values for name, values in sorted((episodes.info or {}).items())}
    return {"episode_return": episodes.returns, "episode_length": episodes.lengths, **info}


class Curves(eqx.Module):
    """Running means, which unlike float32 sums stay accurate over a long interval."""

    means: Float[Array, "*batch point metric"]
    counts: Int[Array, "*batch point metric"]
    names: tuple[str, ...] = eqx.field(static=True)

    @staticmethod
    def empty(points: int, report: Report) -> "Curves":
        of_episodes = _episode_metrics(report.episodes)
        if taken := [name for name in report.metrics if name in (*_RESERVED, *of_episodes)]:
            raise InputError(f"A Report cannot name a metric {taken[0]!r}: the driver uses that.")
        names = (*of_episodes, *sorted(report.metrics))
        shape = (points, len(names))
        return Curves(jnp.zeros(shape, jnp.float32), jnp.zeros(shape, jnp.int32), names)

    def add(self, point: Int[Array, ""], report: Report) -> "Curves":
        ended, of_episodes = report.episodes.ended, _episode_metrics(report.episodes)
        totals = [jnp.where(ended, each, 0).sum(dtype=jnp.float32) for each in of_episodes.values()]
        counts = [ended.sum(dtype=jnp.int32)] * len(totals)
        for name in self.names[len(totals) :]:
            values = jnp.asarray(report.metrics[name], jnp.float32)
            totals.append(jnp.nansum(values))
            counts.append(jnp.sum(~jnp.isnan(values), dtype=jnp.int32))
        total, count = jnp.stack(totals), jnp.stack(counts)

        mean, new_count = self.means[point], self.counts[point] + count
        mean += (total - count * mean) / jnp.maximum(new_count, 1)
        return Curves(
            self.means.at[point].set(mean), self.counts.at[point].set(new_count), self.names
        )

    def columns(self) -> Columns:
        """By name, so that a checkpoint still fits an agent that has gained a metric."""
        means, counts = np.array(self.means), np.array(self.counts)
        return {
            name: {"means": means[..., index], "counts": counts[..., index]}
            for index, name in enumerate(self.names)
        }

    def with_columns(self, columns: Columns) -> "Curves":
        means, counts = (
            np.stack([columns[name][part] for name in self.names], axis=-1)
            for part in ("means", "counts")
        )
        return eqx.tree_at(lambda curves: (curves.means, curves.counts), self, (means, counts))

    def metrics(self) -> dict[str, Array]:
        """A curve per metric, NaN where nothing was seen. NumPy curves give NumPy metrics."""
        xp = self.means.__array_namespace__()
        means = xp.where(self.counts > 0, self.means, xp.nan)
        curves = {name: means[..., index] for index, name in enumerate(self.names)}
        return {"episodes": self.counts[..., 0], **curves}
