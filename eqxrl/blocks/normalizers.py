"""Running moments, and the observation and reward scaling built on them."""

from typing import Any

import chex
import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float, PyTree, Shaped

from eqxrl.blocks.collectives import device_count, max_over_devices, pooled_moments
from eqxrl.blocks.derivatives import safe_sqrt
from eqxrl.blocks.loops import scan
from eqxrl.envs.spaces import Box, Space, is_image, is_mask, spaces_by_path

# Its root is above float32's rounding near 1, and far below what values in small units vary by.
VARIANCE_FLOOR = 1e-12


class RunningMoments(eqx.Module):
    """The mean and variance of all samples so far.

    Attributes:
        mean_error: What rounding has left out of `mean`, as in Kahan's summation. Far from 0, a
            batch would otherwise move the mean by less than float32 can show.
        limit: What `standardize` clips at.
    """

    mean: Float[Array, "..."]
    variance: Float[Array, "..."]
    count: Float[Array, "..."]
    mean_error: Float[Array, "..."]
    limit: Float[Array, "..."]

    @staticmethod
    def init(shape: tuple[int, ...] = ()) -> "RunningMoments":
        """There is no prior, so the variance of an entry that has never varied is exactly 0."""
        zeros = jnp.zeros(shape, jnp.float32)
        return RunningMoments(zeros, zeros, jnp.float32(0), zeros, jnp.float32(10))

    def update(
        self, batch: Shaped[Array, "sample ..."], where: Bool[Array, " sample"] | None = None
    ) -> "RunningMoments":
        """Merge in a batch, by the pairwise rule of Chan, Golub and LeVeque."""
        chex.assert_shape(batch, (None, *self.mean.shape))
        kept = True if where is None else where.reshape(-1, *[1] * self.mean.ndim)
        size = len(batch) if where is None else where.sum(dtype=jnp.float32)
        batch = jnp.where(kept, batch.astype(jnp.float32), 0)

        def average(values: Float[Array, "sample ..."]) -> Float[Array, "..."]:
            return jnp.where(kept, values, 0).sum(axis=0) / jnp.maximum(size, 1)

        # Sums of offsets from a nearby value keep the digits that sums of the samples would lose.
        origin = jnp.where(self.count > 0, self.mean, batch[0])
        offsets = batch - origin[None]
        offset = average(offsets)
        variance = average((offsets - offset[None]) ** 2)
        if device_count() > 1:
            size, origin, offset, variance = pooled_moments(1.0 * size, origin, offset, variance)

        count = self.count + size
        old_share, new_share = self.count / jnp.maximum(count, 1), size / jnp.maximum(count, 1)
        shift = offset - self.mean_error
        move = self.mean_error + new_share * shift
        mean = origin + move
        spread = variance + old_share * shift**2
        variance = self.variance + new_share * (spread - self.variance)
        return RunningMoments(mean, variance, count, move - (mean - origin), self.limit)

    def cover(self, batch: Shaped[Array, "sample ..."]) -> "RunningMoments":
        """In place of `update`: have `standardize` take all values so far, as one, to [0, 1].

        `mean` then holds the lowest value, and `variance` the square of the range.
        """
        low, high = batch.min().astype(jnp.float32), batch.max().astype(jnp.float32)
        if device_count() > 1:
            negated_low, high = max_over_devices(jnp.stack([-low, high]))
            low = -negated_low
        low = jnp.where(self.count > 0, jnp.minimum(low, self.mean), low)
        high = jnp.where(
            self.count > 0, jnp.maximum(high, self.mean + safe_sqrt(self.variance)), high
        )
        low, squared = (jnp.broadcast_to(x, self.mean.shape) for x in (low, (high - low) ** 2))
        count = self.count + len(batch) * device_count()
        return RunningMoments(low, squared, count, self.mean_error, self.limit)

    @property
    def std(self) -> Float[Array, "..."]:
        """1 for an entry that has never varied, which would else be magnified once it does."""
        return jnp.sqrt(jnp.where(self.variance == 0, 1, self.variance + VARIANCE_FLOOR))

    def standardize(self, values: Shaped[Array, "..."]) -> Float[Array, "..."]:
        return jnp.clip((values - self.mean) / self.std, -self.limit, self.limit)


