"""From one network output to one action: masks, noise drawn ahead, and bounds."""

from collections.abc import Mapping
from typing import Any

import distrax
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Int, PRNGKeyArray, PyTree, Shaped

from eqxrl.blocks.categorical import FewCategories, best, categorical, largest, scores_of, total
from eqxrl.blocks.randomness import draw
from eqxrl.envs.interface import AbstractEnv
from eqxrl.envs.spaces import Box, MultiDiscrete, Space, logits_shape, start_of
from eqxrl.errors import InputError

# Exact types: a subclass of the user's may sample in a way of its own.
_CATEGORICAL = (distrax.Categorical, FewCategories)


def _action_mask(obs: PyTree, shape: tuple[int, ...]) -> Bool[Array, "..."] | None:
    mask = action_mask_of(obs)
    if mask is None:
        return None
    if mask.shape != shape:
        raise InputError(f"action_mask has shape {mask.shape}; these actions need {shape}.")
    # A final observation may allow nothing. Allowing everything there keeps the maths finite.
    mask = jnp.asarray(mask, bool)
    return mask | ~mask.any(axis=-1, keepdims=True)


def action_mask_of(obs: PyTree) -> Any:
    return obs.get("action_mask") if isinstance(obs, Mapping) else getattr(obs, "action_mask", None)


def mask_values(values: Float[Array, "*shape"], obs: PyTree) -> Float[Array, "*shape"]:
    """Logits or Q-values, with −inf for the actions that the observation's `action_mask` bars."""
    mask = _action_mask(obs, values.shape)
    return values if mask is None else jnp.where(mask, values, -jnp.inf)


def mask_distribution(
    distribution: distrax.Distribution, obs: PyTree, space: Space
) -> distrax.Distribution:
    """A categorical distribution, or a product of them, over the legal actions alone.

    Those are the ones that `space` has and that the observation's `action_mask` allows.
    """
    padded = isinstance(space, MultiDiscrete) and isinstance(
        _base(distribution), distrax.Categorical
    )
    if action_mask_of(obs) is None and not padded:
        return distribution
    if isinstance(distribution, distrax.Independent):
        inner = mask_distribution(distribution.distribution, obs, space)
        return distrax.Independent(inner, distribution.reinterpreted_batch_ndims)
    if not isinstance(distribution, distrax.Categorical):
        raise InputError(
            f"An action_mask restricts a Categorical, not a {type(distribution).__name__}."
        )
    scores = scores_of(distribution)
    if isinstance(space, MultiDiscrete):  # a row per entry, padded to the longest
        scores = jnp.where(np.arange(max(space.nvec)) < np.c_[list(space.nvec)], scores, -jnp.inf)
    return categorical(mask_values(scores, obs))


def _base(distribution: distrax.Distribution) -> Any:
    while type(distribution) is distrax.Independent:
        distribution = distribution.distribution
    return distribution


def draw_action_noise(
    distribution: distrax.Distribution, key: PRNGKeyArray, shape: tuple[int, ...]
) -> Shaped[Array, "..."]:
    """The randomness for `shape` samples from distributions like this one.

    On a CPU one large draw is far cheaper than a small one at each step of a rollout.
    Distributions other than categorical and normal ones get a key per sample.
    """
    base = _base(distribution)
    if type(base) in _CATEGORICAL:
        return draw(jax.random.gumbel, key, (*shape, *base.logits.shape), jnp.float32)
    if type(base) is distrax.Normal:
        return draw(jax.random.normal, key, (*shape, *base.batch_shape), jnp.float32)
    return draw(jax.random.split, key, shape)


def sample_with_noise(
    distribution: distrax.Distribution, noise: Shaped[Array, "..."]
) -> Shaped[Array, "..."]:
    """One sample, from one entry of `draw_action_noise`."""
    base = _base(distribution)
    if type(base) in _CATEGORICAL:
        return best(scores_of(base) + noise)
    if type(base) is distrax.Normal:
        return jnp.asarray(base.loc + base.scale * noise)
    return jnp.asarray(distribution.sample(seed=noise))


def greedy(q_values: Float[Array, " action"], obs: PyTree) -> Int[Array, ""]:
    """The legal action of the highest value."""
    return best(mask_values(q_values, obs))


def best_value(q_values: Float[Array, " action"], obs: PyTree) -> Float[Array, ""]:
    """The highest value of a legal action."""
    return largest(mask_values(q_values, obs))


def value_of(
    q_values: Float[Array, "*batch action"], action: Int[Array, "*batch"]
) -> Float[Array, "*batch"]:
    """The value of `action`. One-hot rather than a gather, whose gradient is a slow scatter."""
    chosen = jax.nn.one_hot(action, q_values.shape[-1], dtype=bool)
    return total(jnp.where(chosen, q_values, 0))


def draw_exploration(key: PRNGKeyArray, shape: tuple[int, ...]) -> Float[Array, "*shape 2"]:
    """The randomness for `shape` calls of `epsilon_greedy`."""
    return draw(jax.random.uniform, key, (*shape, 2), jnp.float32)


def epsilon_greedy(
    q_values: Float[Array, " action"],
    obs: PyTree,
    epsilon: Float[ArrayLike, ""],
    noise: Float[Array, "2"],
) -> Int[Array, ""]:
    """With probability `epsilon` a legal action at random, and otherwise the greedy one."""
    coin, pick = noise
    mask = _action_mask(obs, q_values.shape)
    if mask is None:
        random_action = (pick * len(q_values)).astype(int)
    else:
        random_action = jnp.argmax(jnp.cumsum(mask) > pick * mask.sum())
    return jnp.where(coin < epsilon, random_action, greedy(q_values, obs))


def random_action(space: Space, obs: PyTree, key: PRNGKeyArray) -> Shaped[Array, "..."]:
    """A legal action at random. Along an unbounded axis, it is within 1 of the midpoint."""
    if isinstance(space, Box):
        offset = jax.random.uniform(key, space.shape, minval=-1)
        return to_env_action(space, offset, squashed=space.is_bounded)
    uniform = distrax.Categorical(logits=jnp.zeros(logits_shape(space)))
    index = jnp.asarray(mask_distribution(uniform, obs, space).sample(seed=key))
    return to_env_action(space, index)


def uniform_like(action: Float[Array, "*shape"], key: PRNGKeyArray) -> Float[Array, "*shape"]:
    """Squashed actions at random."""
    return draw(jax.random.uniform, key, action.shape, action.dtype, -1, 1)


def check_bounded(env: AbstractEnv) -> None:
    """Refuse an env whose box of actions [-1, 1] cannot span."""
    if isinstance(space := env.action_space, Box) and not space.is_bounded:
        raise InputError(
            f"env={env.name}: its actions are unbounded, and this agent needs finite bounds. "
            "PPO can act there."
        )


def to_env_action(
    space: Space, action: Shaped[Array, "*shape"], *, squashed: bool = False
) -> Shaped[Array, "*shape"]:
    """What the env is given. A continuous action is an offset from the midpoint, then clipped.

    A `squashed` one is in units of half the box's width, so that [-1, 1] spans the box. A discrete
    action is an offset from the space's `start`.
    """
    if isinstance(space, Box):
        offset = action * (space.high / 2 - space.low / 2) if squashed else action
        action = jnp.clip(space.midpoint + offset, space.low, space.high)
    elif start_of(space).any():
        action = action + start_of(space)
    return action.astype(space.dtype)
