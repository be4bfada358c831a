"""The default networks of DQN's family and PQN. Their field names are in the policy format."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, Literal

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray, PyTree

from eqxrl.blocks.apply import AbstractRecurrent
from eqxrl.blocks.losses import midpoints
from eqxrl.envs.spaces import Discrete, Space
from eqxrl.errors import InputError
from eqxrl.nn.base import AbstractDefaultNetwork, Architecture, Task
from eqxrl.nn.checks import check_q_network
from eqxrl.nn.layers import (
    LECUN_NORMAL,
    MLP,
    Activation,
    BatchRenorm,
    Dense,
    LayerNorm,
    activation_function,
)
from eqxrl.nn.recurrent import AbstractCell, Memory, make_cell
from eqxrl.nn.torsos import AnyTorso, Torso, described, make_torso, tower, tower_sizes

Norm = Literal["layer", "batch", "none"]
"""What comes before each activation. `batch` is batch renorm."""

_COSINES = 64


class QNetwork(AbstractDefaultNetwork):
    """An MLP with LeCun-normal weights: `obs -> q_values`.

    With `outputs=n`, it returns `n` logits or quantiles for each action instead. With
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
    def uses_key(self) -> bool:
        return getattr(self.head, "uses_key", False)

    def __call__(
        self, obs: PyTree[Array], *, key: PRNGKeyArray | None = None
    ) -> Float[Array, "..."]:
        features = self.torso(obs)
        outputs = self.head(features, key=key) if self.uses_key else self.head(features)
        outputs = outputs.reshape(-1, self.outputs) if self.outputs else outputs
        return _dueled(outputs) if self.dueling else outputs

    @classmethod
    def accept(cls, network: Any, task: Task) -> Any:
        check_q_network(network, task)
        return super().accept(network, task)


class ImplicitQuantileNetwork(AbstractDefaultNetwork):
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
        cosines = cos_pi(fractions[:, None] * jnp.arange(1, _COSINES + 1, dtype="float32"))
        mixed = features * jax.nn.relu(self.embedding(cosines))
        quantiles = jax.vmap(functools.partial(self.head, key=key), out_axes=1)(mixed)
        # Otherwise XLA joins the last layer to a mean over the quantiles, in one slow kernel.
        quantiles = jax.lax.optimization_barrier(quantiles)
        return _dueled(quantiles) if self.dueling else quantiles, fractions

    @classmethod
    def accept(cls, network: Any, task: Task) -> Any:
        check_q_network(network, task, implicit=True)
        return super().accept(network, task)


class LayerNormQNetwork(AbstractDefaultNetwork):
    """PQN's network, with a norm before each activation: `obs -> q_values`.

    The convolutional ones have He-normal weights, and `conv` divides any image by 255.
    """

    torso: AnyTorso
    head: Any
    architecture: Architecture = eqx.field(static=True)

    def __init__(
        self,
        observation_space: PyTree[Space],
        action_space: Discrete,
        *,
        key: PRNGKeyArray,
        torso: Torso = "mlp",
        hidden_sizes: Sequence[int] = (256, 256),
        activation: Activation = "relu",
        norm: Norm = "layer",
        normalize_input: bool = False,
        actor_obs: Sequence[str] | None = None,
        channels_first: bool | None = None,
    ) -> None:
        sizes = tower_sizes(torso, hidden_sizes, activation, channels_first)
        torso_key, key = jax.random.split(key)
        self.torso, init = _torso(observation_space, actor_obs, torso_key, sizes, norm)
        widths, options = [self.torso.out_size, *hidden_sizes], {}
        if norm == "layer" and not normalize_input:
            widths.append(action_space.n)
            self.head = MLP(widths, activation, key=key, hidden_init=init, layer_norm=True)
        else:
            options = {"norm": norm, "normalize_input": normalize_input}
            key, last_key = jax.random.split(key)
            layers = _hidden_layers(widths, activation, key, init, norm, normalize_input)
            self.head = eqx.nn.Sequential(
                [*layers, Dense(widths[-1], action_space.n, key=last_key)]
            )
        self.architecture = described([self.torso], sizes, **options, actor_obs=actor_obs)

    def __call__(self, obs: PyTree[Array], *state: eqx.nn.State) -> Any:
        return self.head(self.torso(obs), *state)

    @classmethod
    def accept(cls, network: Any, task: Task) -> Any:
        check_q_network(network, task, recurrent=True)
        return super().accept(network, task)


