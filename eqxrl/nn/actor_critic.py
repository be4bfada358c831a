"""PPO's default networks. Their field names are part of the policy file format."""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any

import distrax
import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float, PRNGKeyArray, PyTree

from eqxrl.blocks.actions import categorical
from eqxrl.blocks.apply import AbstractRecurrent
from eqxrl.blocks.restricted import asymmetric
from eqxrl.envs.spaces import Box, Space, logits_shape, map_spaces
from eqxrl.nn.base import AbstractDefaultNetwork, Architecture, Task
from eqxrl.nn.checks import check_actor_critic
from eqxrl.nn.layers import MLP, Activation, activation_function, orthogonal
from eqxrl.nn.recurrent import S5, AbstractCell, Memory, make_cell
from eqxrl.nn.torsos import PIXEL_SIZES, AnyTorso, Torso, described, make_torso, tower, tower_sizes

_HIDDEN = orthogonal(math.sqrt(2))


class _Actions(eqx.Module):
    """Turns `size` outputs into a distribution over actions.

    Continuous actions get a diagonal Gaussian with a learned log-std. Where its spread depends on
    the state, further outputs `x` make that `exp(log-std)·softplus(x)/softplus(0) + 0.001`.
    Multi-discrete ones get a row of logits per entry, whose padding `mask_distribution` bars.
    """

    log_std: Float[Array, "..."] | None
    shape: tuple[int, ...] = eqx.field(static=True)
    state_dependent: bool = eqx.field(static=True)

    def __init__(
        self, space: Space, initial_std: Float[ArrayLike, ""], state_dependent: bool
    ) -> None:
        self.log_std, self.state_dependent = None, state_dependent and isinstance(space, Box)
        if isinstance(space, Box):
            self.log_std = jnp.full(space.shape, jnp.log(initial_std), jnp.float32)
        self.shape = space.shape if isinstance(space, Box) else logits_shape(space)

    @property
    def size(self) -> int:
        return math.prod(self.shape) * (2 if self.state_dependent else 1)

    @property
    def arguments(self) -> dict[str, bool]:
        """What rebuilds it, beside its weights."""
        return {"state_dependent_std": True} if self.state_dependent else {}

    def __call__(self, outputs: Float[Array, " output"]) -> distrax.Distribution:
        if self.log_std is None:
            logits = outputs.reshape(self.shape)
            each = categorical(logits)
            return each if logits.ndim == 1 else distrax.Independent(each, 1)
        if self.state_dependent:
            mean, spread = outputs.reshape(2, *self.shape)
            std = jnp.exp(self.log_std) * jax.nn.softplus(spread) / math.log(2) + 1e-3
        else:
            mean, std = outputs.reshape(self.shape), jnp.exp(self.log_std)
        return distrax.Independent(distrax.Normal(mean, std), mean.ndim)


class _MixedActions(eqx.Module):
    """For a dict or tuple of actions: independent parts, each with its own share of the outputs."""

    parts: PyTree[_Actions]

    @property
    def size(self) -> int:
        return sum(part.size for part in self._flattened()[0])

    @property
    def arguments(self) -> dict[str, bool]:
        return {name: x for part in self._flattened()[0] for name, x in part.arguments.items()}

    def __call__(self, outputs: Float[Array, " output"]) -> distrax.Joint:
        parts, structure = self._flattened()
        ends = list(itertools.accumulate(part.size for part in parts))
        pairs = zip(parts, jnp.split(outputs, ends[:-1]), strict=True)
        return distrax.Joint(structure.unflatten(part(own) for part, own in pairs))

    def _flattened(self) -> tuple[list[_Actions], Any]:
        return jax.tree.flatten(self.parts, lambda node: isinstance(node, _Actions))


def _actions(
    space: PyTree[Space], initial_std: Float[ArrayLike, ""], state_dependent: bool
) -> _Actions | _MixedActions:
    parts = map_spaces(lambda part: _Actions(part, initial_std, state_dependent), space)
    return parts if isinstance(space, Space) else _MixedActions(parts)


