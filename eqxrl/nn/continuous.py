"""The default networks of SAC, TD3 and their kin. Actors' field names are in the policy format."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Literal

import distrax
import equinox as eqx
import jax
import jax.numpy as jnp
from jax.nn.initializers import Initializer
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray, PyTree

from eqxrl.blocks.actions import categorical
from eqxrl.blocks.apply import Frozen
from eqxrl.blocks.restricted import restricted
from eqxrl.envs.spaces import Box, Discrete, Space
from eqxrl.errors import InputError
from eqxrl.nn.base import AbstractDefaultNetwork, Architecture, Task
from eqxrl.nn.checks import check_actor_and_critic
from eqxrl.nn.layers import (
    MLP,
    Activation,
    BatchRenorm,
    Dense,
    LayerNorm,
    activation_function,
    orthogonal,
)
from eqxrl.nn.torsos import AnyTorso, Torso, described, make_torso, tower_sizes
from eqxrl.settings import show

Backbone = Literal[Torso, "simba"]
"""A `Torso` with an MLP after it, or SimBa's residual network on a flat observation."""

# The papers' own frameworks draw weights with about this spread, which starts every output small.
_INIT = jax.nn.initializers.variance_scaling(1 / 3, "fan_in", "uniform")
_LOG_STD_RANGE = (-20, 2)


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
        sizes = tower_sizes(torso, hidden_sizes, activation, channels_first)
        self.gaussian = gaussian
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
    uses_key: bool = eqx.field(static=True)

    def __call__(self, obs: PyTree[Array], *others: Any, key: PRNGKeyArray | None = None) -> Any:
        states = [each for each in others if isinstance(each, eqx.nn.State)]
        actions = [each.ravel() for each in others[: len(others) - len(states)]]
        outputs = self.head(jnp.concatenate([self.torso(obs), *actions]), *states, key=key)
        values = outputs[0] if states else outputs
        values = values[0] if self.is_scalar else values
        return (values, outputs[1]) if states else values


class QActorCritic(AbstractDefaultNetwork):
    """The default actor and critic of SAC, TD3, TQC and CrossQ, which build one for each critic.

    `dropout` and `layer_norm` apply only to the critic. `outputs` is its number of quantiles.
    """

    actor: Actor
    critic: Critic
    is_called: ClassVar[bool] = False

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

    @property
    def architecture(self) -> Architecture:  # pyright: ignore[reportIncompatibleVariableOverride]
        """The actor's, which is all that a policy holds."""
        return self.actor.architecture

    @classmethod
    def accept(cls, network: Any, task: Task) -> Any:
        check_actor_and_critic(network, task)
        actor = restricted(network.actor, task.settings.get("actor_obs"))
        return _Pair(actor, restricted(network.critic, task.settings.get("critic_obs")))


class _Pair(eqx.Module):
    actor: Any
    critic: Any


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
        return torso, _simba(widths, activation, key)
    if any(value is not None and value is not False for value in regularizers.values()):
        return torso, _regularised(widths, activation, key, _INIT, **regularizers)
    return torso, MLP(widths, activation, key=key, hidden_init=_INIT, final_init=_INIT)


class _Residual(eqx.Module):
    norm: LayerNorm
    mlp: MLP

    def __call__(self, x: Float[Array, " size"]) -> Float[Array, " size"]:
        return x + self.mlp(self.norm(x))


def _simba(sizes: Sequence[int], activation: Activation, key: PRNGKeyArray) -> eqx.nn.Sequential:
    """SimBa (Lee et al. 2025): a dense layer, a residual block per hidden size, a layer norm."""
    inputs, *widths, outputs = sizes
    if len(set(widths)) != 1:
        raise InputError(f"network=simba: needs hidden sizes that are equal, not {show(widths)}.")
    width, (first, last, *keys) = widths[0], jax.random.split(key, len(sizes))
    layers: list[Callable] = [Dense(inputs, width, key=first, init=orthogonal(1.0))]
    he: Any = dict.fromkeys(("hidden_init", "final_init"), jax.nn.initializers.he_normal())
    for each in keys:
        mlp = MLP([width, 4 * width, width], activation, key=each, **he)
        layers.append(_Residual(LayerNorm(width), mlp))
    layers += [LayerNorm(width), Dense(width, outputs, key=last, init=orthogonal(1.0))]
    return eqx.nn.Sequential([eqx.nn.Lambda(layer) for layer in layers])


def _regularised(
    sizes: Sequence[int],
    activation: Activation,
    key: PRNGKeyArray,
    init: Initializer,
    *,
    dropout: Float[ArrayLike, ""] | None = None,
    layer_norm: bool = False,
    batch_renorm: bool = False,
) -> eqx.nn.Sequential:
    """Hidden layers of dense, dropout, layer norm and activation, as in DroQ.

    Batch renorm comes on the input and after each activation, as in CrossQ.
    """
    layers: list[Callable] = []
    shapes, keys = list(itertools.pairwise(sizes)), jax.random.split(key, len(sizes) - 1)
    for place, (inputs, outputs) in enumerate(shapes):
        if place and dropout is not None:
            layers.append(Frozen(_KeyedDropout(jnp.asarray(dropout, jnp.float32))))
        if place and layer_norm:
            layers.append(eqx.nn.Lambda(LayerNorm(inputs)))
        if place:
            layers.append(eqx.nn.Lambda(activation_function(activation)))
        if batch_renorm:
            layers.append(BatchRenorm(inputs))
        layers.append(eqx.nn.Lambda(Dense(inputs, outputs, key=keys[place], init=init)))
    return eqx.nn.Sequential(layers)


class _KeyedDropout(eqx.Module):
    """Dropout that is on whenever it has a key, as DroQ's is in targets too.

    Its rate is an array, so that it can be swept. Keep it `Frozen`.
    """

    rate: Float[Array, "*seed"]

    def __call__(
        self, x: Float[Array, " size"], *, key: PRNGKeyArray | None = None
    ) -> Float[Array, " size"]:
        if key is None:
            return x
        return jnp.where(jax.random.uniform(key, x.shape) < self.rate, 0, x / (1 - self.rate))


def with_dropout_rate(tree: PyTree, rate: Float[ArrayLike, ""]) -> PyTree:
    """`tree`, with this rate of dropout in each default critic that it holds."""

    def is_dropout(node: object) -> bool:
        return isinstance(node, _KeyedDropout)

    def change(node: object) -> object:
        return _KeyedDropout(jnp.asarray(rate, jnp.float32)) if is_dropout(node) else node

    return jax.tree.map(change, tree, is_leaf=is_dropout)
