"""From a network's output to an action: masks, sampling, exploration, squashing and bounds."""

import functools
import math
from collections.abc import Iterable, Mapping
from typing import Any

import distrax
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Int, PRNGKeyArray, PyTree

from eqxrl.blocks.apply import Network, Statistics, apply, apply_in_training, forward
from eqxrl.blocks.collectives import draw_for_own_envs
from eqxrl.blocks.loops import draw
from eqxrl.envs.base import AbstractEnv
from eqxrl.envs.masks import masks_by_part
from eqxrl.envs.spaces import (
    MASK,
    Box,
    MultiDiscrete,
    Space,
    logits_shape,
    map_spaces,
    spaces_by_path,
    start_of,
)
from eqxrl.errors import InputError

_FEW = 8  # categories, up to which a sum over them is written out
_NODES = 16  # enough for 0.003 nats per dimension, up to a spread of 2


def _action_mask(obs: PyTree, shape: tuple[int, ...]) -> Bool[Array, "..."] | None:
    mask = action_mask_of(obs)
    if mask is None:
        return None
    if (found := getattr(mask, "shape", None)) != shape:
        given = f"is a {type(mask).__name__}" if found is None else f"has shape {found}"
        raise InputError(f"action_mask {given}; these actions need {shape}.")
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
    distribution: distrax.Distribution, obs: PyTree, space: PyTree[Space]
) -> distrax.Distribution:
    """A categorical distribution, or a product of them, over the legal actions alone.

    Those are the ones that `space` has and that the observation's `action_mask` allows. For a dict
    or tuple of actions, it takes and gives a `distrax.Joint`.
    """
    if isinstance(distribution, distrax.Joint):
        parts, masks = distribution.distributions, _masks_of_parts(obs, space)
        legal = jax.tree.map(mask_distribution, parts, masks, space, is_leaf=_is_part)
        return distrax.Joint(legal)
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


def _masks_of_parts(obs: PyTree, space: PyTree[Space]) -> PyTree:
    """In the place of each part of the actions, an observation that holds only its mask."""
    masks = masks_by_part(action_mask_of(obs), space)
    return _like(space, [{MASK: masks.get(path)} for path in spaces_by_path(space)])


def _like(tree: PyTree, parts: Iterable[Any]) -> PyTree:
    """These parts, in the dicts and tuples that hold the spaces or distributions of `tree`."""
    return jax.tree.structure(tree, _is_part).unflatten(parts)


def _is_part(node: Any) -> bool:
    return isinstance(node, Space | distrax.Distribution)


def parts_of(distribution: distrax.Distribution) -> list[distrax.Distribution]:
    """Those of a `distrax.Joint`, in the order of an action's leaves. Any other is its own."""
    is_joint = isinstance(distribution, distrax.Joint)
    return jax.tree.leaves(distribution.distributions, _is_part) if is_joint else [distribution]


def _base(distribution: distrax.Distribution) -> Any:
    while type(distribution) is distrax.Independent:
        distribution = distribution.distribution
    return distribution


def _is_plain_categorical(distribution: distrax.Distribution) -> bool:
    """By its exact type, since a subclass of the user's may sample in a way of its own."""
    return type(distribution) in (distrax.Categorical, FewCategories)


def draw_action_noise(
    distribution: distrax.Distribution, key: PRNGKeyArray, shape: tuple[int, ...]
) -> PyTree[Array]:
    """The randomness for `shape` samples from distributions like this one.

    On a CPU one large draw is far cheaper than a small one at each step of a rollout.
    Distributions other than categorical and normal ones get a key per sample.
    """
    return draw_for_own_envs(functools.partial(_action_noise, distribution), key, shape)