class ObservationNormalizer(eqx.Module):
    """Standardises the numeric leaves of observations. Discrete leaves and masks pass through.

    It subtracts the running mean, divides by the running standard deviation, and clips at ±10. An
    entry that has never varied is not divided. The moments have no prior.
    """

    moments: tuple[RunningMoments | None, ...]

    def __init__(self, observation_space: PyTree[Space], *, enabled: bool = True) -> None:
        self.moments = tuple(
            RunningMoments.init(space.shape) if enabled and _is_numeric(path, space) else None
            for path, space in spaces_by_path(observation_space).items()
        )

    def update(
        self, batch: PyTree[Shaped[Array, "sample ..."]], *, scale_images: bool = False
    ) -> "ObservationNormalizer":
        """Merge in a batch. With `scale_images`, images are scaled to [0, 1] by their range."""

        def update(moments: RunningMoments, leaf: Array) -> RunningMoments:
            by_range = scale_images and is_image(leaf.shape[1:], leaf.dtype)
            return moments.cover(leaf) if by_range else moments.update(leaf)

        pairs = zip(self.moments, jax.tree.leaves(batch), strict=True)
        moments = [moments and update(moments, leaf) for moments, leaf in pairs]
        return jax.tree.unflatten(jax.tree.structure(self), jax.tree.leaves(moments))

    def __call__(self, obs: PyTree[Array]) -> PyTree[Array]:
        """One observation or a batch, standardised and clipped at ±10."""
        leaves, structure = jax.tree.flatten(obs)
        scaled = [
            leaf if moments is None else moments.standardize(leaf)
            for moments, leaf in zip(self.moments, leaves, strict=True)
        ]
        return jax.tree.unflatten(structure, scaled)


def _is_numeric(path: str, space: Space) -> bool:
    return isinstance(space, Box) and space.dtype != bool and not is_mask(path)


class RewardNormalizer(eqx.Module):
    """Divides rewards by the running standard deviation of each env's discounted return."""

    moments: RunningMoments
    discounted_return: Float[Array, "..."]

    @staticmethod
    def init(num_envs: int) -> "RewardNormalizer":
        return RewardNormalizer(RunningMoments.init(), jnp.zeros(num_envs, jnp.float32))

    def update(
        self,
        reward: Float[Array, " env"],
        ended: Bool[Array, " env"],
        gamma: Float[ArrayLike, ""],
        invalid: Bool[Array, " env"],
    ) -> "RewardNormalizer":
        """Merge in one vector step's `R = γ·R + r`, which starts at 0 in each episode."""
        discounted = jnp.asarray(gamma * self.discounted_return + reward)
        moments = self.moments.update(discounted, where=~invalid)
        return RewardNormalizer(moments, jnp.where(ended, 0.0, discounted))

    def scale(
        self,
        rewards: Float[Array, "step env"],
        ended: Bool[Array, "step env"],
        gamma: Float[ArrayLike, ""],
        invalid: Bool[ArrayLike, "..."] = False,
    ) -> tuple["RewardNormalizer", Float[Array, "step env"]]:
        """Scale a rollout, each step by the moments up to then, which skip `invalid` steps."""
        chex.assert_equal_shape([rewards, ended])

        def scale_step(before: RewardNormalizer, step: Any) -> tuple[RewardNormalizer, Array]:
            reward, ended, invalid = step
            after = before.update(reward, ended, gamma, invalid)
            return after, reward / after.moments.std

        return scan(scale_step, self, (rewards, ended, jnp.broadcast_to(invalid, ended.shape)))