class ActorCritic(AbstractDefaultNetwork):
    """Separate actor and critic with orthogonal initial weights: `obs -> (distribution, value)`.

    Each reads the whole observation, or the entries that are listed for it.
    """

    actor_torso: AnyTorso
    actor: MLP
    critic_torso: AnyTorso
    critic: MLP
    actions: _Actions | _MixedActions
    architecture: Architecture = eqx.field(static=True)

    def __init__(
        self,
        observation_space: PyTree[Space],
        action_space: PyTree[Space],
        *,
        key: PRNGKeyArray,
        torso: Torso = "mlp",
        hidden_sizes: Sequence[int] = (64, 64),
        critic_hidden_sizes: Sequence[int] | None = None,
        activation: Activation = "tanh",
        actor_obs: Sequence[str] | None = None,
        critic_obs: Sequence[str] | None = None,
        layer_norm: bool = False,
        channels_first: bool | None = None,
        initial_std: Float[ArrayLike, ""] = 1.0,
        state_dependent_std: bool = False,
    ) -> None:
        sizes = tower_sizes(torso, hidden_sizes, activation, channels_first, layer_norm)
        build = functools.partial(tower, observation_space, init=_HIDDEN, **sizes)
        actor_key, critic_key = jax.random.split(key)
        self.actions = _actions(action_space, initial_std, state_dependent_std)
        self.actor_torso, self.actor = build(
            actor_obs, self.actions.size, key=actor_key, final_init=orthogonal(0.01)
        )
        widths = hidden_sizes if critic_hidden_sizes is None else critic_hidden_sizes
        self.critic_torso, self.critic = build(
            critic_obs, 1, key=critic_key, final_init=orthogonal(1.0), hidden_sizes=widths
        )
        sizes |= {"critic_hidden_sizes": critic_hidden_sizes, **self.actions.arguments}
        self.architecture = described(
            [self.actor_torso, self.critic_torso], sizes, actor_obs=actor_obs, critic_obs=critic_obs
        )

    def __call__(self, obs: PyTree[Array]) -> tuple[distrax.Distribution, Float[Array, ""]]:
        [value] = self.critic(self.critic_torso(obs))
        return self.actions(self.actor(self.actor_torso(obs))), value

    @classmethod
    def build(cls, task: Task, key: PRNGKeyArray) -> Any:
        """A stack of convolutions is shared, unless the actor and the critic are to differ."""
        settings = dict(task.settings)
        reads_alike = settings.pop("critic_obs", None) == settings.get("actor_obs")
        is_alike = reads_alike and "critic_hidden_sizes" not in settings
        if cls is ActorCritic and settings["torso"] in PIXEL_SIZES and is_alike:
            return SharedActorCritic.build(task._replace(settings=settings), key)
        return super().build(task, key)

    @classmethod
    def accept(cls, network: Any, task: Task) -> Any:
        return _accept(network, task)


class SharedActorCritic(AbstractDefaultNetwork):
    """An actor and a critic that share a torso, as for images: `obs -> (distribution, value)`."""

    torso: AnyTorso
    head: MLP
    actions: _Actions | _MixedActions
    architecture: Architecture = eqx.field(static=True)

    def __init__(
        self,
        observation_space: PyTree[Space],
        action_space: PyTree[Space],
        *,
        key: PRNGKeyArray,
        torso: Torso = "nature",
        hidden_sizes: Sequence[int] = (512,),
        activation: Activation = "relu",
        actor_obs: Sequence[str] | None = None,
        layer_norm: bool = False,
        channels_first: bool | None = None,
        initial_std: Float[ArrayLike, ""] = 1.0,
        state_dependent_std: bool = False,
    ) -> None:
        def last(key: PRNGKeyArray, shape: Any, dtype: Any = jnp.float32) -> Array:
            """The actor's columns are small, and the last one is the critic's."""
            (inputs, outputs), (actor_key, critic_key) = shape, jax.random.split(key)
            actor = orthogonal(0.01)(actor_key, (inputs, outputs - 1), dtype)
            return jnp.hstack([actor, orthogonal(1.0)(critic_key, (inputs, 1), dtype)])

        sizes = tower_sizes(torso, hidden_sizes, activation, channels_first, layer_norm)
        self.actions = _actions(action_space, initial_std, state_dependent_std)
        options: Any = {"key": key, "init": _HIDDEN, "final_init": last, **sizes}
        self.torso, self.head = tower(
            observation_space, actor_obs, self.actions.size + 1, **options
        )
        sizes |= self.actions.arguments
        self.architecture = described([self.torso], sizes, actor_obs=actor_obs)

    def __call__(self, obs: PyTree[Array]) -> tuple[distrax.Distribution, Float[Array, ""]]:
        outputs = self.head(self.torso(obs))
        return self.actions(outputs[:-1]), outputs[-1]

    @classmethod
    def accept(cls, network: Any, task: Task) -> Any:
        return _accept(network, task)