def _action_noise(
    distribution: distrax.Distribution, key: PRNGKeyArray, shape: tuple[int, ...]
) -> PyTree[Array]:
    if isinstance(distribution, distrax.Joint):
        parts = parts_of(distribution)
        pairs = zip(parts, jax.random.split(key, len(parts)), strict=True)
        return tuple(_action_noise(part, key, shape) for part, key in pairs)
    base = _base(distribution)
    if _is_plain_categorical(base):
        return draw(jax.random.gumbel, key, (*shape, *base.logits.shape), jnp.float32)
    if type(base) is distrax.Normal:
        return draw(jax.random.normal, key, (*shape, *base.batch_shape), jnp.float32)
    return draw(jax.random.split, key, shape)


def sample_with_noise(distribution: distrax.Distribution, noise: PyTree[Array]) -> PyTree[Array]:
    """One sample, from one entry of `draw_action_noise`."""
    if isinstance(distribution, distrax.Joint):
        samples = map(sample_with_noise, parts_of(distribution), noise)
        return _like(distribution.distributions, samples)
    base = _base(distribution)
    if _is_plain_categorical(base):
        return best(scores_of(base) + noise)
    if type(base) is distrax.Normal:
        return jnp.asarray(base.loc + base.scale * noise)
    return jnp.asarray(distribution.sample(seed=noise))


def action_scores(output: Any, categorical: bool = False) -> Float[Array, " action"]:
    """Scores that rank the actions as their Q-values do, from the output for one observation.

    `output` holds Q-values, or a row of quantiles for each action. If `categorical`, the rows are
    logits of evenly spaced atoms, whose range does not affect the ranking and so is not needed.
    """
    output = output[0] if isinstance(output, tuple) else output
    if output.ndim == 1:
        return output
    if categorical:
        return (jax.nn.softmax(output) * jnp.arange(output.shape[1], dtype=output.dtype)).sum(
            axis=1
        )
    return output.mean(axis=1)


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

    def sample(key: PRNGKeyArray, shape: tuple[int, ...]) -> Array:
        return draw(jax.random.uniform, key, (*shape, 2), jnp.float32)

    return draw_for_own_envs(sample, key, shape)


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


def random_action(space: PyTree[Space], obs: PyTree, key: PRNGKeyArray) -> PyTree[Array]:
    """A legal action at random. Along an unbounded axis, it is within 1 of the midpoint."""
    if not isinstance(space, Space):
        keys = _like(space, jax.random.split(key, len(spaces_by_path(space))))
        return map_spaces(random_action, space, _masks_of_parts(obs, space), keys)
    if isinstance(space, Box):
        offset = jax.random.uniform(key, space.shape, minval=-1)
        return to_env_action(space, offset, squashed=space.is_bounded)
    uniform = distrax.Categorical(logits=jnp.zeros(logits_shape(space)))
    index = jnp.asarray(mask_distribution(uniform, obs, space).sample(seed=key))
    return to_env_action(space, index)


def uniform_like(action: Float[Array, "*shape"], key: PRNGKeyArray) -> Float[Array, "*shape"]:
    """Uniform random actions in [-1, 1], shaped like `action`."""
    return draw(jax.random.uniform, key, action.shape, action.dtype, -1, 1)


def check_bounded(env: AbstractEnv) -> None:
    """Refuse an env whose continuous actions are unbounded."""
    if isinstance(space := env.action_space, Box) and not space.is_bounded:
        raise InputError(
            f"env={env.name}: its actions are unbounded, and this agent needs finite bounds. "
            "PPO can act there."
        )


def to_env_action(
    space: PyTree[Space], action: PyTree[Array], *, squashed: bool = False
) -> PyTree[Array]:
    """What the env is given. A continuous action is an offset from the midpoint, then clipped.

    A `squashed` one is in units of half the box's width, so that [-1, 1] spans the box. A discrete
    action is an offset from the space's `start`.
    """
    if not isinstance(space, Space):
        return map_spaces(functools.partial(to_env_action, squashed=squashed), space, action)
    if isinstance(space, Box):
        offset = action * (space.high / 2 - space.low / 2) if squashed else action
        action = jnp.clip(space.midpoint + offset, space.low, space.high)
    elif start_of(space).any():
        action = action + start_of(space)
    return action.astype(space.dtype)


