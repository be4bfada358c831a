"""PQN's default networks. Their field names are part of the policy file format."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, Literal

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray, PyTree

from eqxrl.blocks.memory import AbstractReplayed
from eqxrl.envs.spaces import Discrete, Space
from eqxrl.errors import InputError, match_name
from eqxrl.nn.actor_critics import CELLS, Memory
from eqxrl.nn.cells import AbstractCell
from eqxrl.nn.layers import (
    LECUN_NORMAL,
    MLP,
    Activation,
    Architecture,
    Dense,
    LayerNorm,
    activation_function,
)
from eqxrl.nn.regularizers import BatchRenorm
from eqxrl.nn.torsos import AnyTorso, Torso, make_torso
from eqxrl.nn.towers import described, tower_sizes

Norm = Literal["layer", "batch", "none"]
"""What comes before each activation. `batch` is batch renorm."""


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


class LayerNormQNetwork(eqx.Module):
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


class RecurrentQNetwork(AbstractReplayed):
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
        self.cell = CELLS[match_name("memory", memory, CELLS)](width, key=keys[3])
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

    def _replay(
        self,
        obs: PyTree[Array],
        memory: Any,
        ended: Bool[Array, " step"],
        actions: Int[Array, " step"] | None,
        state: eqx.nn.State,
    ) -> tuple[Float[Array, "step action"], eqx.nn.State]:
        """All of one env's steps at once, so that batch renorm spans time as well as the envs."""
        (of_cell, first_action), features = memory, jax.vmap(self.torso)(obs)
        features, state = self.encoder(features, state)
        if self.from_action:
            if actions is None:
                raise InputError("The network reads its last action, so unroll needs actions=.")
            taken = jax.nn.one_hot(actions, len(first_action), dtype=first_action.dtype)
            taken = jnp.where(ended[:, None], 0, taken)
            features += self.from_action(jnp.concatenate([first_action[None], taken[:-1]]))
        return jax.vmap(self.values)(self.cell.unroll(features, of_cell, ended)), state

    def _after_action(self, memory: Any, action: Int[Array, ""]) -> Any:
        if not self.from_action:
            return memory
        return memory[0], jax.nn.one_hot(action, len(memory[1]), dtype=memory[1].dtype)