class RecurrentQNetwork(AbstractDefaultNetwork, AbstractRecurrent):
    """PQN's hidden layers, then a memory as wide: `(obs, memory) -> (q_values, memory)`.

    With `add_last_action`, a learned vector for the action before is added to the memory's input.
    """

    torso: AnyTorso
    encoder: Any
    from_action: Dense | None
    cell: AbstractCell
    values: Dense
    architecture: Architecture = eqx.field(static=True)

    def __init__(
        self,
        observation_space: PyTree[Space],
        action_space: Discrete,
        *,
        key: PRNGKeyArray,
        torso: Torso = "mlp",
        memory: Memory = "lstm",
        hidden_sizes: Sequence[int] = (256, 256),
        activation: Activation = "relu",
        norm: Norm = "layer",
        normalize_input: bool = False,
        add_last_action: bool = False,
        actor_obs: Sequence[str] | None = None,
        channels_first: bool | None = None,
    ) -> None:
        if not hidden_sizes:
            raise InputError("hidden_sizes=[]: a memory takes the width of the last hidden layer.")
        sizes = tower_sizes(torso, hidden_sizes, activation, channels_first)
        keys, width, actions = jax.random.split(key, 5), hidden_sizes[-1], action_space.n
        self.torso, init = _torso(observation_space, actor_obs, keys[0], sizes, norm)
        widths = [self.torso.out_size, *hidden_sizes]
        layers = _hidden_layers(widths, activation, keys[1], init, norm, normalize_input)
        self.encoder = eqx.nn.Sequential(layers)
        self.from_action = Dense(actions, width, key=keys[2]) if add_last_action else None
        self.cell = make_cell(memory, width, keys[3])
        self.values = Dense(width, actions, key=keys[4])
        options = {"norm": norm, "normalize_input": normalize_input, "actor_obs": actor_obs}
        options |= {"memory": memory, "add_last_action": add_last_action}
        self.architecture = described([self.torso], sizes, **options)

    def initial_memory(self) -> tuple[Array, Float[Array, " action"] | None]:
        """The cell's, and the last action as one-hot, if that is read."""
        no_action = jnp.zeros_like(self.values.bias) if self.from_action else None
        return self.cell.initial_memory(), no_action

    def __call__(self, obs: PyTree[Array], memory: Any, *state: eqx.nn.State) -> Any:
        of_cell, last_action = memory
        encoded = self.encoder(self.torso(obs), *state)
        features, *states = encoded if state else (encoded,)
        if self.from_action:
            features += self.from_action(last_action)
        features, of_cell = self.cell(features, of_cell)
        return self.values(features), (of_cell, last_action), *states

    def unroll(
        self,
        obs: PyTree[Array],
        memory: Any,
        ended: Bool[Array, " step"],
        actions: Int[Array, " step"] | None,
        state: eqx.nn.State | None = None,
    ) -> Any:
        """All of one env's steps at once, so that batch renorm spans time as well as the envs."""
        (of_cell, first_action), features = memory, jax.vmap(self.torso)(obs)
        if state is None:
            features = self.encoder(features)
        else:
            features, state = self.encoder(features, state)
        if self.from_action:
            if actions is None:
                raise InputError("The network reads its last action, so unroll needs actions=.")
            taken = jax.nn.one_hot(actions, len(first_action), dtype=first_action.dtype)
            taken = jnp.where(ended[:, None], 0, taken)
            features += self.from_action(jnp.concatenate([first_action[None], taken[:-1]]))
        features = self.cell.unroll(features, of_cell, ended)
        return features if state is None else (features, state)

    def head(self, features: Float[Array, " feature"]) -> Float[Array, " action"]:
        return self.values(features)

    def after_action(self, memory: Any, action: Int[Array, ""]) -> Any:
        if not self.from_action:
            return memory
        return memory[0], jax.nn.one_hot(action, len(memory[1]), dtype=memory[1].dtype)

    @classmethod
    def accept(cls, network: Any, task: Task) -> Any:
        return LayerNormQNetwork.accept(network, task)


def _dueled(outputs: Float[Array, "..."]) -> Float[Array, "..."]:
    value, advantages = outputs[0], outputs[1:]
    return value + advantages - advantages.mean(axis=0)


def cos_pi(x: Float[Array, "..."]) -> Float[Array, "..."]:
    """`cos(πx)` by a series, to float32 precision. On a CPU, `jnp.cos` is seven times slower."""
    angle = jnp.pi * (0.5 - jnp.abs(x - 2 * jnp.round(x / 2)))  # sin(angle) = cos(πx)
    total = jnp.ones_like(angle)
    for n in (10, 8, 6, 4, 2):
        total = 1 - total * angle**2 * (1 / (n * (n + 1)))
    return angle * total


def _torso(
    space: PyTree[Space], entries: Any, key: PRNGKeyArray, sizes: dict[str, Any], norm: Norm
) -> tuple[AnyTorso, Any]:
    """A torso, and the initialiser of the hidden layers after it."""
    init = LECUN_NORMAL if sizes["torso"] == "mlp" else jax.nn.initializers.he_normal()
    options = {name: sizes[name] for name in ("activation", "channels_first")}
    options |= {"init": init, "layer_norm": norm != "none", "conv_scale": 1 / 255}
    return make_torso(sizes["torso"], space, entries, key=key, **options), init


def _hidden_layers(
    widths: Sequence[int],
    activation: Activation,
    key: PRNGKeyArray,
    init: Any,
    norm: Norm,
    normalize_input: bool,
) -> list[Callable]:
    def renorm(size: int) -> BatchRenorm:
        return BatchRenorm(size, momentum=0.999, warm_up=1000)

    layers: list[Callable] = [renorm(widths[0])] if normalize_input else []
    keys = jax.random.split(key, len(widths))
    for place, (inputs, outputs) in enumerate(itertools.pairwise(widths)):
        layers.append(Dense(inputs, outputs, key=keys[place], init=init))
        if norm != "none":
            layers.append(renorm(outputs) if norm == "batch" else eqx.nn.Lambda(LayerNorm(outputs)))
        layers.append(eqx.nn.Lambda(activation_function(activation)))
    return layers
