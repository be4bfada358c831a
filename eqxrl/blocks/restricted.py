"""Hide entries of an observation from a network that was built for all of them.

The network becomes an instance of a subclass of its own class, whose `__call__` puts zeros in place
of those entries. So its code needs no change, and a loss can use its fields and other methods.
"""

import functools
from typing import Any

import equinox as eqx
import jax
from jaxtyping import Array, Bool, PyTree

from eqxrl.blocks.apply import (
    AbstractRecurrent,
    indices_of,
    initial_memory,
    split_last,
    with_statistics,
)
from eqxrl.envs.spaces import blanked

Names = tuple[str, ...] | None

_ADDED_FIELDS = ("_entries", "_critic_entries", "critic_statistics")


def restricted(network: Any, entries: Names) -> Any:
    """A network whose call reads only `entries`."""
    if entries is None:
        return network
    mixin = _RestrictedRecurrent if isinstance(network, AbstractRecurrent) else Restricted
    return _as_instance(_subclass(type(network), mixin), network, _entries=entries)


def asymmetric(network: Any, actor_obs: Names, critic_obs: Names) -> Any:
    """An actor-critic whose distribution reads `actor_obs`, and whose value reads `critic_obs`."""
    if actor_obs is None and critic_obs is None:
        return network
    mixin = _AsymmetricRecurrent if isinstance(network, AbstractRecurrent) else Asymmetric
    return _as_instance(
        _subclass(type(network), mixin),
        network,
        _entries=actor_obs,
        _critic_entries=critic_obs,
        critic_statistics=tuple(eqx.nn.StateIndex(x.init) for x in indices_of(network)),
    )


class Restricted(eqx.Module):
    """Is mixed into a network's class, so that its call reads only some entries."""

    _entries: Names = eqx.field(static=True, default=None, kw_only=True)

    def __call__(self, obs: PyTree[Array], *args: Any, **kwargs: Any) -> Any:
        return _original(self)(blanked(obs, self._entries), *args, **_with_own_key(kwargs))


class Asymmetric(Restricted):
    """Is mixed into an actor-critic's class, so that it runs once for each of its two outputs.

    The two runs see other inputs, so each has a memory and statistics of its own.

    Attributes:
        critic_statistics: The critic's counterpart of each of the network's indices, in order.
    """

    _critic_entries: Names = eqx.field(static=True, default=None, kw_only=True)
    critic_statistics: tuple[eqx.nn.StateIndex, ...] = eqx.field(default=(), kw_only=True)

    def initial_memory(self) -> PyTree[Array]:
        memory = initial_memory(_original(self))
        return None if memory is None else (memory, memory)

    def __call__(self, obs: PyTree[Array], *args: Any, **kwargs: Any) -> Any:
        network, kwargs = _original(self), _with_own_key(kwargs)
        counterparts = list(zip(indices_of(network), self.critic_statistics, strict=True))
        is_recurrent = jax.eval_shape(self.initial_memory) is not None
        state = next(filter(_is_state, (*args, *kwargs.values())), None)

        def run(role: int, entries: Names, state: eqx.nn.State | None) -> Any:
            """The actor's (0) or the critic's (1) output, next memory and next state."""
            inputs = (args[0][role], *args[1:]) if is_recurrent else args
            inputs = [state if _is_state(x) else x for x in inputs]
            options = {name: state if _is_state(x) else x for name, x in kwargs.items()}
            output, memory = network(blanked(obs, entries), *inputs, **options), None
            if state is not None:
                output, state = split_last(output)
            if is_recurrent:
                output, memory = split_last(output)
            return output[role], memory, state

        critic_state: Any = None
        if state is not None:
            statistics = {index.marker: state.get(other) for index, other in counterparts}
            critic_state = eqx.nn.State(with_statistics(network, statistics))
        distribution, actor_memory, state = run(0, self._entries, state)
        value, critic_memory, critic_state = run(1, self._critic_entries, critic_state)

        outputs = (distribution, value)
        if is_recurrent:
            outputs += ((actor_memory, critic_memory),)
        if state is None:
            return outputs
        for index, other in counterparts:
            state = state.set(other, critic_state.get(index))
        return *outputs, state


class _RestrictedRecurrent(Restricted):
    def unroll(
        self, obs: PyTree[Array], memory: Any, ended: Bool[Array, " step"], actions: Array | None
    ) -> PyTree[Array]:
        return _original(self).unroll(blanked(obs, self._entries), memory, ended, actions)


class _AsymmetricRecurrent(Asymmetric):
    def unroll(
        self, obs: PyTree[Array], memory: Any, ended: Bool[Array, " step"], actions: Array | None
    ) -> PyTree[Array]:
        network = _original(self)
        return (
            network.unroll(blanked(obs, self._entries), memory[0], ended, actions),
            network.unroll(blanked(obs, self._critic_entries), memory[1], ended, actions),
        )

    def head(self, features: Any) -> Any:
        network = _original(self)
        return network.head(features[0])[0], network.head(features[1])[1]


def unrestricted(network: Any) -> tuple[Any, Names]:
    """The network as it was built, and the entries that it acts on if some were hidden from it."""
    if isinstance(network, Restricted):
        return _original(network), network._entries
    return network, None


@functools.cache  # two networks from one factory must be alike as pytrees
def _subclass(original: Any, mixin: Any) -> type:
    @functools.wraps(original.__call__)  # its signature says whether it takes a key or a state
    def call(self: Any, *args: Any, **kwargs: Any) -> Any:
        return mixin.__call__(self, *args, **kwargs)

    members = {"__call__": call, "__init__": original.__init__, "__module__": original.__module__}
    return type(original)(original.__name__, (mixin, original), members)


def _original(network: Restricted) -> Any:
    _, original = type(network).__bases__
    return _as_instance(original, network)


def _as_instance(cls: type, network: Any, **added: Any) -> Any:
    """As when a pytree is unflattened, no `__init__` runs."""
    instance = object.__new__(cls)
    vars(instance).update(
        {x: y for x, y in vars(network).items() if x not in _ADDED_FIELDS}, **added
    )
    return instance


def _with_own_key(kwargs: dict[str, Any]) -> dict[str, Any]:
    """A seed's results depend on this split."""
    key = kwargs.get("key")
    return kwargs if key is None else kwargs | {"key": jax.random.split(key)[1]}


def _is_state(value: Any) -> bool:
    return isinstance(value, eqx.nn.State)
