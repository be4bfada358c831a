"""The default networks of SAC, TD3 and their kin. Actors' field names are in the policy format."""

import math
from collections.abc import Sequence
from typing import Any, Literal

import distrax
import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray, PyTree

from eqxrl.blocks.actions import categorical
from eqxrl.envs.spaces import Box, Discrete, Space
from eqxrl.nn.base import AbstractDefaultNetwork
from eqxrl.nn.layers import MLP, Activation, Architecture, regularised, simba
from eqxrl.nn.torsos import AnyTorso, Torso, described, make_torso, tower_sizes

Backbone = Literal[Torso, "simba"]
"""A `Torso` with an MLP after it, or SimBa's residual network on a flat observation."""

# The papers' own frameworks draw weights with about this spread, which starts every output small.
_INIT = jax.nn.initializers.variance_scaling(1 / 3, "fan_in", "uniform")
_LOG_STD_RANGE = (-20, 2)


def _tower(
    observation_space: PyTree[Space],
    entries: Sequence[str] | None,
    ends: tuple[int, int],
    key: PRNGKeyArray,
    sizes: dict[str, Any],
    **regularizers: Any,
) -> tuple[AnyTorso, Any]:
    """`ends` has the inputs that join the torso's features, and the outputs."""
    (torso_key, key), activation = jax.random.split(key), sizes["activation"]
    options: Any = {"activation": activation, "channels_first": sizes["channels_first"]}
    name: Any = "mlp" if sizes["torso"] == "simba" else sizes["torso"]
    torso = make_torso(name, observation_space, entries, key=torso_key, init=_INIT, **options)
    widths = [torso.out_size + ends[0], *sizes["hidden_sizes"], ends[1]]
    if sizes["torso"] == "simba":
        return torso, simba(widths, activation, key)
    if any(value is not None and value is not False for value in regularizers.values()):
        return torso, regularised(widths, activation, key, _INIT, **regularizers)
    return torso, MLP(widths, activation, key=key, hidden_init=_INIT, final_init=_INIT)


class Actor(AbstractDefaultNetwork):
    """`obs -> action` in [-1, 1], or if `gaussian`, `obs -> distribution` before any `tanh`.

    For discrete actions it gives a categorical distribution.
    """

    torso: AnyTorso
    head: MLP | eqx.nn.Sequential
    shape: tuple[int, ...] | None = eqx.field(static=True)
    gaussian: bool = eqx.field(static=True)
    architecture: Architecture = eqx.field(static=True)

    def __init__(
        self,
        observation_space: PyTree[Space],
        action_space: Box | Discrete,
        *,
        key: PRNGKeyArray,
        torso: Backbone = "mlp",
        hidden_sizes: Sequence[int] = (256, 256),
        activation: Activation = "relu",
        gaussian: bool = False,
        batch_renorm: bool = False,
        actor_obs: Sequence[str] | None = None,
        channels_first: bool | None = None,
    ) -> None:
        sizes, self.gaussian = (
            tower_sizes(torso, hidden_sizes, activation, channels_first),
            gaussian,
        )
        if isinstance(action_space, Discrete):
            self.shape, outputs = None, action_space.n
        else:
            self.shape, outputs = action_space.shape, math.prod(action_space.shape) * (1 + gaussian)
        options = {"batch_renorm": batch_renorm or None}
        self.torso, self.head = _tower(
            observation_space, actor_obs, (0, outputs), key, sizes, **options
        )
        options |= {"gaussian": gaussian, "actor_obs": actor_obs}
        self.architecture = described([self.torso], sizes, **options)

    def __call__(self, obs: PyTree[Array], state: eqx.nn.State | None = None) -> Any:
        head: Any = self.head
        if state is None:
            return self._read(head(self.torso(obs)))
        outputs, state = head(self.torso(obs), state)
        return self._read(outputs), state

    def _read(self, outputs: Float[Array, " output"]) -> distrax.Distribution | Float[Array, "..."]:
        if self.shape is None:
            return categorical(outputs)
        if not self.gaussian:
            return jnp.tanh(outputs).reshape(self.shape)
        mean, log_std = outputs.reshape(2, *self.shape)
        normal = distrax.Normal(mean, jnp.exp(jnp.clip(log_std, *_LOG_STD_RANGE)))
        return distrax.Independent(normal, len(self.shape))


class Critic(eqx.Module):
    """`(obs, action) -> value` for an action in [-1, 1], or for discrete actions `obs -> q_values`.

    In place of one value it may give several quantiles.
    """

    torso: AnyTorso
    head: Any
    is_scalar: bool = eqx.field(static=True)
    _uses_key: bool = eqx.field(static=True)

    def __call__(self, obs: PyTree[Array], *others: Any, key: PRNGKeyArray | None = None) -> Any:
        states = [each for each in others if isinstance(each, eqx.nn.State)]
        actions = [each.ravel() for each in others[: len(others) - len(states)]]
        outputs = self.head(jnp.concatenate([self.torso(obs), *actions]), *states, key=key)
        values = outputs[0] if states else outputs
        values = values[0] if self.is_scalar else values
        return (values, outputs[1]) if states else values


class QActorCritic(eqx.Module):
    """What a factory gives SAC, TD3 and their kin. They call it again for each further critic.

    `dropout` and `layer_norm` are in the critic alone. It gives so many `outputs`, if that is set.
    """

    actor: Actor
    critic: Critic

    def __init__(
        self,
        observation_space: PyTree[Space],
        action_space: Box | Discrete,
        *,
        key: PRNGKeyArray,
        torso: Backbone = "mlp",
        hidden_sizes: Sequence[int] = (256, 256),
        critic_hidden_sizes: Sequence[int] | None = None,
        activation: Activation = "relu",
        gaussian: bool = False,
        dropout: Float[ArrayLike, ""] | None = None,
        layer_norm: bool = False,
        batch_renorm: bool = False,
        outputs: int | None = None,
        actor_obs: Sequence[str] | None = None,
        critic_obs: Sequence[str] | None = None,
        channels_first: bool | None = None,
    ) -> None:
        sizes = tower_sizes(torso, hidden_sizes, activation, channels_first)
        spaces, (actor_key, critic_key) = (observation_space, action_space), jax.random.split(key)
        options: Any = {"gaussian": gaussian, "batch_renorm": batch_renorm, "actor_obs": actor_obs}
        self.actor = Actor(*spaces, key=actor_key, **options, **sizes)

        if critic_hidden_sizes is not None:
            sizes["hidden_sizes"] = critic_hidden_sizes
        if isinstance(action_space, Discrete):
            ends, is_scalar = (0, action_space.n), False
        else:
            ends, is_scalar = (math.prod(action_space.shape), outputs or 1), outputs is None
        options = {"dropout": dropout, "layer_norm": layer_norm, "batch_renorm": batch_renorm}
        tower = _tower(observation_space, critic_obs, ends, critic_key, sizes, **options)
        self.critic = Critic(*tower, is_scalar, dropout is not None)