def squash_action(action: PyTree[Array]) -> PyTree[Array]:
    """`tanh` of an action's continuous parts."""
    return jax.tree.map(lambda x: jnp.tanh(x) if _is_continuous(x) else x, action)


def _is_continuous(part: Any) -> bool:
    return jnp.issubdtype(part.dtype, jnp.floating)


def _log_slope(raw: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    """`log(1 − tanh²)`, in a form that stays finite where `tanh` rounds to ±1."""
    return 2 * (math.log(2) - raw - jax.nn.softplus(-2 * raw))


def squashed_entropy(distribution: distrax.Distribution) -> Float[Array, ""]:
    """`H(x) + E[log(1 − tanh² x)]` for a normal `x`, by Gauss–Hermite quadrature."""
    if isinstance(distribution, distrax.Joint):
        parts = parts_of(distribution)
        entropies = [squashed_entropy(x) if _is_continuous(x) else x.entropy() for x in parts]
        return jnp.asarray(sum(entropies))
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


def categorical(logits: Float[Array, "*batch category"]) -> distrax.Categorical:
    return FewCategories(logits) if logits.shape[-1] <= _FEW else distrax.Categorical(logits=logits)


def largest(values: Float[Array, "*batch category"]) -> Float[Array, "*batch"]:
    """The maximum over the last axis. A true reduction fuses with the layer before it, slowly."""
    return _fold(jnp.maximum, values) if values.shape[-1] <= _FEW else values.max(axis=-1)


def best(values: Float[Array, "*batch category"]) -> Int[Array, "*batch"]:
    """The first index of the maximum, likewise. As in `argmax`, NaN beats a barred −inf."""
    if values.shape[-1] > _FEW:
        return jnp.argmax(values, axis=-1)
    highest, *others = jnp.unstack(values, axis=-1)
    index = jnp.zeros(highest.shape, int)
    for other_index, other in enumerate(others, start=1):
        index = jnp.where((other > highest) | jnp.isnan(other), other_index, index)
        highest = jnp.maximum(other, highest)
    return index


def total(values: Float[Array, "*batch category"]) -> Float[Array, "*batch"]:
    """The sum over the last axis, likewise."""
    return _fold(jnp.add, values) if values.shape[-1] <= _FEW else values.sum(axis=-1)


def scores_of(distribution: distrax.Categorical) -> Float[Array, "*batch category"]:
    """The logits up to a constant, which is all that sampling and masking need."""
    return jnp.asarray(getattr(distribution, "unnormalized_logits", distribution.logits))


class FewCategories(distrax.Categorical):
    """`distrax.Categorical`, with each sum over categories written out.

    On a CPU, a reduction over a short last axis is a slow kernel of its own, while a few
    additions fuse with their neighbours.
    """

    def __init__(self, logits: Float[Array, "*batch category"]) -> None:
        super().__init__(logits=logits)
        self.unnormalized_logits = logits

    @property
    def logits(self) -> Float[Array, "*batch category"]:
        logits = self.unnormalized_logits
        shifted = logits - jax.lax.stop_gradient(_fold(jnp.maximum, logits))[..., None]
        return shifted - jnp.log(_fold(jnp.add, jnp.exp(shifted)))[..., None]

    def log_prob(self, value: Any) -> Float[Array, "..."]:
        chosen = jax.nn.one_hot(value, self.num_categories, dtype=bool)
        log_prob = _fold(jnp.add, jnp.where(chosen, self.logits, 0.0))
        return jnp.where((value >= 0) & (value < self.num_categories), log_prob, -jnp.inf)

    def entropy(self) -> Float[Array, "*batch"]:
        logits = self.logits
        # An action of probability 0 adds nothing, and must not make the gradient NaN.
        return -_fold(jnp.add, jnp.exp(logits) * jnp.where(logits > -jnp.inf, logits, 0.0))


def _fold(combine: Any, x: Float[Array, "*batch category"]) -> Float[Array, "*batch"]:
    return functools.reduce(combine, jnp.unstack(x, axis=-1))
