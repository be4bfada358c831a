"""Running moments, and the observation and reward scaling built on them."""

from typing import Any

import chex
import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float, PyTree, Shaped

from eqxrl.blocks.loops import scan
from eqxrl.envs.spaces import Box, Space, spaces_by_path


class RunningMoments(eqx.Module):
    """The mean and variance of all samples so far."""

    mean: Float[Array, "..."]
    variance: Float[Array, "..."]
    count: Float[Array, "..."]

    @staticmethod
    def init(shape: tuple[int, ...] = ()) -> "RunningMoments":
        """A standard normal prior that weighs as much as a ten-thousandth of a sample."""
        zeros = jnp.zeros(shape, jnp.float32)
        return RunningMoments(zeros, zeros + 1, jnp.float32(1e-4))

    def update(
        self, batch: Shaped[Array, "sample ..."], where: Bool[Array, " sample"] | None = None
    ) -> "RunningMoments":
        """Merge in a batch, by the pairwise rule of Chan, Golub and LeVeque."""
        chex.assert_shape(batch, (None, *self.mean.shape))
        batch = batch.astype(jnp.float32)
        if where is None:
            size, mean, variance = len(batch), batch.mean(axis=0), batch.var(axis=0)
        else:
            size, kept = where.sum(dtype=jnp.float32), where.reshape(-1, *[1] * self.mean.ndim)
            mean = jnp.where(kept, batch, 0).sum(axis=0) / jnp.maximum(size, 1)
            variance = jnp.where(kept, (batch - mean) ** 2, 0).sum(axis=0) / jnp.maximum(size, 1)
        count = self.count + size
        # Each share has its own quotient: one minus the other would round the prior's away.
        old_share, new_share = self.count / count, size / count
        shift = mean - self.mean
        spread = variance + old_share * shift**2
        return RunningMoments(
            self.mean + new_share * shift,
            self.variance + new_share * (spread - self.variance),
            count,
        )

    @property
    def std(self) -> Float[Array, "..."]:
        return jnp.sqrt(self.variance + 1e-8)


class ObservationNormalizer(eqx.Module):
    """Standardises the numeric leaves of observations. Discrete leaves and masks pass through."""

    moments: tuple[RunningMoments | None, ...]

    def __init__(self, observation_space: PyTree[Space], *, enabled: bool = True) -> None:
        self.moments = tuple(
            RunningMoments.init(space.shape) if enabled and _is_numeric(path, space) else None
            for path, space in spaces_by_path(observation_space).items()
        )

    def update(self, batch: PyTree[Shaped[Array, "sample ..."]]) -> "ObservationNormalizer":
        moments = tuple(
            moments and moments.update(leaf)
            for moments, leaf in zip(self.moments, jax.tree.leaves(batch), strict=True)
        )
        return jax.tree.unflatten(jax.tree.structure(self), jax.tree.leaves(moments))

    def __call__(self, obs: PyTree[Array]) -> PyTree[Array]:
        """One observation or a batch, standardised."""
        leaves, structure = jax.tree.flatten(obs)
        scaled = [
            leaf if moments is None else (leaf - moments.mean) / moments.std
            for moments, leaf in zip(self.moments, leaves, strict=True)
        ]
        return jax.tree.unflatten(structure, scaled)


def _is_numeric(path: str, space: Space) -> bool:
    return isinstance(space, Box) and space.dtype != bool and path != "action_mask"


class RewardNormalizer(eqx.Module):
    """Divides rewards by the running standard deviation of each env's discounted return."""

    moments: RunningMoments
    discounted_return: Float[Array, "..."]

    @staticmethod
    def init(num_envs: int) -> "RewardNormalizer":
        return RewardNormalizer(RunningMoments.init(), jnp.zeros(num_envs, jnp.float32))

    def scale(
        self,
        rewards: Float[Array, "step env"],
        ended: Bool[Array, "step env"],
        gamma: Float[ArrayLike, ""],
        invalid: Bool[ArrayLike, "..."] = False,
    ) -> tuple["RewardNormalizer", Float[Array, "step env"]]:
        """Scale a rollout, each step by the moments of `R = R·γ·(1 − ended) + r` up to then.

        An `invalid` step stays out of the moments.
        """
        chex.assert_equal_shape([rewards, ended])

        def scale_step(before: RewardNormalizer, step: Any) -> tuple[RewardNormalizer, Array]:
            reward, ended, invalid = step
            discounted = jnp.where(ended, 0.0, gamma * before.discounted_return) + reward
            moments = before.moments.update(discounted, where=~invalid)
            return RewardNormalizer(moments, discounted), reward / moments.std

        return scan(scale_step, self, (rewards, ended, jnp.broadcast_to(invalid, ended.shape)))
