"""The default networks of DQN's family. Their field names are part of the policy format."""

import functools
from collections.abc import Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray, PyTree

from eqxrl.blocks.distributional import midpoints
from eqxrl.envs.spaces import Discrete, Space
from eqxrl.nn.layers import MLP, Activation, Architecture, Dense, activation_function
from eqxrl.nn.torsos import AnyTorso, Torso, make_torso
from eqxrl.nn.towers import described, tower, tower_sizes

_COSINES = 64


class QNetwork(eqx.Module):
    """An MLP with LeCun-normal weights: `obs -> q_values`.

    With a number of `outputs`, it gives so many for each action, as logits or quantiles. With
    `dueling`, its last layer gives a value and advantages, and `Q = V + A − mean(A)`.
    """

    torso: AnyTorso
    head: MLP
    dueling: bool = eqx.field(static=True)
    outputs: int | None = eqx.field(static=True)
    architecture: Architecture = eqx.field(static=True)

    def __init__(
        self,
        observation_space: PyTree[Space],
        action_space: Discrete,
        *,
        key: PRNGKeyArray,
        torso: Torso = "mlp",
        hidden_sizes: Sequence[int] = (120, 84),
        activation: Activation = "relu",
        dueling: bool = False,
        noisy: bool = False,
        outputs: int | None = None,
        actor_obs: Sequence[str] | None = None,
        channels_first: bool | None = None,
    ) -> None:
        sizes = tower_sizes(torso, hidden_sizes, activation, channels_first)
        self.dueling, self.outputs = dueling, outputs
        width = (action_space.n + dueling) * (outputs or 1)
        self.torso, self.head = tower(
            observation_space, actor_obs, width, key=key, noisy=noisy, **sizes
        )
        options = {"dueling": dueling, "noisy": noisy or None, "outputs": outputs}
        self.architecture = described([self.torso], sizes, **options, actor_obs=actor_obs)

    @property
    def _uses_key(self) -> bool:
        return getattr(self.head, "_uses_key", False)

    def __call__(
        self, obs: PyTree[Array], *, key: PRNGKeyArray | None = None
    ) -> Float[Array, "..."]:
        outputs = (
            self.head(self.torso(obs), key=key) if self._uses_key else self.head(self.torso(obs))
        )
        outputs = outputs.reshape(-1, self.outputs) if self.outputs else outputs
        return _dueled(outputs) if self.dueling else outputs


def _dueled(outputs: Float[Array, "..."]) -> Float[Array, "..."]:
    value, advantages = outputs[0], outputs[1:]
    return value + advantages - advantages.mean(axis=0)


class ImplicitQuantileNetwork(eqx.Module):
    """IQN's network: `obs -> (quantiles, fractions)`, shaped `[action, quantile]` and `[quantile]`.

    It draws the fractions from its key, and without one spaces them evenly. Their cosines pass
    through a layer, and multiply the features that go into the last hidden layer, or on a flat
    observation with one hidden layer, those that come out of it.
    """

    torso: AnyTorso
    encoder: MLP | None
    embedding: Dense
    head: MLP
    dueling: bool = eqx.field(static=True)
    outputs: int = eqx.field(static=True)
    architecture: Architecture = eqx.field(static=True)

    def __init__(
        self,
        observation_space: PyTree[Space],
        action_space: Discrete,
        *,
        key: PRNGKeyArray,
        torso: Torso = "mlp",
        hidden_sizes: Sequence[int] = (120, 84),
        activation: Activation = "relu",
        dueling: bool = False,
        noisy: bool = False,
        outputs: int = 32,
        actor_obs: Sequence[str] | None = None,
        channels_first: bool | None = None,
    ) -> None:
        keys, self.dueling, self.outputs = jax.random.split(key, 4), dueling, outputs
        options: Any = {"activation": activation, "channels_first": channels_first}
        self.torso = make_torso(torso, observation_space, actor_obs, key=keys[0], **options)
        # A raw observation is no features: where it is 0, all quantiles would be the same.
        before = 1 if torso == "mlp" and len(hidden_sizes) == 1 else len(hidden_sizes) - 1
        widths = [self.torso.out_size, *hidden_sizes[:before]]
        self.encoder = MLP(widths, activation, key=keys[1]) if len(widths) > 1 else None
        self.embedding = Dense(_COSINES, widths[-1], key=keys[2])
        widths = [widths[-1], *hidden_sizes[before:], action_space.n + dueling]
        self.head = MLP(widths, activation, key=keys[3], noisy=noisy)
        sizes = tower_sizes(torso, hidden_sizes, activation, channels_first)
        others = {"dueling": dueling, "noisy": noisy, "outputs": outputs}
        self.architecture = described([self.torso], sizes, **others, actor_obs=actor_obs)

    def __call__(
        self, obs: PyTree[Array], *, key: PRNGKeyArray | None = None
    ) -> tuple[Float[Array, "action quantile"], Float[Array, " quantile"]]:
        fractions, features = midpoints(self.outputs), self.torso(obs)
        if key is not None:
            key, fraction_key = jax.random.split(key)
            fractions = jax.random.uniform(fraction_key, (self.outputs,), jnp.float32)
        if self.encoder:
            features = activation_function(self.encoder.activation)(self.encoder(features))
        cosines = _cos_pi(fractions[:, None] * jnp.arange(1, _COSINES + 1, dtype="float32"))
        mixed = features * jax.nn.relu(self.embedding(cosines))
        quantiles = jax.vmap(functools.partial(self.head, key=key), out_axes=1)(mixed)
        # Otherwise XLA joins the last layer to a mean over the quantiles, in one slow kernel.
        quantiles = jax.lax.optimization_barrier(quantiles)
        return _dueled(quantiles) if self.dueling else quantiles, fractions


def _cos_pi(x: Float[Array, "..."]) -> Float[Array, "..."]:
    """`cos(πx)` by a series, to float32 precision. On a CPU, `jnp.cos` is seven times slower."""
    angle = jnp.pi * (0.5 - jnp.abs(x - 2 * jnp.round(x / 2)))  # sin(angle) = cos(πx)
    total = jnp.ones_like(angle)
    for n in (10, 8, 6, 4, 2):
        total = 1 - total * angle**2 * (1 / (n * (n + 1)))
    return angle * total