class RecurrentActorCritic(AbstractDefaultNetwork, AbstractRecurrent):
    """An encoder, a memory and two heads: `(obs, memory) -> (distribution, value, memory)`."""

    torso: AnyTorso
    encoder: MLP
    cell: AbstractCell
    actor: MLP
    critic: MLP
    actions: _Actions | _MixedActions
    architecture: Architecture = eqx.field(static=True)

    def __init__(
        self,
        observation_space: PyTree[Space],
        action_space: PyTree[Space],
        *,
        key: PRNGKeyArray,
        torso: Torso = "mlp",
        memory: Memory = "gru",
        memory_size: int = 128,
        hidden_sizes: Sequence[int] = (128,),
        critic_hidden_sizes: Sequence[int] | None = None,
        activation: Activation = "relu",
        layer_norm: bool = False,
        channels_first: bool | None = None,
        initial_std: Float[ArrayLike, ""] = 1.0,
        state_dependent_std: bool = False,
    ) -> None:
        def head(key: PRNGKeyArray, widths: Sequence[int], size: int, gain: float) -> MLP:
            inits: dict[str, Any] = {"hidden_init": orthogonal(2.0), "final_init": orthogonal(gain)}
            inits["layer_norm"] = layer_norm
            return MLP([memory_size, *widths, size], activation, key=key, **inits)

        torso_key, encoder_key, cell_key, actor_key, critic_key = jax.random.split(key, 5)
        self.cell = make_cell(memory, memory_size, cell_key)
        options: Any = {"activation": activation, "init": _HIDDEN, "channels_first": channels_first}
        self.torso = make_torso(torso, observation_space, None, key=torso_key, **options)
        sizes = [self.torso.out_size, *[memory_size // 2] * isinstance(self.cell, S5), memory_size]
        inits: dict[str, Any] = {"hidden_init": _HIDDEN, "final_init": _HIDDEN}
        self.encoder = MLP(sizes, activation, key=encoder_key, **inits)
        self.actions = _actions(action_space, initial_std, state_dependent_std)
        self.actor = head(actor_key, hidden_sizes, self.actions.size, gain=0.01)
        widths = hidden_sizes if critic_hidden_sizes is None else critic_hidden_sizes
        self.critic = head(critic_key, widths, 1, gain=1.0)
        given = tower_sizes(torso, hidden_sizes, activation, channels_first, layer_norm)
        given |= {"critic_hidden_sizes": critic_hidden_sizes, **self.actions.arguments}
        self.architecture = described([self.torso], given, memory=memory, memory_size=memory_size)

    def initial_memory(self) -> Float[Array, "..."]:
        return self.cell.initial_memory()

    def __call__(
        self, obs: PyTree[Array], memory: Float[Array, "..."]
    ) -> tuple[distrax.Distribution, Float[Array, ""], Float[Array, "..."]]:
        features, memory = self.cell(self._encode(obs), memory)
        return *self.head(features), memory

    def unroll(
        self,
        obs: PyTree[Array],
        memory: Float[Array, "..."],
        ended: Bool[Array, " step"],
        actions: Array | None = None,
    ) -> Float[Array, "step feature"]:
        return self.cell.unroll(jax.vmap(self._encode)(obs), memory, ended)

    def head(
        self, features: Float[Array, " feature"]
    ) -> tuple[distrax.Distribution, Float[Array, ""]]:
        return self.actions(self.actor(features)), self.critic(features)[0]

    @classmethod
    def build(cls, task: Task, key: PRNGKeyArray) -> Any:
        """Its heads share a memory, so it is built for all entries and run once for each head."""
        settings = dict(task.settings)
        entries = settings.pop("actor_obs", None), settings.pop("critic_obs", None)
        return asymmetric(super().build(task._replace(settings=settings), key), *entries)

    @classmethod
    def accept(cls, network: Any, task: Task) -> Any:
        return _accept(network, task)

    def _encode(self, obs: PyTree[Array]) -> Float[Array, " feature"]:
        return activation_function(self.encoder.activation)(self.encoder(self.torso(obs)))


def _accept(network: Any, task: Task) -> Any:
    check_actor_critic(network, task)
    return asymmetric(network, task.settings.get("actor_obs"), task.settings.get("critic_obs"))
